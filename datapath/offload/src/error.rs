//! The one way in which a packet can be wrong.

/// A packet is cut off, or is not what its virtio-net header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the packet does not match its virtio-net header")]
pub struct Malformed;
