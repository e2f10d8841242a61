//! An adapter that reads a send only when told to, and panics when a rule of verbs is broken.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};
use wire::{AddressVector, Gid, Lid, Mgid, Mtu, Qpn};

use crate::memory::Region;
use crate::raw::CompletionStatus::{self, Flushed, Success};
use crate::raw::{
    AddressId, Completion, PostError, PostResult, QpHints, QpState, QueueSizes, RawQp,
    RawQpControl, RawQueuePair, RawReceiveQueue, RawSendQueue, RawSrq, RawSrqControl,
    RawSrqReceives, ReceiveRequest, SendRequest, Transition,
};
use crate::{Error, Event, Port, PortInfo, PortState, Result, SaChannel};

#[derive(Default)]
pub struct State {
    memory: Option<Arc<Region>>,
    capacity: usize,
    pub state: Option<QpState>,
    pub pkey_index: u16,
    pub sends: VecDeque<SendRequest>,
    pub buffers: VecDeque<ReceiveRequest>,
    srq_memory: Option<Arc<Region>>,
    pub srq: VecDeque<ReceiveRequest>,
    pub guests: BTreeMap<Qpn, QpState>,
    pub cq: VecDeque<Completion>,
    pub addresses: BTreeSet<u32>,
    next_address: u32,
    pub attach_calls: usize,
    pub refuses_sends: bool,
}

#[derive(Clone)]
pub struct Adapter(Arc<Mutex<State>>, Arc<OwnedFd>);

impl Adapter {
    pub fn new() -> Self {
        Self(Arc::default(), Arc::new(eventfd(0, EventfdFlags::CLOEXEC).unwrap()))
    }

    pub fn view(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Carries out the oldest `count` sends, and returns their bytes as they are now.
    pub fn transmit(&self, count: usize) -> Vec<Vec<u8>> {
        let state = &mut *self.view();
        let sends = state.sends.drain(..count.min(state.sends.len()));
        let carry_out = |send: SendRequest| {
            assert!(state.addresses.contains(&send.address.0), "the handle was destroyed");
            if send.signalled {
                state.cq.push_back(Completion { id: send.id, ..Completion::default() });
            }
            let range = send.parts[0].range();
            let start = state.memory.as_ref().unwrap().pointer(range.clone()).unwrap();
            // SAFETY: the range is inside the region, and lent to the adapter.
            unsafe { std::slice::from_raw_parts(start.as_ptr(), range.len()) }.to_vec()
        };
        sends.map(carry_out).collect()
    }

    /// Receives a datagram of one byte, unless there is no buffer.
    pub fn receive(&self, byte: u8) -> bool {
        self.receive_on(self.qpn(), byte)
    }

    /// Does the same on any QP.
    pub fn receive_on(&self, qpn: Qpn, byte: u8) -> bool {
        let state = &mut *self.view();
        let (queue, memory) = match state.guests.get(&qpn) {
            None => (&mut state.buffers, &state.memory),
            Some(QpState::Rtr) => (&mut state.srq, &state.srq_memory),
            Some(_) => return false,
        };
        let Some(request) = queue.pop_front() else { return false };
        let start = memory.as_ref().unwrap().pointer(request.buffer.range()).unwrap();
        // SAFETY: the buffer is inside the region, and lent to the adapter.
        unsafe { start.write(byte) };
        state.cq.push_back(Completion { id: request.id, qpn, len: 1, ..Completion::default() });
        true
    }

    /// Enters an error state, and flushes the queues that it stops.
    pub fn fail(&self, to: QpState) {
        let state = &mut *self.view();
        let ended = |id, status: CompletionStatus| Completion { id, status, ..Default::default() };
        state.state = Some(to);
        state.cq.extend(state.sends.drain(..).map(|send| ended(send.id, Flushed)));
        if to == QpState::Error {
            state.cq.extend(state.buffers.drain(..).map(|buffer| ended(buffer.id, Flushed)));
        }
    }

    /// Reports the oldest completion a second time.
    pub fn repeat_completion(&self) {
        let mut state = self.view();
        let repeated = Completion { status: Success, ..state.cq[0] };
        state.cq.push_back(repeated);
    }
}

impl Port for Adapter {
    fn info(&self) -> Result<PortInfo> {
        Ok(PortInfo {
            state: PortState::Active,
            gid: Gid::default(),
            lid: Lid(1),
            lmc: 0,
            sm_lid: Lid(1),
            sm_sl: 0,
            max_mtu: Mtu::B2048,
            active_mtu: Mtu::B2048,
            mbps: 0,
            grh_required: false,
            pkeys: Vec::new(),
        })
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        None
    }

    fn open_sa(&self) -> Result<Box<dyn SaChannel>> {
        Err(Error::DeviceGone)
    }

