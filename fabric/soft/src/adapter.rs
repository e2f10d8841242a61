//! An adapter's controls: its faults, and views of what programs have done with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fabric::memory::Region;
use fabric::raw::{AddressId, SendRequest, Span};
use fabric::{Event, PortInfo, PortName, Result, SaReceipt};
use wire::sa::JoinState;
use wire::{AddressVector, Gid, Guid, Lid, Mgid, PKey, QKey, Qpn};

use crate::device::Device;
use crate::hca::Hca;
use crate::qp::{Burst, Cq, Qp, QpStatus, Srq, SrqStatus};
use crate::signal::Wakeups;
use crate::subnet::State;
use crate::support::lock;
use crate::switch;
use crate::{AdapterConfig, Counter, Direction, Subnet, dma, transmit};

/// As a count of packets to lose: every one, until the count is set to 0.
pub const ALL: u64 = u64::MAX;

/// A packet from a sender that need not exist.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagram<'a> {
    /// The sender's LID.
    pub source_lid: Lid,
    /// The sender's GID, which only a GRH carries.
    pub source_gid: Gid,
    /// The sender's QP.
    pub source_qpn: Qpn,
    /// A group's address, or for unicast any other: the default has no GRH.
    pub address: AddressVector,
    /// The destination QP, or [`Qpn::MULTICAST`].
    pub qpn: Qpn,
    /// The sender's partition and membership.
    pub pkey: PKey,
    /// The key that it carries.
    pub qkey: QKey,
    /// All that follows the transport headers.
    pub payload: &'a [u8],
}

/// An adapter with one port. Clones are the same adapter.
#[derive(Clone)]
pub struct Adapter {
    subnet: Subnet,
    index: usize,
}

impl Subnet {
    /// Cables a new adapter: `soft0` with LID 2, then `soft1` with LID 3, and so on.
    pub fn add_adapter(&self, config: AdapterConfig) -> Adapter {
        self.change_and_sweep(|State { switch, .. }| {
            let index = switch.hcas.len();
            let highest = switch.hcas.iter().map(|hca| hca.assigned_lid.0).max();
            switch.hcas.push(Hca::new(index, config, Lid(highest.unwrap_or(1) + 1)));
            Adapter { subnet: self.clone(), index }
        })
    }
}

/// Identity.
impl Adapter {
    /// Its device name and GUIDs.
    pub fn name(&self) -> PortName {
        self.view(|hca| hca.name.clone())
    }

    /// Its port's GUID.
    pub fn guid(&self) -> Guid {
        self.view(|hca| hca.name.guid)
    }

    /// Its port's attributes.
    pub fn info(&self) -> PortInfo {
        self.view(|hca| hca.info.clone())
    }

    pub(crate) fn device(&self) -> Device {
        self.view(|hca| Device {
            subnet: self.subnet.clone(),
            index: self.index,
            presence: hca.presence.clone(),
            registers: hca.registers.clone(),
        })
    }

    fn view<T>(&self, view: impl FnOnce(&Hca) -> T) -> T {
        view(&self.subnet.read().switch.hcas[self.index])
    }

    fn change(&self, change: impl FnOnce(&mut Hca)) {
        self.subnet.change_and_sweep(|state| change(&mut state.switch.hcas[self.index]));
    }
}

/// Faults.
impl Adapter {
    /// Takes the link down. A running manager forgets the port's memberships.
    pub fn pull_cable(&self) {
        self.change(|hca| hca.set_cable(false));
    }

    /// Brings the link up. The port becomes active if or when a manager runs.
    pub fn plug_cable(&self) {
        self.change(|hca| hca.set_cable(true));
    }

    /// Removes the adapter. All that is open on it fails from now on.
    pub fn unplug(&self) {
        self.change(Hca::unplug);
    }

    /// Returns the adapter, reset. Its QPs will have new numbers.
    pub fn plug(&self) {
        self.change(Hca::plug);
    }

    /// Has the manager give the port another LID, which no other port should have.
    pub fn set_lid(&self, lid: Lid) {
        self.change(|hca| hca.assigned_lid = lid);
    }

    /// Has the manager write this P_Key table, or with `None` follow the partitions again.
    /// Only a port with the default partition's key reaches the SA.
    pub fn set_pkeys(&self, table: Option<Vec<PKey>>) {
        self.change(|hca| hca.pkey_override = table);
    }

