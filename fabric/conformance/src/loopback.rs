//! The cases that need only one port, and that are safe on a fabric in production.
//!
//! They ask no more of an adapter than ipoibd does, and fail with a value. So `ipoibd selftest` runs
//! them on hardware, and [`crate::cases::own_port`] on each back end.

use std::time::{Duration, Instant};

use fabric::raw::{
    AddressId, Completion, CompletionStatus, QpHints, QpState, RawQp, RawSrq, SendRequest,
    Transition,
};
use fabric::{Event, Port, PortInfo};
use wire::sa::McMemberRecord;
use wire::{AddressVector, Gid, GlobalRoute, Grh, QKey, Qpn};

use crate::failure::{Failure, Outcome, becomes_ready, is_ready, require, wait};
use crate::scratch_qp::{OUTSIDE_MEMORY, SEND_ID, ScratchQp};

/// The size of each queue, and of the longest chain that the verbs back end posts at once.
const DEPTH: u32 = 128;
/// The size of a buffer for a few words.
const SHORT_BUFFER: usize = Grh::LEN + 32;
/// The wait before a group is sent to again. Switches learn of a group only after its join.
const MULTICAST_RETRY: Duration = Duration::from_millis(100);

/// Where the cases may send.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The port.
    pub port: PortInfo,
    /// The entry of its P_Key table to use.
    pub pkey_index: u16,
    /// A key that nothing else uses, so that no stray datagram arrives.
    pub qkey: QKey,
    /// A group that the port has joined, and that nobody else knows. Its MTU is the one to try.
    pub group: McMemberRecord,
    /// How long the adapter has for anything that it should do at once.
    pub patience: Duration,
}

impl Scope {
    /// A limited member cannot reach itself, and its port would count a violation for each try. Its
    /// datagrams go to the group instead, where nobody listens, and the cases only see them leave.
    pub fn reaches_itself(&self) -> bool {
        self.port.pkeys.get(usize::from(self.pkey_index)).is_some_and(|pkey| pkey.is_full())
    }

    /// The way to a QP of this port, or else to where its datagrams go instead.
    pub fn way_to(&self, qpn: Qpn) -> (AddressVector, Qpn) {
        let PortInfo { lid: dlid, gid: dgid, grh_required, .. } = self.port;
        let global = grh_required.then(|| GlobalRoute { dgid, ..GlobalRoute::default() });
        if self.reaches_itself() {
            (AddressVector { dlid, sl: self.group.sl, global, ..AddressVector::default() }, qpn)
        } else {
            (self.group.address_vector(), Qpn::MULTICAST)
        }
    }

    /// The largest datagram.
    pub fn mtu(&self) -> usize {
        self.group.mtu.value.clamped().bytes().unwrap_or_default()
    }
}

/// What became of a datagram to a group.
#[derive(Clone, Copy, Debug)]
pub struct Multicast {
    /// How long one attachment took.
    pub attach_time: Duration,
    /// Whether the sender got a copy, although it had asked the adapter to block that.
    pub returns_to_sender: bool,
}

/// A QP that sends to its own port. A case that succeeds leaves it fit for the next.
pub struct Loopback {
    port: Box<dyn Port>,
    scope: Scope,
    scratch: ScratchQp,
    /// The handle for [`Scope::way_to`].
    address: AddressId,
}

impl Loopback {
    /// Makes the QP. No case has more than one other beside it.
    pub fn new(port: Box<dyn Port>, scope: Scope) -> Outcome<Self> {
        let hints = QpHints { cpu: None, block_own_multicast: true };
        let mut scratch = ScratchQp::new(&*port, DEPTH, hints)?;
        scratch.restart(scope.pkey_index, scope.qkey)?;
        let (vector, _) = scope.way_to(scratch.qp.qpn());
        let address = scratch.qp.create_address(&vector)?;
        Ok(Self { port, scope, scratch, address })
    }

    /// A datagram arrives, and its completion names its sender.
    pub fn port_reaches_itself(&mut self) -> Outcome {
        self.round_trip(&[Grh::LEN + 200])
    }

    /// Datagrams on both sides of the limit for inline data arrive whole. Returns that limit.
    pub fn inline_sends_arrive(&mut self) -> Outcome<usize> {
        let limit = (self.scratch.qp.max_inline() as usize).min(self.scope.mtu() - 1);
        self.round_trip(&[1, 44, 45, 60, 108, 109, limit.max(1), limit + 1]).map(|()| limit)
    }

    /// A chain that fills the send queue arrives in order, and the completion of its last send
    /// frees the whole queue. Returns its length.
    pub fn chains_keep_their_order(&mut self) -> Outcome<usize> {
        let lengths: Vec<_> = (0..DEPTH as usize).map(|number| 10 + number * 89 % 240).collect();
        self.round_trip(&lengths)?;
        self.round_trip(&lengths).map(|()| lengths.len())
    }

    /// The largest datagram arrives whole. Returns its size.
    pub fn full_mtu_arrives(&mut self) -> Outcome<usize> {
        let mtu = self.scope.mtu();
        self.round_trip(&[mtu - 1, mtu]).map(|()| mtu)
    }

