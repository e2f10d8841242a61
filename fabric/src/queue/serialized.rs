//! The work queues of a back end that cannot lend them out: every call takes the QP's one lock.

use std::sync::Arc;

use super::sync::{Mutex, lock};
use crate::Result;
use crate::raw::{
    Completion, PostResult, RawQueuePair, RawReceiveQueue, RawSendQueue, ReceiveRequest,
    SendRequest,
};

pub(super) type SharedQueuePair = Arc<Mutex<Box<dyn RawQueuePair>>>;

pub(super) struct Serialized(pub SharedQueuePair);

impl RawSendQueue for Serialized {
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult {
        // SAFETY: the caller's promise is passed on.
        unsafe { lock(&self.0).post_send(requests) }
    }
}

impl RawReceiveQueue for Serialized {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        // SAFETY: the caller's promise is passed on.
        unsafe { lock(&self.0).post_receive(requests) }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        lock(&self.0).poll(completions)
    }

    fn arm(&mut self) -> Result<()> {
        lock(&self.0).arm()
    }

    fn acknowledge(&mut self) -> Result<()> {
        lock(&self.0).acknowledge()
    }
}
