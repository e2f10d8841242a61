//! Resolves and pings another node from a scratch QP.
//!
//! No packet names an address of this host's as its source, since the peer would then send that
//! address's traffic to the scratch QP.

mod packets;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use fabric::{Address, Keys, PortInfo};
use netlink::{Cidr, CidrError, Netlink, Prefix};
use wire::ipoib::{self, solicited_node};
use wire::sa::McMemberRecord;
use wire::{LinkAddr, Qpn};

use super::progress::Step;
use super::rings::Rings;
use super::subnet::{Lookup, Subnet};
use crate::diagnosis::inventory::{self, Role};
use crate::diagnosis::{self, Diagnosis};
use packets::Echo;

/// How long each request waits for its answer.
const ROUND: Duration = Duration::from_millis(300);
const ROUNDS: u32 = 8;
/// The rounds in which a group is sent to before the port's membership is doubted.
const ROUNDS_WITHOUT_JOIN: u32 = 3;
const PROBES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    address: IpAddr,
    prefix_len: Option<u8>,
}

impl Peer {
    pub fn parse(text: &str) -> Result<Self, Diagnosis> {
        // `ping` takes a link-local address with its interface after a percent sign.
        let text = text.split_once('%').map_or(text, |(address, _)| address);
        let (address, prefix_len) = match text.parse::<Cidr>() {
            Ok(Cidr { address, prefix_len }) if address == address.to_canonical() => {
                (address, Some(prefix_len))
            }
            Ok(Cidr { address, .. })
            | Err(CidrError::NoPrefix { example: Cidr { address, .. } }) => (address, None),
            Err(error) => return Err(error.into()),
        };
        Ok(Self { address: address.to_canonical(), prefix_len })
    }

    /// The source of an IPv4 ping. The peer routes its reply only to an address of its subnet, and
    /// the lowest is the one that no node is given.
    fn lowest_address(self, address: Ipv4Addr) -> Ipv4Addr {
        let host_bits = u32::MAX.checked_shr(self.prefix_len.unwrap_or(24).into()).unwrap_or(0);
        address & Ipv4Addr::from_bits(!host_bits)
    }
}

#[derive(Clone, Copy)]
pub struct OwnEnd<'a> {
    pub port: &'a PortInfo,
    pub keys: Keys,
    /// The broadcast group, unless the SA hides it.
    pub link: Option<McMemberRecord>,
}

pub fn reach(
    step: Step,
    peer: Peer,
    OwnEnd { port, keys, link }: OwnEnd,
    rings: &mut Rings,
    subnet: &mut Subnet,
) -> Result<(), Diagnosis> {
    let link = match link {
        Some(link) => link,
        None => {
            let joined = subnet.join_to_send(subnet.partition().broadcast())?;
            joined.map_err(|status| subnet.no_broadcast_group(status))?
        }
    };
    diagnosis::group_fits(port, &link)?;
    rings.set_keys(Keys { qkey: link.qkey, ..keys })?;
    let own = LinkAddr { qpn: rings.qpn(), gid: port.gid };
    let mtu = link.mtu.value.clamped().bytes().unwrap_or_default() - ipoib::HEADER_LEN;
    let mut node = Node { rings, subnet, port, link, own, mtu, is_full: keys.pkey.is_full() };
    match peer.address {
        IpAddr::V4(address) => node.reach_ipv4(step, address, peer),
        IpAddr::V6(address) => node.reach_ipv6(step, address),
    }
}

/// The scratch QP as a node of the link, which has no address.
struct Node<'a, 'b> {
    rings: &'a mut Rings,
    subnet: &'a mut Subnet<'b>,
    port: &'a PortInfo,
    link: McMemberRecord,
    own: LinkAddr,
    /// The largest IP packet.
    mtu: usize,
    is_full: bool,
}

