//! Feeds the planner with the host's name, its ports and the resolver's answers, and keeps the
//! record of its state.

use std::net::IpAddr;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tracing::{error, info, warn};

use super::environment::Environment;
use super::inbox::{Inbox, Input};
use crate::config::template::HostName;
use crate::config::{InterfaceConfig, InterfaceTable};
use crate::diagnosis::{Diagnosis, no_thread};
use crate::plan::record::{Record, RecordFile};
use crate::plan::{Host, Plan, Planner, system};

/// A new adapter raises no event in the daemon, so patterns look for one at this pace.
const PORT_POLL: Duration = Duration::from_secs(1);
/// How long a change waits for the resolver, so that an old address is not removed before the new
/// one is known.
const LONGEST_LOOKUP_WAIT: Duration = Duration::from_secs(8);
/// The name server may lie behind an interface that does not exist yet.
const LONGEST_LOOKUP_WAIT_AT_START: Duration = Duration::from_secs(2);

type Answer = (HostName, Result<IpAddr, Diagnosis>);

pub struct Planning {
    planner: Planner,
    /// `None` if the control socket, and so the record, is another daemon's.
    record: Option<RecordFile>,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
    /// Set while the plan has names whose first lookup has not ended.
    lookups_since: Option<Instant>,
    last_port_poll: Instant,
    is_outdated: bool,
}

impl Planning {
    /// Goes on from the record beside `socket`, if there is one.
    pub fn new(now: Instant, socket: Option<&Path>, environment: &Environment) -> Self {
        let mut file = socket.map(RecordFile::beside);
        let loaded = file.as_mut().map(RecordFile::load).transpose();
        let loaded = loaded
            .inspect_err(|why| error!("{}; added interfaces are not restored", Diagnosis::of(why)));
        let mut record = loaded.ok().flatten().unwrap_or_default();
        // An interface keeps its number only while it exists.
        let is_gone = |name: &str| matches!(environment.netlink.link_by_name(name), Ok(None));
        record.ports.retain(|(name, _)| !is_gone(name));
        Self {
            planner: Planner::new(now, Host::default(), record),
            record: file,
            answers: mpsc::channel(),
            lookups_since: None,
            last_port_poll: now,
            is_outdated: true,
        }
    }

