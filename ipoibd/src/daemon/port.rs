//! One port: its join engine, which outlives the adapter, and the way to the SA.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use datapath::PathOutcome;
use fabric::{Event, PortInfo, PortName, PortState, QueuePair, SaChannel, SaReceipt};
use mcast_core::{Engine, Handle, JoinRequest, PathError, PathId, PortEvent};
use tracing::{info, warn};
use wire::sa::{Mad, McMemberRecord, Message, PathRecord, Status};
use wire::{Guid, Lid, LinkAddr, Mgid, PKey};

use super::clients::MembershipKey;
use super::inbox::{Input, Watch};
use super::log_limit::LogLimit;
use super::{Environment, InterfaceId};
use crate::capture::{CaptureSink, Direction, SaMessage};
use crate::diagnosis;

/// Reading a port's tables can cost its firmware a command for each entry.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(2);

/// Whom a handle's events are for.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Interface(InterfaceId, Mgid),
    Client(MembershipKey),
}

/// What exists only while the adapter does.
struct Adapter {
    handle: Box<dyn fabric::Port>,
    sa: Box<dyn SaChannel>,
    info: PortInfo,
    /// When to read `info` again, with no event.
    next_look: Option<Instant>,
    _watches: [Watch; 2],
}

/// A look at a broadcast group that has refused us, to learn why.
struct Inquiry {
    tid: u32,
    group: Option<McMemberRecord>,
}

/// How often each thing has happened, by name.
#[derive(Default)]
pub struct Tallies {
    pub events: HashMap<&'static str, u64>,
    pub joins: HashMap<&'static str, u64>,
    pub paths: HashMap<&'static str, u64>,
}

pub struct Port {
    pub name: PortName,
    pub engine: Engine,
    adapter: Option<Adapter>,
    /// Why the adapter cannot be opened again, if it is there at all.
    pub open_error: Option<String>,
    owners: HashMap<Handle, Owner>,
    path_askers: HashMap<PathId, (InterfaceId, LinkAddr)>,
    inquiries: HashMap<PKey, Inquiry>,
    pub captures: Vec<CaptureSink>,
    pub tallies: Tallies,
    /// When the SA last answered for itself, rather than the kernel of a port that has none.
    pub last_reply: Instant,
    log_limit: LogLimit,
}

impl Port {
    pub fn new(now: Instant, name: PortName, config: mcast_core::Config) -> Self {
        Self {
            engine: Engine::new(now, fastrand::u64(..), config),
            name,
            adapter: None,
            open_error: None,
            owners: HashMap::new(),
            path_askers: HashMap::new(),
            inquiries: HashMap::new(),
            captures: Vec::new(),
            tallies: Tallies::default(),
            last_reply: now,
            log_limit: LogLimit::default(),
        }
    }

    /// Opens the adapter, which may have another name than it had before.
    pub fn open(
        &mut self,
        now: Instant,
        name: PortName,
        environment: &Environment,
    ) -> fabric::Result<()> {
        let handle = environment.fabric.open(&name.device, name.port)?;
        let sa = handle.open_sa()?;
        let guid = name.guid;
        let watch = |fd| {
            let watch = environment.inbox.watch(fd, move || Input::PortReadable(guid));
            watch.map_err(|cause| fabric::Error::system("watch the port", cause))
        };
        let _watches = [watch(handle.event_fd())?, watch(sa.fd())?];
        self.adapter = Some(Adapter {
            info: handle.info()?,
            next_look: Some(now + LOOK_INTERVAL),
            handle,
            sa,
            _watches,
        });
        self.name = name;
        self.open_error = None;
        self.tell_engine(now);
        Ok(())
    }

    pub fn guid(&self) -> Guid {
        self.name.guid
    }

    /// `None` while the adapter is gone.
    pub fn info(&self) -> Option<&PortInfo> {
        self.adapter.as_ref().map(|adapter| &adapter.info)
    }

