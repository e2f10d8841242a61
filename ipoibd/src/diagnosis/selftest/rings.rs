//! The steps that use a queue pair which is made, repaired and shared just as the daemon's is.

use std::time::{Duration, Instant};

use datapath::{LinkConfig, PacketOptions, RING_SIZES, prove_checksums};
use fabric::raw::{Completion, QueueSizes};
use fabric::{Address, Keys, Port, QpControl, ReceiveRing, SendRing};
use fabric_conformance::{Failure, Outcome, Scope, require, wait};
use wire::ipoib::Partition;
use wire::{AddressVector, Grh, LinkAddr, Qpn};

use super::adapter::{delivered, refusal};
use super::progress::Step;
use crate::diagnosis::Diagnosis;

const USUAL: QueueSizes = RING_SIZES.queues;
const RAISE_LIMIT: &str =
    "raise the limit with `ulimit -l` or LimitMEMLOCK=, or grant CAP_IPC_LOCK";

/// A datagram, without the room for its GRH.
pub struct Datagram {
    pub completion: Completion,
    pub bytes: Vec<u8>,
}

pub struct Rings {
    control: QpControl,
    sends: SendRing,
    receives: ReceiveRing,
    sizes: QueueSizes,
}

/// Checks that the daemon's rings fit the limit on locked memory, in full or halved. Any other
/// refusal is left to [`queues`].
pub fn locked_memory(step: Step, port: &dyn Port) -> Result<(), Diagnosis> {
    let (rx_buffers, tx_buffers) = (Some(USUAL.receive), Some(USUAL.send));
    let whole = PacketOptions { rx_buffers, tx_buffers, ..PacketOptions::default() };
    match whole.create_queue_pair(port) {
        Ok(_) => step.ok("one interface's rings fit"),
        Err(error @ fabric::Error::LockedMemory { .. }) => {
            PacketOptions::default().create_queue_pair(port).map_err(refusal)?;
            step.advise(Diagnosis::new(
                format!("{error}, so the daemon shrinks them"),
                RAISE_LIMIT,
            ));
        }
        Err(_) => {}
    }
    Ok(())
}

pub fn queues(step: Step, port: &dyn Port) -> Result<(), Diagnosis> {
    let QueueSizes { send, receive } = Rings::new(port)?.sizes;
    let text = format!("a QP has room for {send} sends and {receive} receives");
    if send < USUAL.send || receive < USUAL.receive {
        step.note(format!(
            "{text}, and the daemon would like {} and {}",
            USUAL.send, USUAL.receive
        ));
    } else {
        step.ok(text);
    }
    Ok(())
}

impl Rings {
    pub fn new(port: &dyn Port) -> Outcome<Self> {
        let mut made = PacketOptions::default().create_queue_pair(port)?;
        let (sends, receives) = made.rings.swap_remove(0);
        Ok(Self { control: made.control, sends, receives, sizes: made.sizes })
    }

    pub fn qpn(&self) -> Qpn {
        self.control.qpn()
    }

    pub fn set_keys(&mut self, keys: Keys) -> Outcome {
        Ok(self.control.set_keys(keys)?)
    }

    pub fn address(&mut self, (vector, qpn): (AddressVector, Qpn)) -> Outcome<Address> {
        Ok(self.control.create_address(&vector, qpn)?)
    }

    /// Posts datagrams as one chain.
    pub fn send(&mut self, to: &Address, datagrams: &[&[u8]]) -> Outcome {
        let staged = datagrams.iter().all(|datagram| self.stage(to, datagram));
        self.flush()?;
        if staged { Ok(()) } else { Err(Failure::NeverCompleted) }
    }

    /// Waits for a datagram in which `find` finds something, and drops all others.
    pub fn receive<T>(
        &mut self,
        patience: Duration,
        mut find: impl FnMut(&Datagram) -> Option<T>,
    ) -> Outcome<Option<T>> {
        wait(patience, || Ok(self.poll()?.iter().find_map(&mut find)))
    }

    /// Fills the send queue again and again until every buffer has been used, and does so once more
    /// after the reset with which the daemon repairs a QP.
    pub fn full_queues(&mut self, step: Step, scope: &Scope) -> Outcome {
        self.set_keys(keys(scope))?;
        let count = self.sizes.send.max(self.sizes.receive) as usize + 1;
        self.stream(scope, self.qpn(), count)?;
        self.sends.abandon_sends();
        self.control.repair()?;
        self.stream(scope, self.qpn(), count)?;
        let what = format!("a stream of {count} datagrams through the daemon's rings");
        delivered(step, scope.reaches_itself(), &what);
        Ok(())
    }

