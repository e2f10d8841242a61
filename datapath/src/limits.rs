//! The bound of every ring, table and queue. `docs/limits.md` lists them for operators.

use fabric::RingSizes;
use fabric::raw::QueueSizes;

/// The most segments in a super-packet from the TAP; give it to the kernel as `gso_max_segs`.
pub const MAX_SEGMENTS: usize = 128;

/// The largest super-packet with its headers. The TAP cuts a longer one off in silence.
pub(crate) const FRAME_BYTES: usize = 65 * 1024;
/// The space after a frame for its segments' headers.
pub(crate) const SEGMENT_HEADER_BYTES: usize = MAX_SEGMENTS * 192;

/// The rings that the packet thread needs of its queue pair.
pub const RING_SIZES: RingSizes = RingSizes {
    queues: QueueSizes { send: 512, receive: 1024 },
    poll_batch: 128,
    send_bytes: 1024 * 1024,
    space_bytes: FRAME_BYTES + SEGMENT_HEADER_BYTES,
    space_datagrams: MAX_SEGMENTS,
};

/// Each priority has its own limits in every table and queue, so that other traffic cannot crowd
/// out ARP and neighbour discovery, which are essential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// A program can send to any number of groups at once, which must not crowd out unicast.
    Multicast,
    Ordinary,
    Essential,
}

pub(crate) const PEERS: usize = 32_768;
/// How many of a peer's latest claims are kept, for listing and diagnosis.
pub(crate) const PEER_ADDRESSES: usize = 4;
/// The most path queries at once. Essential frames may take the number to twice this.
pub(crate) const PATH_QUERIES: usize = 1024;
pub(crate) const GROUPS_SENT_TO: usize = 4096;
pub(crate) const ESSENTIAL_GROUPS_SENT_TO: usize = 1024;
pub(crate) const GUEST_ADDRESSES: usize = 8192;
pub(crate) const GUEST_GROUPS: usize = 4096;
pub(crate) const SAMPLED_SUBNETS: usize = 64;

pub(crate) const WAITING_PER_DESTINATION: usize = 64;
/// This is larger than the limit for a peer, because multicast is never retransmitted, and a join
/// takes longer than a path query.
pub(crate) const WAITING_PER_GROUP: usize = 1024;
pub(crate) const WAITING_ESSENTIALS_PER_DESTINATION: usize = WAITING_PER_DESTINATION + 1024;
/// This limit and the next apply to each priority separately.
pub(crate) const WAITING_FRAMES: usize = 4096;
pub(crate) const WAITING_BYTES: usize = 4 * 1024 * 1024;
pub(crate) const WAITING_DAD_PROBES: usize = 1024;
pub(crate) const WAITING_PORT_CLAIMS: usize = 256;

/// How many different addresses a second we look for, among guests and again among peers.
pub(crate) const SEARCHES_PER_SECOND: usize = 256;

pub(crate) const PROBES: usize = 64;
pub(crate) const PROBE_ANSWERS: usize = 16;

/// This is enough for every guest, and for thousands of the host's own addresses.
pub(crate) const ANNOUNCEMENTS: usize = 4 * GUEST_ADDRESSES;
