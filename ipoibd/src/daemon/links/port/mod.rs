//! One port. Its adapter comes and goes, and its client of the SA outlives that.

mod adapter;
mod counters;
mod descriptions;
mod kernel;
mod sa_client;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use datapath::{Command, PacketOptions};
use fabric::{Event, PortInfo, PortName, QueuePair};
use mcast_core::{Handle, Output};
use tracing::{debug, info, warn};
use wire::{Guid, Lid, Mgid, PKey};

use self::adapter::Adapter;
use self::counters::Counters;
pub use self::descriptions::NodeDescriptions;
use self::kernel::KernelWatch;
pub use self::sa_client::{Owner, SaClient};
pub use self::sharing::KernelUse;
use self::sharing::Repair;
use crate::capture::{CaptureSink, Direction, SaMessage};
use crate::daemon::environment::Environment;
use crate::daemon::ids::InterfaceId;
use crate::daemon::log_limit::LogLimit;
use crate::diagnosis::Diagnosis;
use crate::report::PortStats;

pub type Ports = BTreeMap<Guid, Port>;

/// Something that an interface or a client must hear of, in this order.
pub enum Notice {
    /// [`Port::info`], its name or the kernel's use of it may differ.
    PortChanged,
    Group(Owner, mcast_core::Event),
    /// The interface is to attach its QP, and then call [`SaClient::finish_attach`].
    Attach(InterfaceId, Mgid, Lid),
    /// A command for the interface's packet thread, which needs no answer.
    Command(InterfaceId, Command),
}

pub struct Port {
    name: PortName,
    adapter: Option<Adapter>,
    /// Why the adapter cannot be opened again, if it is there at all.
    open_error: Option<String>,
    sa: SaClient,
    kernel: KernelWatch,
    /// The attributes that the interfaces last heard of.
    announced: Option<PortInfo>,
    /// Whether they have yet to hear of a new name, or of the kernel's interfaces.
    has_news: bool,
    descriptions: NodeDescriptions,
    captures: Vec<CaptureSink>,
    counters: Counters,
    log_limit: LogLimit,
}

impl Port {
    /// A port whose adapter is not open yet.
    pub fn new(now: Instant, name: PortName, config: mcast_core::Config) -> Self {
        Self {
            sa: SaClient::new(now, &name, config),
            kernel: KernelWatch::new(now, name.guid),
            name,
            adapter: None,
            open_error: None,
            announced: None,
            has_news: false,
            descriptions: NodeDescriptions::default(),
            captures: Vec::new(),
            counters: Counters::default(),
            log_limit: LogLimit::default(),
        }
    }

    pub fn name(&self) -> &PortName {
        &self.name
    }

    pub fn guid(&self) -> Guid {
        self.name.guid
    }

    /// `None` while the adapter is gone.
    pub fn info(&self) -> Option<&PortInfo> {
        self.adapter.as_ref().map(Adapter::info)
    }

    /// Why there is no [`Port::info`].
    pub fn why_closed(&self) -> String {
        let gone = || format!("the adapter {} is gone: waiting for it to return", self.name.device);
        self.open_error.clone().unwrap_or_else(gone)
    }

    pub fn sa(&self) -> &SaClient {
        &self.sa
    }

    pub fn sa_mut(&mut self) -> &mut SaClient {
        &mut self.sa
    }

    pub fn node_descriptions(&self) -> NodeDescriptions {
        self.descriptions.clone()
    }

    pub fn stats(&self) -> PortStats {
        let out_of_buffer = self.adapter.as_ref().and_then(|own| own.handle().out_of_buffer());
        self.counters.report(&self.name, self.info(), self.sa.engine(), out_of_buffer)
    }

    pub fn set_captures(&mut self, captures: Vec<CaptureSink>) {
        self.captures = captures;
    }

    /// Opens the adapter, which may have another name than it had before.
    pub fn open(
        &mut self,
        now: Instant,
        name: PortName,
        environment: &Environment,
    ) -> fabric::Result<()> {
        let adapter = Adapter::open(now, &name, environment);
        self.open_error = adapter.as_ref().err().map(|why| Diagnosis::of_error(why).to_string());
        self.adapter = Some(adapter?);
        self.set_name(name);
        self.sa.set_port(now, self.adapter.as_ref().map(Adapter::info));
        self.look_for_kernel(now, Some(&BTreeSet::new()), environment);
        Ok(())
    }

