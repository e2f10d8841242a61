//! A queue pair, as the fabric and the program share it.

mod burst;
mod context;
mod cq;
mod egress;
mod queues;
mod receive;
mod shared;
mod srq;

pub(crate) use burst::{Burst, datagram_len, pkeys_match};
pub(crate) use context::{PKEY_TABLE_LEN, QpContext};
pub(crate) use cq::Cq;
pub(crate) use egress::Egress;
pub(crate) use shared::Qp;
pub use shared::QpStatus;
pub(crate) use srq::Srq;
pub use srq::{GuestQpStatus, SrqStatus};
