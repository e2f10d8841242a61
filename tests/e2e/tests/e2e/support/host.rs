//! A machine: an adapter, a namespace and a daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_soft::{Adapter, AdapterConfig, Subnet};
use ipoibd::config::{Config, InterfaceTable};
use ipoibd::daemon::Embedded;
use ipoibd::report::{Group, GroupState, InterfaceStatus, LinkState};
use netlink::Netlink;
use serde_json::Value;
use tempfile::TempDir;
use wire::Mgid;
use wire::sa::JoinState;

use super::{Namespace, eventually, ip, wait_for};

pub struct Host {
    daemon: Option<Embedded>,
    pub config: Config,
    pub adapter: Adapter,
    /// Those that the machine lists after `adapter`.
    pub more_adapters: Vec<Adapter>,
    pub subnet: Subnet,
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
    namespace: Namespace,
    directory: TempDir,
}

impl Deref for Host {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Host {
    /// With 10.77.0.`number`/16 and fd77::`number`/64. Its daemon is not yet running.
    pub fn new(subnet: &Subnet, number: u8) -> Self {
        Self::with_adapter(subnet, number, AdapterConfig::default())
    }

    pub fn with_adapter(subnet: &Subnet, number: u8, adapter: AdapterConfig) -> Self {
        let (namespace, directory) = (Namespace::new(), TempDir::new().unwrap());
        let (ipv4, ipv6) = (ip(&format!("10.77.0.{number}")), ip(&format!("fd77::{number}")));
        let addresses = [format!("{ipv4}/16"), format!("{ipv6}/64")].map(|a| a.parse().unwrap());
        let workers = std::env::var("IPOIBD_WORKERS").map_or(1, |count| count.parse().unwrap());
        let config = Config {
            socket: directory.path().join("control"),
            interfaces: vec![InterfaceTable {
                addresses: addresses.into(),
                workers,
                ..Default::default()
            }],
            ..Config::default()
        };
        let (adapter, subnet) = (subnet.add_adapter(adapter), subnet.clone());
        Self {
            daemon: None,
            config,
            adapter,
            more_adapters: Vec::new(),
            subnet,
            ipv4,
            ipv6,
            namespace,
            directory,
        }
    }

    /// The first interface's settings, for the next start or reload.
    pub fn settings(&mut self) -> &mut InterfaceTable {
        &mut self.config.interfaces[0]
    }

    pub fn try_start(&mut self) -> anyhow::Result<()> {
        let namespace = self.namespace.clone();
        let log = fs::File::options().create(true).append(true).open(self.log_path())?;
        let enter = move || {
            let logger = tracing_subscriber::fmt().with_writer(Arc::new(log)).finish();
            // It is to last as long as the daemon's thread.
            std::mem::forget(tracing::subscriber::set_default(logger));
            namespace.enter()
        };
        let adapters = [&self.adapter].into_iter().chain(&self.more_adapters);
        let fabric = Arc::new(fabric_soft::Host::new(adapters.cloned()));
        self.daemon = Some(Embedded::start(fabric, self.config.clone(), enter)?);
        Ok(())
    }

    pub fn start(&mut self) {
        self.try_start().unwrap();
    }

    pub fn stop(&mut self) {
        self.daemon = None;
    }

    /// Leaves what SIGKILL does. The lab sends the real signal.
    pub fn kill(&mut self) {
        self.daemon.take().expect("the daemon is not running").kill();
    }

    /// The log and `status` have whatever failed.
    pub fn reload(&self) {
        self.daemon().reload(self.config.clone()).ok();
    }

    /// One request of the control protocol, and its answer.
    pub fn ask(&self, mut request: Value) -> Value {
        let mut stream = UnixStream::connect(&self.config.socket).unwrap();
        request["version"] = 1.into();
        writeln!(stream, "{request}").unwrap();
        serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
    }

    /// The files beside the control socket whose names end so.
    pub fn records(&self, suffix: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.directory.path()).unwrap().map(|entry| entry.unwrap().path());
        paths
            .filter(|path| {
                path.to_str()
                    .is_some_and(|path| path.contains("control.") && path.ends_with(suffix))
            })
            .collect()
    }

    pub fn daemon(&self) -> &Embedded {
        self.daemon.as_ref().expect("the daemon is not running")
    }

