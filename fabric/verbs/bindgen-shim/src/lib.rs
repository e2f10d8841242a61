//! rdma-sys asks for bindgen 0.59, which panics under libclang 16 and later.

pub use current::*;
