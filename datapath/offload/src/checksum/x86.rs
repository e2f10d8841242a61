//! The sum in SSE2 and AVX2.
//!
//! Vector adds have no carry. So each 64-bit lane keeps a wrapping sum of its words and an exact
//! sum of their upper halves, and the exact sum of the lower halves follows from those two. That
//! is three instructions a vector, and exact for any input under 32 GiB.

#![allow(unsafe_code)]

use std::arch::x86_64::{
    __m128i, __m256i, _mm_add_epi64, _mm_srli_epi64, _mm256_add_epi64, _mm256_srli_epi64,
};

use zerocopy::transmute;

use super::{Sum, portable};

macro_rules! vector_sum {
    ($name:ident, $feature:tt, $vector:ty, $add:ident, $shift:ident) => {
        #[inline]
        pub(super) fn $name(bytes: &[u8]) -> Option<Sum> {
            const WIDTH: usize = size_of::<$vector>();

            #[target_feature(enable = $feature)]
            fn sum(bytes: &[u8]) -> Sum {
                let zero: $vector = transmute!([0_u8; WIDTH]);
                let step = |(whole, upper), bytes: &[u8; WIDTH]| {
                    let vector: $vector = transmute!(*bytes);
                    ($add(whole, vector), $add(upper, $shift::<32>(vector)))
                };
                let (vectors, tail) = bytes.as_chunks::<WIDTH>();
                let (blocks, odd) = vectors.as_chunks::<4>();
                let (mut left, mut right) = (odd.iter().fold((zero, zero), step), (zero, zero));
                for [a, b, c, d] in blocks {
                    left = step(step(left, a), c);
                    right = step(step(right, b), d);
                }
                let total = |left, right| {
                    let lanes: [u64; WIDTH / 8] = transmute!($add(left, right));
                    lanes.into_iter().fold(0, u64::wrapping_add)
                };
                let (whole, upper) = (total(left.0, right.0), total(left.1, right.1));
                Sum(whole.wrapping_sub(upper << 32)) + Sum(upper) + portable(tail)
            }

            // SAFETY: `sum` needs only the feature that was detected just before the call.
            is_x86_feature_detected!($feature).then(|| unsafe { sum(bytes) })
        }
    };
}

vector_sum!(sse2, "sse2", __m128i, _mm_add_epi64, _mm_srli_epi64);
vector_sum!(avx2, "avx2", __m256i, _mm256_add_epi64, _mm256_srli_epi64);
