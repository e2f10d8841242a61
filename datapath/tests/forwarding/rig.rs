use std::cell::Cell;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use fabric::{Fabric, Keys, QueuePair};
use fabric_soft::{Adapter, AdapterConfig, Datagram, Subnet};
use ipoib_datapath::{
    Command, Counter, Host, LinkConfig, Offloads, PacketOptions, PacketThread, PathOutcome, Report,
    Stats, Tap,
};
use offload::VnetHeader;
use translate::arp::{Arp, Operation};
use translate::ethernet;
use wire::ipoib::{self, Partition};
use wire::{AddressVector, Grh, Lid, LinkAddr, Mac, PKey, QKey, Qpn};

pub const TIMEOUT: Duration = Duration::from_secs(20);
pub const HOST_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const HOST_IP: [u8; 4] = [10, 0, 0, 1];
pub const PEER_IP: [u8; 4] = [10, 0, 0, 2];
pub const KEYS: Keys = Keys { pkey: PKey::DEFAULT, pkey_index: 0, qkey: QKey(0x1234) };
pub const MTU: usize = 2044;

pub struct Rig {
    pub thread: PacketThread,
    pub tap: Arc<Tap>,
    pub adapter: Adapter,
    pub link: LinkConfig,
    pub peer: LinkAddr,
    pub peer_lid: Lid,
    peer_queue: QueuePair,
    unread: Vec<Vec<u8>>,
    host: UnixDatagram,
    /// How many MLD queries the host has been given.
    queries: Cell<usize>,
    reports: Receiver<Report>,
}

impl Rig {
    /// A node whose link is up, and one peer that it does not know yet.
    pub fn new() -> Self {
        let subnet = Subnet::default();
        let [adapter, peer] = [(); 2].map(|()| subnet.add_adapter(AdapterConfig::default()));
        let (queue_pair, mut peer_queue) = (open(&adapter), open(&peer));
        peer_queue.control.set_keys(KEYS).unwrap();
        let (host, device) = UnixDatagram::pair().unwrap();
        host.set_read_timeout(Some(TIMEOUT)).unwrap();
        device.set_nonblocking(true).unwrap();
        let tap = Arc::new(Tap::from_fd(device.into(), Offloads::TcpAndUdp));
        let (report, reports) = mpsc::channel();
        let thread =
            PacketThread::spawn(Arc::clone(&tap), &PacketOptions::default(), move |event| {
                drop(report.send(event))
            })
            .unwrap();
        let link = LinkConfig {
            address: LinkAddr { qpn: queue_pair.control.qpn(), gid: adapter.info().gid },
            lid: adapter.info().lid,
            partition: Partition::new(KEYS.pkey),
            keys: KEYS,
            mtu: MTU,
        };
        // A standby port announces nothing, which leaves the fabric to the test's own packets.
        let addresses = vec![HOST_IP.into()];
        thread.send(Command::SetHost(Host {
            mac: HOST_MAC,
            addresses,
            is_standby: true,
            ..Host::default()
        }));
        thread.send(Command::SetQueuePair(Some(Box::new(queue_pair))));
        thread.send(Command::SetLink(Some(link)));
        let (peer_lid, peer) =
            (peer.info().lid, LinkAddr { qpn: peer_queue.control.qpn(), gid: peer.info().gid });
        let rig = Self {
            thread,
            tap,
            adapter,
            link,
            peer,
            peer_lid,
            peer_queue,
            unread: Vec::new(),
            host,
            queries: Cell::new(0),
            reports,
        };
        rig.report(|report| matches!(report, Report::LinkSet(_, Ok(()))).then_some(()));
        rig
    }

    /// The first report that `pick` accepts.
    pub fn report<T>(&self, pick: impl Fn(Report) -> Option<T>) -> T {
        loop {
            if let Some(found) = pick(self.reports.recv_timeout(TIMEOUT).expect("no such report")) {
                return found;
            }
        }
    }

    pub fn stats(&self) -> Stats {
        let (reply, answer) = mpsc::channel();
        self.thread.send(Command::Stats(Box::new(move |stats| drop(reply.send(stats)))));
        answer.recv_timeout(TIMEOUT).unwrap()
    }

    pub fn await_drops(&self, reason: Counter, count: u64) {
        wait_until(|| self.stats().counters[reason] >= count);
        assert_eq!(self.stats().counters[reason], count, "{reason:?}");
    }

    pub fn host_sends(&self, offloads: VnetHeader, frame: &[u8]) {
        self.host.send(&[&offloads.to_bytes(), frame].concat()).unwrap();
    }

    /// The next frame that is not one of the node's multicast queries.
    pub fn frame_for_host(&self) -> (ethernet::Header, Vec<u8>) {
        std::iter::repeat_with(|| self.frame_or_query()).flatten().next().unwrap()
    }

    pub fn await_queries(&self, count: usize) {
        while self.queries.get() < count {
            assert_eq!(self.frame_or_query(), None);
        }
    }

