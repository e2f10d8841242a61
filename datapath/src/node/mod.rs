//! An IPoIB node with an Ethernet host behind it: what becomes of each packet.
//!
//! Frames that the node itself sends to the fabric start out as Ethernet frames too, and so take
//! the same way as the host's.

mod announce;
mod control;
mod guests;
mod inbound;
mod ledger;
mod outbound;
mod router;
mod upkeep;

use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use offload::VnetHeader;
use translate::arp::{Arp, Operation};
use translate::{dhcp, ethernet, ndp};
use wire::{LinkAddr, Mac};

use crate::tables::{Guests, Listeners, Throttle, Waiting};
use crate::{Counters, DropReason, Host, Link, Report, Tap, macs};
use announce::Announcements;
use ledger::Ledger;
use router::Router;
use upkeep::Agenda;

/// Where a frame's ARP or IP packet starts, after the virtio-net and Ethernet headers.
const PACKET_START: usize = VnetHeader::LEN + ethernet::Header::LEN;

pub type Reporter = Box<dyn Fn(Report) + Send>;

/// Whether a packet was dealt with, or why not.
type Fate = Result<(), DropReason>;

pub struct Node {
    /// The time of the present turn.
    pub now: Instant,
    tap: Arc<Tap>,
    report: Reporter,
    link: Option<Link>,
    /// The last link, which says what a new one has changed.
    last_link: Option<Link>,
    /// Who the node itself is, to the host's guests and in searches on the fabric.
    service_mac: Mac,
    host: Host,
    host_addresses: HashSet<IpAddr>,
    router: Router,
    waiting: Waiting,
    guests: Guests,
    listeners: Listeners,
    dhcp: dhcp::Translator,
    sought_peers: Throttle<Mac>,
    sought_guests: Throttle<IpAddr>,
    agenda: Agenda,
    announcements: Announcements,
    ledger: Ledger,
    /// The packet that a translation makes.
    rewritten: Vec<u8>,
}

impl Node {
    pub fn new(tap: Arc<Tap>, report: Reporter) -> Self {
        let now = Instant::now();
        Self {
            now,
            tap,
            report,
            link: None,
            last_link: None,
            service_mac: macs::service(LinkAddr::default()),
            host: Host::default(),
            host_addresses: HashSet::default(),
            router: Router::default(),
            waiting: Waiting::default(),
            guests: Guests::default(),
            listeners: Listeners::default(),
            dhcp: dhcp::Translator::new(),
            sought_peers: Throttle::default(),
            sought_guests: Throttle::default(),
            agenda: Agenda::new(now),
            announcements: Announcements::default(),
            ledger: Ledger::default(),
            rewritten: Vec::new(),
        }
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.ledger.counters
    }

    pub fn report(&self, report: Report) {
        (self.report)(report);
    }

    #[inline]
    fn count(&mut self, fate: Fate) {
        if let Err(reason) = fate {
            self.ledger.counters[reason] += 1;
        }
    }

    fn service_ip(&self) -> Ipv6Addr {
        macs::link_local(self.service_mac)
    }

    /// Builds a frame from the node itself. `build` appends a packet and returns its IP
    /// destination, which is a group or the limited broadcast.
    fn own_frame(&self, ether_type: u16, build: impl FnOnce(&mut Vec<u8>) -> IpAddr) -> Vec<u8> {
        let mut frame = vec![0; PACKET_START];
        let to = build(&mut frame);
        let destination = if to.is_multicast() { Mac::of_group(to) } else { Mac::BROADCAST };
        let header = ethernet::Header { destination, source: self.service_mac, ether_type };
        frame[..PACKET_START].copy_from_slice(&frame_head(VnetHeader::default(), header));
        frame
    }

    /// A broadcast ARP request from the node itself.
    fn own_arp(&self, sender_ip: Ipv4Addr, target_ip: Ipv4Addr) -> Vec<u8> {
        let (operation, sender) = (Operation::Request, self.service_mac);
        self.own_frame(ethernet::ARP, |out| {
            Arp { operation, sender, sender_ip, target: None, target_ip }.write(out);
            Ipv4Addr::BROADCAST.into()
        })
    }

    /// A frame that asks who has `ip`, and claims no address of the host's or a guest's.
    fn search_for(&self, ip: IpAddr) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => self.own_arp(Ipv4Addr::UNSPECIFIED, ip),
            IpAddr::V6(ip) => self.own_frame(ethernet::IPV6, |out| {
                ndp::solicitation(self.service_ip(), ip, self.service_mac, out).into()
            }),
        }
    }

    fn send_own_frame(&mut self, frame: Vec<u8>) {
        let fate = self.waiting.send(frame);
        self.count(fate);
    }

    fn deliver_own_frame(&mut self, frame: &[u8]) {
        let fate = self.write(&mut [IoSlice::new(frame)]);
        self.count(fate);
    }

    /// Delivers the packet in `rewritten`.
    fn deliver_rewritten(&self, header: ethernet::Header) -> Fate {
        let head = frame_head(VnetHeader::default(), header);
        self.write(&mut [IoSlice::new(&head), IoSlice::new(&self.rewritten)])
    }

    #[inline]
    fn write(&self, parts: &mut [IoSlice<'_>]) -> Fate {
        self.tap.write(parts).map_err(|_| DropReason::RxTapRefused)
    }
}

#[inline]
fn frame_head(offloads: VnetHeader, header: ethernet::Header) -> [u8; PACKET_START] {
    let mut head = [0; PACKET_START];
    head[..VnetHeader::LEN].copy_from_slice(&offloads.to_bytes());
    head[VnetHeader::LEN..].copy_from_slice(&header.to_bytes());
    head
}
