//! The MACs that stand for things on the fabric.
//!
//! Each is a kind in the first byte, locally administered, then 40 bits of a hash. Hosts keep
//! them in their configuration and caches across releases, so the hash must never change.

use std::net::Ipv6Addr;

use wire::{Guid, LinkAddr, Mac, PKey};

const OWN: u8 = 0xb2;
const PEER: u8 = 0xb6;
const DAEMON: u8 = 0xba;

/// The source of a frame whose sender we cannot name. No peer is given it.
pub const UNKNOWN_SENDER: Mac = Mac([PEER, 0, 0, 0, 0, 0]);

/// How many MACs a peer may have, in case earlier ones are taken.
const PEER_CANDIDATES: u64 = 4;

/// The interface's own MAC. It depends on the *configured* key, and so on nothing that a subnet
/// manager decides.
pub fn own(port: Guid, configured: Option<PKey>) -> Mac {
    hashed(OWN, port, configured.map_or(0, |pkey| pkey.full().0.into()))
}

/// Whether `mac` could be a result of [`own`], rather than an administrator's choice.
pub fn is_own_kind(mac: Mac) -> bool {
    mac.0[0] == OWN
}

/// Whether `mac` could stand for a peer.
pub fn is_peer_kind(mac: Mac) -> bool {
    mac.0[0] == PEER
}

/// The MAC that a peer has, unless another has taken it.
pub fn peer(address: LinkAddr) -> Mac {
    hashed(PEER, address.gid.guid(), address.qpn.0.into())
}

/// The MACs for a peer, best first. The subnet prefix has no part in them.
pub(crate) fn peer_candidates(peer: LinkAddr) -> impl Iterator<Item = Mac> + Clone {
    (0..PEER_CANDIDATES)
        .map(move |attempt| hashed(PEER, peer.gid.guid(), attempt << 32 | u64::from(peer.qpn.0)))
        .filter(|&mac| mac != UNKNOWN_SENDER)
}

/// The source of the frames that the daemon itself makes.
pub fn daemon(own: LinkAddr) -> Mac {
    hashed(DAEMON, own.gid.guid(), own.qpn.0.into())
}

/// The link-local address that Ethernet derives from `mac` (RFC 4291, appendix A).
pub fn link_local(mac: Mac) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.0;
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

fn hashed(kind: u8, guid: Guid, detail: u64) -> Mac {
    let [a, b, c, d, e, ..] = splitmix64(splitmix64(guid.0) ^ detail).to_be_bytes();
    Mac([kind, a, b, c, d, e])
}

fn splitmix64(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: Guid = Guid(0x0014_05a1_b2c3_0021);

    #[test]
    fn the_hash_is_splitmix64() {
        assert_eq!(splitmix64(1_234_567), 6_457_827_717_110_365_317);
    }

    /// A persistent interface and a DHCP reservation both outlive an upgrade.
    #[test]
    fn own_macs_never_change() {
        assert_eq!(own(PORT, None).to_string(), "b2:54:08:3d:98:78");
        assert_eq!(own(PORT, Some(PKey(0x8001))).to_string(), "b2:f9:18:72:8a:92");
    }

    #[test]
    fn the_membership_bit_has_no_part_in_the_mac() {
        assert_eq!(own(PORT, Some(PKey(1))), own(PORT, Some(PKey(0x8001))));
    }

    #[test]
    fn link_local_address_of_rfc_2464() {
        let mac = Mac([0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde]);
        assert_eq!(link_local(mac).to_string(), "fe80::3656:78ff:fe9a:bcde");
    }
}
