//! One IPoIB interface, as the control plane sees it.

mod inputs;
mod memberships;
mod reconcile;
mod sharing;
mod status;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datapath::{Command, Link, PacketThread, Tuning, macs};
use fabric::{PortName, QueuePair};
use mcast_core::{JoinError, QpId};
use tracing::{info, warn};
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;
use wire::{Guid, Qpn};

use super::host::HostSide;
use super::inbox::Input;
use super::lock::PartitionLock;
use super::log_limit::LogLimit;
use super::{Environment, Port, TICK};
use crate::config::InterfaceConfig;
use memberships::Memberships;
use sharing::Sharing;

/// How long the packet thread's pulse may stand still.
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// Nothing tells us when another program frees room in the adapter.
const RETRY_ATTACH_AFTER: Duration = Duration::from_secs(2);

/// Also names the interface's QP to the join engine. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceId(pub u32);

impl From<InterfaceId> for QpId {
    fn from(id: InterfaceId) -> Self {
        Self(id.0)
    }
}

impl From<QpId> for InterfaceId {
    fn from(id: QpId) -> Self {
        Self(id.0)
    }
}

/// The partition that the interface is in, and all that depends on it.
struct Tenancy {
    partition: Partition,
    _lock: PartitionLock,
    memberships: Memberships,
    sharing: Sharing,
    /// The broadcast group's record. It outlasts a lost membership, as the link does, unless the
    /// port went down or the SA refuses the group.
    broadcast: Option<McMemberRecord>,
    broadcast_error: Option<JoinError>,
}

/// What the packet thread has been given, and has confirmed.
#[derive(Default)]
struct Forwarding {
    qpn: Option<Qpn>,
    link: Option<Link>,
    link_confirmed: bool,
    host: Option<datapath::Host>,
    /// Attachments not yet reported, and how many of those belong to a QP that is gone.
    attaches_pending: usize,
    attaches_void: usize,
}

/// Set by a step that failed. It is tried again after the next tick.
struct Fault {
    reason: String,
    retry: bool,
}

pub struct Interface {
    pub id: InterfaceId,
    pub config: InterfaceConfig,
    pub port: Option<Guid>,
    /// Why there is no port yet.
    pub awaited_device: String,
    /// Rises whenever [`Interface::partition`] or [`Interface::link_record`] changes.
    pub link_version: u64,
    thread: PacketThread,
    host: HostSide,
    tenancy: Option<Tenancy>,
    forwarding: Forwarding,
    fault: Option<Fault>,
    carrier: bool,
    host_groups: BTreeSet<IpAddr>,
    guest_groups: BTreeSet<IpAddr>,
    /// Those of the guests that the other slaves of a bond have seen.
    siblings_groups: BTreeSet<IpAddr>,
    host_groups_are_stale: bool,
    wanted_groups_changed: bool,
    host_changed: bool,
    /// Whether an earlier run may have left memberships behind.
    must_clean_up: bool,
    /// The reason at the last tick, and the last one that was logged.
    last_reason: Option<String>,
    logged_reason: Option<String>,
    log_limit: LogLimit,
    pulse: u64,
    silence: Duration,
    since_attach_retry: Duration,
}

impl Interface {
    /// Makes the QP and the TAP, whatever the port's state. `port` may say why it is absent.
    pub fn start(
        now: Instant,
        id: InterfaceId,
        config: InterfaceConfig,
        mut port: Result<&mut Port, String>,
        environment: &Environment,
    ) -> anyhow::Result<Self> {
        // What can be refused comes first, before there is an interface for anyone to notice.
        let (mut tenancy, mut queue_pair) = (None, None);
        if let Ok(port) = &port {
            if let Some(partition) = reconcile::wanted_partition(&config, None, port) {
                tenancy = Some(Tenancy::begin(id, partition, port, environment)?);
            }
            queue_pair = Some(port.create_queue_pair()?);
        }
        let host = HostSide::open(
            &config,
            port.as_ref().ok().map(|port| port.guid()),
            &environment.netlink,
        )?;
        let inbox = environment.inbox.clone();
        let tuning = Tuning { cpu: config.cpu, busy_poll: config.busy_poll };
        let report = move |report| inbox.send(Input::Packets(id, report));
        let mut interface = Self {
            id,
            config,
            port: None,
            awaited_device: port.as_ref().err().cloned().unwrap_or_default(),
            link_version: 0,
            thread: PacketThread::spawn(Arc::clone(&host.tap), tuning, report)?,
            must_clean_up: host.adopted,
            host,
            tenancy: None,
            forwarding: Forwarding::default(),
            fault: None,
            carrier: false,
            host_groups: BTreeSet::new(),
            guest_groups: BTreeSet::new(),
            siblings_groups: BTreeSet::new(),
            host_groups_are_stale: true,
            wanted_groups_changed: true,
            host_changed: true,
            last_reason: None,
            logged_reason: None,
            log_limit: LogLimit::default(),
            pulse: 0,
            silence: Duration::ZERO,
            since_attach_retry: Duration::ZERO,
        };
        if interface.host.adopted {
            info!("{}: adopted the interface of an earlier run", interface.name());
        }
        if let (Ok(port), Some(queue_pair)) = (&mut port, queue_pair) {
            interface.bind(&port.name, environment);
            interface.install(queue_pair, port);
            if let Some(tenancy) = tenancy {
                interface.enter_partition(now, tenancy, port, environment);
            }
        }
        Ok(interface)
    }

    /// From here on the TAP is removed only on purpose.
    pub fn outlive_a_crash(&self) {
        if let Err(error) = self.host.tap.set_persistent(true) {
            warn!("{}: cannot make the interface persistent: {error}", self.name());
        }
    }

