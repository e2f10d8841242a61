//! A plain model of a DHCP packet, and a translator with its clock.

mod client;
mod server;

use std::time::Instant;

use etherparse::PacketBuilder;
use ipoib_translate::Malformed;
use ipoib_translate::dhcp::{ClientId, Identity, ToFabric, ToHost, Translator};
use ipoib_translate::ip::Kind;
use wire::Mac;

use crate::support::{GUID_2, MAC, appended, assert_sound, captured_of, hex};

const GUEST: Mac = Mac([0x52, 0x54, 0, 0, 0, 1]);
const BROADCAST: [u8; 4] = [255; 4];
const LEASED: [u8; 4] = [10, 0, 0, 133];
const DISCOVER: &str = "35 01 01";

#[derive(Clone, Debug, PartialEq)]
struct Dhcp {
    op: u8,
    destination: [u8; 4],
    htype: u8,
    xid: u32,
    broadcast: bool,
    ciaddr: [u8; 4],
    chaddr: Vec<u8>,
    file: Vec<u8>,
    /// Without the end option.
    options: Vec<u8>,
}

impl Dhcp {
    fn discover(mac: Mac, options: &str) -> Self {
        Self {
            op: 1,
            destination: BROADCAST,
            htype: 1,
            xid: 0x1b0d_4390,
            broadcast: false,
            ciaddr: [0; 4],
            chaddr: mac.0.to_vec(),
            file: vec![0; 128],
            options: hex(&[DISCOVER, options].concat()),
        }
    }

    /// What a server that echoes the client identifier (RFC 6842) would send.
    fn echo(&self) -> Self {
        Self { op: 2, ..self.clone() }
    }

    fn build(&self) -> Vec<u8> {
        let mut bootp = vec![0; 236];
        bootp[..3].copy_from_slice(&[self.op, self.htype, self.chaddr.len().try_into().unwrap()]);
        bootp[4..8].copy_from_slice(&self.xid.to_be_bytes());
        bootp[10] = u8::from(self.broadcast) << 7;
        bootp[12..16].copy_from_slice(&self.ciaddr);
        bootp[28..][..self.chaddr.len()].copy_from_slice(&self.chaddr);
        bootp[108..].copy_from_slice(&self.file);
        bootp.extend([&hex("63825363"), &self.options, &[255][..]].concat());
        let (from, to) = if self.op == 1 { (68, 67) } else { (67, 68) };
        let mut packet = Vec::new();
        let builder = PacketBuilder::ipv4([0; 4], self.destination, 64).udp(from, to);
        builder.write(&mut packet, &bootp).unwrap();
        packet
    }

    fn read(packet: &[u8]) -> Self {
        assert_sound(packet);
        let bootp = &packet[28..];
        let (chaddr, unused) = bootp[28..44].split_at(bootp[2].into());
        assert!(bootp.len() >= 300 && unused.iter().all(|&byte| byte == 0));
        let end = bootp.iter().rposition(|&byte| byte != 0).unwrap();
        assert_eq!(bootp[end], 255);
        Self {
            op: bootp[0],
            destination: packet[16..20].try_into().unwrap(),
            htype: bootp[1],
            xid: u32::from_be_bytes(bootp[4..8].try_into().unwrap()),
            broadcast: bootp[10] == 0x80,
            ciaddr: bootp[12..16].try_into().unwrap(),
            chaddr: chaddr.to_vec(),
            file: bootp[108..236].to_vec(),
            options: bootp[240..end].to_vec(),
        }
    }
}

struct Node {
    translator: Translator,
    now: Instant,
}

impl Node {
    fn new() -> Self {
        Self::with(Identity::Fixed(ClientId::mellanox(GUID_2)))
    }

    fn with(identity: Identity) -> Self {
        let mut translator = Translator::default();
        translator.set_identity(MAC, identity);
        Self { translator, now: Instant::now() }
    }

    fn send(&mut self, packet: &[u8], from: Mac) -> (Result<ToFabric, Malformed>, Vec<u8>) {
        appended(|out| self.translator.to_fabric(self.now, packet, from, out))
    }

    fn receive(&mut self, packet: &[u8]) -> (Result<ToHost, Malformed>, Vec<u8>) {
        appended(|out| self.translator.to_host(self.now, packet, out))
    }

    /// A local client's request, as the fabric sees it.
    fn request(&mut self, request: &Dhcp) -> Dhcp {
        let from = Mac(request.chaddr[..].try_into().unwrap());
        let (verdict, out) = self.send(&request.build(), from);
        assert_eq!(verdict, Ok(ToFabric::Rewritten));
        Dhcp::read(&out)
    }

    /// The local client that a reply is for, and what it gets.
    fn reply(&mut self, reply: &Dhcp) -> Option<(Mac, Dhcp)> {
        match self.receive(&reply.build()) {
            (Ok(ToHost::ForClient(mac)), out) => Some((mac, Dhcp::read(&out))),
            (Ok(ToHost::Unchanged), out) if out.is_empty() => None,
            other => panic!("unexpected {other:?}"),
        }
    }
}

/// Discover, offer, request and acknowledgement, between an RFC 4390 client and dnsmasq.
fn exchange() -> Vec<Vec<u8>> {
    captured_of("dhcp", Kind::Dhcp).into_iter().map(|it| it.packet).collect()
}
