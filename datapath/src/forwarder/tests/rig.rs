use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::LazyLock;

use etherparse::PacketBuilder;
use fabric::{Address, Fabric};
use fabric_soft::{AdapterConfig, Subnet};
use offload::{AdapterChecksums, VnetHeader};
use translate::arp::{Arp, Operation};
use translate::{Hardware, ethernet, ndp};
use wire::ipoib::{self, Partition};
use wire::{AddressVector, Gid, Guid, Lid, LinkAddr, Mac, PKey, Qpn};

use crate::clock::at;
use crate::forwarder::{Forwarder, FrameOrigin, Output};
use crate::packets::{Inbound, Outbound, PACKET_START, ReceiveInfo, frame_head};
use crate::{Host, LinkConfig, LocalAddresses, PacketOptions, PathOutcome, ProbeReply, Report};

pub const HOST_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const GUEST_MAC: Mac = Mac([2, 0, 0, 0, 0, 7]);
pub const HOST_IP: [u8; 4] = [10, 0, 0, 1];
pub const PEER_IP: [u8; 4] = [10, 0, 0, 2];
pub const GUEST_IP: [u8; 4] = [10, 0, 0, 7];
pub const OWN: LinkAddr = address(1, 0x48);
pub const PEER: LinkAddr = address(2, 0x48);

pub const fn address(port: u64, qpn: u32) -> LinkAddr {
    LinkAddr { qpn: Qpn(qpn), gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(port)) }
}

pub fn link() -> LinkConfig {
    let partition = Partition::new(PKey::DEFAULT);
    LinkConfig { address: OWN, lid: Lid(1), partition, keys: Default::default(), mtu: 2044 }
}

/// The forwarder only keeps and lends address handles, so one serves for every destination.
pub fn any_handle() -> Address {
    static HANDLE: LazyLock<Address> = LazyLock::new(|| {
        let adapter = Subnet::default().add_adapter(AdapterConfig::default());
        let port = adapter.host().open("soft0", 1).unwrap();
        let mut queue_pair = PacketOptions::default().create_queue_pair(&*port).unwrap();
        queue_pair.control.create_address(&AddressVector::default(), PEER.qpn).unwrap()
    });
    HANDLE.clone()
}

pub struct Rig {
    pub forwarder: Forwarder,
    /// Milliseconds since the start.
    pub time: u64,
    pub sa_answers: bool,
    pub adapter: AdapterChecksums,
    /// The guests' QPs that exist, and how many the adapter has.
    pub guest_qps: BTreeSet<Qpn>,
    pub most_qps: usize,
    pub last_qpn: u32,
    /// The addresses for which a station behind the TAP answers the forwarder's requests.
    pub answering: Vec<(IpAddr, Mac)>,
    pub to_host: Vec<(ethernet::Header, Vec<u8>)>,
    pub to_fabric: Vec<(LinkAddr, Vec<u8>)>,
    pub reports: Vec<Report>,
}

impl Rig {
    /// A forwarder whose link has been up for a while, and whose host has [`HOST_IP`].
    pub fn new() -> Self {
        let mut rig = Self {
            forwarder: Forwarder::default(),
            time: 0,
            sa_answers: true,
            adapter: AdapterChecksums::default(),
            guest_qps: BTreeSet::new(),
            most_qps: usize::MAX,
            last_qpn: 0x100,
            answering: vec![(HOST_IP.into(), HOST_MAC)],
            to_host: Vec::new(),
            to_fabric: Vec::new(),
            reports: Vec::new(),
        };
        rig.set_addresses(&[HOST_IP.into()]);
        rig.forwarder.start_link(at(0), link());
        rig.advance(120_000);
        rig.to_host.clear();
        rig.to_fabric.clear();
        rig.reports.clear();
        rig
    }

    pub fn probe(&mut self, target: [u8; 4], reply: ProbeReply) {
        self.forwarder.probe(at(self.time), target.into(), reply);
        self.run_until_idle();
    }

    pub fn set_addresses(&mut self, addresses: &[IpAddr]) {
        self.set_host(Host { addresses: addresses.to_vec(), ..Host::default() });
    }

