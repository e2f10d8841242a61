//! A DHCP message in its IP packet (RFC 2131, 2): read, changed in a few fields and written again.

use std::net::Ipv4Addr;
use std::ops::Range;

use wire::{LinkAddr, Mac};

use super::client_id::ClientId;
use crate::hardware::Hardware;
use crate::ip::{Kind, V4};
use crate::numbers::port::{DHCP_CLIENT, DHCP_SERVER};
use crate::{Malformed, checksum, field, require, to_u8, to_u16, word};

const UDP_HEADER_LEN: usize = 8;

const HTYPE: usize = 1;
const HLEN: usize = 2;
const XID: usize = 4;
const FLAGS: usize = 10;
const CIADDR: usize = 12;
const GIADDR: usize = 24;
const CHADDR: usize = 28;
const SNAME: Range<usize> = 44..108;
const FILE: Range<usize> = 108..236;
const COOKIE: Range<usize> = 236..240;
const OPTIONS: usize = COOKIE.end;

const MAGIC: [u8; 4] = [99, 130, 83, 99];
const FLAG_BROADCAST: u8 = 0x80;
/// Relays may drop anything shorter (RFC 1542, 2.1).
const MIN_LEN: usize = 300;
/// Leaves the 16-bit total length room for the largest IP header and client identifier.
const MAX_LEN: usize = 65_000;

const OPTION_PAD: u8 = 0;
const OPTION_OVERLOAD: u8 = 52;
const OPTION_CLIENT_ID: u8 = 61;
const OPTION_RELAY_AGENT: u8 = 82;
const OPTION_END: u8 = 255;

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Request,
    Reply,
}

/// The client's hardware address, with its type and length.
#[derive(Clone, Copy, Debug)]
pub struct Chaddr {
    htype: u8,
    hlen: u8,
    bytes: [u8; 16],
}

impl Chaddr {
    pub fn empty(htype: u8) -> Self {
        Self { htype, hlen: 0, bytes: [0; 16] }
    }

    pub fn of_mac(mac: Mac) -> Self {
        let mut bytes = [0; 16];
        bytes[..Mac::LEN].copy_from_slice(&mac.0);
        Self { htype: Mac::TYPE, hlen: to_u8(Mac::LEN), bytes }
    }

    pub fn mac(&self) -> Option<Mac> {
        let is_ethernet = self.htype == Mac::TYPE && usize::from(self.hlen) == Mac::LEN;
        Mac::read(&self.bytes, 0).ok().filter(|_| is_ethernet)
    }

    pub fn is_infiniband(&self) -> bool {
        self.htype == LinkAddr::TYPE
    }

    pub fn is_blank(&self) -> bool {
        self.address().iter().all(|&byte| byte == 0)
    }

    /// What a server knows a client by, if it sends no identifier.
    pub fn as_client_id(&self) -> Option<ClientId> {
        ClientId::new(&[&[self.htype], self.address()].concat()).filter(|_| !self.is_blank())
    }

    fn address(&self) -> &[u8] {
        self.bytes.get(..self.hlen.into()).unwrap_or(&self.bytes)
    }
}

/// The fixed fields that a reply copies from its request, and that translation changes.
#[derive(Clone, Copy, Debug)]
pub struct Fields {
    pub xid: u32,
    pub chaddr: Chaddr,
    pub broadcast: bool,
}

/// [`Message::write`] heeds changes to `destination`, `fields` and `client_id`.
pub struct Message<'a> {
    pub op: Op,
    /// Whether `ciaddr` is set, so that the client can answer ARP.
    pub has_address: bool,
    /// Whether `giaddr` is set, so that the client is on another link.
    pub is_relayed: bool,
    pub destination: Ipv4Addr,
    pub fields: Fields,
    pub client_id: Option<ClientId>,
    ip: V4<'a>,
    bootp: &'a [u8],
    /// Where each option lies in `bootp`, in the order of RFC 3396. Pads and ends are left out.
    options: Vec<Range<usize>>,
}

impl<'a> Message<'a> {
    /// Gives `None` for plain BOOTP, which has no identifier to put in place of `chaddr`.
    pub fn parse(packet: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let ip = V4::verified(packet, Kind::Dhcp)?;
        let datagram = ip.payload.get(..word(ip.payload, 4)?.into()).ok_or(Malformed::Truncated)?;
        if word(datagram, 6)? != 0 {
            checksum::verify(checksum::udp(ip.source, ip.destination, datagram))?;
        }
        let bootp = &datagram[UDP_HEADER_LEN..];
        if field(bootp, COOKIE.start)? != MAGIC {
            return Ok(None);
        }
        require(bootp.len() <= MAX_LEN, Malformed::Invalid)?;
        let op = match (datagram[1], bootp[0]) {
            (DHCP_CLIENT, 1) => Op::Request,
            (DHCP_SERVER, 2) => Op::Reply,
            _ => return Err(Malformed::Invalid),
        };
        let chaddr =
            Chaddr { htype: bootp[HTYPE], hlen: bootp[HLEN], bytes: field(bootp, CHADDR)? };
        let xid = u32::from_be_bytes(field(bootp, XID)?);
        let options = find_options(bootp)?;
        Ok(Some(Self {
            op,
            has_address: field(bootp, CIADDR)? != [0; 4],
            is_relayed: field(bootp, GIADDR)? != [0; 4],
            destination: ip.destination,
            fields: Fields { xid, chaddr, broadcast: bootp[FLAGS] & FLAG_BROADCAST != 0 },
            client_id: read_client_id(bootp, &options)?,
            ip,
            bootp,
            options,
        }))
    }

