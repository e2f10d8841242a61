use std::net::IpAddr;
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
        let arp = Arp::<Mac>::parse(question).ok().map(|arp| IpAddr::from(arp.target_ip));
        let asked =
            arp.or_else(|| Some(ndp::Message::<Mac>::parse(question, None).ok()?.target?.into()));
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
        if let Some(to) = self.forwarder.route_frame(at(self.time), from, &frame, &mut buffer) {
            self.to_fabric.push((to.remote, buffer[PACKET_START..][..to.len].to_vec()));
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
        let group = to_group.then(|| link().partition.broadcast().into());
        let info = ReceiveInfo {
            lid: lid_of(from),
            qpn: from.qpn,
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

    /// Has a peer claim `ip`, and returns the MAC that it is given.
    pub fn learn_peer(&mut self, peer: LinkAddr, ip: [u8; 4]) -> Mac {
        self.peer_sends(peer, true, ethernet::ARP, &arp_request(peer, ip, ip)).unwrap().0.source
    }

    /// Takes the addresses that have been announced on the fabric, once for each announcement.
    pub fn take_announced(&mut self) -> Vec<IpAddr> {
        let announced = |(_, packet): (_, Vec<u8>)| match Arp::<LinkAddr>::parse(&packet) {
            Ok(arp) => arp.is_gratuitous().then_some(arp.sender_ip.into()),
            Err(_) => Some(ndp::Message::<LinkAddr>::parse(&packet, None).ok()?.target?.into()),
        };
        self.to_fabric.drain(..).filter_map(announced).collect()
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