    /// Changes [`crate::AdapterConfig::attachment_limit`]. Attachments that exist stay.
    pub fn set_attachment_limit(&self, limit: usize) {
        self.change(|hca| hca.config.attachment_limit = limit);
    }

    /// Makes each attachment and detachment sleep, as a command to real firmware does.
    pub fn set_attach_delay(&self, delay: Duration) {
        self.view(|hca| *lock(&hca.registers.attach_delay) = delay);
    }

    /// Makes each call about a QP of an SRQ sleep in the same way.
    pub fn set_guest_delay(&self, delay: Duration) {
        self.view(|hca| *lock(&hca.registers.guest_delay) = delay);
    }

    /// Changes [`crate::AdapterConfig::guest_qp_limit`]. QPs that exist stay.
    pub fn set_guest_qp_limit(&self, limit: usize) {
        self.change(|hca| hca.config.guest_qp_limit = limit);
    }

    /// Raises an event, and changes nothing.
    pub fn raise(&self, event: Event) {
        self.view(|hca| hca.raise(event));
    }

    /// Deletes the port's membership at the SA, and tells nobody.
    pub fn delete_membership(&self, mgid: Mgid) {
        let State { switch, manager } = &mut *self.subnet.write();
        manager.groups.evict(switch, mgid, self.index);
    }

    /// Changes how the SA looks from this port. This outlasts a replug and a restart.
    pub fn set_sa_quirk(&self, quirk: crate::SaQuirk, is_on: bool) {
        let quirks = &mut self.subnet.write().manager.quirks;
        if is_on {
            quirks.insert((self.index, quirk));
        } else {
            quirks.remove(&(self.index, quirk));
        }
    }

    /// Loses the next `count` SA requests or replies. See [`ALL`].
    pub fn drop_sa(&self, direction: Direction, count: u64) {
        self.view(|hca| hca.registers.drop_sa[direction as usize].set(count));
    }

    /// Fails the next `count` writes or reads of the SA's channel. A reply stays to be read.
    pub fn fail_sa(&self, direction: Direction, count: u64) {
        self.view(|hca| hca.registers.fail_sa[direction as usize].set(count));
    }

    /// Loses the next `count` datagrams. See [`ALL`].
    pub fn drop_data(&self, direction: Direction, count: u64) {
        self.view(|hca| hca.registers.drop_data[direction as usize].set(count));
    }

    /// Fails the next `count` sends, each of which leaves its QP in [`fabric::raw::QpState::SendError`].
    pub fn fail_sends(&self, count: u64) {
        self.view(|hca| hca.registers.fail_sends.set(count));
    }

