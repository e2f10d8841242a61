//! ARP for IPv4 (RFC 826), with Ethernet or IPoIB addresses (RFC 4391, 9.2).

use std::net::Ipv4Addr;

use wire::Mac;

use crate::{Hardware, Malformed, ethernet, field, require, to_u8, word};

const OPERATION: usize = 6;
const SENDER: usize = 8;
const IP_LEN: usize = 4;
const REVERSE_REQUEST: [u8; 2] = [0, 3];

/// What an ARP packet does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Asks who has the target IP address.
    Request = 1,
    /// Says that the sender has the sender IP address.
    Reply = 2,
}

/// An ARP packet whose link-layer addresses are `H`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp<H> {
    /// Request or reply.
    pub operation: Operation,
    /// The sender's link-layer address.
    pub sender: H,
    /// The sender's IP address; unspecified in a probe.
    pub sender_ip: Ipv4Addr,
    /// `None` is zero on the wire. Parsing a request always gives it: there the field means nothing.
    pub target: Option<H>,
    /// The address that is asked about, or the asker's.
    pub target_ip: Ipv4Addr,
}

impl<H: Hardware> Arp<H> {
    /// The hardware and protocol types, and their lengths.
    fn format() -> [u8; OPERATION] {
        let [high, low] = ethernet::IPV4.to_be_bytes();
        [0, H::TYPE, high, low, to_u8(H::LEN), to_u8(IP_LEN)]
    }

    /// Reads a request or a reply. One for another kind of link is invalid.
    pub fn parse(packet: &[u8]) -> Result<Self, Malformed> {
        require(field(packet, 0)? == Self::format(), Malformed::Invalid)?;
        let operation = match word(packet, OPERATION)? {
            1 => Operation::Request,
            2 => Operation::Reply,
            _ => return Err(Malformed::Invalid),
        };
        let party = |offset| -> Result<(H, Ipv4Addr), Malformed> {
            Ok((H::read(packet, offset)?, field(packet, offset + H::LEN)?.into()))
        };
        let (sender, sender_ip) = party(SENDER)?;
        let (target, target_ip) = party(SENDER + H::LEN + IP_LEN)?;
        let target = (operation == Operation::Reply && target != H::default()).then_some(target);
        Ok(Self { operation, sender, sender_ip, target, target_ip })
    }

    /// Appends the packet.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(Self::format());
        out.extend([0, self.operation as u8]);
        self.sender.write(out);
        out.extend(self.sender_ip.octets());
        self.target.unwrap_or_default().write(out);
        out.extend(self.target_ip.octets());
    }

    /// Whether it announces the sender's own address. Linux heeds the reply form only if `target`
    /// equals `sender`, so translate the two alike.
    pub fn is_gratuitous(&self) -> bool {
        self.sender_ip == self.target_ip && !self.sender_ip.is_unspecified()
    }

    /// Whether it checks for a conflict (RFC 5227), and so binds no IP address to its sender.
    pub fn is_probe(&self) -> bool {
        self.operation == Operation::Request && self.sender_ip.is_unspecified()
    }
}

/// Appends the reverse ARP request (RFC 903) by which a machine that has migrated shows its MAC.
///
/// It keeps Ethernet's form on the fabric, since only the MAC tells the old host who has left.
pub fn write_reverse_request(mac: Mac, out: &mut Vec<u8>) {
    out.extend(Arp::<Mac>::format());
    out.extend(REVERSE_REQUEST);
    out.extend([&mac.0[..], &[0; IP_LEN]].concat().repeat(2));
}

/// The sender of a reverse ARP request, if it has Ethernet's form.
pub fn reverse_requester(packet: &[u8]) -> Option<Mac> {
    let rest = packet.strip_prefix(&Arp::<Mac>::format())?.strip_prefix(&REVERSE_REQUEST)?;
    Mac::read(rest, 0).ok()
}