    pub fn set_host(&mut self, host: Host) {
        self.forwarder.set_host(at(self.time), Host { mac: HOST_MAC, port_mac: HOST_MAC, ..host });
    }

    pub fn restore_guests(&mut self, guests: Vec<(IpAddr, Mac)>) {
        self.forwarder
            .restore(at(self.time), LocalAddresses { guests, ..LocalAddresses::default() });
    }

    /// Takes the ARP packets that have been sent to the fabric.
    pub fn take_arp(&mut self) -> Vec<(LinkAddr, Arp<LinkAddr>)> {
        self.to_fabric
            .drain(..)
            .filter_map(|(to, packet)| Some((to, Arp::parse(&packet).ok()?)))
            .collect()
    }

    pub fn advance(&mut self, milliseconds: u64) {
        let end = self.time + milliseconds;
        while let Some(due) = self.forwarder.next_deadline().filter(|&due| due <= at(end)) {
            self.time = self.time.max((due - at(0)).as_micros().div_ceil(1000).try_into().unwrap());
            self.forwarder.handle_timeout(at(self.time));
            self.run_until_idle();
        }
        self.time = end;
    }

    pub fn run_until_idle(&mut self) {
        let now = at(self.time);
        loop {
            match self.forwarder.poll_output() {
                Some(Output::MakeAddress(request)) => {
                    self.forwarder.handle_address(now, request, Some(any_handle()))
                }
                Some(Output::Report(Report::NeedPath(peer))) if self.sa_answers => {
                    let vector = AddressVector { dlid: lid_of(peer), ..Default::default() };
                    self.forwarder.handle_path(now, peer, PathOutcome::Found(vector));
                }
                Some(Output::Report(Report::NeedGroup(mgid))) if self.sa_answers => {
                    self.forwarder.handle_group_route(now, mgid, Some(AddressVector::default()));
                }
                Some(Output::AddGuest(mac)) if self.guest_qps.len() < self.most_qps => {
                    self.last_qpn += 1;
                    self.guest_qps.insert(Qpn(self.last_qpn));
                    self.forwarder.handle_guest_qp(now, mac, Ok(Qpn(self.last_qpn)));
                }
                Some(Output::AddGuest(mac)) => {
                    self.forwarder.handle_guest_qp(now, mac, Err(fabric::Error::QueueFull));
                }
                Some(Output::RemoveGuest(qpn)) => assert!(self.guest_qps.remove(&qpn)),
                Some(Output::Report(report)) => self.reports.push(report),
                Some(Output::ToHost(frame)) => {
                    let header = ethernet::Header::parse(&frame[VnetHeader::LEN..]).unwrap();
                    self.to_host.push((header, frame[PACKET_START..].to_vec()));
                    self.answer(header, &frame[PACKET_START..]);
                }
                None => match self.forwarder.next_waiting(0) {
                    Some(frame) => self.route(frame, true),
                    None => return,
                },
            }
        }
    }

    fn answer(&mut self, header: ethernet::Header, question: &[u8]) {
        let asked = asked_for::<Mac>(question);
        let receives = |mac| header.destination == mac || header.destination.is_multicast();
        match self.answering.iter().find(|&&(ip, mac)| Some(ip) == asked && receives(mac)) {
            Some(&(IpAddr::V4(ip), mac)) => {
                let Arp { sender, sender_ip, .. } = Arp::<Mac>::parse(question).unwrap();
                let reply = arp_reply(mac, ip.octets(), sender, sender_ip.octets());
                self.host_sends([mac, sender], ethernet::ARP, &reply);
            }
            Some(&(IpAddr::V6(ip), mac)) => {
                let mut packet = Vec::new();
                ndp::advertisement(ip, mac, false, &mut packet);
                self.host_sends([mac, header.source], ethernet::IPV6, &packet);
            }
            None => {}
        }
    }

    pub fn route(&mut self, mut buffer: Vec<u8>, has_waited: bool) {
        let frame = Outbound::parse(&mut buffer, self.adapter).unwrap();
        buffer.resize(buffer.len().max(4096), 0);
        let from = FrameOrigin { queue: 0, has_waited };
        let routing = self.forwarder.route_frame(at(self.time), from, &frame, &mut buffer);
        if let Some(to) = routing.fabric {
            self.to_fabric.push((to.remote, buffer[PACKET_START..][..to.len].to_vec()));
        }
        if let Some(header) = routing.hairpin {
            self.to_host.push((header, buffer[PACKET_START..][..frame.len].to_vec()));
        }
    }

