//! Runs the join engine. What concerns only the port is done here, and the rest becomes notices.

use std::time::Instant;

use datapath::Command;
use mcast_core::{Event, Output};
use tracing::{debug, info, warn};
use wire::sa::McMemberRecord;
use wire::{Lid, Mgid};

use super::state::{Owner, Port};
use super::tallies::count;
use crate::daemon::environment::Environment;
use crate::daemon::ids::InterfaceId;

/// Something that an interface or a client must hear of, in this order.
pub enum Notice {
    /// [`Port::info`], its name or the kernel's use of it may differ.
    PortChanged,
    Group(Owner, Event),
    /// The interface is to attach its QP, and then call [`Port::finish_attach`].
    Attach(InterfaceId, Mgid, Lid),
    /// An order for the interface's packet thread, which needs no answer.
    Order(InterfaceId, Command),
}

impl Port {
    pub fn deadline(&self) -> Option<Instant> {
        let sharing = [self.sharing.next_look(), self.sharing.next_repair()];
        sharing.into_iter().chain([self.engine.poll_timeout()]).flatten().min()
    }

    pub fn handle_timeout(&mut self, now: Instant, environment: &Environment) {
        if self.sharing.next_look().is_some_and(|due| due <= now) {
            self.look_for_kernel(now, None, environment);
        }
        self.repair_memberships(now);
        if self.engine.poll_timeout().is_some_and(|due| due <= now) {
            self.span.in_scope(|| self.engine.handle_timeout(now));
        }
    }

    pub fn next_notice(&mut self, now: Instant) -> Option<Notice> {
        loop {
            if std::mem::take(&mut self.has_news) || self.announced.as_ref() != self.info() {
                self.announced = self.info().cloned();
                debug!(parent: &self.span, attributes = ?self.announced, "the port has changed");
                return Some(Notice::PortChanged);
            }
            let Some(output) = self.span.in_scope(|| self.engine.poll_output()) else { break };
            if let Some(notice) = self.handle_output(now, output) {
                return Some(notice);
            }
        }
        self.finish_queries();
        self.log_sa_state();
        None
    }

    fn handle_output(&mut self, now: Instant, output: Output) -> Option<Notice> {
        match output {
            Output::SendMad { mad, timeout } => self.send_mad(&mad, timeout),
            // A failure leaves the attributes stale, and the next tick deals with it.
            Output::ReadPort => drop(self.refresh(now)),
            Output::Event { handle, event } => {
                let name = match event {
                    Event::Joined(_) => "joined",
                    Event::Failed(_) => "failed",
                    Event::Lost(_) => "lost",
                };
                count(&mut self.tallies.joins, name);
                return Some(Notice::Group(*self.owners.get(&handle)?, event));
            }
            Output::Attach { qp, mgid, mlid } => {
                return Some(Notice::Attach(qp.into(), mgid, mlid));
            }
            Output::Detach { qp, mgid, mlid } => {
                return Some(Notice::Order(qp.into(), Command::Detach(mgid, mlid)));
            }
            Output::Path { id, result } => {
                let (asker, command) = self.finish_path(id, result)?;
                return Some(Notice::Order(asker, command));
            }
        }
        None
    }

    fn finish_queries(&mut self) {
        while let Some((id, result)) = self.engine.poll_query() {
            match self.broadcast_queries.remove(&id) {
                Some(pkey) => {
                    let records = result.unwrap_or_default();
                    let group = records.first().and_then(|bytes| McMemberRecord::parse(bytes).ok());
                    self.refused_broadcasts.extend(group.map(|group| (pkey, group)));
                }
                None => drop(self.query_replies.remove(&id).map(|reply| reply.send(result))),
            }
        }
    }

    /// Logs the SM's loss and its return, once each, and a change in how groups are audited.
    fn log_sa_state(&mut self) {
        let name = &self.name;
        if let Some((is_reachable, info)) = self.engine.sa_reachable().zip(self.info())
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