    pub fn stop(mut self, now: Instant, port: Option<&mut Port>, keep_tap: bool) {
        if let Some(port) = port {
            self.leave_partition(now, port);
        }
        // This fails only for an interface that someone has deleted already.
        let _ = self.host.tap.set_persistent(keep_tap);
        info!(
            "{}: {}",
            self.name(),
            if keep_tap { "stopped; the interface stays" } else { "removed" }
        );
    }

    pub fn bind(&mut self, port: &PortName, environment: &Environment) {
        self.port = Some(port.guid);
        self.host_changed = true;
        let outcome =
            self.host.take_mac(macs::own(port.guid, self.config.pkey), &environment.netlink);
        self.check(outcome);
    }

    fn install(&mut self, queue_pair: QueuePair, port: &mut Port) {
        self.forget_queue_pair();
        self.forwarding.qpn = Some(queue_pair.qpn());
        self.send(Command::SetQueuePair(Some(Box::new(queue_pair))));
        self.forwarding.attaches_void = self.forwarding.attaches_pending;
        port.engine.reset_qp(self.id.into());
    }

    /// Notes that the packet thread has lost its queue pair, or is about to, and the link with it.
    fn forget_queue_pair(&mut self) {
        (self.forwarding.qpn, self.forwarding.link, self.forwarding.link_confirmed) =
            (None, None, false);
    }

    /// Whether [`Interface::reconfigure`] can apply `new`, with no break in traffic.
    pub fn can_become(&self, new: &InterfaceConfig) -> bool {
        let fixed =
            |c: &InterfaceConfig| (c.device.clone(), c.port, c.pkey, c.offload, c.cpu, c.busy_poll);
        self.host.departure.is_none() && fixed(&self.config) == fixed(new)
    }

    pub fn reconfigure(&mut self, new: InterfaceConfig, environment: &Environment) {
        let old = std::mem::replace(&mut self.config, new);
        if old.mtu != self.config.mtu {
            self.host.mtu.set_limit(self.config.mtu);
        }
        if old.addresses != self.config.addresses {
            let netlink = &environment.netlink;
            let mut dropped =
                old.addresses.iter().filter(|cidr| !self.config.addresses.contains(cidr));
            let outcome = dropped
                .try_for_each(|&cidr| netlink.delete_address(self.host.index(), cidr))
                .and_then(|()| {
                    self.host.add_addresses(self.config.addresses.iter().copied(), netlink)
                });
            self.check(outcome);
        }
        self.host_changed = true;
    }

    /// Takes off the TAP what its successor, which knows only `new`, would mistake for an
    /// administrator's settings.
    pub fn hand_over(&mut self, new: InterfaceConfig, environment: &Environment) {
        let moves = (&new.device, new.port) != (&self.config.device, self.config.port);
        self.reconfigure(new, environment);
        let mut outcome = self.host.apply_mtu(&environment.netlink);
        if moves {
            outcome = outcome.and_then(|()| self.host.drop_link_local(&environment.netlink));
        }
        self.check(outcome);
    }

    pub fn has_its_tap(&self) -> bool {
        self.host.departure.is_none()
    }

    /// Its present name, which an administrator may have changed.
    pub fn name(&self) -> &str {
        &self.host.view.link.name
    }

    pub fn partition(&self) -> Option<Partition> {
        self.tenancy.as_ref().map(|tenancy| tenancy.partition)
    }

    /// The attributes that the link's groups take.
    pub fn link_record(&self) -> Option<&McMemberRecord> {
        self.tenancy.as_ref()?.memberships.attributes()
    }

    /// The index of the bond that it is a slave of.
    pub fn bond(&self) -> Option<u32> {
        self.host.view.bond().map(|bond| bond.index)
    }

    pub fn is_standby(&self) -> bool {
        self.host.view.is_standby()
    }

    pub fn guest_groups(&self) -> &BTreeSet<IpAddr> {
        &self.guest_groups
    }

    pub fn set_siblings_groups(&mut self, groups: BTreeSet<IpAddr>) {
        self.wanted_groups_changed |= groups != self.siblings_groups;
        self.siblings_groups = groups;
    }

    pub fn send(&self, command: Command) {
        self.thread.send(command);
    }

    pub fn tick(&mut self, polls_groups: bool, mut port: Option<&mut Port>) {
        self.since_attach_retry += TICK;
        if let Some(port) = port.as_mut().filter(|_| self.since_attach_retry >= RETRY_ATTACH_AFTER)
        {
            self.since_attach_retry = Duration::ZERO;
            port.engine.retry_attachments(self.id.into());
        }
        self.host_groups_are_stale |= polls_groups;
        if let Some(fault) = &mut self.fault {
            fault.retry = true;
        }
        // Ticks are counted, not timed, so that a suspended process is not taken for a stuck one.
        let pulse = self.thread.pulse();
        let stood_still = std::mem::replace(&mut self.pulse, pulse) == pulse;
        self.silence = if stood_still { self.silence + TICK } else { Duration::ZERO };
        self.log_lasting_reason(port.as_deref());
    }

    pub fn is_stuck(&self) -> bool {
        self.silence >= STUCK_AFTER
    }

    fn warn(&mut self, message: impl Display) {
        let name = &self.host.view.link.name;
        if self.log_limit.admits(Instant::now(), name) {
            warn!("{name}: {message}");
        }
    }

    /// Logs the kernel's refusal of something that the link can live without.
    fn check(&mut self, outcome: netlink::Result<()>) {
        match outcome {
            Err(error) if !error.is_gone() => self.warn(error),
            _ => {}
        }
    }
}
