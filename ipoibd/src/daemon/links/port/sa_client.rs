//! A port's one client of the SA: the join engine, and for whom each of its requests is made.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use datapath::PathOutcome;
use fabric::{Event, PortInfo, PortName};
use mcast_core::{
    AttachState, AuditMethod, Engine, GroupInfo, Handle, JoinError, JoinRequest, Output, PathError,
    PathId, PortEvent, Query, QueryError, QueryId, Records,
};
use tokio::sync::oneshot;
use tracing::{Span, debug_span, info, warn};
use wire::ipoib::Partition;
use wire::sa::{McMemberRecord, PathRecord};
use wire::{Lid, LinkAddr, Mgid, PKey};

use super::sharing::{Repair, Sharing};
use crate::daemon::ids::{InterfaceId, MembershipKey};

/// Whom a handle's events are for.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Interface(InterfaceId, Mgid),
    Client(MembershipKey),
}

pub struct SaClient {
    engine: Engine,
    /// Names the port in the engine's lines of the log.
    span: Span,
    owners: HashMap<Handle, Owner>,
    /// The interface and the peer of each path query.
    paths: HashMap<PathId, (InterfaceId, LinkAddr)>,
    queries: HashMap<QueryId, Requester>,
    refused_broadcasts: HashMap<PKey, McMemberRecord>,
    /// When the SA last answered for itself, and not the kernel of a port that has no SA.
    last_reply: Instant,
    /// Where that reply came from. The port may name another SM by the time that it is missed.
    last_sm_lid: Option<Lid>,
    /// What the log last said of the SA.
    logged_sm_loss: bool,
    logged_audit: AuditMethod,
}

enum Requester {
    /// The port itself, to learn why this partition's broadcast group has refused it.
    Refusal(PKey),
    Task(oneshot::Sender<Result<Records, QueryError>>),
}

