//! Owns the settings and the plan, and has the loop make the interfaces that they ask for.
//!
//! One change is made at a time, so that each sees the outcome of those before it. Each edits the
//! plan and then calls [`Supervisor::enforce`].

mod pairing;
mod planning;
mod rollout;
mod settings;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fabric::Fabric;
use tokio::sync::{mpsc, watch};
use tracing::{error, info, warn};

use self::pairing::Wanted;
use self::planning::Planning;
use self::rollout::{Mode, Outcome, Rollout, in_words};
pub use self::settings::Settings;
use super::inbox::Inbox;
use super::links::Links;
use super::links::taps::{Existing, Standing};
use super::reports;
use crate::config::{self, Config, InterfaceTable};
use crate::control::{Added, Change, Code, Refusal, Reloaded};
use crate::diagnosis::Diagnosis;
use crate::plan::record::{Record, RecordFile};
use crate::plan::{Origin, Planned, Planner, Table, Unplanned, system};

/// How long a change waits for the resolver, so that an old address is not removed before the new
/// one is known.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(8);
/// At the start, the name server may lie behind an interface that does not exist yet.
const RESOLVER_PATIENCE_AT_START: Duration = Duration::from_secs(2);
/// How long the answer to a reload waits for interfaces that still have steps to take.
const STEPS_PATIENCE: Duration = Duration::from_secs(40);
/// Nothing tells us when the last guest of a kept interface goes.
const GUEST_POLL: Duration = Duration::from_secs(1);
/// How long a stop waits for the SA to confirm its next leave, and all of them.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_STOP: Duration = Duration::from_secs(30);
const LONGEST_OWNER: usize = 64;

/// What the reports need to know of the supervisor's work, also while a change is under way.
#[derive(Default)]
pub struct Progress {
    pub planner: Planner,
    /// Why each of these planned interfaces could not be started.
    pub failures: HashMap<String, Diagnosis>,
    pub kept: HashMap<String, Diagnosis>,
    pub reload_failed: bool,
}

pub struct Supervisor {
    links: Inbox,
    settings: Settings,
    /// The settings of the start, for the keys that cannot change.
    first: Config,
    planning: Planning,
    rollout: Rollout,
    progress: watch::Sender<Progress>,
    /// The TAPs that were there before the start, by index.
    found_at_start: HashSet<u32>,
    was_record_damaged: bool,
    /// Until then an adopted TAP keeps its addresses, if a name in its settings has not resolved.
    awaits_names_until: Option<Instant>,
}

impl Supervisor {
    /// Goes on from the last run's record. `file` is `None` if that is another daemon's.
    pub async fn new(
        links: Inbox,
        fabric: Arc<dyn Fabric>,
        settings: Settings,
        first: Config,
        mut file: Option<RecordFile>,
        progress: watch::Sender<Progress>,
    ) -> Result<Self> {
        let rollout = Rollout::new(links.clone());
        let existing = rollout.existing().await?;
        let loaded = file.as_mut().map_or_else(|| Ok(Record::default()), RecordFile::load);
        let is_damaged =
            loaded.as_ref().inspect_err(|why| error!("{}", Diagnosis::of(why))).is_err();
        let mut record = loaded.unwrap_or_default();
        // An interface keeps its number only while it exists.
        let names: HashSet<_> = existing.iter().map(Existing::name).collect();
        record.ports.retain(|(name, _)| names.contains(name.as_str()));
        Ok(Self {
            links,
            settings,
            first,
            planning: Planning::new(record, file, fabric, system::look_up),
            rollout,
            progress,
            found_at_start: existing.iter().map(|tap| tap.index).collect(),
            was_record_damaged: is_damaged,
            awaits_names_until: None,
        })
    }

    /// Makes the first interfaces. A failure of the settings ends the start, unless the daemon runs
    /// unattended and has other interfaces to serve. That of an added interface never does.
    pub async fn start(&mut self) -> Result<()> {
        let config = self.first.clone();
        let mut draft = self.draft_with(&config)?;
        if draft.record().added.is_empty() {
            for tap in self.rollout.lost_additions(draft.plan(), self.was_record_damaged).await? {
                info!("{}: restoring it as an added interface", tap.link_name);
                draft.add(added_table(tap.record.settings.into()), tap.record.origin.owner());
            }
            draft.replan(Instant::now());
        }
        let mut first_failure = None;
        for own in
            draft.plan().unplanned.iter().filter(|own| !own.is_awaited && !own.origin.is_added())
        {
            let why =
                anyhow::Error::new(own.why.clone()).context(format!("cannot start {}", own.name));
            if !own.is_unattended {
                return Err(why);
            }
            first_failure.get_or_insert(why);
        }
        // A mistyped device must not cost the interfaces that the last run left.
        for Planned { config, .. } in
            draft.plan().interfaces.iter().filter(|own| !own.config.wait_for_device)
        {
            if let Some(absent) =
                self.rollout.locate(config).await.1.filter(|own| !own.is_awaited_by(config))
            {
                return Err(absent.why).context(format!("cannot start {}", config.name));
            }
        }
        self.adopt(&config, draft).await;
        if self.planning.plan().has_unresolved_names() {
            self.planning.resolve(RESOLVER_PATIENCE_AT_START).await;
            self.awaits_names_until = Some(Instant::now() + RESOLVER_PATIENCE);
        }
        for failure in self.enforce(false).await?.failures {
            if !failure.planned.config.wait_for_device {
                return Err(failure.why);
            }
            error!("{}", failure.diagnosis());
            first_failure =
                first_failure.or((!failure.planned.origin.is_added()).then_some(failure.why));
        }
        config::warnings(&self.planning.plan().configs()).iter().for_each(|own| warn!("{own}"));
        let is_empty = self.links.call(|links, _| links.interfaces().is_empty()).await;
        first_failure.filter(|_| is_empty).map_or(Ok(()), Err)
    }

