//! Posting and polling, which go on in other threads while a call on the QP sleeps.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use fabric::Result;
use fabric::raw::{
    AddressId, Completion, PostResult, RawReceiveQueue, RawSendQueue, ReceiveRequest, SendRequest,
};
use rdma_sys as sys;

use crate::attributes;
use crate::chain::{Chains, zeroed};
use crate::context::Owned;
use crate::errors::{check, failed};
use crate::objects::Objects;

const POLL_BATCH: usize = 64;

pub struct SendQueue {
    objects: Arc<Objects>,
    chains: Chains,
}

impl SendQueue {
    pub fn new(objects: &Arc<Objects>) -> Self {
        Self { objects: Arc::clone(objects), chains: objects.new_chains() }
    }
}

impl RawSendQueue for SendQueue {
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult {
        let addresses = self.objects.addresses();
        let handle = |address: AddressId| addresses.get(address.0 as usize).map(Owned::as_ptr);
        // SAFETY: the QP and its handles are alive, and the caller vouches for the bytes.
        unsafe { self.chains.post_send(self.objects.qp().as_ptr(), requests, handle) }
    }
}

pub struct ReceiveQueue {
    objects: Arc<Objects>,
    chains: Chains,
    polled: Box<[sys::ibv_wc]>,
}

impl ReceiveQueue {
    pub fn new(objects: &Arc<Objects>) -> Self {
        // SAFETY: a completion holds only integers.
        let polled = unsafe { zeroed(POLL_BATCH) };
        Self { objects: Arc::clone(objects), chains: objects.new_chains(), polled }
    }

    /// Takes at most `limit` completions into `self.polled`.
    fn poll_batch(&mut self, limit: usize) -> Result<&[sys::ibv_wc]> {
        let limit = c_int::try_from(limit.min(self.polled.len())).unwrap_or(0);
        // SAFETY: the CQ is alive, and the array has room for `limit` entries.
        let count = unsafe {
            sys::ibv_poll_cq(self.objects.domain().cq(), limit, self.polled.as_mut_ptr())
        };
        match count {
            0.. => Ok(()),
            -1 => check(count),
            // mlx4 and mlx5 answer -2 to an entry that they cannot read, which is no error number.
            _ => Err(ErrorKind::InvalidData.into()),
        }
        .map_err(failed("poll the CQ"))?;
        Ok(&self.polled[..count.unsigned_abs() as usize])
    }
}

impl RawReceiveQueue for ReceiveQueue {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        let qp = self.objects.qp().as_ptr();
        // SAFETY: the QP is alive, and the caller vouches for the buffers.
        unsafe {
            self.chains
                .post_receive(requests, |first, refused| sys::ibv_post_recv(qp, first, refused))
        }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        let mut count = 0;
        for batch in completions.chunks_mut(POLL_BATCH) {
            let polled = match self.poll_batch(batch.len()) {
                Ok(polled) => polled,
                // What was taken must not be lost; the next call meets the failure again.
                Err(_) if count > 0 => break,
                Err(error) => return Err(error),
            };
            for (completion, entry) in batch.iter_mut().zip(polled) {
                *completion = attributes::completion(entry);
            }
            count += polled.len();
            if polled.len() < batch.len() {
                break;
            }
        }
        Ok(count)
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the CQ is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.objects.domain().cq(), 0) })
            .map_err(failed("arm the CQ"))
    }

    fn notification_fd(&self) -> BorrowedFd<'_> {
        self.objects.domain().notification_fd()
    }

    fn acknowledge(&mut self) -> Result<()> {
        let mut cq = ptr::null_mut();
        let mut label = ptr::null_mut();
        // SAFETY: the channel is alive, and both pointers are writable.
        let code = unsafe {
            sys::ibv_get_cq_event(self.objects.domain().channel(), &raw mut cq, &raw mut label)
        };
        match check(code) {
            // The event is acknowledged at once, because destroying a CQ waits for every event that
            // was read.
            // SAFETY: the channel serves only our CQ, which is alive.
            Ok(()) => unsafe { sys::ibv_ack_cq_events(cq, 1) },
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(failed("read the completion channel")(cause)),
        }
        Ok(())
    }
}
