//! One IPoIB interface, as the control plane sees it.
//!
//! It has three parts, each with its own state and steps: the TAP, the packet path and the
//! partition. News only changes what is [`Observed`]. From that and the settings, `desired` works
//! out what should hold, and `diff` lists the steps to it; both are pure functions. A
//! `Reconciliation` has the parts take those steps.

mod desired;
mod diff;
mod identity;
mod lock;
mod log;
mod memberships;
mod observed;
mod packet_path;
mod partition;
mod reconciliation;
mod retries;
mod status;
mod tap;
mod tenancy;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use datapath::{Command, PathOutcome, Report};
use fabric::PortState;
use mcast_core::{AttachState, Event};
use netlink::News;
use tokio::sync::oneshot;
use tracing::info;
use wire::sa::McMemberRecord;
use wire::{Guid, Lid, Mgid, ipoib};

pub use self::desired::configured_partition;
use self::diff::{Step, ThreadStep};
pub use self::identity::Identity;
pub use self::lock::{LOCK_DIRECTORY, PartitionLock};
use self::log::Log;
use self::observed::Listeners;
pub use self::observed::{Observed, Siblings};
use self::packet_path::PacketPath;
use self::partition::Partition;
use self::reconciliation::Reconciliation;
use self::retries::Retries;
pub use self::status::View;
use self::tap::{Departure, TapDevice};
pub use self::tap::{HostState, Top, is_mtu_of_a_link};
use self::tenancy::Tenancy;
use super::kernel_names::{self, Seat};
use super::port::{KernelUse, Port, Ports};
use super::records::{Recorder, TapRecord};
use super::taps::{Existing, TapStatus};
use crate::config::{DeviceChoice, InterfaceConfig};
use crate::daemon::environment::Environment;
use crate::daemon::host::NoPort;
use crate::daemon::ids::InterfaceId;
use crate::diagnosis::Diagnosis;
use crate::plan::Origin;
use crate::plan::takeover::is_trial_name;

/// Nothing tells us when another program frees room in the adapter, or another node an address.
/// A try of an address takes the kernel up to two seconds.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// What an interface is told to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub config: InterfaceConfig,
    pub origin: Origin,
}

pub struct Interface {
    id: InterfaceId,
    assignment: Assignment,
    /// Its port's GUID, or why it has no port yet.
    port: Result<Guid, NoPort>,
    tap: TapDevice,
    path: PacketPath,
    partition: Option<Partition>,
    listeners: Listeners,
    siblings: Siblings,
    tenancy: Tenancy,
    retries: Retries,
    /// When to reconcile, apart from retries.
    due: Option<Instant>,
    /// When failed attachments and duplicate addresses were last tried again.
    last_retry: Instant,
    recorder: Recorder,
    log: Log,
}

impl Interface {
    /// Makes the QP, whatever the port's state, and makes a TAP or adopts `existing`. If `rival_in`
    /// names an interface that is in its partition, it stays out until the loop has chosen one of them.
    pub fn start(
        now: Instant,
        id: InterfaceId,
        assignment: Assignment,
        existing: Option<&Existing>,
        mut port: Result<&mut Port, NoPort>,
        rival_in: impl Fn(ipoib::Partition) -> Option<String>,
        environment: &Environment,
    ) -> Result<Self> {
        let config = &assignment.config;
        let info = port.as_ref().ok().and_then(|port| port.info());
        let configured = configured_partition(config, info, None);
        let tenancy = Tenancy::of(existing, configured, environment);
        let wanted = tenancy.held().or(configured);
        let rival = wanted.and_then(rival_in);
        // What can be refused comes first, before there is an interface for anyone to notice.
        let (mut partition, mut queue_pair) = (None, None);
        if let Ok(port) = &port {
            let enter =
                |wanted| Partition::enter(id, wanted, existing.is_some(), port, environment);
            partition = wanted.filter(|_| rival.is_none()).map(enter).transpose()?;
            queue_pair = Some(port.create_queue_pair(&config.packet_options())?);
        }
        let guid = port.as_ref().map(|port| port.guid()).map_err(NoPort::clone);
        let opened = guid.as_ref().ok().copied();
        let named =
            if let Some(DeviceChoice::Guid(named)) = config.device { Some(named) } else { None };
        let seat = Seat {
            // At a boot, the name must be taken before a network manager raises its owner.
            port: opened.or(named),
            is_port_open: opened.is_some(),
            pkey: wanted.map(|partition| partition.pkey()),
            may_be_first: config.pkey.is_none()
                || info.is_none_or(|info| info.state != PortState::Active),
        };
        let open = || TapDevice::open(config, opened, existing, environment);
        let tap = match existing {
            None => kernel_names::borrow(&config.name, seat, environment, open)?,
            Some(_) => open()?,
        };
        let path = PacketPath::spawn(id, config, tap.tap(), &environment.inbox)
            .context("cannot start its threads")?;
        tap.tap().set_persistent(true).context("cannot make the interface outlast a crash")?;
        let mut interface = Self {
            id,
            recorder: Recorder::default(),
            assignment,
            port: guid,
            tap,
            path,
            partition,
            listeners: Listeners::default(),
            siblings: Siblings { rival, ..Siblings::default() },
            // The first reconciliation finds the guests again, and logs that they hold it.
            tenancy: Tenancy { is_held: false, ..tenancy },
            retries: Retries::default(),
            due: None,
            last_retry: now,
            log: Log::default(),
        };
        if interface.tap.is_adopted() {
            info!("{}: adopted the interface of an earlier run", interface.name());
        }
        if let (Ok(port), Some(queue_pair)) = (&mut port, queue_pair) {
            interface.bind(now, port.guid());
            interface.path.install(queue_pair);
            port.sa_mut().reset_attachments(id);
        }
        if interface.host().is_away() {
            interface.read_host(now, &News::default(), environment);
        }
        interface.reconcile(now, port.ok(), environment);
        let guests = environment.records.load_guests(&interface.config().name);
        interface.send(Command::RestoreLocalAddresses(guests));
        Ok(interface)
    }