    /// Makes each change that is asked for, and follows the host in between.
    pub async fn serve(&mut self, mut changes: mpsc::UnboundedReceiver<Change>) -> Infallible {
        loop {
            let must_poll =
                self.awaits_names_until.is_some() || !self.progress.borrow().kept.is_empty();
            tokio::select! {
                Some(change) = changes.recv() => {
                    self.make(change).await;
                    continue;
                }
                () = self.planning.await_change() => {}
                () = tokio::time::sleep(GUEST_POLL), if must_poll => {}
            }
            if let Err(why) = self.follow_plan(false).await {
                warn!("{}", Diagnosis::of(&why));
            }
        }
    }

    async fn make(&mut self, change: Change) {
        match change {
            Change::Reload { force, reply } => {
                let outcome = self.reload(force).await;
                let has_failed = !outcome.as_ref().is_ok_and(|own| own.failures.is_empty());
                self.progress.send_modify(|progress| progress.reload_failed = has_failed);
                reply.send(outcome).ok();
            }
            Change::Add { interface, owner, reply } => {
                drop(reply.send(self.add(*interface, owner).await))
            }
            Change::Remove { name, force, reply } => {
                drop(reply.send(self.remove(&name, force).await))
            }
        }
    }

    fn draft_with(&self, config: &Config) -> fabric::Result<Planner> {
        self.planning.draft(|draft| {
            draft.set_tables(Instant::now(), &config.interfaces, self.settings.file())
        })
    }

    /// New settings are all tried, also those that have failed before.
    async fn adopt(&mut self, config: &Config, draft: Planner) {
        self.planning.adopt(draft);
        self.planning.renew_patience();
        self.rollout.forget(|_| true);
        self.awaits_names_until = None;
        let interval = config.audit_interval;
        self.links.call(move |links, now| links.set_audit_interval(now, interval)).await;
    }

    /// Makes the interfaces what the plan says, as far as that can be done.
    async fn enforce(&mut self, force: bool) -> Result<Outcome> {
        let plan = self.planning.plan();
        self.awaits_names_until
            .take_if(|until| *until <= Instant::now() || !plan.has_unresolved_names());
        self.progress.send_modify(|progress| progress.planner = self.planning.planner().clone());
        let outcome = self
            .rollout
            .apply(plan, Mode { force, awaits_names: self.awaits_names_until.is_some() })
            .await?;
        self.progress.send_modify(|progress| {
            progress.failures.retain(|name, _| outcome.untouched.contains(name));
            let failures = outcome.failures.iter();
            progress
                .failures
                .extend(failures.map(|own| (own.planned.config.name.clone(), own.diagnosis())));
            for (name, why) in
                outcome.kept.iter().filter(|(name, _)| !progress.kept.contains_key(*name))
            {
                warn!("{name}: {why}");
            }
            progress.kept.clone_from(&outcome.kept);
        });
        Ok(outcome)
    }

    /// Enforces the plan of a running daemon, once its new names have had their time.
    async fn follow_plan(&mut self, force: bool) -> Result<Outcome> {
        if self.planning.plan().has_unresolved_names() {
            self.planning.resolve(RESOLVER_PATIENCE).await;
        }
        let outcome = self.enforce(force).await?;
        outcome.failures.iter().for_each(|own| error!("{}", own.diagnosis()));
        Ok(outcome)
    }

