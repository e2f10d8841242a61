//! The Internet checksum (RFC 1071).
//!
//! The sum does not depend on byte order or word size, so it is taken over wide words as they lie
//! in memory, and folded and swapped once at the end.

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::ops::{Add, Sub};

/// Below this length, setting up and reducing vectors costs more than it saves.
const VECTOR_THRESHOLD: usize = 128;

/// A one's complement sum. Sums of pieces add up if each piece starts at an even offset.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    /// Sums `bytes` in the fastest way that this CPU has.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        if bytes.len() < VECTOR_THRESHOLD {
            return portable(bytes);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(sum) = avx2::sum(bytes) {
            return sum;
        }
        portable(bytes)
    }

    /// The sum of one 16-bit field with this value.
    #[inline]
    pub(crate) fn word(value: u16) -> Self {
        Self(value.to_be().into())
    }

    /// The sum in 16 bits, in host order.
    #[inline]
    pub(crate) fn fold(self) -> u16 {
        // Adding a value to its own rotation leaves the end-around sum in the upper half.
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        u16::from_be((half.wrapping_add(half.rotate_left(16)) >> 16) as u16)
    }

    /// The value for a checksum field, in host order; 0 if the bytes included a correct one.
    #[inline]
    pub fn checksum(self) -> u16 {
        !self.fold()
    }

    /// The value for UDP's checksum field, in which 0 would mean "none" (RFC 768).
    #[inline]
    pub fn udp_checksum(self) -> u16 {
        match self.checksum() {
            0 => 0xffff,
            checksum => checksum,
        }
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let (sum, carry) = self.0.overflowing_add(other.0);
        Self(sum + u64::from(carry))
    }
}

impl Sub for Sum {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.add(Self(!other.0))
    }
}

/// Sums bytes, or gives `None` if this CPU lacks the instructions.
pub type Implementation = fn(&[u8]) -> Option<Sum>;

/// What [`Sum::of`] chooses from, by name, for tests and benchmarks.
pub const IMPLEMENTATIONS: &[(&str, Implementation)] = &[
    ("portable", |bytes| Some(portable(bytes))),
    #[cfg(target_arch = "x86_64")]
    ("avx2", avx2::sum),
];

#[inline]
fn portable(bytes: &[u8]) -> Sum {
    let widen = |word: &[u8; 8]| u128::from(u64::from_ne_bytes(*word));
    let (words, tail) = bytes.as_chunks::<8>();
    let (pairs, odd) = words.as_chunks::<2>();
    // Two chains of carries run side by side.
    let mut left = odd.first().map_or(0, widen);
    let mut right = u128::from(short(tail));
    for [first, second] in pairs {
        left += widen(first);
        right += widen(second);
    }
    let total = left + right;
    let [one, other]: [u64; 2] = zerocopy::transmute!(total);
    Sum(one) + Sum(other)
}

/// Sums fewer than 8 bytes.
#[inline]
fn short(mut bytes: &[u8]) -> u64 {
    let mut sum = 0;
    if let Some((word, rest)) = bytes.split_first_chunk() {
        sum += u64::from(u32::from_ne_bytes(*word));
        bytes = rest;
    }
    if let Some((word, rest)) = bytes.split_first_chunk() {
        sum += u64::from(u16::from_ne_bytes(*word));
        bytes = rest;
    }
    if let [last] = bytes {
        sum += u64::from(u16::from_ne_bytes([*last, 0]));
    }
    sum
}
