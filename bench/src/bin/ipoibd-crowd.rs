//! Two ipoibd hosts on the software fabric, the first of which knows 10,000 peers and is in 1,000
//! groups. It takes the names of two network namespaces, prints `ready`, and runs until SIGTERM.

use std::fs::File;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};
use fabric_soft::{Adapter, AdapterConfig, Datagram, Subnet};
use ipoibd::config::{Config, InterfaceTable};
use ipoibd::daemon::Embedded;
use ipoibd::report::LinkState;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;
use translate::arp::{Arp, Operation};
use translate::ethernet;
use wire::{Gid, Guid, Lid, LinkAddr, PKey, Qpn, ipoib};

const PEERS: u16 = 10_000;
const GROUPS: u32 = 1000;
/// The default of `net.ipv4.igmp_max_memberships`.
const GROUPS_PER_SOCKET: u32 = 20;

fn main() -> Result<()> {
    let [_, crowded, other] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: ipoibd-crowd NAMESPACE NAMESPACE");
    };
    let mut signals = Signals::new([SIGTERM])?;
    let subnet = Subnet::default();
    let sockets = tempfile::tempdir()?;
    let adapters = [(); 2].map(|()| subnet.add_adapter(AdapterConfig::default()));
    let daemon = start(&adapters[0], crowded, 1, sockets.path())?;
    let _other = start(&adapters[1], other, 2, sockets.path())?;

    enter(crowded)?;
    let _listeners = join_groups(&adapters[0])?;
    introduce_peers(&adapters[0], &daemon)?;
    println!("ready");
    signals.forever().next();
    Ok(())
}

fn enter(namespace: &str) -> io::Result<()> {
    let file = File::open(Path::new("/run/netns").join(namespace))?;
    Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn wait_for(what: &str, condition: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        ensure!(start.elapsed() < Duration::from_secs(20), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Starts a host with the addresses that `ipoibd demo` would give it.
fn start(adapter: &Adapter, namespace: &str, number: u8, sockets: &Path) -> Result<Embedded> {
    let addresses =
        vec![format!("10.77.0.{number}/24").parse()?, format!("fd77::{number}/64").parse()?];
    let config = Config {
        socket: sockets.join(number.to_string()),
        interfaces: vec![InterfaceTable { addresses, ..InterfaceTable::default() }],
        ..Config::default()
    };
    let namespace = namespace.to_owned();
    let daemon = Embedded::start(Arc::new(adapter.host()), config, move || enter(&namespace))?;
    wait_for("carrier", || Ok(daemon.status()?.interfaces[0].state == LinkState::Up))?;
    Ok(daemon)
}

fn join_groups(adapter: &Adapter) -> Result<Vec<UdpSocket>> {
    let expected = adapter.attachments().len() + GROUPS as usize;
    let listen = |first: u32| {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        for number in first..first + GROUPS_PER_SOCKET {
            let group = Ipv4Addr::from_bits(Ipv4Addr::new(239, 78, 0, 0).to_bits() + number);
            socket.join_multicast_v4(&group, &Ipv4Addr::new(10, 77, 0, 1))?;
        }
        Ok(socket)
    };
    let sockets =
        (0..GROUPS).step_by(GROUPS_PER_SOCKET as usize).map(listen).collect::<Result<_>>()?;
    wait_for("the groups", || Ok(adapter.attachments().len() >= expected))?;
    Ok(sockets)
}

/// Each peer asks about an address that nobody has. So the daemon learns the peer and the kernel
/// does not, whose neighbour table is small and shared by all namespaces.
fn introduce_peers(adapter: &Adapter, daemon: &Embedded) -> Result<()> {
    let qp = || adapter.qps().pop().context("the daemon has no queue pair");
    for number in 0..PEERS {
        let gid = Gid::new(Gid::DEFAULT_PREFIX, Guid(0x0277_0000_0000_0000 + u64::from(number)));
        let sender = LinkAddr { qpn: Qpn(0x48), gid };
        let [high, low] = number.to_be_bytes();
        let sender_ip = Ipv4Addr::new(10, 78, high, low);
        let target_ip = Ipv4Addr::new(10, 79, 0, 1);
        let mut payload = ipoib::header(ethernet::ARP).to_vec();
        Arp { operation: Operation::Request, sender, sender_ip, target: None, target_ip }
            .write(&mut payload);
        wait_for("receive buffers", || Ok(qp()?.empty_buffers > 64))?;
        adapter.inject(&Datagram {
            source_lid: Lid(1000 + number),
            source_gid: gid,
            source_qpn: sender.qpn,
            qpn: qp()?.qpn,
            pkey: PKey::DEFAULT,
            qkey: qp()?.qkey,
            payload: &payload,
            ..Datagram::default()
        })?;
    }
    wait_for("the peers", || Ok(daemon.neighbours()?.neighbours.len() >= PEERS.into()))
}
