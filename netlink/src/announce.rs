//! Tells the peers of a kernel IPoIB interface which addresses it has. The kernel does so for IPv4
//! only as the interface is set up, when it has not joined the broadcast group yet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sockopt};
use wire::{LinkAddr, ipoib};

use crate::error::Failure;
use crate::socket::send_on_link;
use crate::{Error, KernelIpoib, Result};

const ETHERTYPE_ARP: u16 = 0x0806;

impl KernelIpoib {
    /// Sends a gratuitous ARP request or an unsolicited advertisement for each of `addresses`.
    /// This needs CAP_NET_RAW, and the calling thread must be in the interface's namespace.
    pub fn announce(&self, addresses: &[IpAddr], is_router: bool) -> Result<()> {
        let open = |family, kind, protocol| {
            net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)
        };
        let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
        for &address in addresses {
            match address {
                IpAddr::V4(ip) => ipv4.push(gratuitous_arp(&self.address, ip)),
                IpAddr::V6(ip) => ipv6.push(advertisement(&self.address, ip, is_router)),
            }
        }
        // Closing a packet socket waits for the kernel's readers, so none is opened in vain.
        let send = || -> std::io::Result<()> {
            let link =
                (!ipv4.is_empty()).then(|| open(AddressFamily::PACKET, SocketType::DGRAM, None));
            let link = link.transpose()?;
            for (socket, packet) in link.iter().cycle().zip(&ipv4) {
                send_on_link(socket, (self.index, ETHERTYPE_ARP, &self.broadcast), packet)?;
            }
            if !ipv6.is_empty() {
                let socket = open(AddressFamily::INET6, SocketType::RAW, Some(ipproto::ICMPV6))?;
                sockopt::set_ipv6_multicast_hops(&socket, 255)?;
                sockopt::set_ipv6_multicast_loop(&socket, false)?;
                let all_nodes = SocketAddrV6::new(ipoib::ALL_NODES, 0, 0, self.index);
                for packet in &ipv6 {
                    net::sendto(&socket, packet, SendFlags::empty(), &all_nodes)?;
                }
            }
            Ok(())
        };
        let action = format_args!("announce the addresses of {}", self.name);
        send().map_err(Failure::from).map_err(Error::during(action))
    }
}

/// RFC 5227, 2.3, with the hardware type and length of RFC 4391, 9.2.
fn gratuitous_arp(own: &[u8; LinkAddr::LEN], ip: Ipv4Addr) -> Vec<u8> {
    let request = [0, 32, 8, 0, 20, 4, 0, 1];
    [&request[..], own, &ip.octets(), &[0; LinkAddr::LEN], &ip.octets()].concat()
}

/// RFC 4861, 7.2.6, with the option of RFC 4391, 9.3. The kernel fills the checksum in.
fn advertisement(own: &[u8; LinkAddr::LEN], ip: Ipv6Addr, is_router: bool) -> Vec<u8> {
    const OVERRIDE: u8 = 0x20;
    let header = [136, 0, 0, 0, u8::from(is_router) << 7 | OVERRIDE, 0, 0, 0];
    [&header[..], &ip.octets(), &[2, 3, 0, 0], own].concat()
}
