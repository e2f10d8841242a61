//! Chains of work requests, built in arrays that are allocated once.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, iter, mem, ptr};

use fabric::Error;
use fabric::memory::Region;
use fabric::raw::{AddressId, PostError, PostResult, ReceiveRequest, SendRequest, Span};
use rdma_sys::{self as sys, ibv_send_flags};

use crate::errors::{check, failed};

/// Requests for one doorbell. A longer batch goes as several chains.
const LONGEST: usize = 128;

/// Turns requests into those of libibverbs, and posts them.
pub struct Chains {
    memory: Registered,
    max_inline: u32,
    sends: Box<[sys::ibv_send_wr]>,
    receives: Box<[sys::ibv_recv_wr]>,
    entries: Box<[[sys::ibv_sge; 2]]>,
}

// SAFETY: the pointers in the arrays are set anew for each post, and unused after it.
unsafe impl Send for Chains {}

struct Registered {
    region: Arc<Region>,
    address: u64,
    lkey: u32,
}

impl Registered {
    /// Fills `entries` from the spans that are not empty, and returns how many.
    /// The adapter checks their bounds.
    fn gather(&self, spans: &[Span], entries: &mut [sys::ibv_sge; 2]) -> c_int {
        let mut count = 0;
        for (entry, span) in entries.iter_mut().zip(spans.iter().filter(|span| span.len != 0)) {
            let addr = self.address + u64::from(span.offset);
            *entry = sys::ibv_sge { addr, length: span.len, lkey: self.lkey };
            count += 1;
        }
        count
    }

    /// The provider copies an inline datagram itself, and checks no bounds.
    fn can_inline(&self, parts: [Span; 2], max_inline: u32) -> bool {
        parts[0].len.saturating_add(parts[1].len) <= max_inline
            && parts.iter().all(|part| part.range().end <= self.region.size())
    }
}

impl Chains {
    /// `mr` is the registration of all of `region`.
    pub fn new(region: Arc<Region>, mr: &sys::ibv_mr, max_inline: u32) -> Self {
        // SAFETY: all three hold only integers and raw pointers.
        let (sends, receives, entries) =
            unsafe { (zeroed(LONGEST), zeroed(LONGEST), zeroed(LONGEST)) };
        let memory = Registered { region, address: mr.addr as u64, lkey: mr.lkey };
        Self { memory, max_inline, sends, receives, entries }
    }

    /// # Safety
    /// As for [`fabric::raw::RawSendQueue::post_send`]. `qp` and the handles must be alive.
    pub unsafe fn post_send(
        &mut self,
        qp: *mut sys::ibv_qp,
        requests: &[SendRequest],
        handle: impl Fn(AddressId) -> Option<*mut sys::ibv_ah>,
    ) -> PostResult {
        in_chains(requests, |requests| {
            let len = self.fill_sends(requests, &handle);
            let link = |request: *mut sys::ibv_send_wr, next| {
                // SAFETY: `post` passes elements of the array.
                unsafe { (*request).next = next }
            };
            post(&mut self.sends[..len], link, |first, refused| {
                // SAFETY: the chain is complete, and the caller vouches for what it points to.
                unsafe { sys::ibv_post_send(qp, first, refused) }
            })?;
            if len < requests.len() {
                let cause = Error::system("find the address handle", io::ErrorKind::InvalidInput);
                return Err(PostError { posted: len, cause });
            }
            Ok(())
        })
    }

