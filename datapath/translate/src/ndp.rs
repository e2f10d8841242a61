//! Neighbour discovery (RFC 4861), whose address options differ on IPoIB (RFC 4391, 9.3).

use std::net::Ipv6Addr;

use wire::Mac;
use wire::ipoib::ALL_NODES;

use crate::ip::{IpFields, V6};
use crate::numbers::protocol;
use crate::{Hardware, Malformed, Origin, checksum, field, require, to_u8};

/// No router has forwarded a packet that still has this hop limit.
const HOP_LIMIT: u8 = 255;
/// Leaves the 16-bit payload length room for the larger address option.
const MAX_MESSAGE_LEN: usize = u16::MAX as usize - 16;
const TARGET: usize = 8;

const FLAG_ROUTER: u8 = 0x80;
const FLAG_OVERRIDE: u8 = 0x20;

const OPTION_UNIT: usize = 8;
const OPTION_SOURCE: u8 = 1;
const OPTION_TARGET: u8 = 2;
const OPTION_MTU: u8 = 5;

/// The five messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Asks routers to advertise. Its address option is the sender's.
    RouterSolicitation = 133,
    /// Describes a router and the link. Its address option is the sender's.
    RouterAdvertisement = 134,
    /// Asks who has the target. Its address option is the sender's.
    NeighbourSolicitation = 135,
    /// Says who has the target. Its address option is the target's.
    NeighbourAdvertisement = 136,
    /// Names a better first hop. Its address option is that third party's.
    Redirect = 137,
}

impl Kind {
    fn from_type(icmp_type: u8) -> Result<Self, Malformed> {
        match icmp_type {
            133 => Ok(Self::RouterSolicitation),
            134 => Ok(Self::RouterAdvertisement),
            135 => Ok(Self::NeighbourSolicitation),
            136 => Ok(Self::NeighbourAdvertisement),
            137 => Ok(Self::Redirect),
            _ => Err(Malformed::Invalid),
        }
    }

    fn fixed_len(self) -> usize {
        match self {
            Self::RouterSolicitation => 8,
            Self::RouterAdvertisement => 16,
            Self::NeighbourSolicitation | Self::NeighbourAdvertisement => 24,
            Self::Redirect => 40,
        }
    }

    fn address_option(self) -> u8 {
        match self {
            Self::NeighbourAdvertisement | Self::Redirect => OPTION_TARGET,
            _ => OPTION_SOURCE,
        }
    }
}

/// A valid message from a link whose addresses are `H`.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a, H> {
    /// Which message it is.
    pub kind: Kind,
    /// The IPv6 source.
    pub source: Ipv6Addr,
    /// The IPv6 destination.
    pub destination: Ipv6Addr,
    /// The address that it is about. Router solicitations and advertisements have none.
    pub target: Option<Ipv6Addr>,
    /// What its link-layer address option holds. [`Kind`] says whose address that is.
    pub address: Option<H>,
    header: &'a [u8],
    fixed: &'a [u8],
    options: Options<'a>,
}

impl<'a, H: Hardware> Message<'a, H> {
    /// Reads a message, and checks its checksum, hop limit, code and options.
    ///
    /// On IPoIB, `origin` tells a correct address option from dnsmasq's, which is padded at the
    /// wrong end. Without it the bytes alone decide. Ethernet ignores it.
    pub fn parse(packet: &'a [u8], origin: Option<Origin>) -> Result<Self, Malformed> {
        let V6 { source, destination, next_header, hop_limit, header, payload } =
            V6::parse(packet)?;
        let [icmp_type, code] = field(payload, 0)?;
        let is_local = next_header == protocol::ICMPV6 && hop_limit == HOP_LIMIT;
        require(is_local && code == 0 && payload.len() <= MAX_MESSAGE_LEN, Malformed::Invalid)?;
        let kind = Kind::from_type(icmp_type)?;
        let (fixed, options) =
            payload.split_at_checked(kind.fixed_len()).ok_or(Malformed::Truncated)?;
        checksum::verify(checksum::icmpv6(source, destination, payload))?;

        let options = Options::parse(options)?;
        let address = options.address(kind.address_option(), origin)?;
        let target = field(fixed, TARGET).ok().map(Ipv6Addr::from);
        // RFC 4861, 6.1.1 and 7.1: neither "nobody" nor a group has a link-layer address.
        require(!source.is_multicast(), Malformed::Invalid)?;
        require(!source.is_unspecified() || address.is_none(), Malformed::Invalid)?;
        require(!target.is_some_and(|target| target.is_multicast()), Malformed::Invalid)?;
        Ok(Self { kind, source, destination, target, address, header, fixed, options })
    }

    /// Whether it checks that nobody else has the target address (RFC 4862, 5.4).
    pub fn is_dad_probe(&self) -> bool {
        self.kind == Kind::NeighbourSolicitation && self.source.is_unspecified()
    }

    /// Whether it says that its sender is a router, which [`advertisement`] must then repeat.
    pub fn is_from_router(&self) -> bool {
        match self.kind {
            Kind::RouterAdvertisement | Kind::Redirect => true,
            Kind::NeighbourAdvertisement => self.fixed[4] & FLAG_ROUTER != 0,
            Kind::RouterSolicitation | Kind::NeighbourSolicitation => false,
        }
    }

