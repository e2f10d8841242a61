//! Memory that an adapter reads and writes while the program runs.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Error, Result};

/// A page-aligned, zeroed mapping for one queue pair's buffers.
///
/// It lends no reference to its bytes, because the adapter may be using any of them.
/// Whoever knows which bytes are idle derives slices from [`Region::pointer`].
#[derive(Debug)]
pub struct Region {
    base: NonNull<u8>,
    size: usize,
}

// SAFETY: the mapping belongs to no thread, and the region itself never touches its bytes.
unsafe impl Send for Region {}
// SAFETY: a shared region gives out only raw pointers.
unsafe impl Sync for Region {}

impl Region {
    /// Maps `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: with no address given, the new mapping overlaps nothing.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) }
            .map_err(|cause| Error::system("map the rings", cause))?;
        // A copy-on-write after a fork would move us off the pages that the adapter has pinned.
        // SAFETY: the range is the mapping just made, and the advice changes no byte of it.
        let _ = unsafe { mm::madvise(base, size, Advice::LinuxDontFork) };
        let base = NonNull::new(base.cast())
            .ok_or_else(|| Error::system("map the rings", rustix::io::Errno::NOMEM))?;
        Ok(Self { base, size })
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The address of the first byte of `range`, if all of the range lies inside.
    #[inline]
    pub fn pointer(&self, range: Range<usize>) -> Option<NonNull<u8>> {
        // SAFETY: the offset is within the mapping, or just past its end.
        (range.start <= range.end && range.end <= self.size)
            .then(|| unsafe { self.base.add(range.start) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping from `new`; every user of its bytes holds the region.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.size) };
    }
}
