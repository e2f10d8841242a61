//! What a port consists of.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use fabric::{PortInfo, PortName, SaChannel};
use mcast_core::{AuditMethod, Engine, Handle, PathId, QueryId};
use tracing::{Span, debug_span};
use wire::sa::McMemberRecord;
use wire::{Guid, Lid, LinkAddr, Mgid, PKey};

use super::descriptions::NodeDescriptions;
use super::sharing::Sharing;
use super::tallies::Tallies;
use crate::capture::CaptureSink;
use crate::daemon::ids::{InterfaceId, MembershipKey};
use crate::daemon::inbox::{QueryReply, Watch};
use crate::daemon::log_limit::LogLimit;

pub type Ports = BTreeMap<Guid, Port>;

/// Whom a handle's events are for.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Interface(InterfaceId, Mgid),
    Client(MembershipKey),
}

/// What exists only while the adapter does.
pub(super) struct Adapter {
    pub handle: Box<dyn fabric::Port>,
    pub sa: Box<dyn SaChannel>,
    pub info: PortInfo,
    /// When to read `info` again, with no event.
    pub next_refresh: Option<Instant>,
    pub _watches: [Watch; 2],
}

pub struct Port {
    pub(super) name: PortName,
    pub(super) engine: Engine,
    pub(super) adapter: Option<Adapter>,
    /// Why the adapter cannot be opened again, if it is there at all.
    pub(super) open_error: Option<String>,
    /// The attributes that the interfaces last heard of.
    pub(super) announced: Option<PortInfo>,
    /// Whether they have yet to hear of a new name, or of the kernel's interfaces.
    pub(super) has_news: bool,
    pub(super) sharing: Sharing,
    pub(super) next_queue_pair_listing: Instant,
    pub(super) owners: HashMap<Handle, Owner>,
    pub(super) path_askers: HashMap<PathId, (InterfaceId, LinkAddr)>,
    /// The port's own queries, to learn why a partition's broadcast group has refused it.
    pub(super) broadcast_queries: HashMap<QueryId, PKey>,
    pub(super) query_replies: HashMap<QueryId, QueryReply>,
    pub(super) descriptions: NodeDescriptions,
    pub(super) refused_broadcasts: HashMap<PKey, McMemberRecord>,
    pub(super) captures: Vec<CaptureSink>,
    pub(super) tallies: Tallies,
    pub(super) last_reply: Instant,
    /// Where that reply came from. The port may name another SM by the time that it is missed.
    pub(super) last_sm_lid: Option<Lid>,
    /// What the log last said of the SA.
    pub(super) logged_sm_loss: bool,
    pub(super) logged_audit: AuditMethod,
    pub(super) log_limit: LogLimit,
    /// Names the port in the engine's lines of the log.
    pub(super) span: Span,
}

impl Port {
    /// A port whose adapter is not open yet.
    pub fn new(now: Instant, name: PortName, config: mcast_core::Config) -> Self {
        let engine = Engine::new(now, fastrand::u64(..), config);
        Self {
            span: span(&name),
            sharing: Sharing::new(name.guid),
            name,
            logged_audit: engine.audit_method(),
            engine,
            adapter: None,
            open_error: None,
            announced: None,
            has_news: false,
            next_queue_pair_listing: now,
            owners: HashMap::new(),
            path_askers: HashMap::new(),
            broadcast_queries: HashMap::new(),
            query_replies: HashMap::new(),
            descriptions: NodeDescriptions::default(),
            refused_broadcasts: HashMap::new(),
            captures: Vec::new(),
            tallies: Tallies::default(),
            last_reply: now,
            last_sm_lid: None,
            logged_sm_loss: false,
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
        self.adapter.as_ref().map(|adapter| &adapter.info)
    }

    /// When the SA last answered for itself, and not the kernel of a port that has no SA.
    pub fn last_reply(&self) -> Instant {
        self.last_reply
    }

    pub fn set_captures(&mut self, captures: Vec<CaptureSink>) {
        self.captures = captures;
    }
}

pub(super) fn span(name: &PortName) -> Span {
    debug_span!("sa", device = %name.device, port = name.port)
}
