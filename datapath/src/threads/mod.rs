//! The threads of one interface.
//!
//! | Thread | Does | May sleep in |
//! |---|---|---|
//! | Each worker (`packets`) | Reads its queues of the TAP, posts, polls, and writes to the TAP | `epoll_wait` |
//! | The first worker, besides | Handles commands, and waits for the CQ and the timer | |
//! | QP control (`qp-control`) | Attaches, detaches, modifies the QP, and makes and destroys address handles | Any verb |
//! | The drop mirror (`drop-mirror`) | Has the kernel count the packets that were lost | Its pause, and until the next loss |
//!
//! The workers share one forwarder. Its lock is held to decide about a packet, and not while a
//! super-packet is segmented or anything is posted, polled or coalesced.

mod checksum_proof;
mod dispatcher;
mod doorbell;
mod drop_mirror;
mod duty_cycle;
mod handle;
mod heartbeat;
mod jobs;
mod lanes;
mod observers;
mod options;
mod policy;
mod prefetch;
mod qp_control;
mod receive;
mod scheduling;
mod shared;
mod sleep;
mod transmit;
mod worker;

pub use checksum_proof::prove_checksums;
pub use handle::{PacketThread, SpawnError};
pub use options::PacketOptions;