    /// The daemon has no proof for a limited member, whatever other partitions its port has.
    pub fn checksums(&self, step: Step, scope: &Scope, keys: Keys) {
        let link = LinkConfig {
            address: LinkAddr { qpn: self.qpn(), gid: scope.port.gid },
            lid: scope.port.lid,
            partition: Partition::new(keys.pkey),
            keys,
            mtu: scope.mtu(),
        };
        match prove_checksums(&self.control, &link).names().collect::<Vec<_>>()[..] {
            [] if !keys.pkey.is_full() => {
                step.note("a limited member cannot prove the offload, so the daemon computes them");
            }
            [] => step.note("the adapter fills in none, so the daemon computes them"),
            ref kinds @ [_, _, _, _] => {
                step.ok(format!("the adapter fills in {}", kinds.join(", ")))
            }
            ref kinds => step.note(format!(
                "the adapter fills in {}, and the daemon computes the others",
                kinds.join(", ")
            )),
        }
    }

    /// Makes, uses and removes a guest's QP, with an SRQ of the daemon's size.
    pub fn guests(&mut self, step: Step, scope: &Scope) -> Outcome {
        let guest = match self.control.add_guest() {
            // The daemon's own rings have taken what there is, and only guests need more.
            Err(error @ fabric::Error::LockedMemory { .. }) => {
                step.advise(Diagnosis::new(
                    format!("{error}, so no guest can receive"),
                    RAISE_LIMIT,
                ));
                return Ok(());
            }
            guest => guest?,
        };
        let buffers = self.control.guests().buffers();
        self.stream(scope, guest, buffers as usize + 1)?;
        let guests = self.control.guests();
        guests.remove(guest);
        wait(scope.patience, || {
            while guests.step(Instant::now()).is_some() {}
            Ok((guests.buffers() == 0).then_some(()))
        })?
        .ok_or(Failure::Wrong("a guest's QP cannot be removed"))?;
        let text = format!("the QPs of containers and virtual machines share {buffers} buffers");
        if buffers < USUAL.receive {
            step.note(format!("{text}, and the daemon would like {}", USUAL.receive));
        } else {
            step.ok(text);
        }
        Ok(())
    }

    /// Sends `count` numbered datagrams to a QP of these rings, and never more than have a buffer.
    fn stream(&mut self, scope: &Scope, to: Qpn, count: usize) -> Outcome {
        let buffers =
            if to == self.qpn() { self.sizes.receive } else { self.control.guests().buffers() };
        let address = self.address(scope.way_to(to))?;
        let (mut sent, mut arrived) = (0, 0);
        while arrived < count {
            let progress = wait(scope.patience, || {
                let before = sent + arrived;
                while sent < count.min(arrived + buffers as usize)
                    && self.stage(&address, &sent.to_be_bytes())
                {
                    sent += 1;
                }
                self.flush()?;
                for Datagram { completion, bytes } in self.poll()? {
                    let is_next = completion.qpn == to && bytes == arrived.to_be_bytes();
                    require(is_next, "a datagram was lost or damaged, or arrived out of order")?;
                    arrived += 1;
                }
                if !scope.reaches_itself() {
                    arrived = sent;
                }
                Ok((sent + arrived > before).then_some(()))
            })?;
            let lost = Failure::Lost { sent, arrived };
            progress.ok_or(if sent > arrived { lost } else { Failure::NeverCompleted })?;
        }
        Ok(())
    }

    /// Returns whether there was room.
    fn stage(&mut self, to: &Address, datagram: &[u8]) -> bool {
        let Some(mut space) = self.sends.space() else { return false };
        space.bytes()[..datagram.len()].copy_from_slice(datagram);
        space.send(to, [0..datagram.len(), 0..0], false);
        true
    }

    fn flush(&mut self) -> Outcome {
        self.sends.flush();
        require(self.sends.take_lost() == 0, "the adapter has refused a send that has room")
    }

    fn poll(&mut self) -> Outcome<Vec<Datagram>> {
        self.receives.poll(|_| 0)?;
        let mut datagrams = Vec::new();
        if let Some(batch) = self.receives.received() {
            for (index, &completion) in batch.completions().iter().enumerate() {
                let bytes = batch.bytes(index).get(Grh::LEN..).unwrap_or_default().to_vec();
                datagrams.push(Datagram { completion, bytes });
            }
        }
        self.receives.release();
        let has_failed = self.receives.is_damaged() || self.receives.has_failed_guests();
        require(!has_failed, "the adapter has failed a work request").map(|()| datagrams)
    }
}

fn keys(&Scope { ref port, pkey_index, qkey, .. }: &Scope) -> Keys {
    Keys { pkey: port.pkeys[usize::from(pkey_index)], pkey_index, qkey }
}
