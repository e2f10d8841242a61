//! A UD queue pair whose types keep the rules of verbs, and that several threads can share.
//!
//! | Part | Owner | Does |
//! |---|---|---|
//! | [`QpControl`] | One thread that may sleep | Changes the state, attaches, and makes address handles |
//! | [`GuestQps`] | The same thread, through its control | Makes, repairs and destroys QPs that only receive |
//! | [`SendRing`] | Each worker has one | Lends registered bytes, and posts them as one chain |
//! | [`ReceiveRing`] | Each worker has one | Polls the CQ, and lends the datagrams of its flows |
//!
//! The rings meet in one send queue and one receive queue, each behind a lock that is held only
//! to post or to poll. [`QueuePair::new`] makes all the parts. Guests' QPs use the same CQ, but
//! have the buffers of a shared receive queue (SRQ), so that they cannot take the QP's own.
//!
//! The program sees a buffer only while the adapter cannot, and an address handle is destroyed
//! only after the sends that use it. The rings do not allocate.

#![allow(unsafe_code)]

mod address;
mod buffers;
mod control;
mod guests;
mod options;
mod pair;
mod receive_queue;
mod receive_ring;
mod send_queue;
mod send_ring;

mod loopback;
mod status;
mod sync;
#[cfg(test)]
mod tests;

pub use address::Address;
pub use control::{Keys, QpControl};
pub use guests::GuestQps;
pub use options::{QueueOptions, RingSizes};
pub use pair::{QueuePair, Rings};
pub use receive_queue::Polled;
pub use receive_ring::{ReceiveRing, Received};
pub use send_ring::{SendRing, SendSpace};
pub use status::WorkerSet;
