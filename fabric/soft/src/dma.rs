//! The adapters' access to registered memory.
//!
//! Bounds are checked here. That nobody else is using the bytes follows from the contracts of
//! `post_send` and `post_receive`, because the crate passes only the spans of posted requests (or
//! of a region that it has just made), and a QP's `egress` or `ingress` lock keeps such a request
//! from being completed, reset or dropped while it is copied.

#![allow(unsafe_code)]

use std::ptr;

use fabric::memory::Region;
use fabric::raw::Span;

/// Whether an adapter may touch `span`. An empty one is never looked at.
pub(crate) fn covers(region: &Region, span: Span) -> bool {
    span.len == 0 || region.pointer(span.range()).is_some()
}

/// Puts `bytes` at `offset`, if they fit.
pub(crate) fn write(region: &Region, offset: usize, bytes: &[u8]) {
    if let Some(target) = region.pointer(offset..offset + bytes.len()) {
        // SAFETY: the target is inside the mapping, and lent to the adapter as said above.
        unsafe { ptr::copy(bytes.as_ptr(), target.as_ptr(), bytes.len()) }
    }
}

/// Copies `span` of one region to `offset` in another or the same, if it fits in both.
pub(crate) fn copy(from: &Region, span: Span, to: &Region, offset: usize) {
    let len = span.len as usize;
    if let Some((source, target)) = from.pointer(span.range()).zip(to.pointer(offset..offset + len))
    {
        // SAFETY: both ranges are inside their mappings, and lent to the adapters as said above.
        unsafe { ptr::copy(source.as_ptr(), target.as_ptr(), len) }
    }
}