    fn frame_or_query(&self) -> Option<(ethernet::Header, Vec<u8>)> {
        let mut buffer = vec![0; 70_000];
        let len = self.host.recv(&mut buffer).expect("no frame came");
        let frame = &buffer[VnetHeader::LEN..len];
        let header = ethernet::Header::parse(frame).unwrap();
        let is_query = header.ether_type != ethernet::ARP && header.destination.is_multicast();
        self.queries
            .set(self.queries.get() + usize::from(is_query && header.ether_type == ethernet::IPV6));
        (!is_query).then(|| (header, frame[ethernet::Header::LEN..].to_vec()))
    }

    pub fn peer_sends(&self, ether_type: u16, packet: &[u8]) {
        self.peer_sends_to(self.link.address.qpn, ether_type, packet);
    }

    pub fn peer_sends_to(&self, qpn: Qpn, ether_type: u16, packet: &[u8]) {
        let datagram = Datagram {
            source_lid: self.peer_lid,
            source_gid: self.peer.gid,
            source_qpn: self.peer.qpn,
            address: AddressVector { dlid: self.link.lid, ..AddressVector::default() },
            qpn,
            pkey: KEYS.pkey,
            qkey: KEYS.qkey,
            payload: &[&ipoib::header(ether_type), packet].concat(),
        };
        self.adapter.inject(&datagram).unwrap();
    }

    /// The next datagram that reached the peer, from its IPoIB header on.
    pub fn datagram_for_peer(&mut self) -> Vec<u8> {
        wait_until(|| {
            let (_, receives) = &mut self.peer_queue.rings[0];
            receives.poll(|_| 0).unwrap();
            if let Some(batch) = receives.received() {
                let datagram = |index| batch.bytes(index)[Grh::LEN..].to_vec();
                self.unread.extend((0..batch.completions().len()).map(datagram));
            }
            receives.release();
            !self.unread.is_empty()
        });
        self.unread.remove(0)
    }

    /// Has the peer ask for the host's address, and returns the MAC that it is given.
    pub fn learn_peer(&self) -> Mac {
        let (sender_ip, target_ip) = (PEER_IP.into(), HOST_IP.into());
        let mut packet = Vec::new();
        Arp {
            operation: Operation::Request,
            sender: self.peer,
            sender_ip,
            target: None,
            target_ip,
        }
        .write(&mut packet);
        self.peer_sends(ethernet::ARP, &packet);
        self.frame_for_host().0.source
    }

    pub fn await_path_query(&self) {
        self.report(|report| {
            matches!(report, Report::NeedPath(peer) if peer == self.peer).then_some(())
        });
    }

    pub fn give_path(&self) {
        let vector = AddressVector { dlid: self.peer_lid, ..AddressVector::default() };
        self.thread.send(Command::Path(self.peer, PathOutcome::Found(vector)));
    }

    /// Learns the peer and resolves the path to it.
    pub fn connect(&mut self) -> Mac {
        let mac = self.learn_peer();
        self.host_sends(VnetHeader::default(), &udp_to_peer(mac, b"first"));
        self.await_path_query();
        self.give_path();
        assert!(self.datagram_for_peer().ends_with(b"first"));
        mac
    }

    /// Keeps the packet thread inside a callback while `meanwhile` runs.
    pub fn while_paused(&self, meanwhile: impl FnOnce()) {
        let pause = Arc::new(Barrier::new(2));
        let held = Arc::clone(&pause);
        self.thread.send(Command::Stats(Box::new(move |_| {
            held.wait();
            held.wait();
        })));
        pause.wait();
        meanwhile();
        pause.wait();
    }
}

fn open(adapter: &Adapter) -> QueuePair {
    let port = adapter.host().open(&adapter.name().device, 1).unwrap();
    PacketOptions::default().create_queue_pair(&*port).unwrap()
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn udp_frame(macs: [Mac; 2], ips: [[u8; 4]; 2], payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(macs[0].0, macs[1].0).ipv4(ips[0], ips[1], 64).udp(1, 2);
    builder.write(&mut frame, payload).unwrap();
    frame
}

pub fn udp_to_peer(peer: Mac, payload: &[u8]) -> Vec<u8> {
    udp_frame([HOST_MAC, peer], [HOST_IP, PEER_IP], payload)
}

/// The IP packet of a UDP datagram from the peer.
pub fn udp_from_peer(to: [u8; 4], payload: &[u8]) -> Vec<u8> {
    udp_frame([Mac::default(); 2], [PEER_IP, to], payload).split_off(ethernet::Header::LEN)
}

/// A TCP super-packet of `segments` times `size` bytes, as the kernel hands it over.
pub fn super_packet(peer: Mac, segments: usize, size: u16) -> (VnetHeader, Vec<u8>) {
    let payload: Vec<_> =
        (0..segments * usize::from(size)).map(|byte| u8::try_from(byte % 251).unwrap()).collect();
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(HOST_MAC.0, peer.0)
        .ipv4(HOST_IP, PEER_IP, 64)
        .tcp(1, 2, 0, 512)
        .ack(1);
    builder.write(&mut frame, &payload).unwrap();
    let offloads = VnetHeader {
        flags: VnetHeader::NEEDS_CSUM,
        gso_type: VnetHeader::GSO_TCPV4,
        hdr_len: 54,
        gso_size: size,
        csum_start: 34,
        csum_offset: 16,
    };
    (offloads, frame)
}