    fn set_name(&mut self, name: PortName) {
        self.sa.set_name(&name);
        self.name = name;
        self.has_news = true;
    }

    /// Notes that the device is not there to be opened. One that was caught half removed has left
    /// an error, which is no longer the reason.
    pub fn note_absence(&mut self) {
        self.open_error = None;
    }

    pub fn create_queue_pair(&self, options: &PacketOptions) -> fabric::Result<QueuePair> {
        options.create_queue_pair(self.adapter.as_ref().ok_or(fabric::Error::DeviceGone)?.handle())
    }

    pub fn kernel_use(&self, pkey: PKey) -> KernelUse {
        self.kernel.sharing().use_of(pkey)
    }

    /// Says that an interface is in the partition, and whether its settings forbid any leave.
    /// Whether an interface of the kernel's that no namespace lists may be up on the adapter.
    pub fn suspects_hidden_kernel(&self) -> bool {
        self.kernel.sharing().suspects_hidden()
    }

    pub fn set_shared(&mut self, now: Instant, pkey: PKey, is_forced: bool) {
        self.kernel.sharing_mut().add_partition(pkey, is_forced);
        self.sa.set_sharing(now, self.kernel.sharing());
    }

    /// Someone else on the port has said that it leaves the group.
    pub fn defend_group(&mut self, now: Instant, mgid: Mgid) {
        if self.sa.engine().lookup(mgid).is_some() {
            self.kernel.sharing_mut().repeat(now, Repair::RejoinGroup(mgid));
        }
    }