    pub fn create_queue_pair(&self) -> fabric::Result<QueuePair> {
        let adapter = self.adapter.as_ref().ok_or(fabric::Error::DeviceGone)?;
        QueuePair::new(&*adapter.handle, datapath::RING_SIZES)
    }

    /// Takes all that the adapter has for us. Returns its events, which interfaces need too.
    pub fn read(&mut self, now: Instant) -> Vec<Event> {
        let Some(adapter) = &mut self.adapter else { return Vec::new() };
        let mut events: Vec<_> = std::iter::from_fn(|| adapter.handle.next_event()).collect();
        events.iter().for_each(|&event| self.note_event(now, event));
        let must_look = !events.is_empty() || self.wants_a_look(now);
        let is_gone = must_look && matches!(self.look(now), Err(fabric::Error::DeviceGone));
        if is_gone || events.contains(&Event::DeviceFatal) || self.read_replies(now).is_err() {
            warn!("{}: the adapter is gone; waiting for it", self.name);
            self.adapter = None;
            self.tell_engine(now);
            events.push(Event::DeviceFatal);
        }
        events
    }

    fn note_event(&mut self, now: Instant, event: Event) {
        let (name, loss) = match event {
            Event::PortActive => ("port_active", None),
            Event::PortError => ("port_error", Some(PortEvent::PortError)),
            Event::LidChange => ("lid_change", Some(PortEvent::LidChange)),
            Event::GidChange => ("gid_change", None),
            Event::PKeyChange => ("pkey_change", None),
            Event::SmChange => ("sm_change", Some(PortEvent::SmChange)),
            Event::ClientReregister => ("client_reregister", Some(PortEvent::Reregister)),
            Event::QpFatal(_) => ("qp_fatal", None),
            Event::CqError(_) => ("cq_error", None),
            Event::DeviceFatal => ("device_fatal", None),
        };
        *self.tallies.events.entry(name).or_default() += 1;
        if self.log_limit.admits(now, &self.name.device) {
            info!("{}: event {name}", self.name);
        }
        if let Some(loss) = loss {
            self.engine.handle_event(now, loss);
        }
    }

    /// Reads the port's attributes again. After a failure, [`Port::read`] does so once more.
    pub fn look(&mut self, now: Instant) -> fabric::Result<()> {
        let Some(adapter) = &mut self.adapter else { return Ok(()) };
        adapter.next_look = Some(now);
        adapter.info = adapter.handle.info()?;
        // No event marks the steps on the way to the active state.
        adapter.next_look = (adapter.info.state != PortState::Active).then(|| now + LOOK_INTERVAL);
        self.tell_engine(now);
        Ok(())
    }

    pub fn wants_a_look(&self, now: Instant) -> bool {
        self.adapter.as_ref().and_then(|adapter| adapter.next_look).is_some_and(|due| due <= now)
    }

    fn tell_engine(&mut self, now: Instant) {
        let port =
            self.info().filter(|info| info.sa_address().is_some()).map(|info| mcast_core::Port {
                gid: info.gid,
                sm_lid: info.sm_lid,
                active_mtu: info.active_mtu,
                pkeys: info.pkeys.clone(),
            });
        self.engine.set_port(now, port);
    }

    fn read_replies(&mut self, now: Instant) -> fabric::Result<()> {
        while let Some(adapter) = &mut self.adapter {
            let receipt = match adapter.sa.receive() {
                Ok(Some(receipt)) => receipt,
                Err(fabric::Error::DeviceGone) => return Err(fabric::Error::DeviceGone),
                Ok(None) | Err(_) => break,
            };
            let (lid, sm_lid) = (adapter.info.lid, adapter.info.sm_lid);
            self.capture(Direction::In, receipt.from, lid, &receipt.message);
            if receipt.from != sm_lid || !self.take_inquiry_reply(&receipt) {
                let answered = self.engine.stats().latency.count;
                self.engine.handle_mad(now, receipt.from, &receipt.message);
                if self.engine.stats().latency.count > answered {
                    self.last_reply = now;
                }
            }
        }
        Ok(())
    }