    fn log_path(&self) -> PathBuf {
        self.directory.path().join("log")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    /// The first interface.
    pub fn status(&self) -> InterfaceStatus {
        self.daemon().status().unwrap().interfaces.remove(0)
    }

    pub fn index(&self) -> u32 {
        self.status().ifindex.unwrap()
    }

    /// The kernel's view of the first interface.
    pub fn tap(&self) -> Value {
        self.link(&self.status().name)
    }

    pub fn has_carrier(&self) -> bool {
        self.tap()["flags"].as_array().unwrap().contains(&"LOWER_UP".into())
    }

    pub fn group(&self, mgid: Mgid) -> Option<Group> {
        self.daemon().groups().unwrap().groups.into_iter().find(|group| group.mgid == mgid)
    }

    /// One of the first interface's counters, drops or gauges.
    pub fn count(&self, name: &str) -> u64 {
        let stats = self.daemon().stats().unwrap().interfaces.remove(0);
        *stats.counters.get(name).or(stats.drops.get(name)).or(stats.gauges.get(name)).expect(name)
    }

    pub fn sa_count(&self, name: &str) -> u64 {
        self.daemon().stats().unwrap().ports[0].sa[name]
    }

    /// What the SA lists the port as.
    pub fn membership(&self, mgid: Mgid) -> JoinState {
        self.adapter.memberships().get(&mgid).copied().unwrap_or(JoinState::NONE)
    }

    pub fn is_attached(&self, mgid: Mgid) -> bool {
        self.adapter.attachments().iter().any(|(attached, ..)| *attached == mgid)
    }

    /// Waits until every interface is up, with usable addresses and all its groups.
    #[track_caller]
    pub fn await_up(&self) {
        let netlink = self.inside(Netlink::open).unwrap();
        let is_ready = |interface: &InterfaceStatus| {
            let (Some(index), Some(pkey)) = (interface.ifindex, interface.pkey) else {
                return false;
            };
            let is_attached = |&ip| self.is_attached(wire::ipoib::Partition::new(pkey).group(ip));
            let groups = netlink.memberships(&[index].into()).unwrap().groups;
            interface.state == LinkState::Up
                && netlink.addresses(index).unwrap().iter().all(|address| !address.tentative)
                && groups.iter().map(|(_, group)| group).filter(is_on_link).all(is_attached)
        };
        wait_for("the link", || self.daemon().status().unwrap().interfaces.iter().all(is_ready));
        self.await_agreement();
    }

    /// Waits until the first interface has no carrier, for a reason with these words.
    #[track_caller]
    pub fn await_down(&self, words: &str) {
        let has_reason = || self.status().reason.is_some_and(|reason| reason.contains(words));
        wait_for(&format!("the reason `{words}`"), has_reason);
        assert_eq!(self.status().state, LinkState::Down);
        assert!(self.tap().is_null() || !self.has_carrier());
    }

    /// Waits until the SA and the adapter hold just what the daemon says that it holds.
    #[track_caller]
    pub fn await_agreement(&self) {
        assert!(eventually(|| self.disagreement().is_none()), "{:?}", self.disagreement());
    }

    fn disagreement(&self) -> Option<String> {
        let mut groups = self.daemon().groups().unwrap().groups;
        // A sender's group need not exist.
        groups.retain(|group| group.state != GroupState::Failed);
        let mlid = |group: &Group| self.subnet.group(group.mgid).map(|record| record.mlid);
        if let Some(odd) =
            groups.iter().find(|g| g.state != GroupState::Joined || g.mlid != mlid(g))
        {
            return Some(format!("the SA has MLID {:?} for {odd:?}", mlid(odd)));
        }
        let claimed: BTreeMap<_, _> = groups.iter().map(|g| (g.mgid, g.join_state)).collect();
        let listed = self.adapter.memberships();
        // On a shared port nothing is left, so the SA also lists what the daemon once held.
        let agrees = if self.status().shared {
            claimed.iter().all(|(mgid, &state)| listed.get(mgid).is_some_and(|s| s.contains(state)))
        } else {
            listed == claimed
        };
        if !agrees {
            return Some(format!("the daemon claims {claimed:?} and the SA lists {listed:?}"));
        }
        let claimed: BTreeSet<_> =
            groups.iter().filter(|group| group.attached).map(|g| (g.mgid, g.mlid)).collect();
        let attached = self.adapter.attachments().into_iter();
        let attached = attached.map(|(mgid, mlid, _)| (mgid, Some(mlid))).collect();
        (claimed != attached).then(|| format!("it claims {claimed:?}; attached are {attached:?}"))
    }
}

/// An interface-local IPv6 group never leaves its host.
fn is_on_link(group: &&IpAddr) -> bool {
    !matches!(group, IpAddr::V6(group) if group.segments()[0] & 0xf < 2)
}

impl Drop for Host {
    /// Shows what a failed test's reader needs.
    fn drop(&mut self) {
        let Some(daemon) = self.daemon.as_ref().filter(|_| std::thread::panicking()) else {
            return;
        };
        eprintln!("--- {}\n{}{:?}", self.ipv4, self.log(), daemon.status());
        eprintln!("adapter: {:?}", self.adapter.counters());
        let neighbours = daemon.neighbours().unwrap_or_default().neighbours;
        neighbours.iter().take(20).for_each(|neighbour| eprintln!("{neighbour:?}"));
        for interface in daemon.stats().unwrap_or_default().interfaces {
            let counts = interface.counters.iter().chain(&interface.drops).chain(&interface.gauges);
            eprintln!("{:?}", counts.filter(|(_, count)| **count > 0).collect::<Vec<_>>());
        }
    }
}
