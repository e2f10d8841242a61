//! Handles the control plane's commands and QP control's results, on the first worker.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use super::jobs::{Epoch, Job, JobResult, Maintenance};
use super::shared::{Shared, State};
use crate::{Command, Counter, LinkConfig, Offloads, Report};

/// The most commands, and the most results, between two batches of packets.
const BATCH: usize = 32;

pub struct Dispatcher {
    commands: Receiver<Command>,
    results: Receiver<(Epoch, JobResult)>,
    /// While the QP takes new keys, later commands wait, because they are meant for the new link.
    /// They also wait for a repair, so that they never find a QP that is half reset.
    awaits_keys: bool,
}

impl Dispatcher {
    pub fn new(commands: Receiver<Command>, results: Receiver<(Epoch, JobResult)>) -> Self {
        Self { commands, results, awaits_keys: false }
    }

    /// Takes a batch of each, and returns whether more may be waiting.
    pub fn run(&mut self, now: Instant, shared: &Shared, state: &mut State) -> bool {
        let mut results = 0;
        let mut commands = 0;
        while results < BATCH
            && let Ok((epoch, result)) = self.results.try_recv()
        {
            self.handle_result(now, epoch, result, shared, state);
            results += 1;
        }
        while commands < BATCH
            && !self.awaits_keys
            && state.maintenance != Some(Maintenance::Repair)
            && let Ok(command) = self.commands.try_recv()
        {
            self.handle_command(now, command, shared, state);
            shared.drain_outputs(state);
            commands += 1;
        }
        results == BATCH || commands == BATCH
    }

    fn handle_command(
        &mut self,
        now: Instant,
        command: Command,
        shared: &Shared,
        state: &mut State,
    ) {
        let forwarder = &mut state.forwarder;
        match command {
            Command::SetQueuePair(new) => shared.replace_queue_pair(state, new, None),
            Command::SetLink(Some(link)) => {
                // What is meant for the old partition must not leave with the new one's key.
                if forwarder.link().is_some_and(|old| old.partition != link.partition) {
                    forwarder.end_link();
                }
                if shared.tap.offloads() != Offloads::Off && shared.adapter_checksums().is_empty() {
                    state.start_job(Job::ProveChecksums(link));
                }
                self.awaits_keys = true;
                state.start_job(Job::SetKeys(link));
            }
            Command::SetLink(None) => forwarder.end_link(),
            Command::SetHost(host) => {
                shared.tap.set_host_mac(host.mac);
                forwarder.set_host(now, host);
            }
            Command::Attach(mgid, mlid) => state.start_job(Job::Attach(mgid, mlid)),
            Command::Detach(mgid, mlid) => state.start_job(Job::Detach(mgid, mlid)),
            Command::GroupRoute(mgid, vector) => forwarder.handle_group_route(now, mgid, vector),
            Command::ForgetGroup(mgid) => forwarder.forget_group(mgid),
            Command::Path(peer, outcome) => forwarder.handle_path(now, peer, outcome),
            Command::RecheckListeners => forwarder.recheck_listeners(now),
            Command::RefreshPaths => forwarder.refresh_paths(),
            Command::RestoreLocalAddresses(local_addresses) => {
                forwarder.restore(now, local_addresses)
            }
            Command::RestorePeers(peers) => forwarder.restore_peers(now, &peers),
            Command::Announce => forwarder.announce(now),
            Command::LocalAddresses(reply) => reply(forwarder.local_addresses()),
            Command::ConfirmedAliases(reply) => reply(forwarder.confirmed_aliases()),
            Command::CheckQueuePair(event) => state.start_job(Job::NoteEvent(event)),
            Command::Observe(observer) => shared.observers.add(observer),
            Command::SetGuestsOnly(guests_only) => forwarder.set_guests_only(guests_only),
            Command::ResolvePortClaims { is_ours } => forwarder.resolve_port_claims(is_ours),
            Command::Probe(target, reply) => forwarder.probe(now, target, reply),
            Command::Neighbours(reply) => reply(forwarder.neighbours(now).collect()),
            Command::Stats(reply) => {
                let mut stats = forwarder.stats();
                stats.counters += &state.counters;
                reply(stats);
            }
        }
    }

    fn handle_result(
        &mut self,
        now: Instant,
        epoch: Epoch,
        result: JobResult,
        shared: &Shared,
        state: &mut State,
    ) {
        let is_current = epoch == state.epoch;
        match result {
            JobResult::Destroyed(report) => state.report(report),
            JobResult::KeysSet(link, outcome) => {
                let outcome = if is_current { outcome } else { Err(fabric::Error::DeviceGone) };
                self.start_link(now, link, outcome, shared, state);
            }
            JobResult::Attached(mgid, mlid, outcome) => {
                if is_current && outcome.is_ok() {
                    state.forwarder.attached(now, mgid, mlid);
                }
                state.report(Report::Attached(mgid, mlid, outcome));
            }
            _ if !is_current => {}
            JobResult::Detached(mgid, mlid) => state.forwarder.detached(mgid, mlid),
            JobResult::AddressMade(request, made) => {
                state.forwarder.handle_address(now, request, made);
            }
            JobResult::ChecksumsProven(proven) => shared.set_adapter_checksums(proven),
            JobResult::ErrorNoted => {}
            JobResult::GuestRepaired => state.counters[Counter::QpRepairs] += 1,
            JobResult::GuestAdded(guest, outcome) => {
                state.forwarder.handle_guest_qp(now, guest, outcome)
            }
            JobResult::Maintained(Ok(was_repaired)) => {
                state.counters[Counter::QpRepairs] += u64::from(was_repaired);
                state.maintenance = None;
                shared.wake_all();
            }
            JobResult::Maintained(Err(cause)) => {
                shared.replace_queue_pair(state, None, Some(cause))
            }
        }
    }

    fn start_link(
        &mut self,
        now: Instant,
        link: LinkConfig,
        keys_set: fabric::Result<()>,
        shared: &Shared,
        state: &mut State,
    ) {
        self.awaits_keys = false;
        match keys_set {
            Ok(()) => state.forwarder.start_link(now, link),
            Err(_) => state.forwarder.end_link(),
        }
        shared.drain_outputs(state);
        state.report(Report::LinkSet(link, keys_set));
        // A reset has emptied the send queue, for which workers may be waiting.
        shared.wake_all();
    }
}
