//! Each mode's links, and the tests that suit them.

pub mod host;
pub mod lab;
pub mod pair;