    async fn reload(&mut self, force: bool) -> Result<Reloaded, Refusal> {
        let (config, draft) = self.prepare_reload(force).await.map_err(|why| {
            let why = Diagnosis::of(&why).context("nothing has changed");
            error!("not reloaded, and {why}");
            failed(why)
        })?;
        self.settings.keep_copy(&config);
        self.adopt(&config, draft).await;
        // Every name is looked up again, and the answer must say what came of that.
        self.planning.resolve(RESOLVER_PATIENCE).await;
        let mut warnings = self.follow_plan(force).await.map_err(failed)?.warnings;
        self.links.until(STEPS_PATIENCE, has_no_steps_left).await;

        let fixed = [
            ("socket", config.socket != self.first.socket),
            ("socket_group", config.socket_group != self.first.socket_group),
            ("metrics", config.metrics != self.first.metrics),
        ];
        let changed = fixed.into_iter().filter(|&(_, has_changed)| has_changed);
        let mut failures: Vec<_> = changed
            .map(|(key, _)| format!("`{key}` changes only when the daemon is restarted"))
            .collect();
        let doubts = config::warnings(&self.planning.plan().configs());
        failures.iter().chain(&doubts).for_each(|own| warn!("{own}"));
        warnings.extend(doubts);
        let progress = self.progress.subscribe();
        let status =
            self.links.call(move |links, _| reports::status(links, &progress.borrow())).await;
        for own in
            status.interfaces.iter().filter(|own| own.source.as_deref() != Some(Origin::ADDED))
        {
            if own.device_absent {
                warnings.extend((!own.optional).then(|| own.why_down()));
            } else if own.ifindex.is_none() {
                failures.push(own.why_down());
            }
            failures.extend(own.problems.iter().map(|problem| format!("{}: {problem}", own.name)));
        }
        if failures.is_empty() {
            info!("reloaded the configuration");
        } else {
            warn!("reloaded the configuration, of which some is not in force; see `ipoibd status`");
        }
        Ok(Reloaded { failures, warnings })
    }

    /// All that can refuse a reload, before anything has changed.
    async fn prepare_reload(&self, force: bool) -> Result<(Config, Planner)> {
        let config = self.settings.load().await?;
        let draft = self.draft_with(&config)?;
        if !force {
            self.rollout
                .check_guests(draft.plan(), |name| self.progress.borrow().kept.contains_key(name))
                .await?;
        }
        Ok((config, draft))
    }

    async fn add(
        &mut self,
        table: InterfaceTable,
        owner: Option<String>,
    ) -> Result<Added, Refusal> {
        check_request(&table, owner.as_deref())?;
        let waits = table.wait_for_device || table.optional;
        let (config, origin) = (added_table(table), Origin::Added { owner: owner.clone() });
        let table_name = config.name.clone();
        let is_new = match self.planning.planner().added(&table_name) {
            Some(Table { config: old, origin: adder })
                if (added_table(old.clone()), adder) == (config.clone(), &origin) =>
            {
                false
            }
            Some(_) => {
                let cause = format!("{table_name} has been added with other settings");
                return Err(conflict(cause, "choose another --name, or remove it"));
            }
            None => true,
        };
        if is_new {
            if let Some(Planned { origin, .. }) = self.planning.plan().find(&table_name) {
                return Err(conflict(
                    format!("{table_name} exists, from {}", origin.source()),
                    "choose another --name",
                ));
            }
            self.check_link_is_free(&config, waits).await.map_err(failed)?;
            let draft = self.planning.draft(|draft| draft.add(config, owner)).map_err(failed)?;
            let is_its_fault = |own: &&Unplanned| {
                own.origin.is_added() && own.table_name == table_name && !own.is_awaited
            };
            if let Some(own) = draft.plan().unplanned.iter().find(is_its_fault) {
                return Err(failed(own.why.clone()));
            }
            // The record comes before the interface, so that a crash leaves no TAP without an owner.
            self.planning.commit(draft).map_err(failed)?;
        }
        let name = self.planning.plan().added_name(&table_name).unwrap_or(&table_name).to_owned();
        // The same request again makes an interface that has failed or has been deleted.
        self.rollout.forget(|own| own == name);
        let outcome = self.follow_plan(false).await.map_err(Diagnosis::from);
        let Some(why) =
            outcome.err().or_else(|| self.progress.borrow().failures.get(&name).cloned())
        else {
            return Ok(Added { name });
        };
        if is_new && let Ok(draft) = self.planning.draft(|draft| draft.remove(&table_name)) {
            self.planning.adopt(draft);
            self.follow_plan(false).await.ok();
        }
        Err(failed(why))
    }

    /// A partition's lock cannot tell this while its adapter is away.
    async fn check_link_is_free(&self, table: &InterfaceTable, waits: bool) -> Result<()> {
        let existing = self.rollout.existing().await?;
        let config = table.clone().with_entries(Vec::new(), Vec::new());
        let (place, absent) = self.rollout.locate(&config).await;
        if let Some(absent) = absent.filter(|_| !waits) {
            bail!(absent.why);
        }
        let (wanted, kept) = (Wanted { config: &config, place }, &self.progress.borrow().kept);
        let mut others = existing
            .iter()
            .filter(|tap| tap.interface().is_some() && !kept.contains_key(tap.name()));
        let Some(rival) =
            others.find(|tap| wanted.keeps_port_of(tap) && wanted.keeps_partition_of(tap))
        else {
            return Ok(());
        };
        let port = config.device.as_ref().map_or("that port".into(), ToString::to_string);
        let cause = format!("{} already runs on {port}, in that partition", rival.link_name);
        bail!(Diagnosis::new(cause, "use that interface, or choose another port or --pkey"))
    }

