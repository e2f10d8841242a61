//! The sum in AVX2.
//!
//! Vector adds have no carry. So each 64-bit lane keeps a wrapping sum of its words and an exact
//! sum of their upper halves, and the exact sum of the lower halves follows from those two. That
//! is three instructions a vector, and exact for any input under 16 GiB.
//!
//! There is no SSE2 version: it gains little over 64-bit adds, and under QEMU's emulation it takes
//! four times as long as they do.

#![allow(unsafe_code)]

use std::arch::x86_64::{__m256i, _mm256_add_epi64, _mm256_setzero_si256, _mm256_srli_epi64};

use zerocopy::transmute;

use super::{Sum, portable};

/// Sums `bytes`, if this CPU has AVX2.
#[inline]
pub fn sum(bytes: &[u8]) -> Option<Sum> {
    // SAFETY: `vector_sum` needs only AVX2, which is detected just before the call.
    is_x86_feature_detected!("avx2").then(|| unsafe { vector_sum(bytes) })
}

#[target_feature(enable = "avx2")]
fn vector_sum(bytes: &[u8]) -> Sum {
    let zero = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let step = |(whole, upper), bytes: &[u8; 32]| {
        let vector: __m256i = transmute!(*bytes);
        (_mm256_add_epi64(whole, vector), _mm256_add_epi64(upper, _mm256_srli_epi64::<32>(vector)))
    };
    let (vectors, tail) = bytes.as_chunks::<32>();
    let (blocks, odd) = vectors.as_chunks::<4>();
    let mut left = odd.iter().fold(zero, step);
    let mut right = zero;
    for [a, b, c, d] in blocks {
        left = step(step(left, a), c);
        right = step(step(right, b), d);
    }
    let total = |left, right| {
        let lanes: [u64; 4] = transmute!(_mm256_add_epi64(left, right));
        lanes.into_iter().fold(0, u64::wrapping_add)
    };
    let whole = total(left.0, right.0);
    let upper = total(left.1, right.1);
    Sum(whole.wrapping_sub(upper << 32)) + Sum(upper) + portable(tail)
}
