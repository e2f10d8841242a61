//! Records news from the host, the adapter, the SA and the packet thread. Whatever it calls for
//! is left to the next [`Interface::reconcile`], except for the packet thread's own questions.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use datapath::{Command, PathOutcome, Rails, Report};
use mcast_core::{AttachState, Event, JoinError, Loss, PortEvent};
use netlink::News;
use wire::{Lid, Mgid};

use super::diff::Step;
use super::host_state::Departure;
use super::state::Interface;
use crate::daemon::environment::Environment;
use crate::daemon::port::Port;
use crate::diagnosis::Diagnosis;

/// Nothing tells us when another program frees room in the adapter.
const RETRY_ATTACH_AFTER: Duration = Duration::from_secs(2);
/// A try takes the kernel up to two seconds.
const RETRY_DUPLICATES_AFTER: Duration = Duration::from_secs(3);

impl Interface {
    /// Returns whether the news concerns one of its devices.
    pub fn handle_host_news(
        &mut self,
        now: Instant,
        news: &News,
        environment: &Environment,
    ) -> bool {
        let is_touched = self.device.is_touched_by(news);
        if is_touched {
            self.read_host(now, news, environment);
            // The kernel drops or alters routes when a link or an address changes, with no event.
            if !self.observed.ownership.routes.is_empty() {
                let present = environment.netlink.own_routes(self.observed.host.index);
                self.observed.ownership.set_routes(present.unwrap_or_default());
            }
            self.schedule(now);
        }
        for &(device, group, is_join) in &news.memberships {
            let is_ours = self.observed.host.devices.contains(&device);
            if let Some(groups) = self.observed.listeners.host.as_mut().filter(|_| is_ours) {
                let entry = (device, group);
                let differs = if is_join { groups.insert(entry) } else { groups.remove(&entry) };
                if differs {
                    self.schedule(now);
                }
            }
        }
        is_touched
    }

    pub(super) fn read_host(&mut self, now: Instant, news: &News, environment: &Environment) {
        let outcome = self.device.read(news, environment);
        self.history.is_host_unread = outcome.is_err();
        self.warn_of_refusal(now, outcome);
        let (old, new) = (&self.observed.host, self.device.state());
        let has_new_carrier = new.top.has_carrier && !old.top.has_carrier;
        let has_moved = news.moved.contains(&old.index);
        if new != *old {
            self.retries.hasten();
            self.schedule(now);
        }
        // It may have been away and have come back between two readings.
        if has_moved {
            self.observed.host.departure = Some(Departure::Moved);
        }
        let was_down = news.overflowed || news.went_down.contains(&new.index);
        self.observed.set_host(new, was_down);
        if has_new_carrier {
            // What the host asked while there was no carrier was lost, and it would wait a second.
            self.warn_of_refusal(now, environment.netlink.abandon_resolutions(self.host_index()));
        }
    }

    pub fn set_rails(&mut self, now: Instant, rails: Rails) {
        if self.observed.rails != rails {
            self.observed.rails = rails;
            self.schedule(now);
        }
    }

    pub fn set_spare(&mut self, now: Instant, is_spare: bool) {
        if std::mem::replace(&mut self.observed.is_spare, is_spare) != is_spare {
            self.schedule(now);
        }
    }

    /// Takes its own from a listing of all interfaces' groups.
    pub fn set_host_groups(&mut self, now: Instant, listing: &BTreeSet<(u32, IpAddr)>) {
        let least = IpAddr::from([0; 4]);
        let of = |device| listing.range((device, least)..).take_while(move |of| of.0 == device);
        let groups = Some(self.devices().flat_map(of).copied().collect());
        if self.observed.listeners.host != groups {
            self.observed.listeners.host = groups;
            self.schedule(now);
        }
    }

    pub fn set_siblings_groups(&mut self, now: Instant, groups: BTreeSet<IpAddr>) {
        if self.observed.listeners.siblings_guests != groups {
            self.observed.listeners.siblings_guests = groups;
            self.schedule(now);
        }
    }

    pub fn handle_adapter_event(&mut self, now: Instant, event: fabric::Event) {
        let is_ours = |qpn| self.observed.thread.qpn == Some(qpn);
        match event {
            fabric::Event::QpFatal(qpn) if is_ours(qpn) => self.send(Command::CheckQueuePair),
            fabric::Event::CqError(qpn) if is_ours(qpn) => {
                self.warn(now, "the completion queue has failed; making a new queue pair");
                self.drop_queue_pair(now);
            }
            fabric::Event::DeviceFatal => {
                self.drop_queue_pair(now);
                // The lock is on one of the adapter's files, which comes back as a new one.
                (self.lock, self.observed.lock) = (None, None);
            }
            _ => {}
        }
    }

    fn drop_queue_pair(&mut self, now: Instant) {
        self.send(Command::SetQueuePair(None));
        self.observed.thread.forget_queue_pair();
        self.schedule(now);
    }

