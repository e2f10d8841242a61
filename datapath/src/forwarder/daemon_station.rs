//! The frames that the daemon itself makes. Those for the fabric are Ethernet frames too, and so
//! take the same way as the host's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use offload::VnetHeader;
use translate::arp::{Arp, Operation};
use translate::membership::{self, Timing};
use translate::{ethernet, icmp, ndp};
use wire::{LinkAddr, Mac};

use super::local::requests::DUMMY_ADDRESS;
use crate::macs;
use crate::packets::{PACKET_START, frame_head};

/// The station that the daemon appears as. It claims no address of the host's or a guest's.
#[derive(Clone, Copy, Debug, Default)]
pub struct DaemonStation {
    pub mac: Mac,
}

impl DaemonStation {
    pub fn of(own: LinkAddr) -> Self {
        Self { mac: macs::daemon(own) }
    }

    pub fn ip(self) -> Ipv6Addr {
        macs::link_local(self.mac)
    }

    pub fn solicitation(self, ip: Ipv6Addr, owner: Option<Mac>) -> Vec<u8> {
        self.frame(ethernet::IPV6, |out| match owner {
            // An ipvlan picks the receiver of a unicast frame by its IP destination.
            Some(owner) => {
                ndp::unicast_solicitation(self.ip(), ip, self.mac, out);
                owner
            }
            None => Mac::of_group(ndp::solicitation(self.ip(), ip, self.mac, out).into()),
        })
    }

    /// Says that `ip` is at the MAC `owner`.
    pub fn announcement(self, ip: IpAddr, owner: Mac, is_router: bool) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => self.arp_request((ip, owner), ip, None),
            IpAddr::V6(ip) => self.frame(ethernet::IPV6, |out| {
                Mac::of_group(ndp::advertisement(ip, owner, is_router, out).into())
            }),
        }
    }

    /// Shows other daemons the link address of `peer`. It binds no IP address, so hosts ignore it.
    pub fn introduction(self, peer: Mac) -> Vec<u8> {
        self.frame(ethernet::ARP, |out| {
            let (operation, sender_ip) = (Operation::Reply, Ipv4Addr::UNSPECIFIED);
            Arp { operation, sender: peer, sender_ip, target: None, target_ip: DUMMY_ADDRESS }
                .write(out);
            Mac::BROADCAST
        })
    }

    pub fn igmp_query(self, group: Option<Ipv4Addr>, timing: Timing) -> Vec<u8> {
        self.frame(ethernet::IPV4, |out| {
            Mac::of_group(membership::igmp_query(group, timing, out).into())
        })
    }

    pub fn mld_query(self, group: Option<Ipv6Addr>, timing: Timing) -> Vec<u8> {
        self.frame(ethernet::IPV6, |out| {
            Mac::of_group(membership::mld_query(self.ip(), group, timing, out).into())
        })
    }

    /// Tells the sender of `packet` that it exceeds `mtu`, where ICMP allows that.
    pub fn too_big(self, header: ethernet::Header, packet: &[u8], mtu: usize) -> Option<Vec<u8>> {
        let frame = self.frame(header.ether_type, |out| {
            icmp::too_big(packet, mtu, self.ip(), out);
            header.source
        });
        (header.destination != Mac::BROADCAST && frame.len() > PACKET_START).then_some(frame)
    }

    pub fn arp_request(
        self,
        (sender_ip, sender): (Ipv4Addr, Mac),
        target_ip: Ipv4Addr,
        to: Option<Mac>,
    ) -> Vec<u8> {
        self.frame(ethernet::ARP, |out| {
            let operation = Operation::Request;
            Arp { operation, sender, sender_ip, target: None, target_ip }.write(out);
            to.unwrap_or(Mac::BROADCAST)
        })
    }

    /// `build` appends a packet, and returns the MAC that it is for.
    fn frame(self, ether_type: u16, build: impl FnOnce(&mut Vec<u8>) -> Mac) -> Vec<u8> {
        let mut frame = vec![0; PACKET_START];
        let header =
            ethernet::Header { destination: build(&mut frame), source: self.mac, ether_type };
        frame[..PACKET_START].copy_from_slice(&frame_head(VnetHeader::default(), header));
        frame
    }
}
