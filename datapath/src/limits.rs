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

/// The room in which a frame may wait. Guests have their own, and so cannot crowd the host out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pool {
    pub priority: Priority,
    pub is_for_guests: bool,
}

impl Pool {
    pub const COUNT: usize = 6;

    pub fn index(self) -> usize {
        2 * self.priority as usize + usize::from(self.is_for_guests)
    }
}

pub(crate) const PEERS: usize = 32_768;
/// How many of a peer's latest claims are kept, for listing and diagnosis.
pub(crate) const PEER_ADDRESSES: usize = 4;
/// The most path queries at once. Essential frames may take the number to twice this.
pub(crate) const PATH_QUERIES: usize = 1024;
pub(crate) const GROUPS_SENT_TO: usize = 4096;
pub(crate) const GROUPS_SENT_TO_BY_GUESTS: usize = GROUPS_SENT_TO - 256;
pub(crate) const ESSENTIAL_GROUPS_SENT_TO: usize = 1024;
pub(crate) const GUESTS: usize = 8192;
/// The guests that have yet to answer a request of ours.
pub(crate) const STRANGERS: usize = 4096;
/// The guests' QPs that are being made at once. The rest wait, so that a stranger can be overtaken.
pub(crate) const GUEST_QP_REQUESTS: usize = 16;
pub(crate) const STATION_ADDRESSES: usize = 8192;
pub(crate) const LOCAL_ADDRESSES: usize = 4 * STATION_ADDRESSES;
pub(crate) const GUEST_GROUPS: usize = 4096;
/// A guest that has answered gets this many groups from a reserve, if others have filled the table.
pub(crate) const FEW_GROUPS: usize = 32;
/// The pairs of a group and a guest that listens to it.
pub(crate) const GUEST_MEMBERSHIPS: usize = 65_536;
pub(crate) const GATEWAYS: usize = 64;
pub(crate) const SAMPLED_SUBNETS: usize = 64;

pub(crate) const WAITING_PER_DESTINATION: usize = 64;
/// This is larger than the limit for a peer, because multicast is never retransmitted, and a join
/// takes longer than a path query.
pub(crate) const WAITING_PER_GROUP: usize = 1024;
pub(crate) const WAITING_ESSENTIALS_PER_DESTINATION: usize = WAITING_PER_DESTINATION + 1024;
/// This limit and the next apply to each pool separately.
pub(crate) const WAITING_FRAMES: usize = 4096;
pub(crate) const WAITING_BYTES: usize = 4 * 1024 * 1024;
pub(crate) const WAITING_DAD_PROBES: usize = 1024;
pub(crate) const WAITING_PORT_CLAIMS: usize = 256;
pub(crate) const WAITING_REQUESTS: usize = 256;
pub(crate) const WAITING_COPIES: usize = 2 * GUESTS;

/// How many different addresses a second we look for, of guests that have gone and again of peers.
pub(crate) const SEARCHES_PER_SECOND: usize = 256;

pub(crate) const PROBES: usize = 64;
pub(crate) const PROBE_ANSWERS: usize = 16;

/// This is enough for every guest, and for thousands of the host's own addresses.
pub(crate) const ANNOUNCEMENTS: usize = LOCAL_ADDRESSES + STATION_ADDRESSES;