    /// Whether [`Interface::reconfigure`] can apply `new`, with no break in traffic.
    pub fn can_become(&self, new: &InterfaceConfig) -> bool {
        let fixed =
            |c: &InterfaceConfig| (c.device.clone(), c.port, c.pkey, c.offload, c.packet_options());
        self.has_its_tap() && fixed(self.config()) == fixed(new)
    }

    /// Takes new settings. With `moves_guests`, its guests no longer keep it in their partition.
    pub fn reconfigure(&mut self, now: Instant, new: Assignment, moves_guests: bool) {
        self.tap.renew(&new.config);
        self.assignment = new;
        if moves_guests {
            self.tenancy = Tenancy::default();
        }
        self.retries.make_all_due();
        self.schedule(now);
    }

    /// Takes the name that its TAP has just been given. The TAP may have been down for that.
    pub fn handle_rename(&mut self, now: Instant, name: &str, environment: &Environment) {
        self.assignment.config.name = name.into();
        self.tap.set_name(name);
        let went_down = [self.host().index].into();
        self.read_host(now, &News { went_down, ..News::default() }, environment);
    }

    /// Its name and its partition's lock are free when this returns. The result is ready when its
    /// queue pair has been destroyed.
    pub fn stop(
        mut self,
        now: Instant,
        port: Option<&mut Port>,
        keeps_tap: bool,
        environment: &Environment,
    ) -> oneshot::Receiver<()> {
        if let Some(port) = port {
            self.leave_partition(now, port);
        }
        // These fail only for an interface that someone has deleted already.
        self.tap.tap().set_carrier(false).ok();
        self.tap.tap().set_persistent(keeps_tap).ok();
        info!(
            "{}: {}",
            self.name(),
            if keeps_tap { "stopped; the interface stays" } else { "removed" }
        );
        if !keeps_tap || !self.has_its_tap() {
            environment.records.forget(self.host().index, &self.config().name);
        }
        self.path.stop()
    }

    pub fn id(&self) -> InterfaceId {
        self.id
    }

    pub fn config(&self) -> &InterfaceConfig {
        &self.assignment.config
    }

    pub fn origin(&self) -> &Origin {
        &self.assignment.origin
    }

    pub fn is_added(&self) -> bool {
        self.assignment.origin.is_added()
    }

    /// Its present name, which an administrator may have changed.
    pub fn name(&self) -> &str {
        &self.host().name
    }

    pub fn host(&self) -> &HostState {
        &self.tap.state().host
    }

    pub fn is_up(&self) -> bool {
        self.tap.state().has_carrier
    }

    /// Whether its TAP exists, in this namespace or another.
    pub fn has_its_tap(&self) -> bool {
        self.host().departure != Some(Departure::Deleted)
    }