    /// Each arming of the CQ gives one notification.
    pub fn arming_notifies(&mut self) -> Outcome {
        for _ in 0..2 {
            self.scratch.receives.arm()?;
            self.port_reaches_itself()?;
            let channel = &mut self.scratch.receives;
            let is_notified = becomes_ready(channel.notification_fd(), self.scope.patience);
            require(is_notified, "a completion on an armed CQ raised no event")?;
            channel.acknowledge()?;
            require(!is_ready(channel.notification_fd()), "one arming raised several events")?;
        }
        Ok(())
    }

    /// A QP of an SRQ receives into that, and the completion names the QP.
    pub fn srq_serves_its_qp(&mut self) -> Outcome {
        let (mut srq, guest) = self.start_guest()?;
        self.scratch.post_to_srq(&mut srq, 2, Grh::LEN + 200)?;
        self.deliver(guest.qpn(), &[60, 200])
    }

    /// Returns whether a QP of an SRQ raises its last event when it enters the error state.
    pub fn last_wqe_is_reported(&mut self) -> Outcome<bool> {
        let (_srq, mut guest) = self.start_guest()?;
        guest.modify(Transition::Error)?;
        let last = Event::LastWqeReached(guest.qpn());
        let events = || Ok(std::iter::from_fn(|| self.port.next_event()).find(|&one| one == last));
        Ok(wait(self.scope.patience, events)?.is_some())
    }

    /// The QP works again after a failed send, and after the error state, with the same number and
    /// address handles.
    pub fn failed_qp_is_repaired(&mut self) -> Outcome {
        let (qpn, Scope { pkey_index, qkey, patience, .. }) =
            (self.scratch.qp.qpn(), self.scope.clone());
        let good = self.request(qpn, b"bad")?;
        // rdmavt checks the bounds when the send is posted, and then the QP stays as it is.
        if self
            .scratch
            .post(&[SendRequest { parts: [good.parts[0], OUTSIDE_MEMORY], ..good }])
            .is_ok()
        {
            self.scratch.poll_within(patience)?.ok_or(Failure::NeverCompleted)?;
        }
        match self.scratch.qp.state()? {
            QpState::Rts => {}
            QpState::SendError if self.scratch.qp.modify(Transition::Resume { qkey }).is_ok() => {}
            _ => self.scratch.restart(pkey_index, qkey)?,
        }
        self.port_reaches_itself()?;

        self.scratch.post_buffers(2, SHORT_BUFFER)?;
        self.scratch.qp.modify(Transition::Error)?;
        require(self.scratch.qp.state()? == QpState::Error, "a failed QP does not show it")?;
        self.scratch.restart(pkey_index, qkey)?;
        require(self.scratch.qp.qpn() == qpn, "a reset changed the QP's number")?;
        self.port_reaches_itself()
    }

    /// A datagram to a group reaches another QP of the port, with its GRH, for as long as that QP
    /// is attached. A reset keeps the attachment.
    pub fn multicast_loops_back(mut self) -> Outcome<Multicast> {
        let Scope { pkey_index, qkey, group: McMemberRecord { mgid, mlid, .. }, .. } = self.scope;
        let start = Instant::now();
        self.scratch.qp.attach(mgid, mlid)?;
        let attach_time = start.elapsed();
        if !self.scope.reaches_itself() {
            self.scratch.qp.detach(mgid, mlid)?;
            self.port_reaches_itself()?;
            return Ok(Multicast { attach_time, returns_to_sender: false });
        }
        self.scratch.post_buffers(DEPTH, SHORT_BUFFER)?;
        let mut listener = ScratchQp::new(&*self.port, DEPTH, QpHints::default())?;
        listener.restart(pkey_index, qkey)?;
        listener.qp.attach(mgid, mlid)?;
        let address = self.scratch.qp.create_address(&self.scope.group.address_vector())?;
        let group = (address, Qpn::MULTICAST, qkey);

        let request = self.scratch.gather(group, [b"to ", b"all"])?;
        let returns_to_sender = self.send_until_heard(request, &mut listener)?;
        listener.restart(pkey_index, qkey)?;
        self.send_until_heard(request, &mut listener).map_err(|failure| match failure {
            Failure::Lost { .. } => Failure::Wrong("a reset has detached the QP from its group"),
            other => other,
        })?;

        listener.qp.detach(mgid, mlid)?;
        let late = self.scratch.gather(group, [b"too late", b""])?;
        let last = self.request(listener.qp.qpn(), b"last")?;
        self.scratch.post(&[late, last])?;
        loop {
            let completion = listener.poll_within(self.scope.patience)?;
            let buffer =
                listener.buffer(&completion.ok_or(Failure::Lost { sent: 1, arrived: 0 })?)?;
            require(!buffer.ends_with(b"too late"), "a detached QP still receives the group")?;
            if buffer.ends_with(b"last") {
                return Ok(Multicast { attach_time, returns_to_sender });
            }
        }
    }

