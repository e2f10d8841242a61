//! Traffic whose loss or damage shows.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use super::{Host, Namespace, PATIENCE, eventually, wait_for};

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Waits until a datagram gets from one address to the other, and an answer gets back.
#[track_caller]
pub fn await_reachable(from: (&Namespace, IpAddr), to: (&Namespace, IpAddr)) {
    let (asker, echo) = (from.0.udp(from.1), to.0.udp(to.1));
    wait_for(&format!("an answer from {} to {}", to.1, from.1), || {
        asker.send_to(b"?", echo.local_addr().unwrap()).ok();
        while let Ok((_, source)) = echo.recv_from(&mut [0]) {
            echo.send_to(b"!", source).ok();
        }
        asker.recv(&mut [0]).is_ok()
    });
}

/// The same between two hosts, over IPv4 and IPv6.
#[track_caller]
pub fn await_traffic(a: &Host, b: &Host) {
    await_reachable((a, a.ipv4), (b, b.ipv4));
    await_reachable((a, a.ipv6), (b, b.ipv6));
}

/// Both ends of a TCP connection.
pub struct Connection([TcpStream; 2]);

impl Connection {
    pub fn open(from: &Namespace, to: &Namespace, address: IpAddr) -> Self {
        let listener = to.inside(|| TcpListener::bind((address, 0))).unwrap();
        let server = listener.local_addr().unwrap();
        let client = from.inside(|| TcpStream::connect_timeout(&server, PATIENCE)).unwrap();
        let ends = [client, listener.accept().unwrap().0];
        for end in &ends {
            end.set_read_timeout(Some(PATIENCE)).unwrap();
            end.set_write_timeout(Some(PATIENCE)).unwrap();
        }
        Self(ends)
    }

    /// Sends so many bytes each way at once, and compares what arrives.
    pub fn exchange(&self, len: usize) {
        thread::scope(|scope| {
            for side in 0..2 {
                let (mut from, mut to) = (&self.0[side], &self.0[1 - side]);
                let sent = move || noise(side as u64, len);
                scope.spawn(move || from.write_all(&sent()).expect("TCP cannot send"));
                scope.spawn(move || {
                    let mut received = vec![0; len];
                    to.read_exact(&mut received).expect("TCP cannot receive");
                    assert!(received == sent(), "TCP delivered other bytes");
                });
            }
        });
    }
}

/// Numbered datagrams in the background: 100 a second each way, over IPv4 and over IPv6.
pub struct Pulse {
    beats: Arc<AtomicU32>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<Flow>>>,
}

struct Flow {
    from: UdpSocket,
    to: UdpSocket,
    missing: BTreeSet<u32>,
}

impl Flow {
    fn send(&mut self, number: u32) {
        self.missing.insert(number);
        self.from.send_to(&number.to_be_bytes(), self.to.local_addr().unwrap()).ok();
    }

    fn has_all(&mut self) -> bool {
        let mut number = [0; 4];
        while self.to.recv(&mut number).is_ok() {
            self.missing.remove(&u32::from_be_bytes(number));
        }
        self.missing.is_empty()
    }
}

impl Pulse {
    pub const PER_SECOND: u32 = 100;

    pub fn start(a: &Host, b: &Host) -> Self {
        await_traffic(a, b);
        let flows = |from: &Host, to: &Host| {
            let ends = [(from.ipv4, to.ipv4), (from.ipv6, to.ipv6)];
            ends.map(|(x, y)| Flow { from: from.udp(x), to: to.udp(y), missing: BTreeSet::new() })
        };
        let mut flows: Vec<_> = flows(a, b).into_iter().chain(flows(b, a)).collect();
        let (beats, stop) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
        let (count, stopped) = (beats.clone(), stop.clone());
        let thread = thread::spawn(move || {
            while !stopped.load(SeqCst) {
                let number = count.fetch_add(1, SeqCst);
                for flow in &mut flows {
                    flow.send(number);
                    flow.has_all();
                }
                thread::sleep(Duration::from_secs(1) / Self::PER_SECOND);
            }
            flows
        });
        let pulse = Self { beats, stop, thread: Some(thread) };
        pulse.run_for(3);
        pulse
    }

    /// Returns when so many more have been sent.
    pub fn run_for(&self, beats: u32) {
        let end = self.beats.load(SeqCst) + beats;
        wait_for("the pulse", || self.beats.load(SeqCst) >= end);
    }

    #[track_caller]
    pub fn assert_none_lost(mut self) {
        self.run_for(10);
        self.stop.store(true, SeqCst);
        let mut flows = self.thread.take().unwrap().join().unwrap();
        for flow in &mut flows {
            let to = flow.to.local_addr().unwrap();
            assert!(eventually(|| flow.has_all()), "{to} never got {:?}", flow.missing);
        }
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        self.thread.take().map(JoinHandle::join);
    }
}

/// A socket that receives one group.
pub struct Listener {
    pub socket: UdpSocket,
    group: SocketAddr,
}

impl Listener {
    pub fn join(host: &Host, group: IpAddr) -> Self {
        let listener = Self::bind(host, group);
        match (group, host.ipv4) {
            (IpAddr::V4(group), IpAddr::V4(own)) => listener.socket.join_multicast_v4(&group, &own),
            (IpAddr::V6(group), _) => listener.socket.join_multicast_v6(&group, host.index()),
            _ => unreachable!(),
        }
        .unwrap();
        listener
    }

    /// Without joining.
    pub fn bind(namespace: &Namespace, group: IpAddr) -> Self {
        let socket = namespace.udp(group);
        Self { group: socket.local_addr().unwrap(), socket }
    }

    /// A socket on `host` that is connected to this one.
    pub fn sender(&self, host: &Host) -> UdpSocket {
        let domain = Domain::for_address(self.group);
        let socket = host.inside(|| Socket::new(domain, Type::DGRAM, None)).unwrap();
        socket.bind_device(Some(host.status().name.as_bytes())).unwrap();
        socket.set_broadcast(true).unwrap();
        socket.connect(&self.group.into()).unwrap();
        socket.into()
    }

    pub fn join_source(&self, source: Ipv4Addr, interface: Ipv4Addr) {
        let IpAddr::V4(group) = self.group.ip() else { panic!("an IPv4 group is needed") };
        SockRef::from(&self.socket).join_ssm_v4(&source, &group, &interface).unwrap();
    }

    /// Empties the socket, and says how many datagrams it held.
    pub fn drain(&self) -> usize {
        std::iter::from_fn(|| self.socket.recv(&mut [0]).ok()).count()
    }

    /// Has `host` send until a datagram arrives.
    #[track_caller]
    pub fn await_from(&self, host: &Host) {
        let sender = self.sender(host);
        let source = sender.local_addr().unwrap();
        wait_for(&format!("a datagram to {}", self.group), || {
            sender.send(b"?").ok();
            let mut sources = std::iter::from_fn(|| self.socket.recv_from(&mut [0]).ok());
            sources.any(|(_, from)| from == source)
        });
    }
}