    fn create_qp(
        &self,
        memory: Arc<Region>,
        sizes: QueueSizes,
        _: QpHints,
    ) -> Result<RawQueuePair> {
        let mut state = self.view();
        state.memory = Some(memory);
        state.capacity = sizes.send as usize;
        let part = || Box::new(self.clone());
        Ok(RawQueuePair { control: part(), sends: part(), receives: part() })
    }

    fn out_of_buffer(&self) -> Option<u64> {
        None
    }

    fn present_name(&self) -> Option<String> {
        None
    }

    fn kernel_ipoib_objects(&mut self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    fn kernel_ipoib_queue_pairs(&mut self) -> Result<Vec<(Qpn, bool)>> {
        Ok(Vec::new())
    }
}

impl RawQp for Adapter {
    fn qpn(&self) -> Qpn {
        Qpn(5)
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.view().state.unwrap_or(QpState::Reset))
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        let mut state = self.view();
        state.state = Some(state_after(transition));
        match transition {
            // As on rdmavt, the completions stay.
            Transition::Reset => {
                state.sends.clear();
                state.buffers.clear();
            }
            Transition::Init { pkey_index, .. } => state.pkey_index = pkey_index,
            _ => {}
        }
        Ok(())
    }
}

impl RawQpControl for Adapter {
    fn create_address(&mut self, _: &AddressVector) -> Result<AddressId> {
        let state = &mut *self.view();
        state.next_address += 1;
        state.addresses.insert(state.next_address);
        Ok(AddressId(state.next_address))
    }

    unsafe fn destroy_address(&mut self, address: AddressId) {
        assert!(self.view().addresses.remove(&address.0));
    }

    fn attach(&mut self, _: Mgid, _: Lid) -> Result<()> {
        self.view().attach_calls += 1;
        Ok(())
    }

    fn detach(&mut self, _: Mgid, _: Lid) -> Result<()> {
        Ok(())
    }

    fn create_checksum_qp(&self, _: Arc<Region>, _: QueueSizes) -> Option<RawQueuePair> {
        None
    }

    fn create_srq(&self, memory: Arc<Region>, _: u32) -> Result<RawSrq> {
        let mut state = self.view();
        state.srq_memory = Some(memory);
        state.srq.clear();
        Ok(RawSrq { control: Box::new(self.clone()), receives: Box::new(self.clone()) })
    }
}

impl RawSrqControl for Adapter {
    fn create_qp(&self) -> Result<Box<dyn RawQp>> {
        let mut state = self.view();
        let qpn = Qpn(100 + u32::try_from(state.guests.len()).unwrap());
        state.guests.insert(qpn, QpState::Reset);
        Ok(Box::new(Guest(self.clone(), qpn)))
    }
}

impl RawSrqReceives for Adapter {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        post(&mut self.view().srq, requests)
    }
}

/// Like those of mlx4 and mlx5, it deletes its completions when it is reset or dropped.
struct Guest(Adapter, Qpn);

impl RawQp for Guest {
    fn qpn(&self) -> Qpn {
        self.1
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.0.view().guests[&self.1])
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        let mut state = self.0.view();
        state.guests.insert(self.1, state_after(transition));
        if transition == Transition::Reset {
            state.cq.retain(|completion| completion.qpn != self.1);
        }
        Ok(())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.modify(Transition::Reset).unwrap();
    }
}

fn state_after(transition: Transition) -> QpState {
    match transition {
        Transition::Reset => QpState::Reset,
        Transition::Init { .. } => QpState::Init,
        Transition::Rtr => QpState::Rtr,
        Transition::Rts | Transition::Resume { .. } => QpState::Rts,
        Transition::Error => QpState::Error,
    }
}

fn post(queue: &mut VecDeque<ReceiveRequest>, requests: &[ReceiveRequest]) -> PostResult {
    for request in requests {
        assert!(queue.iter().all(|posted| posted.id != request.id), "posted twice");
        queue.push_back(*request);
    }
    Ok(())
}

impl RawSendQueue for Adapter {
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult {
        let mut state = self.view();
        assert_eq!(state.state, Some(QpState::Rts), "a send was posted during a restart");
        if state.refuses_sends {
            return Err(PostError { posted: 0, cause: Error::QueueFull });
        }
        state.sends.extend(requests);
        assert!(state.sends.len() <= state.capacity, "the send queue overflowed");
        Ok(())
    }
}

impl RawReceiveQueue for Adapter {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        let mut state = self.view();
        assert_ne!(state.state, Some(QpState::Reset), "a buffer was posted during a reset");
        post(&mut state.buffers, requests)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        let mut state = self.view();
        let count = completions.len().min(state.cq.len());
        completions.iter_mut().zip(state.cq.drain(..count)).for_each(|(to, from)| *to = from);
        Ok(count)
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn notification_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }

    fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }
}