    pub fn send_mad(&mut self, mad: &Mad, timeout: Duration) {
        let Some(adapter) = &mut self.adapter else { return };
        let Some(sa) = adapter.info.sa_address() else { return };
        let lid = adapter.info.lid;
        // A request that was not sent times out, and is sent again.
        if adapter.sa.send(&sa, mad, timeout).is_ok() {
            self.capture(Direction::Out, lid, sa.lid, mad);
        }
    }

    fn capture(&self, direction: Direction, source: Lid, destination: Lid, bytes: &[u8]) {
        for sink in &self.captures {
            sink.mad(&SaMessage { port: &self.name, direction, source, destination, bytes });
        }
    }

    /// Asks for the record of a partition's broadcast group, which [`Port::inquired`] then gives.
    pub fn inquire(&mut self, pkey: PKey) {
        let tid = fastrand::u32(..);
        self.inquiries.insert(pkey, Inquiry { tid, group: None });
        self.send_mad(&diagnosis::broadcast_query(pkey, tid.into()), INQUIRY_TIMEOUT);
    }

    pub fn inquired(&self, pkey: PKey) -> Option<&McMemberRecord> {
        self.inquiries.get(&pkey)?.group.as_ref()
    }

    fn take_inquiry_reply(&mut self, receipt: &SaReceipt) -> bool {
        let Ok(reply) = Message::parse(&receipt.message) else { return false };
        let is_ours = |inquiry: &&mut Inquiry| inquiry.tid == reply.header.tid as u32;
        let Some(inquiry) = self.inquiries.values_mut().find(is_ours) else { return false };
        if reply.header.status == Status::OK {
            inquiry.group = McMemberRecord::parse(reply.data).ok();
        }
        true
    }

    /// Joins for `owner`, with its QP attached if one is given.
    pub fn join(
        &mut self,
        now: Instant,
        request: JoinRequest,
        owner: Owner,
        qp: Option<InterfaceId>,
    ) -> Handle {
        let handle = self.engine.join(now, request);
        self.owners.insert(handle, owner);
        if let Some(qp) = qp {
            self.engine.attach(handle, qp.into());
        }
        handle
    }

    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.owners.remove(&handle);
        self.engine.release(now, handle);
    }

    pub fn owner(&self, handle: Handle) -> Option<Owner> {
        self.owners.get(&handle).copied()
    }

    /// Counts an event, and says whom it is for.
    pub fn addressee(&mut self, handle: Handle, event: mcast_core::Event) -> Option<Owner> {
        let name = match event {
            mcast_core::Event::Joined(_) => "joined",
            mcast_core::Event::Failed(_) => "failed",
            mcast_core::Event::Lost(_) => "lost",
        };
        *self.tallies.joins.entry(name).or_default() += 1;
        self.owner(handle)
    }

    pub fn start_path_query(
        &mut self,
        now: Instant,
        asker: InterfaceId,
        peer: LinkAddr,
        link: &McMemberRecord,
    ) {
        let id = self.engine.resolve_path(now, peer.gid, link.pkey.full(), link.tclass);
        self.path_askers.insert(id, (asker, peer));
    }

    /// Who asked about whom, and what to tell them.
    pub fn end_path_query(
        &mut self,
        id: PathId,
        result: Result<PathRecord, PathError>,
    ) -> Option<(InterfaceId, LinkAddr, PathOutcome)> {
        let (asker, peer) = self.path_askers.remove(&id)?;
        let (name, outcome) = match (result, self.info()) {
            (Ok(path), Some(info)) => {
                ("found", PathOutcome::Found(path.address_vector(info.lmc, info.grh_required)))
            }
            (Err(PathError::NotFound | PathError::Refused(_)), _) => {
                ("refused", PathOutcome::Refused)
            }
            _ => ("unanswered", PathOutcome::Unanswered),
        };
        *self.tallies.paths.entry(name).or_default() += 1;
        Some((asker, peer, outcome))
    }
}