    pub fn plan(&self) -> &Plan {
        self.planner.plan()
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// For a change of the tables, after which the host is looked at afresh.
    pub fn edit(&mut self, environment: &Environment) -> fabric::Result<&mut Planner> {
        self.read_ports(environment)?;
        self.planner.host.name = system::host_name();
        (self.is_outdated, self.lookups_since) = (true, None);
        Ok(&mut self.planner)
    }

    /// The plan that these tables would give. Nothing changes.
    pub fn preview(
        &self,
        now: Instant,
        tables: &[InterfaceTable],
        environment: &Environment,
    ) -> fabric::Result<Plan> {
        let mut planner = self.planner.clone();
        planner.host =
            Host { name: system::host_name(), ports: system::ports(&*environment.fabric)? };
        planner.set_tables(now, tables, None);
        Ok(planner.replan(now).clone())
    }

    /// Returns whether the record has changed.
    pub fn note_pick<A, R>(
        &mut self,
        config: &InterfaceConfig<A, R>,
        port: &fabric::PortName,
    ) -> bool {
        self.planner.note_pick(config, port)
    }

    pub fn add(&mut self, table: InterfaceTable, owner: Option<String>) {
        self.planner.add(table, owner);
        self.is_outdated = true;
    }

    pub fn remove(&mut self, table_name: &str) {
        self.planner.remove(table_name);
        self.is_outdated = true;
    }

    pub fn tick(&mut self, now: Instant, environment: &Environment) {
        if now >= self.last_port_poll + PORT_POLL {
            self.poll_ports(now, environment);
        }
        // Early in a boot, the host may not have been given its name yet.
        if self.has_unresolved_names() {
            let name = system::host_name();
            self.is_outdated |= name != self.planner.host.name;
            self.planner.host.name = name;
        }
    }

    pub fn poll_ports(&mut self, now: Instant, environment: &Environment) {
        self.last_port_poll = now;
        if self.planner.follows_ports() {
            // After a failure, the ports that were last seen are the best guess.
            self.read_ports(environment).ok();
        }
    }

    pub fn read_ports(&mut self, environment: &Environment) -> fabric::Result<()> {
        let ports = system::ports(&*environment.fabric)?;
        self.is_outdated |= ports != self.planner.host.ports;
        self.planner.host.ports = ports;
        Ok(())
    }

    /// Takes in what has been learnt, and starts the lookups that are due. Returns whether the
    /// plan has been made anew.
    pub fn update(&mut self, now: Instant, inbox: &Inbox) -> bool {
        while let Ok(answer) = self.answers.1.try_recv() {
            self.handle_answer(now, answer);
        }
        let was_outdated = std::mem::take(&mut self.is_outdated);
        if was_outdated {
            let earlier = self.plan().unplanned.clone();
            let unplanned = &self.planner.replan(now).unplanned;
            for new in unplanned.iter().filter(|own| !earlier.contains(own)) {
                match (new.is_awaited, new.optional) {
                    (true, true) => info!("{} has no port: {}", new.name, new.why.cause),
                    (true, false) => warn!("{} is waiting for a port: {}", new.name, new.why),
                    (false, _) => error!("cannot start {}: {}", new.name, new.why),
                }
            }
            let is_waiting = !self.planner.has_tried_names();
            self.lookups_since = is_waiting.then(|| self.lookups_since.unwrap_or(now));
        }
        while let Some(name) = self.planner.poll_lookup(now) {
            self.look_up(name, inbox);
        }
        was_outdated
    }

    fn handle_answer(&mut self, now: Instant, (name, answer): Answer) {
        if self.planner.handle_answer(now, &name, answer.clone()) {
            match answer {
                Ok(address) => info!("the name {} has the address {address}", name.name),
                Err(fault) => warn!("{fault}; trying again"),
            }
        }
        self.is_outdated = true;
    }

    /// The thread is never joined, because a stop must not wait for the resolver.
    fn look_up(&self, name: HostName, inbox: &Inbox) {
        let (answers, inbox, own) = (self.answers.0.clone(), inbox.clone(), name.clone());
        let spawned = std::thread::Builder::new().name("resolver".into()).spawn(move || {
            let answer = system::look_up(&own);
            answers.send((own, answer)).ok();
            inbox.send(Input::Wake);
        });
        if let Err(error) = spawned {
            let fault =
                no_thread(error).context(format!("cannot start a thread to look up {}", name.name));
            self.answers.0.send((name, Err(fault))).ok();
        }
    }

    pub fn has_unresolved_names(&self) -> bool {
        self.plan().interfaces.iter().any(|planned| !planned.unresolved.is_empty())
    }

    /// Whether it is worth waiting for the resolver before the plan is carried out.
    pub fn awaits_resolver(&self, now: Instant) -> bool {
        self.lookups_since.is_some_and(|since| now < since + LONGEST_LOOKUP_WAIT)
    }

    /// Makes the first plan. It blocks for a moment if there are names that no earlier run knew.
    pub fn make_first_plan(&mut self, now: Instant, inbox: &Inbox) {
        let deadline = now + LONGEST_LOOKUP_WAIT_AT_START;
        self.update(now, inbox);
        while self.has_unresolved_names() && !self.planner.has_tried_names() {
            let left = deadline.saturating_duration_since(Instant::now());
            let Ok(answer) = self.answers.1.recv_timeout(left) else { break };
            self.handle_answer(now, answer);
            self.update(now, inbox);
        }
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        self.record.as_mut().map_or(Ok(()), |file| file.save(self.planner.record()))
    }

    /// At a stop, the record is needed only if an interface stays.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        let is_needed = self.plan().interfaces.iter().any(|planned| planned.config.persist)
            || !self.planner.record().added.is_empty();
        let file = self.record.as_mut().filter(|_| !is_needed);
        file.map_or(Ok(()), |file| file.save(Record::default()))
    }
}