    /// Puts every QP that is in use in the error state, with [`Event::QpFatal`].
    pub fn fail_qps(&self) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| hca.qps.values().for_each(|qp| qp.fail(|_| true, &mut wakeups)));
    }

    /// Does the same to one QP, which may be of an SRQ.
    pub fn fail_qp(&self, qpn: Qpn) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| hca.qps.values().for_each(|qp| qp.fail(|one| one == qpn, &mut wakeups)));
    }

    /// Fails every SRQ and its QPs for good, with [`Event::SrqError`].
    pub fn fail_srqs(&self) {
        self.update_srqs(|host, srq, _| srq.fail(host));
    }

    /// From now on a QP of the present SRQs that enters the error state keeps one buffer, as if a
    /// datagram were under way. If it is reset or destroyed meanwhile, that buffer is lost.
    pub fn hold_last_wqes(&self) {
        self.update_srqs(|_, srq, _| srq.hold_last_wqes());
    }

    /// Flushes those buffers, and only then raises [`Event::LastWqeReached`].
    pub fn release_last_wqes(&self) {
        self.update_srqs(|_, srq, cq| srq.release_last_wqes(cq));
    }

    fn update_srqs(&self, step: impl Fn(Qpn, &mut Srq, &mut Cq)) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| {
            for qp in hca.qps.values() {
                qp.update_srq(&mut wakeups, |srq, cq| step(qp.qpn, srq, cq));
            }
        });
    }

    /// Overruns every CQ: [`Event::CqError`], [`Event::QpFatal`], and no more completions.
    pub fn fail_cqs(&self) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| {
            hca.registers.counters.add(Counter::CqOverrun, hca.qps.len());
            hca.qps.values().for_each(|qp| qp.fail_cq(&mut wakeups));
        });
    }

    /// Leaves sends in their queues, unread and without completions.
    pub fn hold_sends(&self) {
        self.view(|hca| hca.registers.hold_sends.store(true, SeqCst));
    }

    /// Carries out the held sends. Reading their bytes and addresses only now exposes early reuse.
    pub fn release_sends(&self) {
        let device = self.device();
        device.registers.hold_sends.store(false, SeqCst);
        let qps: Vec<Arc<Qp>> = self.view(|hca| hca.qps.values().cloned().collect());
        let mut wakeups = Wakeups::default();
        qps.iter().for_each(|qp| transmit::send_waiting(qp, &device, &mut wakeups));
    }

    /// Puts a packet on the cable to this port, which checks it as it does any other.
    pub fn inject(&self, datagram: &Datagram) -> Result<()> {
        let Datagram { address, qpn, pkey, qkey, payload, .. } = *datagram;
        let memory = Region::new(payload.len().max(1))?;
        dma::write(&memory, 0, payload);
        let parts = [
            Span { offset: 0, len: u32::try_from(payload.len()).unwrap_or(u32::MAX) },
            Span::default(),
        ];
        let send = SendRequest {
            id: 0,
            parts,
            address: AddressId(0),
            qpn,
            qkey,
            signalled: false,
            needs_checksum: false,
        };
        let burst = Burst {
            slid: datagram.source_lid,
            sgid: datagram.source_gid,
            source_qpn: datagram.source_qpn,
            dlid: address.dlid,
            route: address.global,
            qpn,
            pkey,
            qkey,
            memory: &memory,
            sends: &[send],
        };
        let mut wakeups = Wakeups::default();
        self.view(|hca| switch::receive(hca, burst, &mut wakeups));
        Ok(())
    }

    /// Hands any bytes to every open SA channel, as a reply from the port `from`.
    pub fn inject_mad(&self, from: Lid, message: &[u8]) {
        let receipt = SaReceipt { from, message: message.to_vec() };
        self.view(|hca| hca.sa_channels.iter().for_each(|channel| channel.push(receipt.clone())));
    }
}

/// Observation.
impl Adapter {
    /// The groups that the SA lists the port in.
    pub fn memberships(&self) -> BTreeMap<Mgid, JoinState> {
        self.subnet.read().manager.groups.memberships(self.index)
    }

    /// How many SA requests it has been asked to send, whatever became of them.
    pub fn sa_requests(&self) -> u64 {
        self.view(|hca| hca.sa_requests)
    }

    /// Every attachment of every QP, in order.
    pub fn attachments(&self) -> Vec<(Mgid, Lid, Qpn)> {
        let mut attachments = Vec::new();
        self.view(|hca| {
            for (&(mgid, mlid), qps) in &hca.attachments {
                attachments.extend(qps.iter().map(|qp| (mgid, mlid, qp.qpn)));
            }
        });
        attachments.sort_unstable();
        attachments
    }

    /// Its QPs that have a receive queue of their own, oldest first.
    pub fn qps(&self) -> Vec<QpStatus> {
        let mut qps: Vec<_> = self.view(|hca| hca.qps.values().map(|qp| qp.status()).collect());
        qps.sort_unstable_by_key(|qp| qp.qpn);
        qps
    }

    /// The SRQ that was made from the QP `host`, if there is one.
    pub fn srq(&self, host: Qpn) -> Option<SrqStatus> {
        self.view(|hca| lock(&hca.qps.get(&host)?.queues).srq.as_ref().map(Srq::status))
    }

    /// How many QPs have not been dropped, counting those of SRQs and those from before a removal.
    pub fn live_qps(&self) -> usize {
        self.view(|hca| hca.registers.live_qps.load(SeqCst))
    }

    /// How many address handles those QPs have.
    pub fn live_addresses(&self) -> usize {
        self.view(|hca| hca.registers.live_addresses.load(SeqCst))
    }

    /// One counter.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.view(|hca| hca.registers.counters.get(counter))
    }

    /// The counters that are not zero, by name.
    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        let all = Counter::EACH.iter().map(|&counter| (counter.name(), self.counter(counter)));
        all.filter(|&(_, count)| count > 0).collect()
    }
}