    /// Its TAP's index, and the one under which its record may still be.
    pub fn recorded_indices(&self) -> impl Iterator<Item = u32> {
        self.recorder.index().into_iter().chain([self.host().index])
    }

    pub fn port_guid(&self) -> Option<Guid> {
        self.port.as_ref().ok().copied()
    }

    pub fn port_in<'a>(&self, ports: &'a mut Ports) -> Option<&'a mut Port> {
        ports.get_mut(&self.port_guid()?)
    }

    pub fn partition(&self) -> Option<ipoib::Partition> {
        self.observed().entered()
    }

    /// The partition that it would be in on `port`, if no other interface wanted that.
    pub fn wanted_partition(&self, port: Option<&Port>) -> Option<ipoib::Partition> {
        let info = port.and_then(Port::info);
        self.tenancy.held().or(configured_partition(self.config(), info, self.partition()))
    }

    /// Whether its TAP has carried traffic in `partition`, in this run or an earlier one.
    pub fn has_served(&self, partition: ipoib::Partition) -> bool {
        self.tenancy.home == Some(partition)
            && (self.tap.is_adopted() || self.tap.state().carrier_changes > 0)
    }

    /// The attributes that the link's groups take.
    pub fn link_record(&self) -> Option<&McMemberRecord> {
        self.partition.as_ref()?.memberships().attributes()
    }

    pub fn observed(&self) -> Observed<'_> {
        Observed {
            tap: self.tap.state(),
            thread: self.path.state(),
            partition: self.partition.as_ref().map(Partition::state),
            listeners: &self.listeners,
            siblings: &self.siblings,
            tenancy: self.tenancy,
        }
    }

    /// All that the reports are made from.
    pub fn view<'a>(&'a self, port: Option<&'a Port>) -> View<'a> {
        View { of: self, port }
    }

    pub fn existing(&self) -> Existing {
        Existing {
            status: if self.has_its_tap() {
                TapStatus::Running(self.id)
            } else {
                TapStatus::Gone(self.id)
            },
            index: self.host().index,
            link_name: self.name().into(),
            partition: self.tenancy.home,
            record: self.record(),
            is_reconstructed: false,
        }
    }

    fn record(&self) -> TapRecord {
        let (Assignment { config, origin }, ownership) =
            (self.assignment.clone(), &self.tap.state().ownership);
        let port = self.port.as_ref().map_or_else(|absent| absent.former, |&guid| Some(guid));
        TapRecord {
            addresses: ownership.addresses.clone(),
            mtus: ownership.mtus.clone(),
            mac: Some(self.host().mac),
            pkey: self.tenancy.home.map(|home| home.pkey()),
            absence: self.tap.state().absence.clone(),
            ..TapRecord::new(config, origin, port)
        }
    }

    pub fn send(&self, command: Command) {
        self.path.thread().send(command);
    }

    /// Has the interface reconciled in the next turn.
    pub fn schedule(&mut self, now: Instant) {
        self.due.get_or_insert(now);
    }

    /// When to call [`Interface::reconcile`].
    pub fn deadline(&self) -> Option<Instant> {
        let routes = self.partition.as_ref().and_then(|own| own.memberships().deadline());
        [self.due, self.retries.deadline(), routes].into_iter().flatten().min()
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn needs_fast_tick(&self) -> bool {
        !self.is_up() || self.tap.needs_polling()
    }

    /// Gives the interface a port. If it had another, it must have left that one's partition.
    pub fn bind(&mut self, now: Instant, port: Guid) {
        self.port = Ok(port);
        self.tap.claim_link_locals(port, &self.assignment.config);
        self.retries.make_all_due();
        self.schedule(now);
    }

    /// Says why an interface that has never had a port still has none.
    pub fn await_port(&mut self, why: NoPort) {
        if let Err(reason) = &mut self.port {
            *reason = why;
        }
    }

    pub fn leave_partition(&mut self, now: Instant, port: &mut Port) {
        if let Some(partition) = self.partition.take() {
            partition.leave(now, port);
            self.schedule(now);
        }
    }

    pub fn set_siblings(&mut self, now: Instant, siblings: Siblings) {
        if self.siblings != siblings {
            self.siblings = siblings;
            self.schedule(now);
        }
    }

    /// Takes its own from a listing of all interfaces' groups.
    pub fn set_host_groups(&mut self, now: Instant, listing: &BTreeSet<(u32, IpAddr)>) {
        if self.listeners.take_listing(&self.tap.state().host, listing) {
            self.schedule(now);
        }
    }

    /// Returns whether the news concerns one of its devices.
    pub fn handle_host_news(
        &mut self,
        now: Instant,
        news: &News,
        environment: &Environment,
    ) -> bool {
        let is_touched = self.tap.is_touched_by(news);
        if is_touched {
            self.read_host(now, news, environment);
        }
        if self.listeners.take_news(&self.tap.state().host, news) || is_touched {
            self.schedule(now);
        }
        is_touched
    }

    fn read_host(&mut self, now: Instant, news: &News, environment: &Environment) {
        match self.tap.read(now, news, self.path.state().link_mtu, environment) {
            Ok(true) => {
                self.retries.make_all_due();
                self.schedule(now);
            }
            Ok(false) => {}
            Err(error) => self.warn_of_refusal(now, error),
        }
    }

    pub fn handle_adapter_event(&mut self, now: Instant, event: fabric::Event) {
        let own = self.path.state().qpn;
        match event {
            // Only QP control knows which QPs are the guests'.
            fabric::Event::QpFatal(_) | fabric::Event::LastWqeReached(_) => {
                return self.send(Command::CheckQueuePair(event));
            }
            fabric::Event::SrqError(qpn) if own == Some(qpn) => {
                self.warn(now, "the guests' receive queue has failed; making new queue pairs");
            }
            fabric::Event::CqError(qpn) if own == Some(qpn) => {
                self.warn(now, "the completion queue has failed; making a new queue pair");
            }
            fabric::Event::DeviceFatal => {
                self.partition.iter_mut().for_each(Partition::handle_adapter_loss);
            }
            // The port's own events reach the interface as a change of its attributes.
            _ => return,
        }
        self.path.drop_queue_pair();
        self.schedule(now);
    }

    pub fn handle_group_event(&mut self, now: Instant, mgid: Mgid, event: Event, port: &mut Port) {
        let Some(partition) = &mut self.partition else { return };
        if let Some(error) = partition.handle_event(now, mgid, event, port, self.path.thread()) {
            self.warn(now, format_args!("cannot join {mgid}: {error}"));
        }
        self.schedule_for(now, mgid);
    }

    /// Of all groups, only the broadcast group bears on what is desired.
    fn schedule_for(&mut self, now: Instant, mgid: Mgid) {
        if self.partition().is_some_and(|partition| partition.broadcast() == mgid) {
            self.schedule(now);
        }
    }

    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) {
        self.path.attach(mgid, mlid);
    }

    /// Returns the reason for a failure, unless the attachment had failed before.
    pub fn finish_attach(
        &mut self,
        now: Instant,
        (mgid, mlid): (Mgid, Lid),
        outcome: fabric::Result<()>,
        port: &mut Port,
    ) -> Option<String> {
        self.path.finish_attach().then_some(())?;
        let outcome = outcome.map_err(|error| Diagnosis::from(error).to_string());
        let had_failed =
            matches!(port.sa().attachment(self.id, mgid), Some(AttachState::Failed(_)));
        port.sa_mut().finish_attach(self.id, mgid, mlid, outcome.clone());
        self.schedule_for(now, mgid);
        let reason = outcome.err().filter(|_| !had_failed)?;
        self.warn(now, format_args!("cannot attach to {mgid}: {reason}"));
        Some(reason)
    }

    /// A report about a link, a partition or a queue pair that has been replaced has no effect.
    pub fn handle_report(
        &mut self,
        now: Instant,
        report: Report,
        port: Option<&mut Port>,
        environment: &Environment,
    ) {
        let thread = self.path.thread();
        let in_partition = self.partition.as_mut().zip(port);
        match report {
            Report::LinkSet(link, outcome) if self.path.state().link == Some(link) => {
                self.path.confirm_link(outcome.is_ok());
                if let Err(error) = outcome {
                    self.record_failure(now, ThreadStep::SetLink(Some(link)).into(), &error.into());
                }
                self.schedule(now);
            }
            Report::QueuePairFailed(qpn, error) if self.path.state().qpn == Some(qpn) => {
                self.path.drop_queue_pair();
                let error = anyhow!(error).context("the queue pair has failed");
                self.record_failure(now, Step::CreateQueuePair, &error);
                self.schedule(now);
            }
            Report::LinkSet(..) | Report::QueuePairFailed(..) => {}
            Report::NeedPath(peer) => {
                match in_partition.and_then(|(own, port)| Some((own.state().broadcast?, port))) {
                    Some((group, port)) => port.sa_mut().resolve_path(now, self.id, peer, &group),
                    None => thread.send(Command::Path(peer, PathOutcome::Unanswered)),
                }
            }
            Report::NeedGroup(mgid) => {
                if let Some((partition, port)) = in_partition {
                    partition.memberships_mut().start_sending(now, mgid, port, thread);
                }
            }
            Report::GroupIdle(mgid) => {
                if let Some((partition, port)) = in_partition {
                    partition.memberships_mut().stop_sending(now, mgid, port);
                }
            }
            Report::PortLeaves(group) => {
                if let Some((partition, port)) = in_partition {
                    port.defend_group(now, partition.state().partition.group(group));
                }
            }
            Report::PortClaimsHeld => {
                let kernel =
                    in_partition.map(|(own, port)| port.kernel_use(own.state().partition.pkey()));
                let is_ours = !matches!(kernel, Some(KernelUse::Beside(_)));
                thread.send(Command::ResolvePortClaims { is_ours });
            }
            Report::GuestRefused(mac, error) => {
                let reason = Diagnosis::from(error);
                self.warn(now, reason.context(format!("no peer can reach the guest {mac}")));
            }
            Report::GuestJoined(group) => {
                self.listeners.guests.insert(group);
                self.schedule(now);
            }
            Report::GuestLeft(group) => {
                self.listeners.guests.remove(&group);
                self.schedule(now);
            }
            Report::StaleMacs(macs) => {
                let (macs, host) = (HashSet::<_>::from_iter(macs), self.host());
                // Behind an opaque switch, any of the host's links may have these neighbours.
                let top = (!host.is_opaque).then_some(host.top.index);
                if host.departure.is_none()
                    && let Err(error) =
                        environment.netlink.delete_neighbours(top, |mac| macs.contains(&mac))
                {
                    self.warn_of_refusal(now, error);
                }
            }
            Report::LocalAddresses(guests) => {
                if let Err(why) = environment.records.save_guests(&self.config().name, guests) {
                    self.warn(now, why);
                }
            }
            // These concern more than this interface, so the loop handles them.
            Report::Attached(..) | Report::HostGroupsChanged | Report::AddressConflict { .. } => {}
        }
    }

    /// Looks at what has no event of its own. Returns whether a packet thread is stuck.
    #[must_use]
    pub fn tick(
        &mut self,
        now: Instant,
        interval: Duration,
        mut port: Option<&mut Port>,
        environment: &Environment,
    ) -> bool {
        if self.tap.needs_polling() {
            self.read_host(now, &News::default(), environment);
        }
        if now - self.last_retry >= RETRY_INTERVAL {
            self.last_retry = now;
            self.tap.retry_search();
            port.iter_mut().for_each(|port| port.sa_mut().retry_attachments(self.id));
            if self.tap.retry_duplicates() || self.recorder.has_failed() {
                self.schedule(now);
            }
        }
        // Nothing tells us when a guest in another namespace goes.
        if self.tenancy.held().is_some() {
            self.schedule(now);
        }
        let reason = self.view(port.as_deref()).reason().filter(|why| why != status::JOINING);
        // A TAP that is on its way in or out has its outcome logged instead.
        let reason = reason.filter(|_| !is_trial_name(self.name()));
        self.log.down(now, &self.tap.state().host.name, reason);
        self.path.check_heartbeat(interval)
    }

    /// Takes steps until none is left that may be tried now.
    pub fn reconcile(&mut self, now: Instant, port: Option<&mut Port>, environment: &Environment) {
        Reconciliation { interface: self, now, port, environment }.run();
    }

    fn record_failure(&mut self, now: Instant, step: Step, error: &anyhow::Error) {
        // What keeps the interface down is logged as its reason, and so is its deletion.
        let is_gone = error.downcast_ref().is_some_and(netlink::Error::is_gone);
        let is_logged_elsewhere = step.is_needed_for_carrier() || is_gone;
        let reason = Diagnosis::of(error);
        if self.retries.record_failure(now, step, reason.clone()) && !is_logged_elsewhere {
            self.warn(now, reason);
        }
    }

    fn warn(&mut self, now: Instant, message: impl Display) {
        self.log.warn(now, &self.tap.state().host.name, message);
    }

    fn warn_of_refusal(&mut self, now: Instant, error: netlink::Error) {
        if !error.is_gone() {
            self.warn(now, Diagnosis::from(error));
        }
    }
}