    /// Appends the whole IP packet.
    pub fn write(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(self.ip.header);
        out.extend(&self.ip.payload[..UDP_HEADER_LEN]);
        let bootp_start = out.len();
        out.extend(&self.bootp[..OPTIONS]);
        self.patch_fixed(&mut out[bootp_start..]);
        self.write_options(out);
        out.resize(out.len().max(bootp_start + MIN_LEN), OPTION_PAD);

        let (header, datagram) = out[start..].split_at_mut(self.ip.header.len());
        header[V4::DESTINATION..][..4].copy_from_slice(&self.destination.octets());
        let len = to_u16(datagram.len());
        datagram[4..6].copy_from_slice(&len.to_be_bytes());
        datagram[6..8].fill(0);
        let sum = checksum::udp(self.ip.source, self.destination, datagram);
        // Zero would mean that there is no checksum.
        datagram[6..8].copy_from_slice(if sum == [0, 0] { &[0xff, 0xff] } else { &sum });
        V4::finish(&mut out[start..]);
    }

    fn patch_fixed(&self, fixed: &mut [u8]) {
        let Fields { xid, chaddr, broadcast } = self.fields;
        fixed[HTYPE] = chaddr.htype;
        fixed[HLEN] = chaddr.hlen;
        fixed[XID..][..4].copy_from_slice(&xid.to_be_bytes());
        fixed[FLAGS] = fixed[FLAGS] & !FLAG_BROADCAST | if broadcast { FLAG_BROADCAST } else { 0 };
        fixed[CHADDR..SNAME.start].copy_from_slice(&chaddr.bytes);
        // An identifier that overflowed into `file` or `sname` moves to the options field.
        for option in &self.options {
            if option.start < OPTIONS && self.bootp[option.start] == OPTION_CLIENT_ID {
                fixed[option.clone()].fill(OPTION_PAD);
            }
        }
    }

    /// The identifier keeps its place. A new one goes last, but for a relay agent's option, which
    /// must stay last (RFC 3046, 2.1).
    fn write_options(&self, out: &mut Vec<u8>) {
        let in_field = self.options.iter().filter(|option| option.start >= OPTIONS);
        let options = in_field.map(|option| &self.bootp[option.clone()]);
        let mut client_id = self.client_id.as_ref().map(ClientId::as_bytes);
        for option in options.chain([&[OPTION_END][..]]) {
            let is_place = matches!(option[0], OPTION_CLIENT_ID | OPTION_RELAY_AGENT | OPTION_END);
            if let Some(id) = client_id.take_if(|_| is_place) {
                out.extend([OPTION_CLIENT_ID, to_u8(id.len())]);
                out.extend(id);
            }
            if option[0] != OPTION_CLIENT_ID {
                out.extend(option);
            }
        }
    }
}

/// The `ciaddr` of a request, if it has one, and its `chaddr`, if that is a MAC.
pub fn client_of_request(packet: &[u8]) -> Option<(Ipv4Addr, Option<Mac>)> {
    let message = Message::parse(packet).ok()??;
    let address = field(message.bootp, CIADDR).ok()?.into();
    let is_wanted = matches!(message.op, Op::Request) && message.has_address;
    is_wanted.then(|| (address, message.fields.chaddr.mac()))
}

/// Whether a packet of [`Kind::Dhcp`] is from a client.
pub fn is_request(packet: &[u8]) -> bool {
    V4::parse(packet).is_ok_and(|ip| ip.payload.starts_with(&[0, DHCP_CLIENT]))
}

fn find_options(bootp: &[u8]) -> Result<Vec<Range<usize>>, Malformed> {
    let mut options = Vec::new();
    scan(bootp, OPTIONS..bootp.len(), &mut options)?;
    let overload = values(bootp, &options, OPTION_OVERLOAD).flatten().next().copied();
    for (bit, area) in [(1, FILE), (2, SNAME)] {
        if overload.is_some_and(|areas| areas & bit != 0) {
            scan(bootp, area, &mut options)?;
        }
    }
    Ok(options)
}

fn scan(bootp: &[u8], area: Range<usize>, found: &mut Vec<Range<usize>>) -> Result<(), Malformed> {
    let mut at = area.start;
    loop {
        match bootp[at..area.end] {
            [] | [OPTION_END, ..] => return Ok(()),
            [OPTION_PAD, ..] => at += 1,
            [_, len, ref rest @ ..] if rest.len() >= len.into() => {
                let end = at + 2 + usize::from(len);
                found.push(at..end);
                at = end;
            }
            _ => return Err(Malformed::Truncated),
        }
    }
}

/// The pieces of one option's value (RFC 3396).
fn values<'a>(
    bootp: &'a [u8],
    options: &[Range<usize>],
    code: u8,
) -> impl Iterator<Item = &'a [u8]> {
    let matching = options.iter().filter(move |option| bootp[option.start] == code);
    matching.map(|option| &bootp[option.start + 2..option.end])
}

/// An empty identifier counts as none: that is how some clients are told to send none.
fn read_client_id(bootp: &[u8], options: &[Range<usize>]) -> Result<Option<ClientId>, Malformed> {
    let bytes: Vec<u8> = values(bootp, options, OPTION_CLIENT_ID).flatten().copied().collect();
    if bytes.len() < 2 {
        return Ok(None);
    }
    ClientId::new(&bytes).map(Some).ok_or(Malformed::Invalid)
}
