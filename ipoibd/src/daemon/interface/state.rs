//! What an interface consists of, and what the rest of the daemon may ask of it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Instant;

use datapath::{Command, PacketThread};
use mcast_core::JoinError;
use tracing::warn;
use wire::Guid;
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;

use super::host_state::Top;
use super::memberships::Memberships;
use super::observed::Observed;
use super::retries::Retries;
use super::tap_device::TapDevice;
use super::watchdog::Watchdog;
use crate::config::InterfaceConfig;
use crate::daemon::ids::InterfaceId;
use crate::daemon::lock::PartitionLock;
use crate::daemon::log_limit::LogLimit;
use crate::daemon::port::{Port, Ports};
use crate::diagnosis::Diagnosis;

pub struct Interface {
    pub id: InterfaceId,
    pub config: InterfaceConfig,
    /// Its port's GUID, or why it has no port yet.
    pub(super) port: Result<Guid, String>,
    pub(super) observed: Observed,
    pub(super) retries: Retries,
    /// When to reconcile, apart from retries.
    pub(super) due: Option<Instant>,
    pub(super) thread: PacketThread,
    pub(super) device: TapDevice,
    pub(super) lock: Option<PartitionLock>,
    /// Exists for as long as [`Observed::partition`] does.
    pub(super) memberships: Option<Memberships>,
    /// When duplicate addresses were last tried again.
    pub(super) last_detection: Instant,
    pub(super) attaches: Attaches,
    pub(super) watchdog: Watchdog,
    pub(super) history: History,
}

/// The attachments that the packet thread has been asked for.
pub(super) struct Attaches {
    /// Those that it has not reported, and how many of them belong to a QP that is gone.
    pub pending: usize,
    pub void: usize,
    pub last_retry: Instant,
}

/// What only `status`, `stats` and the log need.
#[derive(Default)]
pub(super) struct History {
    pub carrier_changes: u64,
    pub broadcast_error: Option<JoinError>,
    /// Whether the last attempt to read the host failed.
    pub is_host_unread: bool,
    /// Why the interface was down at the last tick, and the last reason that was logged.
    pub last_reason: Option<String>,
    pub logged_reason: Option<String>,
    pub log_limit: LogLimit,
}

impl Interface {
    /// Its present name, which an administrator may have changed.
    pub fn name(&self) -> &str {
        &self.observed.host.name
    }

    pub fn port_guid(&self) -> Option<Guid> {
        self.port.as_ref().ok().copied()
    }

    pub fn port_in<'a>(&self, ports: &'a mut Ports) -> Option<&'a mut Port> {
        ports.get_mut(&self.port_guid()?)
    }

    pub fn partition(&self) -> Option<Partition> {
        self.observed.partition()
    }

    /// The attributes that the link's groups take.
    pub fn link_record(&self) -> Option<&McMemberRecord> {
        self.memberships.as_ref()?.attributes()
    }

    pub fn is_up(&self) -> bool {
        self.observed.tap.has_carrier
    }

    pub fn has_its_tap(&self) -> bool {
        self.observed.host.departure.is_none()
    }

    /// The index of the device that has the host's neighbours.
    pub fn host_index(&self) -> u32 {
        self.observed.host.top.index
    }

    /// The indices of the TAP and of all that is above it.
    pub fn devices(&self) -> impl Iterator<Item = u32> {
        self.observed.host.devices.iter().copied().filter(|_| self.has_its_tap())
    }

    /// The index of the bond or team that it is a port of.
    pub fn bond(&self) -> Option<u32> {
        self.observed.host.bond.as_ref().map(|bond| bond.index)
    }

    /// Whether the packet thread has been told that a bond is using another port.
    pub fn is_standby(&self) -> bool {
        self.observed.thread.host.as_ref().is_some_and(|host| host.is_standby)
    }

    pub fn guest_groups(&self) -> &BTreeSet<IpAddr> {
        &self.observed.listeners.guests
    }

    /// The bond or team that would use all its ports at once, if it is in one.
    pub fn balancing_bond(&self) -> Option<u32> {
        self.observed.host.bond.as_ref().filter(|bond| bond.uses_all_ports).map(|bond| bond.index)
    }

    pub fn is_spare(&self) -> bool {
        self.observed.is_spare
    }

    pub fn top(&self) -> &Top {
        &self.observed.host.top
    }

    pub fn is_stuck(&self) -> bool {
        self.watchdog.is_stuck()
    }

    pub fn needs_fast_tick(&self) -> bool {
        !self.is_up() || self.is_in_team()
    }

    pub(super) fn is_in_team(&self) -> bool {
        self.observed.host.bond.as_ref().is_some_and(|bond| bond.is_team)
    }

    /// Has the interface reconciled in the next turn.
    pub fn schedule(&mut self, now: Instant) {
        self.due.get_or_insert(now);
    }

    /// When to call [`Interface::reconcile`].
    pub fn deadline(&self) -> Option<Instant> {
        let settling = self.memberships.as_ref().and_then(Memberships::deadline);
        [self.due, self.retries.deadline(), settling].into_iter().flatten().min()
    }

    pub fn send(&self, command: Command) {
        self.thread.send(command);
    }

    pub(super) fn warn(&mut self, now: Instant, message: impl Display) {
        let name = &self.observed.host.name;
        if self.history.log_limit.admits(now, name) {
            warn!("{name}: {message}");
        }
    }

    /// Logs the kernel's refusal of something that is not worth trying again.
    pub(super) fn warn_of_refusal<T>(&mut self, now: Instant, outcome: netlink::Result<T>) {
        match outcome {
            Err(error) if !error.is_gone() => self.warn(now, Diagnosis::from(error)),
            _ => {}
        }
    }
}
