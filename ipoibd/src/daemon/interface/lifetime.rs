//! An interface starts, is given a port or new settings, and stops.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Context;
use datapath::{PacketThread, macs};
use netlink::Netlink;
use tracing::{info, warn};
use wire::Guid;
use wire::ipoib::Partition;

use super::adoption::earlier_home;
use super::desired;
use super::host_state::HostState;
use super::identity::{Identity, on_link};
use super::observed::{Duplicates, Observed, Ownership, TapState};
use super::state::{Attaches, Interface};
use super::tap_device::{TapDevice, placeholder};
use super::tenancy::{Tenancy, count_guests};
use crate::config::InterfaceConfig;
use crate::daemon::environment::Environment;
use crate::daemon::ids::InterfaceId;
use crate::daemon::inbox::Input;
use crate::daemon::lock::PartitionLock;
use crate::daemon::port::Port;

/// A successor needs the old QP's locked memory, but the control plane must not wait for a slow
/// adapter to detach many groups.
const QP_PATIENCE: Duration = Duration::from_millis(200);

/// What an interface knows of its TAP that a successor could not find out from the kernel.
#[derive(Clone)]
pub struct Handover {
    pub config: InterfaceConfig,
    /// The TAP's present name.
    pub name: String,
    ownership: Ownership,
    home: Option<Partition>,
}

impl Interface {
    /// Makes the QP and the TAP, whatever the port's state, and gives the TAP its addresses.
    /// `port` may say why it is absent.
    pub fn start(
        now: Instant,
        id: InterfaceId,
        config: InterfaceConfig,
        predecessor: Option<&Handover>,
        mut port: Result<&mut Port, String>,
        environment: &Environment,
    ) -> anyhow::Result<Self> {
        // What can be refused comes first, before there is an interface for anyone to notice.
        let (mut partition, mut lock, mut queue_pair) = (None, None, None);
        let wanted =
            desired::partition(&config, port.as_ref().ok().and_then(|port| port.info()), None);
        let tenancy = find_tenancy(&config, predecessor, wanted, environment)?;
        if let Ok(port) = &port {
            let directory = environment.lock_directory.as_deref();
            partition = tenancy.held().or(wanted);
            let take = |pkey| PartitionLock::take(directory, port.name(), pkey);
            lock = partition.map(|partition| take(partition.pkey())).transpose()?;
            queue_pair = Some(port.create_queue_pair(&config.packet_options())?);
        }
        let guid = port.as_ref().map(|port| port.guid()).map_err(String::clone);
        let device = TapDevice::open(&config, guid.as_ref().ok().copied(), environment)?;
        let thread = spawn_packet_thread(id, &config, &device, environment)
            .context("cannot start its threads")?;
        let ownership = match predecessor.filter(|_| device.is_adopted) {
            Some(Handover { config: old, ownership, .. }) => renew(ownership.clone(), old, &config),
            None => claim(device.find_ownership(&config, &environment.netlink)?, &config),
        };
        let (host, placeholder) = (device.state(), placeholder(&config));
        let lacks_carrier_control = !device.tap.has_carrier_control();
        let mut interface = Self {
            id,
            config,
            port: guid.clone(),
            observed: Observed {
                duplicates: Duplicates {
                    known: host.duplicates.clone(),
                    due: host.duplicates.clone(),
                },
                host,
                tap: TapState { placeholder, lacks_carrier_control, ..TapState::default() },
                tenancy: Tenancy { is_held: false, ..tenancy },
                ownership,
                lock: partition,
                has_stale_groups: device.is_adopted,
                ..Observed::default()
            },
            retries: Default::default(),
            due: None,
            thread,
            device,
            lock,
            memberships: None,
            last_detection: now,
            attaches: Attaches { pending: 0, void: 0, last_retry: now },
            watchdog: Default::default(),
            history: Default::default(),
        };
        if interface.device.is_adopted {
            info!("{}: adopted the interface of an earlier run", interface.name());
        }
        if let (Ok(port), Some(queue_pair)) = (&mut port, queue_pair) {
            interface.bind(now, port.guid());
            interface.install(queue_pair, port);
        }
        interface.reconcile(now, port.ok(), environment);
        Ok(interface)
    }

    /// From here on the TAP is removed only on purpose.
    pub fn outlive_a_crash(&self) {
        if let Err(error) = self.device.tap.set_persistent(true) {
            warn!("{}: cannot make the interface persistent: {error}", self.name());
        }
    }

