//! Feeds the planner with the host's name, its ports and the resolver's answers, and keeps the
//! record of its state.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric::Fabric;
use tokio::sync::mpsc;
use tokio::time::{sleep_until, timeout_at};
use tracing::{error, info, warn};

use crate::config::template::HostName;
use crate::diagnosis::{Diagnosis, no_thread};
use crate::plan::record::{Record, RecordFile};
use crate::plan::{Host, Plan, Planner, system};

/// Neither a new adapter nor the host's name raises an event in the daemon.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The pace while a boot may be waiting for an adapter.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(250);

type Answer = (HostName, Result<IpAddr, Diagnosis>);
pub type Resolver = fn(&HostName) -> Result<IpAddr, Diagnosis>;

pub struct Planning {
    planner: Planner,
    record: RecordFile,
    is_saved: bool,
    fabric: Arc<dyn Fabric>,
    resolver: Resolver,
    answers: mpsc::UnboundedReceiver<Answer>,
    answer_sender: mpsc::UnboundedSender<Answer>,
    /// Since when there have been names that are not yet tried.
    lookups_since: Option<Instant>,
    last_poll: Instant,
    /// Whether the planner has learnt something since it made its plan.
    is_outdated: bool,
}

impl Planning {
    pub fn new(
        earlier: Record,
        record: RecordFile,
        fabric: Arc<dyn Fabric>,
        resolver: Resolver,
    ) -> Self {
        let (now, (answer_sender, answers)) = (Instant::now(), mpsc::unbounded_channel());
        Self {
            planner: Planner::new(now, Host::default(), earlier),
            record,
            is_saved: true,
            fabric,
            resolver,
            answers,
            answer_sender,
            lookups_since: None,
            last_poll: now,
            is_outdated: false,
        }
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub fn plan(&self) -> &Plan {
        self.planner.plan()
    }

    /// The planner as it would be after `edit`, with a fresh look at the host. Nothing changes until
    /// it is adopted, and no answer may be awaited meanwhile.
    pub fn draft(&self, edit: impl FnOnce(&mut Planner)) -> fabric::Result<Planner> {
        let mut draft = self.planner.clone();
        draft.host = system::host(&*self.fabric)?;
        edit(&mut draft);
        draft.replan(Instant::now());
        Ok(draft)
    }

    /// Adopts a draft only if its record can be written, so that a restart cannot undo it.
    pub fn commit(&mut self, draft: Planner) -> anyhow::Result<()> {
        self.record.save(draft.record())?;
        self.adopt(draft);
        Ok(())
    }

    pub fn adopt(&mut self, draft: Planner) {
        let earlier: HashSet<_> =
            self.plan().unplanned.iter().map(|own| (&own.name, &own.why.cause)).collect();
        for new in draft
            .plan()
            .unplanned
            .iter()
            .filter(|own| !earlier.contains(&(&own.name, &own.why.cause)))
        {
            match (new.is_awaited, new.optional) {
                (true, true) => info!("{} has no port: {}", new.name, new.why.cause),
                (true, false) => warn!("{} is waiting for a port: {}", new.name, new.why),
                (false, _) => error!("cannot start {}: {}", new.name, new.why),
            }
        }
        self.planner = draft;
        self.is_outdated = false;
        self.save();
    }

    /// Drops added tables, which must not depend on a look at the host or on the record.
    pub fn withdraw(&mut self, table_names: &[String]) {
        table_names.iter().for_each(|name| self.planner.remove(name));
        self.replan();
    }

    fn replan(&mut self) {
        let mut draft = self.planner.clone();
        draft.replan(Instant::now());
        self.adopt(draft);
    }

    fn save(&mut self) {
        let outcome = self.record.save(self.planner.record());
        if let (true, Err(why)) = (std::mem::replace(&mut self.is_saved, outcome.is_ok()), outcome)
        {
            warn!("{}", Diagnosis::of(&why));
        }
    }

    /// At a stop that leaves no TAP, only added interfaces are worth remembering.
    pub fn forget_history(&mut self) {
        if self.planner.record().added.is_empty() {
            self.record.save(Record::default()).ok();
        }
    }

    /// Has the next [`Planning::resolve`] wait for its whole time.
    pub fn renew_patience(&mut self) {
        self.lookups_since = None;
    }

    /// Waits until every name has been tried, and then plans once for all the answers. Names that
    /// have had their `patience` hold up no later change.
    pub async fn resolve(&mut self, patience: Duration) {
        let deadline = *self.lookups_since.get_or_insert_with(Instant::now) + patience;
        self.start_lookups();
        while !self.planner.names().are_tried()
            && let Ok(Some(answer)) = timeout_at(deadline.into(), self.answers.recv()).await
        {
            self.take_answer(answer);
        }
        self.lookups_since.take_if(|_| self.planner.names().are_tried());
        if self.is_outdated {
            self.replan();
        }
    }

    /// Returns with a new plan, once the host or the resolver has said something new. Nothing is
    /// lost if the future is dropped.
    pub async fn await_change(&mut self) {
        loop {
            self.start_lookups();
            // While answers keep coming, one plan in each poll takes them all.
            if self.is_outdated && !self.planner.names().is_asking() {
                return self.replan();
            }
            let next_poll = self.poll_interval().map(|interval| self.last_poll + interval);
            tokio::select! {
                Some(answer) = self.answers.recv() => self.take_answer(answer),
                () = sleep_until(next_poll.unwrap_or(self.last_poll).into()), if next_poll.is_some() => {
                    self.poll_host();
                    if self.is_outdated {
                        return self.replan();
                    }
                }
            }
        }
    }

    fn poll_interval(&self) -> Option<Duration> {
        if self.plan().unplanned.iter().any(|own| own.is_awaited && !own.optional) {
            return Some(FAST_POLL_INTERVAL);
        }
        let is_needed =
            !self.planner.names().is_idle() || !self.is_saved || self.planner.follows_ports();
        is_needed.then_some(POLL_INTERVAL)
    }

    fn poll_host(&mut self) {
        self.last_poll = Instant::now();
        if !self.is_saved {
            self.save();
        }
        let mut host = self.planner.host.clone();
        if self.planner.follows_ports() {
            // After a failure, the ports that were last seen are the best guess.
            host.ports = system::ports(&*self.fabric).unwrap_or(host.ports);
        }
        // Early in a boot, the host may not have been given its name yet.
        if self.plan().has_unresolved_names() {
            host.name = system::host_name();
        }
        self.is_outdated |= host != self.planner.host;
        self.planner.host = host;
    }

    /// The threads are never joined, because a stop must not wait for the resolver.
    fn start_lookups(&mut self) {
        while let Some(name) = self.planner.names_mut().poll_lookup(Instant::now()) {
            let (answers, own, resolver) =
                (self.answer_sender.clone(), name.clone(), self.resolver);
            let look_up = move || answers.send((own.clone(), resolver(&own))).ok();
            if let Err(error) = std::thread::Builder::new().name("resolver".into()).spawn(look_up) {
                let fault = no_thread(error)
                    .context(format!("cannot start a thread to look up {}", name.name));
                self.answer_sender.send((name, Err(fault))).ok();
            }
        }
    }

    fn take_answer(&mut self, (name, answer): Answer) {
        if self.planner.names_mut().handle_answer(Instant::now(), &name, answer.clone()) {
            self.is_outdated = true;
            match answer {
                Ok(address) => info!("the name {} has the address {address}", name.name),
                Err(fault) => warn!("{fault}; trying again"),
            }
        }
        self.lookups_since.take_if(|_| self.planner.names().are_tried());
        self.start_lookups();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(600);

    fn planning(record: RecordFile) -> Planning {
        let by_number: Resolver = |host| {
            Ok(IpAddr::from((0x0a00_0001 + host.name[1..].parse::<u32>().unwrap()).to_be_bytes()))
        };
        Planning::new(Record::default(), record, Arc::new(fabric_soft::Host::default()), by_number)
    }

    #[tokio::test]
    async fn thousands_of_names_make_one_plan() {
        let names: Vec<_> = (0..4000).map(|number| format!("n{number}/8")).collect();
        let tables = [serde_json::from_value(json!({"addresses": names})).unwrap()];
        let folder = tempfile::tempdir().unwrap();
        let mut planning = planning(RecordFile::beside(&folder.path().join("sock")));
        planning.adopt(
            planning.draft(|draft| draft.set_tables(Instant::now(), &tables, None)).unwrap(),
        );
        planning.resolve(PATIENCE).await;
        assert_eq!(planning.plan().interfaces[0].config.addresses.len(), 4000);
        assert!(!planning.is_outdated && planning.poll_interval().is_none());
    }

    #[test]
    fn a_draft_whose_record_cannot_be_written_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut planning = planning(RecordFile::beside(&folder.path().join("absent/sock")));
        let draft = planning.draft(|draft| draft.add(Default::default(), None)).unwrap();
        assert!(planning.commit(draft).is_err());
        assert_eq!(planning.plan(), &Plan::default());
    }
}
