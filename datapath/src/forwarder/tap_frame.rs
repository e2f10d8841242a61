//! A frame from the TAP, read once for all that admit it, turn it back or translate it.

use translate::arp::Arp;
use translate::ip::{Kind, Summary};
use translate::{Malformed, ethernet, membership, ndp};
use wire::Mac;

use super::local::addresses::Station;
use crate::packets::{Outbound, PACKET_START};

pub struct TapFrame<'a> {
    pub outbound: &'a Outbound,
    /// The frame from its virtio-net header on, without padding.
    pub bytes: &'a [u8],
    pub sender: Station,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Data(Summary),
    Dhcp(Summary),
    Membership(Summary, membership::Report<'a>),
    NeighbourDiscovery(ndp::Message<'a, Mac>),
    Arp(Arp<Mac>),
    ReverseArp,
}

impl<'a> TapFrame<'a> {
    #[inline]
    pub fn parse(
        outbound: &'a Outbound,
        buffer: &'a [u8],
        sender: Station,
    ) -> Result<Self, Malformed> {
        let bytes = &buffer[..PACKET_START + outbound.len];
        let packet = &bytes[PACKET_START..];
        let content = match outbound.ip {
            Some(ip) => match ip.kind {
                Kind::Data => Content::Data(ip),
                Kind::Dhcp => Content::Dhcp(ip),
                Kind::Membership => Content::Membership(ip, membership::parse(packet)?),
                Kind::NeighbourDiscovery => {
                    Content::NeighbourDiscovery(ndp::Message::parse(packet, None)?)
                }
            },
            None if outbound.header.ether_type == ethernet::RARP => Content::ReverseArp,
            None => Content::Arp(Arp::parse(packet)?),
        };
        Ok(Self { outbound, bytes, sender, content })
    }

    #[inline]
    pub fn header(&self) -> ethernet::Header {
        self.outbound.header
    }

    #[inline]
    pub fn packet(&self) -> &'a [u8] {
        &self.bytes[PACKET_START..]
    }
}
