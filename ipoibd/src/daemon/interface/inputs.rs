//! What an interface makes of news from the adapter, the engine, the host and its packet thread.

use std::collections::HashSet;
use std::time::Instant;

use datapath::{Command, PathOutcome, Report};
use mcast_core::{AttachState, Event, JoinError, Loss, PortEvent};
use netlink::Changes;
use wire::{Lid, Mgid};

use super::{Fault, Interface};
use crate::daemon::{Environment, Port};

impl Interface {
    pub fn handle_adapter_event(&mut self, event: fabric::Event) {
        let is_ours = |qpn| self.forwarding.qpn == Some(qpn);
        match event {
            fabric::Event::QpFatal(qpn) if is_ours(qpn) => self.send(Command::CheckQueuePair),
            fabric::Event::CqError(qpn) if is_ours(qpn) => {
                self.warn("the completion queue has failed; making a new queue pair");
                self.drop_queue_pair();
            }
            fabric::Event::DeviceFatal => self.drop_queue_pair(),
            _ => {}
        }
    }

    fn drop_queue_pair(&mut self) {
        self.send(Command::SetQueuePair(None));
        self.forget_queue_pair();
    }

    pub fn handle_host_changes(
        &mut self,
        now: Instant,
        changes: &Changes,
        environment: &Environment,
    ) {
        self.host_groups_are_stale |= changes.any();
        if changes.links || changes.addresses {
            self.host_changed = true;
            let netlink = &environment.netlink;
            let was_away =
                self.host.departure.is_some() || changes.moved.contains(&self.host.index());
            let mut outcome = self.host.refresh(changes, netlink);
            // A move between namespaces costs an interface its addresses.
            if outcome.is_ok() && was_away && self.host.departure.is_none() {
                outcome = self.host.add_addresses(self.config.addresses.iter().copied(), netlink);
            }
            self.check(outcome);
        }
        if let Some(tenancy) = self.tenancy.as_mut().filter(|_| changes.links) {
            let outcome = tenancy.sharing.look(now, changes, &environment.netlink);
            self.check(outcome);
        }
    }

    pub fn handle_group_event(&mut self, now: Instant, mgid: Mgid, event: Event, port: &mut Port) {
        let Some(tenancy) = &mut self.tenancy else { return };
        let is_first_failure = tenancy.memberships.handle_event(mgid, event, &self.thread);
        if mgid != tenancy.partition.broadcast() {
            if let (true, Event::Failed(error)) = (is_first_failure, event) {
                self.warn(format_args!("cannot join {mgid}: {error}"));
            }
            return;
        }
        match event {
            Event::Joined(record) => {
                (tenancy.broadcast, tenancy.broadcast_error) = (Some(record), None);
                self.link_version +=
                    u64::from(tenancy.memberships.take_attributes(now, record, port));
                self.wanted_groups_changed = true;
                // The SA is answering, and may have given peers other LIDs.
                self.send(Command::RefreshPaths);
            }
            Event::Failed(error) => {
                tenancy.broadcast_error = Some(error);
                // Switches go on forwarding while the SA is away.
                tenancy.broadcast.take_if(|_| error != JoinError::NoAnswer);
                if let JoinError::Refused(_) = error {
                    port.inquire(tenancy.partition.pkey());
                }
            }
            Event::Lost(Loss::Port(PortEvent::PortError)) => tenancy.broadcast = None,
            Event::Lost(_) => {}
        }
    }

    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) {
        self.forwarding.attaches_pending += 1;
        self.send(Command::Attach(mgid, mlid));
    }

    /// Returns the group and the reason if an attachment failed, for the sake of clients.
    pub fn handle_report(
        &mut self,
        now: Instant,
        report: Report,
        port: Option<&mut Port>,
        environment: &Environment,
    ) -> Option<(Mgid, String)> {
        match (report, port, &mut self.tenancy) {
            (Report::Attached(mgid, mlid, outcome), Some(port), _) => {
                return self.finish_attach(mgid, mlid, outcome, port).map(|reason| (mgid, reason));
            }
            (Report::LinkSet(link, outcome), ..) if self.forwarding.link == Some(link) => {
                self.forwarding.link_confirmed = outcome.is_ok();
                self.forwarding.link.take_if(|_| outcome.is_err());
                self.fault =
                    outcome.err().map(|error| Fault { reason: error.to_string(), retry: false });
            }
            (
                Report::NeedPath(peer),
                Some(port),
                Some(super::Tenancy { broadcast: Some(link), .. }),
            ) => {
                port.start_path_query(now, self.id, peer, link);
            }
            (Report::NeedPath(peer), ..) => self.send(Command::Path(peer, PathOutcome::Unanswered)),
            (Report::NeedGroup(mgid), Some(port), Some(tenancy)) => {
                tenancy.memberships.start_sending(now, mgid, port, &self.thread);
            }
            (Report::GroupIdle(mgid), Some(port), Some(tenancy)) => {
                tenancy.memberships.stop_sending(now, mgid, port)
            }
            (Report::GuestJoined(group), ..) => {
                self.wanted_groups_changed |= self.guest_groups.insert(group)
            }
            (Report::GuestLeft(group), ..) => {
                self.wanted_groups_changed |= self.guest_groups.remove(&group)
            }
            (Report::HostGroupsChanged, ..) => self.host_groups_are_stale = true,
            (Report::StaleMacs(macs), ..) => {
                let (macs, host): (HashSet<_>, _) =
                    (macs.into_iter().collect(), self.host.view.host_index());
                self.check(
                    environment
                        .netlink
                        .delete_neighbours(host, |mac| macs.contains(&mac))
                        .map(drop),
                );
            }
            (Report::QueuePairFailed(qpn, error), ..) if self.forwarding.qpn == Some(qpn) => {
                self.forget_queue_pair();
                self.fault = Some(Fault {
                    reason: format!("the queue pair has failed: {error}"),
                    retry: false,
                });
            }
            // The rest is about a link, a partition or a queue pair that has been replaced.
            _ => {}
        }
        None
    }

    fn finish_attach(
        &mut self,
        mgid: Mgid,
        mlid: Lid,
        outcome: fabric::Result<()>,
        port: &mut Port,
    ) -> Option<String> {
        self.forwarding.attaches_pending -= 1;
        if self.forwarding.attaches_void > 0 {
            self.forwarding.attaches_void -= 1;
            return None;
        }
        let outcome = outcome.map_err(|error| error.to_string());
        let state = port.engine.attachment(self.id.into(), mgid);
        let had_failed = matches!(state, Some(AttachState::Failed(_)));
        port.engine.handle_attach_result(self.id.into(), mgid, mlid, outcome.clone());
        let reason = outcome.err().filter(|_| !had_failed)?;
        self.warn(format_args!("cannot attach to {mgid}: {reason}"));
        Some(reason)
    }
}
