//! The threads of one interface.
//!
//! | Thread | Does | May sleep in |
//! |---|---|---|
//! | Each worker (`packets`) | Reads one queue of the TAP, posts, polls, and writes to the TAP | `epoll_wait` |
//! | The first worker, besides | Takes orders from the mailbox, and waits for the CQ and the timer | |
//! | QP control (`qp-control`) | Attaches, detaches, modifies the QP, and makes and destroys address handles | Any verb |
//!
//! The workers share one forwarder. Its lock is held to decide about a packet, and not while a
//! super-packet is segmented or anything is posted, polled or coalesced.

mod dispatcher;
mod doorbell;
mod duty_cycle;
mod handle;
mod heartbeat;
mod lanes;
mod mailbox;
mod observers;
mod options;
mod policy;
mod prefetch;
mod proof;
mod qp_control;
mod receive;
mod scheduling;
mod shared;
mod sleep;
mod transmit;
mod worker;

pub use handle::{PacketThread, SpawnError};
pub use options::PacketOptions;