    /// Returns whether the sender has had a copy too.
    fn send_until_heard(
        &mut self,
        request: SendRequest,
        listener: &mut ScratchQp,
    ) -> Outcome<bool> {
        listener.post_buffers(DEPTH, SHORT_BUFFER)?;
        let deadline = Instant::now() + self.scope.patience;
        let (mut copies, mut sent) = (Vec::new(), 0);
        let heard = loop {
            copies.extend(self.send(&[request])?);
            sent += 1;
            match listener.poll_within(MULTICAST_RETRY)? {
                Some(completion) => break (completion, listener.buffer(&completion)?),
                None if Instant::now() >= deadline => {
                    return Err(Failure::Lost { sent, arrived: 0 });
                }
                None => {}
            }
        };
        while let Some(completion) = self.scratch.try_poll()? {
            copies.push((completion, self.scratch.buffer(&completion)?));
        }
        let ends = (self.scope.port.gid, Gid::from(self.scope.group.mgid));
        for (completion, buffer) in copies.iter().chain([&heard]) {
            self.check_sender(completion)?;
            let grh = Grh::parse(buffer).ok().filter(|_| completion.has_grh);
            let has_ends = grh.is_some_and(|grh| (grh.sgid, grh.route.dgid) == ends);
            require(has_ends, "multicast arrived without a GRH that names its sender and group")?;
            require(buffer.get(Grh::LEN..) == Some(b"to all"), "multicast arrived damaged")?;
        }
        Ok(!copies.is_empty())
    }

    fn start_guest(&mut self) -> Outcome<(RawSrq, Box<dyn RawQp>)> {
        let srq = self.scratch.create_srq(8)?;
        let mut guest = srq.control.create_qp()?;
        guest.modify(Transition::Init {
            pkey_index: self.scope.pkey_index,
            qkey: self.scope.qkey,
        })?;
        guest.modify(Transition::Rtr)?;
        Ok((srq, guest))
    }

    /// Sends `payload` in two parts, as ipoibd sends a header and a segment.
    fn request(&mut self, to: Qpn, payload: &[u8]) -> Outcome<SendRequest> {
        let to = (self.address, self.scope.way_to(to).1, self.scope.qkey);
        Ok(self.scratch.gather(to, payload.split_at(payload.len().min(44)).into())?)
    }

    fn round_trip(&mut self, lengths: &[usize]) -> Outcome {
        if self.scope.reaches_itself() {
            let mut buffers = lengths.iter().map(|len| (Grh::LEN + len).next_multiple_of(64));
            buffers.try_for_each(|len| self.scratch.post_buffers(1, len))?;
        }
        self.deliver(self.scratch.qp.qpn(), lengths)
    }

    /// Sends one chain of datagrams of these lengths to a QP that has our CQ, and compares.
    fn deliver(&mut self, to: Qpn, lengths: &[usize]) -> Outcome {
        let pattern = |(number, &len)| (0..=250).cycle().skip(number).take(len).collect();
        let payloads: Vec<Vec<u8>> = lengths.iter().enumerate().map(pattern).collect();
        let chain: Outcome<Vec<_>> = payloads.iter().map(|bytes| self.request(to, bytes)).collect();
        let mut arrived = self.send(&chain?)?;
        while self.scope.reaches_itself() && arrived.len() < payloads.len() {
            let lost = Failure::Lost { sent: payloads.len(), arrived: arrived.len() };
            let completion = self.scratch.poll_within(self.scope.patience)?.ok_or(lost)?;
            require(completion.id != SEND_ID, "a send that was not signalled had a completion")?;
            arrived.push((completion, self.scratch.buffer(&completion)?));
        }
        for ((completion, buffer), payload) in arrived.iter().zip(&payloads) {
            self.check_sender(completion)?;
            require(completion.qpn == to, "a completion names the wrong QP as the receiver")?;
            let is_intact = buffer.get(Grh::LEN..) == Some(payload);
            require(is_intact, "a datagram arrived damaged, or out of order")?;
        }
        Ok(())
    }

    /// Posts a chain of which only the last send is signalled, and waits for that. Returns the
    /// datagrams that have arrived meanwhile.
    fn send(&mut self, chain: &[SendRequest]) -> Outcome<Vec<(Completion, Vec<u8>)>> {
        let mut chain = chain.to_vec();
        chain.iter_mut().rev().skip(1).for_each(|request| request.signalled = false);
        self.scratch.post(&chain)?;
        let mut arrived = Vec::new();
        loop {
            let completion = self.scratch.poll_within(self.scope.patience)?;
            match completion.ok_or(Failure::NeverCompleted)? {
                Completion { id: SEND_ID, status: CompletionStatus::Success, .. } => break,
                other => arrived.push((other, self.scratch.buffer(&other)?)),
            }
        }
        Ok(arrived)
    }

    /// ipoibd knows a peer, and its own multicast, by these two numbers.
    fn check_sender(&self, completion: &Completion) -> Outcome {
        let sender = (self.scope.port.lid, self.scratch.qp.qpn());
        let is_named = (completion.source_lid, completion.source_qpn) == sender;
        require(is_named, "a completion does not name the sender's LID and QP")
    }
}