impl Node<'_, '_> {
    fn reach_ipv6(&mut self, step: Step, target: Ipv6Addr) -> Result<(), Diagnosis> {
        let mgid = self.subnet.partition().group(solicited_node(target).into());
        let group = match self.subnet.look_up(mgid)? {
            Lookup::Found(group) => Some(group),
            Lookup::Absent => None,
            Lookup::Hidden => self.subnet.join_to_send(mgid)?.ok(),
        };
        let group =
            group.ok_or_else(|| self.unresolved("its solicited-node group does not exist"))?;
        let source = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(fastrand::u64(1 << 62..)));
        let solicitation = packets::solicitation(self.own, source, target);
        let found =
            self.resolve(&group, &solicitation, |bytes| packets::advertised(bytes, target))?;
        let peer = found.ok_or_else(|| self.unresolved("neighbour discovery gets no answer"))?;
        let to = self.route(step, peer, "neighbour discovery")?;
        self.ping(step, &to, (source.into(), target.into()), None)
    }

    fn reach_ipv4(&mut self, step: Step, target: Ipv4Addr, peer: Peer) -> Result<(), Diagnosis> {
        let (own, link) = (self.own, self.link);
        let probe = |target| packets::arp_request(own, Ipv4Addr::UNSPECIFIED, target);
        let answered = |bytes: &[u8]| packets::arp_replier(bytes, target);
        let found = self.resolve(&link, &probe(target), answered)?;
        let address = found.ok_or_else(|| self.unresolved("ARP gets no answer"))?;
        let to = self.route(step, address, "ARP")?;

        let links = Netlink::open().and_then(|netlink| inventory::read(&netlink, &[]));
        let links = links.unwrap_or_default();
        let on_ipoib = links.iter().filter(|own| !matches!(own.role, Role::Other));
        let subnets = on_ipoib.flat_map(|own| &own.addresses).map(|own| own.cidr);
        let covering =
            subnets.filter(|own| Prefix::of(own.address, own.prefix_len).contains(target.into()));
        let prefix_len = peer.prefix_len.or(covering.map(|own| own.prefix_len).max());
        let peer = Peer { prefix_len, ..peer };
        let source = peer.lowest_address(target);
        // A probe reaches no other limited member, so there only a known prefix shows the address.
        let may_be_free = source != target
            && links.iter().flat_map(|own| &own.addresses).all(|own| own.cidr.address != source)
            && (self.is_full || peer.prefix_len.is_some_and(|len| len < 31));
        let everyone = self.rings.address((link.address_vector(), Qpn::MULTICAST))?;
        let is_taken = |bytes: &[u8]| packets::arp_replier(bytes, source);
        if may_be_free && self.ask(&everyone, &[&probe(source)], PROBES, is_taken)?.is_none() {
            let claim = packets::arp_request(own, source, target);
            if self.ask(&to, &[&claim], PROBES, answered)?.is_some() {
                return self.ping(step, &to, (source.into(), target.into()), Some(&claim));
            }
        }
        let mut padded = probe(target);
        padded.resize(ipoib::HEADER_LEN + self.mtu, 0);
        let found = self.ask(&to, &[&padded], ROUNDS, answered)?;
        found.ok_or_else(|| self.too_large("ARP request"))?;
        let cause = format!(
            "it answers a unicast ARP request of {} bytes, but ICMP was not tried: its subnet's \
             lowest address, which is the ping's source, may be in use or is refused",
            self.mtu
        );
        step.advise(Diagnosis::new(cause, "give an IPv6 address, or add the prefix length"));
        Ok(())
    }

    /// Sends to a group until there is an answer. The port is usually a member already, and many
    /// switches forward for one that is not, so a join is the last resort.
    fn resolve(
        &mut self,
        group: &McMemberRecord,
        request: &[u8],
        answer: impl Fn(&[u8]) -> Option<LinkAddr>,
    ) -> Result<Option<LinkAddr>, Diagnosis> {
        let to = self.rings.address((group.address_vector(), Qpn::MULTICAST))?;
        for round in 0..ROUNDS {
            // This is asked in each round, because another selftest may leave the same state.
            if round >= ROUNDS_WITHOUT_JOIN && !self.subnet.is_member(group.mgid)? {
                self.subnet.join_to_send(group.mgid)?.ok();
            }
            if let Some(peer) = self.ask(&to, &[request], 1, &answer)? {
                return Ok(Some(peer));
            }
        }
        Ok(None)
    }

    fn route(&mut self, step: Step, peer: LinkAddr, protocol: &str) -> Result<Address, Diagnosis> {
        let path = self.subnet.path(peer.gid, self.link.tclass)?.ok_or_else(|| {
            let cure = "read the subnet manager's log";
            Diagnosis::new("it answers, but the SA has no path to its port", cure)
        })?;
        if peer.gid == self.port.gid {
            step.note(format!("it answers {protocol} from this very port, so no cable is tried"));
        } else {
            step.ok(format!(
                "it answers {protocol}, and the SA has a path to its LID {}",
                path.dlid
            ));
        }
        let vector = path.address_vector(self.port.lmc, self.port.grh_required);
        Ok(self.rings.address((vector, peer.qpn))?)
    }

    /// A `claim` to the source goes ahead of each ping, since other nodes' selftests use it too.
    fn ping(
        &mut self,
        step: Step,
        to: &Address,
        (source, target): (IpAddr, IpAddr),
        claim: Option<&[u8]>,
    ) -> Result<(), Diagnosis> {
        for len in [100, self.mtu] {
            let echo = Echo::new(source, target, len);
            let request = echo.request();
            let requests: Vec<_> = claim.into_iter().chain([&request[..]]).collect();
            let answer = |bytes: &[u8]| echo.is_answered_by(bytes).then_some(());
            if self.ask(to, &requests, ROUNDS, answer)?.is_none() {
                return Err(if len == self.mtu { self.too_large("ping") } else { no_echo(target) });
            }
        }
        step.ok(format!("it answers pings of up to {} bytes", self.mtu));
        Ok(())
    }

    fn ask<T>(
        &mut self,
        to: &Address,
        requests: &[&[u8]],
        rounds: u32,
        answer: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Option<T>, Diagnosis> {
        for _ in 0..rounds {
            self.rings.send(to, requests)?;
            if let Some(found) = self.rings.receive(ROUND, |datagram| answer(&datagram.bytes))? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn unresolved(&self, cause: &str) -> Diagnosis {
        let member = if self.is_full { "" } else { " as a full member" };
        let pkey = self.link.pkey.full();
        let cure =
            format!("check the address, and that its node runs IPoIB in partition {pkey}{member}");
        Diagnosis::new(cause, cure)
    }

    fn too_large(&self, request: &str) -> Diagnosis {
        Diagnosis::new(
            format!("it answers a short {request}, but none of {} bytes", self.mtu),
            "check the MTU of each link on the way, and the peer's firewall",
        )
    }
}

fn no_echo(target: IpAddr) -> Diagnosis {
    let cure = match target {
        IpAddr::V4(_) => {
            "let its firewall pass pings from the subnet's lowest address; in a subnet that is \
             smaller than /24, add the prefix length to --peer"
        }
        IpAddr::V6(_) => "let its firewall pass pings from link-local addresses",
    };
    Diagnosis::new("it is resolved, but answers no ping", cure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_one_unicast_address_and_its_ping_comes_from_the_lowest_of_the_subnet() {
        let source = |text| match Peer::parse(text).unwrap() {
            peer @ Peer { address: IpAddr::V4(address), .. } => peer.lowest_address(address),
            other => panic!("{other:?}"),
        };
        let texts = ["10.1.2.130", "10.1.2.130/25", "10.1.2.130/32", "::ffff:10.1.2.130/120"];
        let lowest = [0, 128, 130, 0].map(|last| Ipv4Addr::new(10, 1, 2, last));
        assert_eq!(texts.map(source), lowest);
        assert_eq!(Peer::parse("fe80::1%ib0"), Peer::parse("fe80::1"));
        for text in ["", "node7", "0.0.0.0", "224.0.0.1", "ff02::1", "10.0.0.1/33"] {
            assert!(!Peer::parse(text).unwrap_err().cure.is_empty(), "{text}");
        }
    }
}
