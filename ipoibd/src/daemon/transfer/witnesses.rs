//! Finds the neighbours that answer on the kernel's interface, and asks them again on the TAP.
//!
//! A ping passes both firewalls and the peer's own cache, so it is the better proof. Where no
//! neighbour answers one, ARP or neighbour discovery has to do.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};

use netlink::{Link, NeighbourKind, Netlink, SavedNeighbour, Snapshot};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::time::sleep;

const MOST_CANDIDATES: usize = 32;
const SEARCH: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A neighbour whose entry is no older, in seconds, counts as having answered.
const RECENT: u32 = 60;
/// A raw socket gets all the ICMP of its interface.
const PACKETS_PER_POLL: usize = 256;

#[derive(Debug, Default)]
pub struct Witnesses {
    /// One of each IP version among these must answer a ping.
    pinged: BTreeSet<IpAddr>,
    /// Or, if there is none, one of these must be resolved.
    resolved: BTreeSet<IpAddr>,
}

impl Witnesses {
    pub async fn find(link: &Link, netlink: &Netlink) -> netlink::Result<Self> {
        let snapshot = Snapshot::take(netlink, link)?;
        let gateways = snapshot.routes.iter().flat_map(|route| route.gateways(link.index));
        let mut candidates = BTreeSet::new();
        for ip in gateways.chain(newest_first(&snapshot.neighbours, u32::MAX)) {
            if candidates.iter().filter(|own: &&IpAddr| own.is_ipv4() == ip.is_ipv4()).count()
                < MOST_CANDIDATES
            {
                candidates.insert(ip);
            }
        }
        let (mut pinger, start) = (Pinger::on(&link.name), Instant::now());
        while start.elapsed() < SEARCH && !pinger.answered.is_superset(&candidates) {
            pinger.ask(&candidates);
            sleep(POLL_INTERVAL).await;
            pinger.listen();
        }
        let pinged = &pinger.answered & &candidates;
        // A ping renews the age of any entry, so the ages are those from before.
        let now = SavedNeighbour::list(netlink, link.index)?;
        let confirmed = now.iter().filter(|own| is_reachable(own)).map(|own| own.ip);
        let resolved = confirmed.chain(newest_first(&snapshot.neighbours, RECENT));
        let resolved = resolved.filter(|_| pinged.is_empty()).take(MOST_CANDIDATES).collect();
        Ok(Self { pinged, resolved })
    }

    /// Whether this neighbour must be left for the host to resolve.
    pub fn needs_resolution_of(&self, ip: IpAddr) -> bool {
        self.resolved.contains(&ip)
    }

    /// `tap` must have its final name.
    pub fn summon(self, name: &str, tap: u32) -> Hearing {
        Hearing { awaited: self, pinger: Pinger::on(name), tap, answered: Vec::new() }
    }
}

fn is_reachable(neighbour: &SavedNeighbour) -> bool {
    matches!(neighbour.kind, NeighbourKind::Learned { is_reachable: true, .. })
}

fn newest_first(neighbours: &[SavedNeighbour], oldest: u32) -> impl Iterator<Item = IpAddr> {
    let age = |own: &SavedNeighbour| match own.kind {
        NeighbourKind::Learned { age, .. } => Some((age, own.ip)),
        NeighbourKind::Permanent => Some((u32::MAX, own.ip)),
        NeighbourKind::Proxy => None,
    };
    let by_age: BTreeSet<_> = neighbours.iter().filter_map(age).collect();
    by_age.into_iter().take_while(move |&(age, _)| age <= oldest).map(|(_, ip)| ip)
}

pub struct Hearing {
    awaited: Witnesses,
    pinger: Pinger,
    tap: u32,
    pub answered: Vec<IpAddr>,
}

impl Hearing {
    /// Takes the answers that have come, and asks again if that is due.
    pub fn poll(&mut self, netlink: &Netlink) {
        let Witnesses { pinged, resolved } = &mut self.awaited;
        self.pinger.listen();
        while let Some(&ip) = pinged.intersection(&self.pinger.answered).next() {
            pinged.retain(|other| other.is_ipv4() != ip.is_ipv4());
            self.answered.push(ip);
        }
        if !self.pinger.ask(pinged) || resolved.is_empty() {
            return;
        }
        // What fails here is tried again, and at worst ends in a rollback.
        let neighbours = SavedNeighbour::list(netlink, self.tap).unwrap_or_default();
        let has_answered = |own: &&SavedNeighbour| resolved.contains(&own.ip) && is_reachable(own);
        if let Some(neighbour) = neighbours.iter().find(has_answered) {
            self.answered.push(neighbour.ip);
            resolved.clear();
        }
        resolved.iter().for_each(|&ip| drop(netlink.resolve(self.tap, ip)));
    }

    /// Those that are still awaited.
    pub fn silent(&self) -> Option<String> {
        super::some_of(self.awaited.pinged.iter().chain(&self.awaited.resolved))
    }
}

/// Without a socket, or behind a firewall that refuses pings, it hears nobody.
struct Pinger {
    ipv4: Option<UdpSocket>,
    ipv6: Option<UdpSocket>,
    /// It tells our replies from those to other programs.
    identifier: u16,
    next_round: Instant,
    answered: BTreeSet<IpAddr>,
}

impl Pinger {
    fn on(interface: &str) -> Self {
        let open = |domain, protocol| -> io::Result<UdpSocket> {
            let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
            socket.bind_device(Some(interface.as_bytes()))?;
            Ok(socket.into())
        };
        Self {
            ipv4: open(Domain::IPV4, Protocol::ICMPV4).ok(),
            ipv6: open(Domain::IPV6, Protocol::ICMPV6).ok(),
            identifier: fastrand::u16(1..0x8000),
            next_round: Instant::now(),
            answered: BTreeSet::new(),
        }
    }

    /// Returns whether a round was due.
    fn ask(&mut self, targets: &BTreeSet<IpAddr>) -> bool {
        if Instant::now() < self.next_round {
            return false;
        }
        self.next_round = Instant::now() + PING_INTERVAL;
        for &ip in targets.difference(&self.answered) {
            let (socket, kind) =
                if ip.is_ipv4() { (&self.ipv4, 0x0800) } else { (&self.ipv6, 0x8000) };
            // The identifier is small enough for the sum to have no carry. IPv6's is the kernel's job.
            let request =
                [kind, !(kind + self.identifier), self.identifier, 0].map(u16::to_be_bytes);
            socket.iter().for_each(|socket| drop(socket.send_to(request.as_flattened(), (ip, 0))));
        }
        true
    }

    fn listen(&mut self) {
        let (mut packet, [high, low]) = ([0; 128], self.identifier.to_be_bytes());
        for socket in self.ipv4.iter().chain(&self.ipv6) {
            for _ in 0..PACKETS_PER_POLL {
                let Ok((len, from)) = socket.recv_from(&mut packet) else { break };
                // Only IPv4 passes its header on.
                let (start, kind) =
                    if from.is_ipv4() { (usize::from(packet[0] & 15) * 4, 0) } else { (0, 129) };
                if matches!(packet.get(start..len), Some(&[a, 0, _, _, b, c, 0, 0]) if [a, b, c] == [kind, high, low])
                {
                    self.answered.insert(from.ip());
                }
            }
        }
    }
}
