//! Packets on the cable.

use fabric::memory::Region;
use fabric::raw::SendRequest;
use wire::{Gid, GlobalRoute, Lid, PKey, QKey, Qpn};

/// Datagrams that share their headers, and so are routed and checked once.
#[derive(Clone, Copy)]
pub(crate) struct Burst<'a> {
    pub slid: Lid,
    pub sgid: Gid,
    pub source_qpn: Qpn,
    pub dlid: Lid,
    pub route: Option<GlobalRoute>,
    pub qpn: Qpn,
    pub pkey: PKey,
    pub qkey: QKey,
    pub memory: &'a Region,
    pub sends: &'a [SendRequest],
}

pub(crate) fn datagram_len(send: &SendRequest) -> usize {
    send.parts.iter().map(|part| part.len as usize).sum()
}

/// Whether a packet with one key may enter a port with the other.
pub(crate) fn pkeys_match(one: PKey, other: PKey) -> bool {
    one.same_partition(other) && (one.is_full() || other.is_full())
}
