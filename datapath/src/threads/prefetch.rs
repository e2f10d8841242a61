//! Asks the processor for a datagram before it is read.
//!
//! The adapter's writes leave a datagram outside this core's caches, and the processor's own
//! prefetcher stops at the end of each page, which is about one receive buffer.

#![allow(unsafe_code)]

/// How many datagrams ahead of the current one to prefetch.
pub const AHEAD: usize = 2;

/// Starts to load `bytes` into the second-level cache.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn prefetch(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

    const CACHE_LINE: usize = 64;
    for line in bytes.chunks(CACHE_LINE) {
        // SAFETY: a prefetch cannot fault, and needs only SSE, which every x86-64 has.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
}

/// Stable Rust has the instruction for x86 alone.
#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch(_: &[u8]) {}