    /// # Safety
    /// As for [`fabric::raw::RawReceiveQueue::post_receive`]. `verb` posts a chain, as
    /// `ibv_post_recv` does.
    pub unsafe fn post_receive(
        &mut self,
        requests: &[ReceiveRequest],
        verb: impl Fn(*mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int,
    ) -> PostResult {
        in_chains(requests, |requests| {
            let slots = self.receives.iter_mut().zip(&mut self.entries);
            for (request, (raw, entries)) in requests.iter().zip(slots) {
                raw.wr_id = request.id;
                raw.num_sge = self.memory.gather(&[request.buffer], entries);
                raw.sg_list = entries.as_mut_ptr();
            }
            let link = |request: *mut sys::ibv_recv_wr, next| {
                // SAFETY: `post` passes elements of the array.
                unsafe { (*request).next = next }
            };
            post(&mut self.receives[..requests.len()], link, &verb)
        })
    }

    /// Stops at the first request whose address is unknown, and returns how many came before.
    fn fill_sends(
        &mut self,
        requests: &[SendRequest],
        handle: impl Fn(AddressId) -> Option<*mut sys::ibv_ah>,
    ) -> usize {
        let slots = self.sends.iter_mut().zip(&mut self.entries);
        for (index, (request, (raw, entries))) in requests.iter().zip(slots).enumerate() {
            let Some(ah) = handle(request.address) else { return index };
            raw.wr_id = request.id;
            raw.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
            raw.wr.ud = sys::ud_t { ah, remote_qpn: request.qpn.0, remote_qkey: request.qkey.0 };
            raw.num_sge = self.memory.gather(&request.parts, entries);
            raw.sg_list = entries.as_mut_ptr();
            raw.send_flags = 0;
            if request.signalled {
                raw.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            // Checksums are never asked for inline, so that one proof holds for every length.
            if request.needs_checksum {
                raw.send_flags |= ibv_send_flags::IBV_SEND_IP_CSUM.0;
            } else if raw.num_sge > 0 && self.memory.can_inline(request.parts, self.max_inline) {
                raw.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
        }
        requests.len()
    }
}

/// # Safety
/// All zeroes must be a valid `T`.
pub unsafe fn zeroed<T>(len: usize) -> Box<[T]> {
    // SAFETY: the caller's promise.
    iter::repeat_with(|| unsafe { mem::zeroed() }).take(len).collect()
}

fn in_chains<T>(requests: &[T], mut post: impl FnMut(&[T]) -> PostResult) -> PostResult {
    requests.chunks(LONGEST).enumerate().try_for_each(|(index, chain)| {
        post(chain).map_err(|error| PostError { posted: index * LONGEST + error.posted, ..error })
    })
}

/// Links `requests` in order, and gives the first to `verb`.
fn post<T>(
    requests: &mut [T],
    link: impl Fn(*mut T, *mut T),
    verb: impl FnOnce(*mut T, *mut *mut T) -> c_int,
) -> PostResult {
    let array = requests.as_mut_ptr();
    let len = requests.len();
    let first = (0..len).rev().fold(ptr::null_mut(), |next, index| {
        let request = array.wrapping_add(index);
        link(request, next);
        request
    });
    if first.is_null() {
        return Ok(());
    }
    let mut refused = first;
    check(verb(first, &raw mut refused)).map_err(|cause| PostError {
        posted: (0..len).position(|index| array.wrapping_add(index) == refused).unwrap_or(0),
        cause: match cause.raw_os_error() {
            Some(libc::ENOMEM) => Error::QueueFull,
            _ => failed("post a work request")(cause),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_datagrams_inside_the_region_are_inline() {
        let region = Arc::new(Region::new(4096).unwrap());
        let memory = Registered { region, address: 0, lkey: 0 };
        let header = Span { offset: 0, len: 4 };
        let inline = |offset, len| memory.can_inline([header, Span { offset, len }], 128);
        assert!(inline(4096 - 124, 124));
        assert!(!inline(4096 - 123, 124));
        assert!(!inline(0, 125));
        assert!(!inline(0, u32::MAX));
    }

    #[test]
    fn a_refusal_counts_the_earlier_chains() {
        let mut room = LONGEST + 5;
        let refusal = in_chains(&[(); 3 * LONGEST], |chain| {
            let refusal = PostError { posted: room, cause: Error::QueueFull };
            room = room.checked_sub(chain.len()).ok_or(refusal)?;
            Ok(())
        });
        assert_eq!(refusal.unwrap_err().posted, LONGEST + 5);
    }
}