    pub fn host_sends(&mut self, [source, destination]: [Mac; 2], ether_type: u16, packet: &[u8]) {
        let head =
            frame_head(VnetHeader::default(), ethernet::Header { destination, source, ether_type });
        self.route([&head, packet].concat(), false);
        self.run_until_idle();
    }

    /// Returns what the TAP is given for the packet.
    pub fn peer_sends(
        &mut self,
        from: LinkAddr,
        to_group: bool,
        ether_type: u16,
        packet: &[u8],
    ) -> Option<(ethernet::Header, Vec<u8>)> {
        self.peer_sends_to(from, (!to_group).then_some(OWN), ether_type, packet)
    }

    /// Does the same for one of our link addresses, or else the broadcast group.
    pub fn peer_sends_to(
        &mut self,
        from: LinkAddr,
        to: Option<LinkAddr>,
        ether_type: u16,
        packet: &[u8],
    ) -> Option<(ethernet::Header, Vec<u8>)> {
        let group = to.is_none().then(|| link().partition.broadcast().into());
        let info = ReceiveInfo {
            lid: lid_of(from),
            qpn: from.qpn,
            receiver: to.unwrap_or(OWN).qpn,
            sender: group.map(|_| from.gid),
            group,
        };
        let datagram = [&ipoib::header(ether_type), packet].concat();
        let (now, inbound) = (at(self.time), Inbound::parse(&datagram, 2044).unwrap());
        let mut delivered = packet.to_vec();
        let header = if inbound.needs_translation() {
            self.forwarder.translate(now, &info, &inbound, &mut delivered)
        } else {
            self.forwarder.header_for(now, &info, &inbound, 1)
        };
        self.run_until_idle();
        header.map(|header| (header, delivered))
    }

    /// Has a guest announce `ip` and answer for it, and returns its link address.
    pub fn add_guest(&mut self, mac: Mac, ip: [u8; 4]) -> LinkAddr {
        self.answering.push((ip.into(), mac));
        self.host_sends([mac, Mac::BROADCAST], ethernet::ARP, &arp_request(mac, ip, ip));
        self.advance(5000);
        self.to_host.clear();
        self.take_arp().pop().unwrap().1.sender
    }

    /// Has a station check that nobody has `ip`, and answer for it from the end of that check on.
    pub fn take_ipv6(&mut self, mac: Mac, ip: Ipv6Addr) {
        let mut probe = Vec::new();
        let group = ndp::solicitation(Ipv6Addr::UNSPECIFIED, ip, mac, &mut probe);
        self.host_sends([mac, Mac::of_group(group.into())], ethernet::IPV6, &probe);
        self.advance(1000);
        self.answering.push((ip.into(), mac));
    }

    /// The MAC that gets a peer's datagram for `ip`, sent to the link address `to`.
    pub fn receiver(&mut self, to: LinkAddr, ip: [u8; 4]) -> Option<Mac> {
        let packet = udp([PEER_IP, ip], [1, 2], b"");
        Some(self.peer_sends_to(PEER, Some(to), ethernet::IPV4, &packet)?.0.destination)
    }

    /// Takes the MACs to which `packet` has been written, in order.
    pub fn take_receivers(&mut self, packet: &[u8]) -> Vec<Mac> {
        let copies = self.to_host.drain(..).filter(|(_, written)| written == packet);
        let mut macs: Vec<_> = copies.map(|(header, _)| header.destination).collect();
        macs.sort();
        macs
    }

    /// Has a peer claim `ip`, and returns the MAC that it is given.
    pub fn learn_peer(&mut self, peer: LinkAddr, ip: [u8; 4]) -> Mac {
        self.peer_sends(peer, true, ethernet::ARP, &arp_request(peer, ip, ip)).unwrap().0.source
    }

