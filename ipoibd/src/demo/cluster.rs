//! The subnet and its hosts, each with an adapter, a namespace and a daemon.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use fabric_soft::{Adapter, AdapterConfig, Partition, Subnet, SubnetConfig};
use netlink::Netlink;
use tempfile::TempDir;
use wire::PKey;

use super::args::DemoArgs;
use super::interrupt::Interrupt;
use super::namespace::{Name, Namespace};
use crate::config::{Config, InterfaceTable};
use crate::daemon::Embedded;
use crate::report::{InterfaceStatus, LinkState};

const DEFAULT_PREFIX: &str = "ipoib";
const LOOPBACK_INDEX: u32 = 1;

pub struct Cluster {
    pub subnet: Subnet,
    /// There are at least two hosts.
    pub hosts: Vec<Host>,
    /// Holds the control sockets and the tools' output.
    pub directory: TempDir,
}

impl Cluster {
    /// Returns when every host can use each of its addresses.
    pub fn start(args: &DemoArgs, interrupt: &Interrupt) -> Result<Self> {
        let partitions = vec![Partition { mtu: args.ib_mtu, ..Partition::ipoib(PKey::DEFAULT) }];
        let subnet = Subnet::new(SubnetConfig { partitions, ..SubnetConfig::default() });
        // TMPDIR may be too long for a socket's path, or be hidden by the demo's own /run.
        let directory = TempDir::with_prefix_in("ipoibd-demo-", "/tmp")?;
        let mut cluster = Self { subnet, hosts: Vec::new(), directory };
        for number in 1..=args.hosts {
            interrupt.check()?;
            let adapter = cluster.subnet.add_adapter(AdapterConfig::default());
            cluster.hosts.push(Host::start(args, number, adapter, cluster.directory.path())?);
        }
        for host in &cluster.hosts {
            interrupt.wait_for(&format!("the link of {}", host.name), || host.is_ready())?;
        }
        Ok(cluster)
    }
}

impl Drop for Cluster {
    /// The kernel takes tens of milliseconds to remove an interface, so all go at once.
    fn drop(&mut self) {
        thread::scope(|scope| {
            for host in self.hosts.drain(..) {
                // If no thread can be had, the host is dropped here instead.
                thread::Builder::new().spawn_scoped(scope, || drop(host)).ok();
            }
        });
    }
}

pub struct Host {
    pub name: String,
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    pub socket: PathBuf,
    pub adapter: Adapter,
    pub namespace: Namespace,
    daemon: Embedded,
    netlink: Netlink,
    _published: Option<Name>,
}

impl Host {
    fn start(args: &DemoArgs, number: u8, adapter: Adapter, directory: &Path) -> Result<Self> {
        let name = format!("{}{number}", args.prefix.as_deref().unwrap_or(DEFAULT_PREFIX));
        let namespace = Namespace::new()?;
        // A namespace without a name goes with the process, even at SIGKILL.
        let is_named = args.keep || args.prefix.is_some();
        let _published = is_named.then(|| namespace.publish(&name)).transpose()?;
        let netlink = namespace.inside(|| Ok(Netlink::open()?))?;
        netlink.set_up(LOOPBACK_INDEX, true)?;

        let ipv4 = Ipv4Addr::new(10, 77, 0, number);
        let ipv6 = format!("fd77::{number}").parse()?;
        let addresses = vec![format!("{ipv4}/24").parse()?, format!("{ipv6}/64").parse()?];
        let interface = InterfaceTable {
            addresses,
            offload: args.offload,
            workers: args.workers,
            ..Default::default()
        };
        let socket = directory.join(format!("{name}.sock"));
        let config =
            Config { socket: socket.clone(), interfaces: vec![interface], ..Config::default() };
        let own_namespace = namespace.clone();
        let daemon =
            Embedded::start(Arc::new(adapter.host()), config, move || own_namespace.enter())
                .with_context(|| format!("cannot start the daemon of {name}"))?;
        Ok(Self { name, ipv4, ipv6, socket, adapter, namespace, daemon, netlink, _published })
    }

    pub fn status(&self) -> Result<InterfaceStatus> {
        self.daemon.status()?.interfaces.pop().context("the daemon has no interface")
    }

    pub fn index(&self) -> Result<u32> {
        self.status()?.ifindex.context("the interface has gone")
    }

    fn is_ready(&self) -> Result<bool> {
        let addresses = self.netlink.addresses(self.index()?)?;
        Ok(self.status()?.state == LinkState::Up && addresses.iter().all(|a| !a.tentative))
    }
}