    /// Appends the packet for a link whose addresses are `Other`.
    ///
    /// `address` replaces the address option, and `None` drops it; a message without one gains
    /// none. A router's MTU option is clamped to `link_mtu`. Other options pass through.
    pub fn rewrite<Other: Hardware>(
        &self,
        mut address: Option<Other>,
        link_mtu: usize,
        out: &mut Vec<u8>,
    ) {
        let start = out.len();
        out.extend(self.header);
        out.extend(self.fixed);
        for option in self.options {
            match *option {
                // Receivers ignore a repeated or misplaced one, so it is not worth translating.
                [code @ (OPTION_SOURCE | OPTION_TARGET), ..] => {
                    if let Some(address) = address.take_if(|_| code == self.kind.address_option()) {
                        write_address_option(code, address, out);
                    }
                }
                [OPTION_MTU, _, _, _, a, b, c, d] if self.kind == Kind::RouterAdvertisement => {
                    let limit = u32::try_from(link_mtu).unwrap_or(u32::MAX);
                    out.extend(&option[..4]);
                    out.extend(u32::from_be_bytes([a, b, c, d]).min(limit).to_be_bytes());
                }
                _ => out.extend(option),
            }
        }
        ip_fields(self.source, self.destination).finish(&mut out[start..]);
    }
}

/// Appends an Ethernet-form solicitation for `target`, and returns the group that it is for.
///
/// From the unspecified address it is a DAD probe, which carries no MAC.
pub fn solicitation(source: Ipv6Addr, target: Ipv6Addr, mac: Mac, out: &mut Vec<u8>) -> Ipv6Addr {
    let group = wire::ipoib::solicited_node(target);
    write_solicitation(ip_fields(source, group), target, mac, out);
    group
}

/// Appends an Ethernet-form solicitation that is addressed to `target` itself, as for checking on
/// a known neighbour (RFC 4861, 7.3.3).
pub fn unicast_solicitation(source: Ipv6Addr, target: Ipv6Addr, mac: Mac, out: &mut Vec<u8>) {
    write_solicitation(ip_fields(source, target), target, mac, out);
}

fn write_solicitation(
    ip_fields: IpFields<Ipv6Addr>,
    target: Ipv6Addr,
    mac: Mac,
    out: &mut Vec<u8>,
) {
    let option = mac_option(OPTION_SOURCE, mac);
    let option: &[u8] = if ip_fields.source.is_unspecified() { &[] } else { &option };
    let fixed = [Kind::NeighbourSolicitation as u8, 0, 0, 0, 0, 0, 0, 0];
    ip_fields.write(&[&fixed, &target.octets(), option], out);
}

/// Appends an Ethernet-form unsolicited advertisement that overrides what neighbours know of
/// `address` (RFC 4861, 7.2.6), and returns the group that it is for.
pub fn advertisement(address: Ipv6Addr, mac: Mac, is_router: bool, out: &mut Vec<u8>) -> Ipv6Addr {
    let flags = if is_router { FLAG_OVERRIDE | FLAG_ROUTER } else { FLAG_OVERRIDE };
    let fixed = [Kind::NeighbourAdvertisement as u8, 0, 0, 0, flags, 0, 0, 0];
    let option = mac_option(OPTION_TARGET, mac);
    ip_fields(address, ALL_NODES).write(&[&fixed, &address.octets(), &option], out);
    ALL_NODES
}

fn ip_fields(source: Ipv6Addr, destination: Ipv6Addr) -> IpFields<Ipv6Addr> {
    IpFields { source, destination, hop_limit: HOP_LIMIT, options: &[] }
}

fn mac_option(code: u8, Mac([a, b, c, d, e, f]): Mac) -> [u8; OPTION_UNIT] {
    [code, 1, a, b, c, d, e, f]
}

fn address_option_len<H: Hardware>() -> usize {
    2 + H::OPTION_PADDING + H::LEN
}

fn write_address_option<H: Hardware>(code: u8, address: H, out: &mut Vec<u8>) {
    out.extend([code, to_u8(address_option_len::<H>() / OPTION_UNIT)]);
    out.resize(out.len() + H::OPTION_PADDING, 0);
    address.write(out);
}

/// Yields whole options, with their type and length.
#[derive(Clone, Copy, Debug)]
struct Options<'a>(&'a [u8]);

impl<'a> Options<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = Self(bytes);
        rest.by_ref().for_each(drop);
        match rest.0 {
            [] => Ok(Self(bytes)),
            [_, 0, ..] => Err(Malformed::Invalid),
            _ => Err(Malformed::Truncated),
        }
    }

    fn address<H: Hardware>(
        mut self,
        code: u8,
        origin: Option<Origin>,
    ) -> Result<Option<H>, Malformed> {
        let Some(option) = self.find(|option| option[0] == code) else { return Ok(None) };
        require(option.len() == address_option_len::<H>(), Malformed::Invalid)?;
        H::read_option(&option[2..], origin).map(Some)
    }
}

impl<'a> Iterator for Options<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let &[_, units @ 1..=u8::MAX, ..] = self.0 else { return None };
        self.0.split_off(..usize::from(units) * OPTION_UNIT)
    }
}
