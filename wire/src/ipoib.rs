//! What RFC 4391 adds to InfiniBand: a header, a link-layer address and the MGIDs of IP groups.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Gid, Guid, Mgid, PKey, ParseError, Qpn};

/// The size of the header before every IPoIB payload (RFC 4391, 6).
pub const HEADER_LEN: usize = 4;

/// The header for a payload of the given EtherType.
pub const fn header(ether_type: u16) -> [u8; HEADER_LEN] {
    let [high, low] = ether_type.to_be_bytes();
    [high, low, 0, 0]
}

/// Splits a datagram into its EtherType and its payload.
pub fn split_header(datagram: &[u8]) -> Result<(u16, &[u8]), ParseError> {
    match datagram {
        [high, low, _, _, payload @ ..] => Ok((u16::from_be_bytes([*high, *low]), payload)),
        _ => Err(ParseError::Truncated),
    }
}

/// The lower half of a port's IPv6 addresses, as Linux forms it: the GUID with its
/// universal bit set (RFC 4391, 8).
pub const fn interface_id(guid: Guid) -> u64 {
    guid.0 | 0x02 << 56
}

/// An IPoIB link-layer address (RFC 4391, 9.1.1), less the flags, which datagram mode ignores.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkAddr {
    /// The interface's queue pair.
    pub qpn: Qpn,
    /// The port that has it.
    pub gid: Gid,
}

impl LinkAddr {
    /// Its size on the wire.
    pub const LEN: usize = 20;

    /// Reads the address at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let [_flags, a, b, c, gid @ ..] = *crate::layout::<[u8; Self::LEN]>(bytes)?;
        Ok(Self { qpn: Qpn(u32::from_be_bytes([0, a, b, c])), gid: Gid(gid) })
    }

    /// The address as it is sent, with no flag set.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[1..4].copy_from_slice(&self.qpn.0.to_be_bytes()[1..]);
        bytes[4..].copy_from_slice(&self.gid.0);
        bytes
    }

    /// Whether one interface can have this address. QPs 0 and 1 belong to management.
    pub fn is_unicast(&self) -> bool {
        self.qpn > Qpn::GSI
            && self.qpn < Qpn::MULTICAST
            && self.gid.as_multicast().is_none()
            && self.gid.guid() != Guid(0)
    }
}

impl fmt::Display for LinkAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} QP {}", self.gid, self.qpn)
    }
}

crate::debug_as_display!(LinkAddr);

const IPV4_SIGNATURE: u16 = 0x401b;
const IPV6_SIGNATURE: u16 = 0x601b;
const GROUP_ID_MASK: u128 = (1 << 80) - 1;

/// An IPoIB link, as far as its MGIDs show it: a partition and a scope (RFC 4391, 4).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Partition {
    pkey: PKey,
    scope: u8,
}

impl Partition {
    const LINK_LOCAL_SCOPE: u8 = 2;

    /// The link on `pkey`'s partition, with the default scope.
    pub const fn new(pkey: PKey) -> Self {
        Self::with_scope(pkey, Self::LINK_LOCAL_SCOPE)
    }

    /// The link on `pkey`'s partition whose broadcast group has the given scope.
    pub const fn with_scope(pkey: PKey, scope: u8) -> Self {
        Self { pkey: pkey.full(), scope: scope & 0x0f }
    }

    /// The link that `mgid` belongs to, if it is an IPoIB group.
    pub fn of(mgid: Mgid) -> Option<Self> {
        let [0xff, _, a, b, c, d, ..] = mgid.0 else { return None };
        matches!(u16::from_be_bytes([a, b]), IPV4_SIGNATURE | IPV6_SIGNATURE)
            .then(|| Self::with_scope(PKey(u16::from_be_bytes([c, d])), mgid.scope()))
    }

    /// The partition's key, with the membership bit.
    pub const fn pkey(self) -> PKey {
        self.pkey
    }

    /// The group that defines the link, and carries ARP and IPv4 broadcasts.
    pub const fn broadcast(self) -> Mgid {
        self.mgid(IPV4_SIGNATURE, 0xffff_ffff)
    }

    /// The MGID of an IP multicast group, or of 255.255.255.255.
    pub const fn group(self, group: IpAddr) -> Mgid {
        match group {
            IpAddr::V4(Ipv4Addr::BROADCAST) => self.broadcast(),
            IpAddr::V4(group) => self.mgid(IPV4_SIGNATURE, (group.to_bits() & 0x0fff_ffff) as u128),
            IpAddr::V6(group) => self.mgid(IPV6_SIGNATURE, group.to_bits() & GROUP_ID_MASK),
        }
    }

    const fn mgid(self, signature: u16, group_id: u128) -> Mgid {
        let prefix = 0xff10 | self.scope as u128;
        let head = prefix << 32 | (signature as u128) << 16 | self.pkey.0 as u128;
        Mgid((head << 80 | group_id).to_be_bytes())
    }
}

/// The group of every IPv6 node on the link (RFC 4291, 2.7.1).
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The group that neighbour solicitations for `address` are sent to (RFC 4291, 2.7.1).
pub const fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff)
}