    /// Takes the addresses that have been announced on the fabric, once for each announcement.
    pub fn take_announced(&mut self) -> Vec<IpAddr> {
        self.take_announcements().into_iter().map(|(ip, _)| ip).collect()
    }

    pub fn take_announcements(&mut self) -> Vec<(IpAddr, LinkAddr)> {
        self.to_fabric.drain(..).filter_map(|(_, packet)| announced(&packet)).collect()
    }

    pub fn count(&self, name: &str) -> u64 {
        let counters = self.forwarder.stats().counters;
        counters.events().chain(counters.drops()).find(|&(known, _)| known == name).unwrap().1
    }
}

fn lid_of(peer: LinkAddr) -> Lid {
    Lid(peer.gid.guid().0.try_into().unwrap())
}

pub fn arp_request<H: Hardware>(sender: H, from: [u8; 4], about: [u8; 4]) -> Vec<u8> {
    let (operation, mut packet) = (Operation::Request, Vec::new());
    Arp { operation, sender, sender_ip: from.into(), target: None, target_ip: about.into() }
        .write(&mut packet);
    packet
}

pub fn arp_reply<H: Hardware>(sender: H, from: [u8; 4], target: H, to: [u8; 4]) -> Vec<u8> {
    let (operation, target, mut packet) = (Operation::Reply, Some(target), Vec::new());
    Arp { operation, sender, sender_ip: from.into(), target, target_ip: to.into() }
        .write(&mut packet);
    packet
}

pub fn udp([from, to]: [[u8; 4]; 2], ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from, to, 64).udp(ports[0], ports[1]).write(&mut packet, payload).unwrap();
    packet
}

/// An IPv4 packet with its time to live set to 1.
pub fn with_one_hop(packet: &[u8]) -> Vec<u8> {
    let (mut header, payload) = etherparse::Ipv4Header::from_slice(packet).unwrap();
    header.time_to_live = 1;
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes(), payload].concat()
}

/// The address that an ARP request or a solicitation asks for.
pub fn asked_for<H: Hardware>(packet: &[u8]) -> Option<IpAddr> {
    if let Ok(arp) = Arp::<H>::parse(packet) {
        let is_question = arp.operation == Operation::Request && !arp.is_gratuitous();
        return is_question.then_some(arp.target_ip.into());
    }
    let message = ndp::Message::<H>::parse(packet, None).ok()?;
    message.target.filter(|_| message.kind == ndp::Kind::NeighbourSolicitation).map(Into::into)
}

/// What a gratuitous ARP or an advertisement says.
pub fn announced<H: Hardware>(packet: &[u8]) -> Option<(IpAddr, H)> {
    if let Ok(arp) = Arp::<H>::parse(packet) {
        return arp.is_gratuitous().then_some((arp.sender_ip.into(), arp.sender));
    }
    let message = ndp::Message::<H>::parse(packet, None).ok()?;
    let target = message.target.filter(|_| message.kind == ndp::Kind::NeighbourAdvertisement)?;
    Some((target.into(), message.address?))
}

/// An IGMPv2 report or leave (RFC 2236, 2).
pub fn igmp(source: [u8; 4], group: [u8; 4], is_report: bool) -> Vec<u8> {
    igmp_packet(
        [source, group],
        [&[if is_report { 0x16 } else { 0x17 }, 0, 0, 0], &group[..]].concat(),
    )
}

/// An IGMPv3 report of a join for any source (RFC 3376, 4.2).
pub fn igmp_v3(source: [u8; 4], group: [u8; 4]) -> Vec<u8> {
    igmp_packet(
        [source, [224, 0, 0, 22]],
        [[0x22, 0, 0, 0], [0, 0, 0, 1], [4, 0, 0, 0], group].concat(),
    )
}

fn igmp_packet([source, destination]: [[u8; 4]; 2], mut message: Vec<u8>) -> Vec<u8> {
    let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&message).ones_complement();
    message[2..4].copy_from_slice(&sum.to_ne_bytes());
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv4(source, destination, 1);
    builder.write(&mut packet, etherparse::IpNumber::IGMP, &message).unwrap();
    packet
}

pub fn guest(number: u16) -> Mac {
    let [high, low] = number.to_be_bytes();
    Mac([2, 0, 0, 1, high, low])
}
