//! A queue pair, as the fabric and the program share it.

mod burst;
mod egress;
mod queues;
mod receive;
mod shared;

pub(crate) use burst::{Burst, datagram_len, pkeys_match};
pub(crate) use egress::Egress;
pub(crate) use queues::PKEY_TABLE_LEN;
pub(crate) use shared::Qp;
pub use shared::QpStatus;