impl SaClient {
    pub(super) fn new(now: Instant, name: &PortName, config: mcast_core::Config) -> Self {
        let engine = Engine::new(now, fastrand::u64(..), config);
        Self {
            logged_audit: engine.audit_method(),
            engine,
            span: span(name),
            owners: HashMap::new(),
            paths: HashMap::new(),
            queries: HashMap::new(),
            refused_broadcasts: HashMap::new(),
            last_reply: now,
            last_sm_lid: None,
            logged_sm_loss: false,
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Joins for `owner`, with an interface's QP attached if one is given.
    pub fn join(
        &mut self,
        now: Instant,
        request: JoinRequest,
        owner: Owner,
        qp: Option<InterfaceId>,
    ) -> Handle {
        let handle = self.span.in_scope(|| self.engine.join(now, request));
        self.owners.insert(handle, owner);
        if let Some(qp) = qp {
            self.set_attached(handle, qp, true);
        }
        handle
    }

    pub(super) fn release(&mut self, now: Instant, handle: Handle) {
        self.owners.remove(&handle);
        self.span.in_scope(|| self.engine.release(now, handle));
    }

    pub(super) fn leave_stale_groups(&mut self, now: Instant, pkey: PKey) {
        self.span.in_scope(|| self.engine.adopt(now, pkey));
    }

    /// An essential group is joined and attached before the others, and at their cost.
    pub fn set_essential(&mut self, now: Instant, handle: Handle, is_essential: bool) {
        self.span.in_scope(|| self.engine.set_essential(now, handle, is_essential));
    }

    pub fn set_attached(&mut self, handle: Handle, qp: InterfaceId, is_attached: bool) {
        if is_attached {
            self.engine.attach(handle, qp.into());
        } else {
            self.engine.detach(handle, qp.into());
        }
    }

    /// Takes the outcome of a [`Notice::Attach`](super::Notice::Attach).
    pub fn finish_attach(
        &mut self,
        qp: InterfaceId,
        mgid: Mgid,
        mlid: Lid,
        outcome: Result<(), String>,
    ) {
        self.span.in_scope(|| self.engine.handle_attach_result(qp.into(), mgid, mlid, outcome));
    }

    /// Says that the interface has a new QP, with nothing attached.
    pub fn reset_attachments(&mut self, qp: InterfaceId) {
        self.engine.reset_qp(qp.into());
    }

    pub fn retry_attachments(&mut self, qp: InterfaceId) {
        self.engine.retry_attachments(qp.into());
    }

    pub fn attachment(&self, qp: InterfaceId, mgid: Mgid) -> Option<&AttachState> {
        self.engine.attachment(qp.into(), mgid)
    }

    pub fn set_audit_interval(&mut self, now: Instant, interval: Duration) {
        self.engine.set_audit_interval(now, interval);
    }

    /// Why the port is not a member. The group knows of a silent SA, and a lost handle does not.
    pub fn join_error(&self, mgid: Mgid) -> Option<JoinError> {
        self.engine.group(mgid)?.error
    }

    pub(super) fn owner(&self, handle: Handle) -> Option<Owner> {
        self.owners.get(&handle).copied()
    }

    pub fn owners_of(&self, group: &GroupInfo) -> impl Iterator<Item = Owner> {
        group.handles.iter().filter_map(|&handle| self.owner(handle))
    }

    pub fn last_reply(&self) -> Instant {
        self.last_reply
    }

    /// The path takes its partition and traffic class from the broadcast group (RFC 4391, 9.1.2).
    pub fn resolve_path(
        &mut self,
        now: Instant,
        interface: InterfaceId,
        peer: LinkAddr,
        broadcast: &McMemberRecord,
    ) {
        let _span = self.span.enter();
        let id = self.engine.resolve_path(now, peer.gid, broadcast.pkey.full(), broadcast.tclass);
        self.paths.insert(id, (interface, peer));
    }

    pub(super) fn finish_path(
        &mut self,
        id: PathId,
        result: Result<PathRecord, PathError>,
        port: Option<&PortInfo>,
    ) -> Option<(InterfaceId, LinkAddr, PathOutcome)> {
        let (interface, peer) = self.paths.remove(&id)?;
        let outcome = match (result, port) {
            (Ok(path), Some(port)) => {
                PathOutcome::Found(path.address_vector(port.lmc, port.grh_required))
            }
            (Err(PathError::NotFound | PathError::Refused(_)), _) => PathOutcome::Refused,
            _ => PathOutcome::Unanswered,
        };
        Some((interface, peer, outcome))
    }

    pub fn query(
        &mut self,
        now: Instant,
        query: Query,
    ) -> oneshot::Receiver<Result<Records, QueryError>> {
        let (reply, answer) = oneshot::channel();
        let id = self.span.in_scope(|| self.engine.query(now, query));
        self.queries.insert(id, Requester::Task(reply));
        answer
    }

    /// Asks for the record of a broadcast group that has refused the port, to learn why.
    pub fn look_up_refused_broadcast(&mut self, now: Instant, partition: Partition) {
        let pkey = partition.pkey();
        self.refused_broadcasts.remove(&pkey);
        if !self.queries.values().any(|own| matches!(own, Requester::Refusal(key) if *key == pkey))
        {
            let id = self.engine.query(now, Query::group(partition.broadcast()));
            self.queries.insert(id, Requester::Refusal(pkey));
        }
    }

    /// What [`SaClient::look_up_refused_broadcast`] found.
    pub fn refused_broadcast(&self, pkey: PKey) -> Option<&McMemberRecord> {
        self.refused_broadcasts.get(&pkey)
    }

    pub(super) fn finish_queries(&mut self) {
        while let Some((id, result)) = self.engine.poll_query() {
            match self.queries.remove(&id) {
                Some(Requester::Refusal(pkey)) => {
                    let records = result.unwrap_or_default();
                    let group = records.first().and_then(|bytes| McMemberRecord::parse(bytes).ok());
                    self.refused_broadcasts.extend(group.map(|group| (pkey, group)));
                }
                Some(Requester::Task(reply)) => drop(reply.send(result)),
                None => {}
            }
        }
    }

    pub(super) fn set_name(&mut self, name: &PortName) {
        self.span = span(name);
    }

    pub(super) fn set_port(&mut self, now: Instant, info: Option<&PortInfo>) {
        let port = info.filter(|info| info.sa_address().is_some()).map(|info| mcast_core::Port {
            gid: info.gid,
            sm_lid: info.sm_lid,
            active_mtu: info.active_mtu,
            pkeys: info.pkeys.clone(),
        });
        self.span.in_scope(|| self.engine.set_port(now, port));
    }

    pub(super) fn set_sharing(&mut self, now: Instant, sharing: &Sharing) {
        for (pkey, is_shared) in sharing.verdicts() {
            self.span.in_scope(|| self.engine.set_shared(now, pkey, is_shared));
        }
    }

    pub(super) fn repair(&mut self, now: Instant, repair: Repair) {
        self.span.in_scope(|| match repair {
            Repair::Check(pkey) => self.engine.check_partition(now, pkey),
            Repair::Rejoin(pkey) => self.engine.rejoin_partition(now, pkey),
            Repair::RejoinGroup(mgid) => self.engine.rejoin_group(now, mgid),
        });
    }

    pub(super) fn handle_event(&mut self, now: Instant, event: Event) {
        let loss = match event {
            Event::PortError => PortEvent::PortError,
            Event::LidChange => PortEvent::LidChange,
            Event::SmChange => PortEvent::SmChange,
            Event::ClientReregister => PortEvent::Reregister,
            _ => return,
        };
        self.span.in_scope(|| self.engine.handle_event(now, loss));
    }

    pub(super) fn handle_mad(&mut self, now: Instant, from: Lid, message: &[u8]) {
        let answered = self.engine.stats().latency.count;
        self.span.in_scope(|| self.engine.handle_mad(now, from, message));
        if self.engine.stats().latency.count > answered {
            self.last_reply = now;
            self.last_sm_lid = Some(from);
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.engine.poll_timeout().is_some_and(|due| due <= now) {
            self.span.in_scope(|| self.engine.handle_timeout(now));
        }
    }

    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.span.in_scope(|| self.engine.poll_output())
    }

    /// Logs the SM's loss and its return, once each, and a change in how groups are audited.
    pub(super) fn log_changes(&mut self, name: &PortName, info: Option<&PortInfo>) {
        if let Some((is_reachable, info)) = self.engine.sa_reachable().zip(info)
            && is_reachable == self.logged_sm_loss
        {
            let lid = self.last_sm_lid.unwrap_or(info.sm_lid);
            self.logged_sm_loss = !is_reachable;
            if is_reachable {
                info!("{name}: the subnet manager is back, at LID {lid}");
            } else {
                warn!(
                    "{name}: lost the subnet manager at LID {lid}; known peers and groups go on \
                     working, but new ones must wait; check with `sminfo` that one is running"
                );
            }
        }
        let audit = self.engine.audit_method();
        if std::mem::replace(&mut self.logged_audit, audit) != audit {
            info!("{name}: the audit of memberships is now `{audit}`");
        }
    }
}

fn span(name: &PortName) -> Span {
    debug_span!("sa", device = %name.device, port = name.port)
}