    /// Gives the interface a port. If it had another, it must have left that one's partition.
    pub fn bind(&mut self, now: Instant, port: Guid) {
        self.port = Ok(port);
        // An earlier run may have given the link-local address of the other identity.
        let mac = macs::own(port, self.config.pkey);
        let identities = [Identity::Port(port), Identity::BesideKernel(mac)];
        let link_locals = identities.map(|identity| on_link(identity.link_local()));
        self.observed.ownership.addresses.extend(link_locals);
        self.retries.hasten();
        self.schedule(now);
    }

    /// Says why an interface that has never had a port still has none.
    pub fn await_device(&mut self, why: String) {
        if let Err(reason) = &mut self.port {
            *reason = why;
        }
    }

    /// Whether [`Interface::reconfigure`] can apply `new`, with no break in traffic.
    pub fn can_become(&self, new: &InterfaceConfig) -> bool {
        let fixed =
            |c: &InterfaceConfig| (c.device.clone(), c.port, c.pkey, c.offload, c.packet_options());
        self.has_its_tap() && fixed(&self.config) == fixed(new)
    }

    /// Takes new settings, and applies them before it returns. What fails is in its status.
    pub fn reconfigure(
        &mut self,
        now: Instant,
        new: InterfaceConfig,
        port: Option<&mut Port>,
        environment: &Environment,
    ) {
        let ownership = std::mem::take(&mut self.observed.ownership);
        self.observed.ownership = renew(ownership, &self.config, &new);
        self.config = new;
        self.retry_duplicates(now);
        self.retries.hasten();
        self.reconcile(now, port, environment);
    }

    pub fn handover(&self) -> Handover {
        let ownership = self.observed.ownership.clone();
        let (config, home) = (self.config.clone(), self.observed.tenancy.home);
        Handover { config, name: self.name().to_owned(), ownership, home }
    }

    pub fn guest_count(&self, netlink: &Netlink) -> usize {
        count_guests(&self.observed.host, netlink)
    }

    /// Lets the interface take its guests to the partition that the settings mean.
    pub fn release_guests(&mut self) {
        self.observed.tenancy = Tenancy::default();
    }

    /// Whether `config` would take the interface out of the partition that it is in on `port`.
    pub fn would_change_partition(&self, config: &InterfaceConfig, port: Option<&Port>) -> bool {
        let home = self.observed.tenancy.home;
        config.pkey != self.config.pkey
            && desired::partition(config, port.and_then(Port::info), None) != home
    }

    pub fn stop(mut self, now: Instant, port: Option<&mut Port>, keep_tap: bool) {
        if let Some(port) = port {
            self.leave_partition(now, port);
        }
        // These fail only for an interface that someone has deleted already.
        let _ = self.device.tap.set_carrier(false);
        let _ = self.device.tap.set_persistent(keep_tap);
        let fate = if keep_tap { "stopped; the interface stays" } else { "removed" };
        info!("{}: {fate}", self.name());
        let (report, ended) = mpsc::channel();
        self.thread.stop(move || _ = report.send(()));
        let _ = ended.recv_timeout(QP_PATIENCE);
    }
}

/// The lock is taken before the TAP is opened, so its guests must be known before that.
fn find_tenancy(
    config: &InterfaceConfig,
    predecessor: Option<&Handover>,
    wanted: Option<Partition>,
    Environment { netlink, observer, .. }: &Environment,
) -> netlink::Result<Tenancy> {
    let Some((index, home)) = earlier_home(&config.name, netlink)? else {
        return Ok(Tenancy::default());
    };
    let mut tenancy =
        Tenancy { home: predecessor.map_or(Some(home), |own| own.home), is_held: false };
    if let Some(stack) = observer.stack(netlink, index)? {
        tenancy.review(wanted, &HostState::from(&stack), netlink);
    }
    Ok(tenancy)
}

fn spawn_packet_thread(
    id: InterfaceId,
    config: &InterfaceConfig,
    device: &TapDevice,
    environment: &Environment,
) -> Result<PacketThread, datapath::SpawnError> {
    let inbox = environment.inbox.clone();
    let report = move |report| inbox.send(Input::Packets(id, report));
    PacketThread::spawn(Arc::clone(&device.tap), &config.packet_options(), report)
}

/// A configured address is ours, even if the TAP had it already.
fn claim(mut ownership: Ownership, config: &InterfaceConfig) -> Ownership {
    ownership.addresses.extend(&config.addresses);
    ownership
}

/// New settings give back what an administrator has deleted, and replace a limit that they change.
pub(super) fn renew(
    mut ownership: Ownership,
    old: &InterfaceConfig,
    new: &InterfaceConfig,
) -> Ownership {
    ownership.deleted_addresses.clear();
    ownership.routes.values_mut().for_each(|is_there| *is_there = false);
    if old.mtu != new.mtu {
        ownership.mtu_limit = new.mtu.map(u32::from);
    }
    claim(ownership, new)
}