    pub fn handle_group_event(&mut self, now: Instant, mgid: Mgid, event: Event, port: &mut Port) {
        let (Some(state), Some(memberships)) =
            (&mut self.observed.partition, &mut self.memberships)
        else {
            return;
        };
        let is_first_failure = memberships.handle_event(now, mgid, event, &self.thread);
        if mgid != state.partition.broadcast() {
            if let (true, Event::Failed(error)) = (is_first_failure, event) {
                self.warn(now, format_args!("cannot join {mgid}: {error}"));
            }
            return;
        }
        match event {
            Event::Joined(record) => {
                (state.broadcast, self.history.broadcast_error) = (Some(record), None);
                memberships.take_attributes(now, record, port);
                // The SA is answering, and may have given peers other LIDs.
                self.send(Command::RefreshPaths);
            }
            Event::Failed(error) => {
                self.history.broadcast_error = Some(error);
                // Switches go on forwarding while the SA is away.
                state.broadcast.take_if(|_| error != JoinError::NoAnswer);
                if let JoinError::Refused(_) = error {
                    port.look_up_refused_broadcast(now, state.partition);
                }
            }
            Event::Lost(Loss::Port(PortEvent::PortError)) => state.broadcast = None,
            Event::Lost(_) => {}
        }
        self.schedule(now);
    }

    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) {
        self.attaches.pending += 1;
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
        let (thread, guests) = (&mut self.observed.thread, &mut self.observed.listeners.guests);
        match (report, port, &mut self.memberships) {
            (Report::Attached(mgid, mlid, outcome), Some(port), _) => {
                return self.finish_attach(now, mgid, mlid, outcome, port).map(|why| (mgid, why));
            }
            (Report::LinkSet(link, outcome), ..) if thread.link == Some(link) => {
                thread.is_link_confirmed = outcome.is_ok();
                if let Err(error) = outcome {
                    thread.link = None;
                    self.record_failure(now, Step::SetLink(Some(link)), &error.into());
                }
                self.schedule(now);
            }
            (Report::QueuePairFailed(qpn, error), ..) if thread.qpn == Some(qpn) => {
                thread.forget_queue_pair();
                let error = anyhow!(error).context("the queue pair has failed");
                self.record_failure(now, Step::CreateQueuePair, &error);
                self.schedule(now);
            }
            (Report::NeedPath(peer), port, _) => match port.zip(self.observed.broadcast()) {
                Some((port, broadcast)) => port.resolve_path(now, self.id, peer, broadcast),
                None => self.send(Command::Path(peer, PathOutcome::Unanswered)),
            },
            (Report::NeedGroup(mgid), Some(port), Some(memberships)) => {
                memberships.start_sending(now, mgid, port, &self.thread);
            }
            (Report::GroupIdle(mgid), Some(port), Some(memberships)) => {
                memberships.stop_sending(now, mgid, port);
            }
            (Report::GuestJoined(group), ..) => {
                guests.insert(group);
                self.schedule(now);
            }
            (Report::GuestLeft(group), ..) => {
                guests.remove(&group);
                self.schedule(now);
            }
            (Report::PortLeaves(group), Some(port), _) => {
                port.defend_group(now, self.partition()?.group(group));
            }
            (Report::StaleMacs(macs), ..) => {
                let macs: HashSet<_> = macs.into_iter().collect();
                let is_stale = |mac| macs.contains(&mac);
                let outcome = environment.netlink.delete_neighbours(self.host_index(), is_stale);
                self.warn_of_refusal(now, outcome);
            }
            // The rest is about a link, a partition or a queue pair that has been replaced.
            _ => {}
        }
        None
    }

    /// Returns the reason for a failure, unless the attachment had failed before.
    fn finish_attach(
        &mut self,
        now: Instant,
        mgid: Mgid,
        mlid: Lid,
        outcome: fabric::Result<()>,
        port: &mut Port,
    ) -> Option<String> {
        self.attaches.pending = self.attaches.pending.saturating_sub(1);
        if self.attaches.void > 0 {
            self.attaches.void -= 1;
            return None;
        }
        let outcome = outcome.map_err(|error| Diagnosis::from(error).to_string());
        let had_failed = matches!(port.attachment(self.id, mgid), Some(AttachState::Failed(_)));
        port.finish_attach(self.id, mgid, mlid, outcome.clone());
        if self.partition().is_some_and(|partition| partition.broadcast() == mgid) {
            self.schedule(now);
        }
        let reason = outcome.err().filter(|_| !had_failed)?;
        self.warn(now, format_args!("cannot attach to {mgid}: {reason}"));
        Some(reason)
    }

    pub(super) fn retry_duplicates(&mut self, now: Instant) {
        self.observed.duplicates.due.clone_from(&self.observed.host.duplicates);
        self.last_detection = now;
        if !self.observed.duplicates.due.is_empty() {
            self.schedule(now);
        }
    }

    /// Looks at what has no event of its own.
    pub fn tick(
        &mut self,
        now: Instant,
        interval: Duration,
        mut port: Option<&mut Port>,
        environment: &Environment,
    ) {
        if let Some(port) = &mut port
            && now - self.attaches.last_retry >= RETRY_ATTACH_AFTER
        {
            self.attaches.last_retry = now;
            port.retry_attachments(self.id);
        }
        if self.is_in_team() || self.history.is_host_unread {
            self.read_host(now, &News::default(), environment);
        }
        if now - self.last_detection >= RETRY_DUPLICATES_AFTER {
            self.retry_duplicates(now);
        }
        // Nothing tells us when a guest in another namespace goes.
        if self.observed.tenancy.held().is_some() {
            self.schedule(now);
        }
        self.watchdog.tick(interval, self.thread.heartbeat());
        self.log_lasting_reason(now, port.as_deref());
    }
}