    /// `went_down` is given if the kernel has had news of its interfaces in this namespace.
    pub fn look_for_kernel(
        &mut self,
        now: Instant,
        went_down: Option<&BTreeSet<u32>>,
        environment: &Environment,
    ) {
        self.has_news |=
            self.kernel.look(now, &self.name, self.adapter.as_mut(), went_down, environment);
        self.sa.set_sharing(now, self.kernel.sharing());
    }

    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.look_before_leaving(now);
        self.sa.release(now, handle);
    }

    /// Leaves the groups of the partition that an earlier run joined and nobody wants now.
    pub fn leave_stale_groups(&mut self, now: Instant, pkey: PKey) {
        self.look_before_leaving(now);
        self.sa.leave_stale_groups(now, pkey);
    }

    /// An interface in another namespace may have come up since the last look.
    fn look_before_leaving(&mut self, now: Instant) {
        if !self.kernel.sharing().has_fresh_count(now) {
            self.kernel.count_objects(now, self.adapter.as_mut());
            self.sa.set_sharing(now, self.kernel.sharing());
        }
    }

    /// Looks at what has no event of its own.
    pub fn tick(&mut self, now: Instant, environment: &Environment) {
        let present = self.adapter.as_ref().and_then(|adapter| adapter.handle().present_name());
        if let Some(device) = present.filter(|device| *device != self.name.device) {
            info!("{}: the adapter has been renamed {device}", self.name);
            self.set_name(PortName { device, ..self.name.clone() });
        }
        self.look_for_kernel(now, None, environment);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let (sharing, engine) = (self.kernel.sharing(), self.sa.engine());
        [sharing.next_look(), sharing.next_repair(), engine.poll_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant, environment: &Environment) {
        if self.kernel.sharing().next_look().is_some_and(|due| due <= now) {
            self.look_for_kernel(now, None, environment);
        }
        while let Some(repair) = self.kernel.sharing_mut().poll_repair(now) {
            self.sa.repair(now, repair);
        }
        self.sa.handle_timeout(now);
    }

    /// Whether [`Port::read`] is due although no event has come.
    pub fn is_stale(&self, now: Instant) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.is_stale(now))
    }

    /// Takes all that the adapter has for us. Returns its events, which interfaces need too.
    pub fn read(&mut self, now: Instant) -> Vec<Event> {
        let Some(adapter) = &mut self.adapter else { return Vec::new() };
        let mut events: Vec<_> = std::iter::from_fn(|| adapter.handle_mut().next_event()).collect();
        let mut must_refresh = self.is_stale(now);
        for &event in &events {
            let Some(name) = self.counters.count_event(event) else { continue };
            must_refresh = true;
            if self.log_limit.admits(now, &self.name.device) {
                info!("{}: event {name}", self.name);
            }
            self.sa.handle_event(now, event);
        }
        let is_gone = must_refresh && matches!(self.refresh(now), Err(fabric::Error::DeviceGone));
        if is_gone || events.contains(&Event::DeviceFatal) || self.read_replies(now).is_err() {
            warn!("{}: the adapter is gone; waiting for it", self.name);
            self.adapter = None;
            self.sa.set_port(now, None);
            events.push(Event::DeviceFatal);
        }
        events
    }

    fn refresh(&mut self, now: Instant) -> fabric::Result<()> {
        let Some(adapter) = &mut self.adapter else { return Ok(()) };
        adapter.refresh(now)?;
        self.sa.set_port(now, Some(adapter.info()));
        Ok(())
    }

    /// Fails only if the adapter is gone.
    fn read_replies(&mut self, now: Instant) -> fabric::Result<()> {
        while let Some(adapter) = &mut self.adapter {
            let (lid, receipt) = match adapter.receive(now) {
                Ok(Some(receipt)) => (adapter.info().lid, receipt),
                Ok(None) => break,
                Err(fabric::Error::DeviceGone) => return Err(fabric::Error::DeviceGone),
                Err(error) => {
                    self.counters.mad_receive_errors += 1;
                    debug!(port = %self.name, %error, "cannot read a MAD");
                    break;
                }
            };
            self.capture(Direction::In, receipt.from, lid, &receipt.message);
            self.sa.handle_mad(now, receipt.from, &receipt.message);
        }
        Ok(())
    }

    fn capture(&self, direction: Direction, source: Lid, destination: Lid, bytes: &[u8]) {
        for sink in &self.captures {
            sink.mad(&SaMessage { port: &self.name, direction, source, destination, bytes });
        }
    }

    /// Runs the join engine. What concerns only the port is done here, and the rest is returned.
    pub fn next_notice(&mut self, now: Instant) -> Option<Notice> {
        loop {
            if std::mem::take(&mut self.has_news) || self.announced.as_ref() != self.info() {
                self.announced = self.info().cloned();
                debug!(port = %self.name, attributes = ?self.announced, "the port has changed");
                return Some(Notice::PortChanged);
            }
            let Some(output) = self.sa.poll_output() else { break };
            if let Some(notice) = self.handle_output(now, output) {
                return Some(notice);
            }
        }
        self.sa.finish_queries();
        self.sa.log_changes(&self.name, self.adapter.as_ref().map(Adapter::info));
        None
    }

    fn handle_output(&mut self, now: Instant, output: Output) -> Option<Notice> {
        match output {
            Output::SendMad { mad, timeout } => {
                match self.adapter.as_mut()?.send(&mad, timeout)? {
                    Ok((lid, sa)) => self.capture(Direction::Out, lid, sa, &*mad),
                    // The request times out, and is then sent again.
                    Err(error) => {
                        self.counters.mad_send_errors += 1;
                        debug!(port = %self.name, %error, "cannot send a MAD");
                    }
                }
                None
            }
            // A failure leaves the attributes stale, and the next tick deals with it.
            Output::ReadPort => self.refresh(now).ok().and(None),
            Output::Event { handle, event } => {
                self.counters.count_join(event);
                Some(Notice::Group(self.sa.owner(handle)?, event))
            }
            Output::Attach { qp, mgid, mlid } => Some(Notice::Attach(qp.into(), mgid, mlid)),
            Output::Detach { qp, mgid, mlid } => {
                Some(Notice::Command(qp.into(), Command::Detach(mgid, mlid)))
            }
            Output::Path { id, result } => {
                let info = self.adapter.as_ref().map(Adapter::info);
                let (interface, peer, outcome) = self.sa.finish_path(id, result, info)?;
                self.counters.count_path(outcome);
                Some(Notice::Command(interface, Command::Path(peer, outcome)))
            }
        }
    }
}