    async fn remove(&mut self, name: &str, force: bool) -> Result<(), Refusal> {
        let existing = self.rollout.existing().await.map_err(failed)?;
        // An administrator may have renamed the TAP.
        let renamed = existing.iter().find(|tap| tap.is_ours() && tap.link_name == name);
        let (plan, name) = (self.planning.plan(), renamed.map_or(name, Existing::name));
        let table_name = match plan.find(name) {
            Some(Planned { origin: Origin::Settings(source), .. }) => {
                let cause = format!("{name} was not added, but comes from {source}");
                return Err(conflict(cause, "take it out there, and reload"));
            }
            Some(planned) => planned.table_name.clone(),
            None if renamed.is_some() || self.planning.planner().added(name).is_some() => {
                name.into()
            }
            None => {
                let why = Diagnosis::new(
                    format!("there is no interface {name:?}"),
                    "`ipoibd status` lists them",
                );
                return Err(Refusal::new(Code::NotFound, why));
            }
        };
        let name = plan.added_name(&table_name).unwrap_or(name);
        let tap = existing.iter().find(|tap| tap.name() == name && tap.standing != Standing::InUse);
        if let Some(tap) = tap.filter(|_| !force)
            && let count @ 1.. = self.rollout.count_guests(tap).await
        {
            return Err(conflict(
                format!("{name} has {}", in_words(count)),
                "stop them first, or use --force",
            ));
        }
        // The record comes first. If it cannot be written, nothing has changed.
        let draft = self.planning.draft(|draft| draft.remove(&table_name)).map_err(failed)?;
        self.planning.commit(draft).map_err(|why| failed(why.context("nothing has changed")))?;
        if let Some(tap) = tap {
            self.rollout.remove(tap).await;
        }
        self.follow_plan(false).await.ok();
        Ok(())
    }

    /// Stops every interface, and leaves its groups. A TAP stays if it is persistent or has guests.
    /// After a start that has failed, just those stay that were there before.
    pub async fn stop(mut self, has_started: bool) {
        const WHY: &str = "the daemon is stopping";
        let (since, mut is_any_left) = (Instant::now(), false);
        let running = self
            .links
            .call(|links, _| links.interfaces().values().map(|own| own.existing()).collect());
        let all: Vec<_> = self.rollout.existing().await.unwrap_or(running.await);
        for mut tap in all.into_iter().filter(Existing::is_ours) {
            let must_stay = if has_started {
                tap.record.settings.persist
            } else {
                self.found_at_start.contains(&tap.index)
            };
            if must_stay || self.rollout.count_guests(&tap).await > 0 {
                is_any_left = true;
                self.rollout.stop(&mut tap, WHY).await;
            } else {
                self.rollout.end(&tap, WHY, false).await;
            }
        }
        if !is_any_left {
            self.planning.forget_history();
        }
        let has_left = move |links: &Links, now: Instant| {
            let mut clients = links.ports().values().map(|port| port.sa());
            clients.all(|sa| {
                sa.engine().is_idle() || now - sa.last_reply().max(since) >= LEAVE_PATIENCE
            })
        };
        self.links.until(LONGEST_STOP, has_left).await;
    }
}

fn has_no_steps_left(links: &Links, now: Instant) -> bool {
    !links
        .interfaces()
        .values()
        .any(|own| own.is_due(now) || own.view(None).is_checking_addresses())
}

/// An added interface outlasts a restart for its guests' sake, and then waits for its device.
fn added_table(table: InterfaceTable) -> InterfaceTable {
    InterfaceTable { persist: true, wait_for_device: true, ..table }
}

fn check_request(table: &InterfaceTable, owner: Option<&str>) -> Result<(), Refusal> {
    let fault = if table.has_pattern() {
        Diagnosis::new(
            "a pattern can stand for several interfaces",
            "name one device, or put the pattern in a file",
        )
    } else if owner.is_some_and(|owner| owner.len() > LONGEST_OWNER) {
        format!("`owner` may have at most {LONGEST_OWNER} bytes").into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(Code::BadRequest, fault))
}

fn failed(why: impl Into<Diagnosis>) -> Refusal {
    Refusal::new(Code::Failed, why)
}

fn conflict(cause: String, cure: &str) -> Refusal {
    Refusal::new(Code::Conflict, Diagnosis::new(cause, cure))
}
