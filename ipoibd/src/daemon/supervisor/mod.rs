//! Owns the settings and the plan, and has the loop make the interfaces that they ask for.
//!
//! One change is made at a time, so that each sees the outcome of those before it. Each edits the
//! plan and then calls [`Supervisor::enforce`].

mod added;
mod handback;
mod handle;
mod pairing;
mod planning;
mod rollout;
mod settings;
mod summary;
mod survey;
mod takeover;
mod transfers;
mod undo;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fabric::Fabric;
use tokio::sync::{mpsc, watch};
use tracing::{error, info, warn};

use self::handle::LinksHandle;
use self::pairing::Wanted;
use self::planning::Planning;
use self::rollout::{Mode, Outcome, Rollout};
pub use self::settings::Settings;
use self::survey::{Survey, in_words};
use self::transfers::Transfers;
use super::inbox::Inbox;
use super::links::taps::{Existing, TapStatus};
use crate::config::{self, Config, InterfaceTable};
use crate::control::{Added, Change, Code, Refusal, Reloaded};
use crate::diagnosis::Diagnosis;
use crate::plan::record::RecordFile;
use crate::plan::{Planned, Planner, system};
use crate::report::Moved;

/// How long a change waits for the resolver, so that an old address is not removed before the new
/// one is known.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(8);
/// At the start, the name server may lie behind an interface that does not exist yet.
const RESOLVER_PATIENCE_AT_START: Duration = Duration::from_secs(2);
/// Nothing tells us when the last guest of a kept interface goes, or a TAP that is out of reach.
const GUEST_POLL: Duration = Duration::from_secs(1);

/// What the reports need to know of the supervisor's work, also while a change is under way.
#[derive(Default)]
pub struct Progress {
    pub planner: Planner,
    /// Why each of these planned interfaces could not be started.
    pub failures: HashMap<String, Diagnosis>,
    pub kept: HashMap<String, Diagnosis>,
    pub out_of_reach: HashMap<String, Moved>,
    pub reload_failed: bool,
}

pub struct Supervisor {
    links: LinksHandle,
    settings: Settings,
    /// The settings of the start, for the keys that cannot change.
    first: Config,
    planning: Planning,
    rollout: Rollout,
    transfers: Transfers,
    /// The planned interfaces that wait for the kernel's interface to give up their names.
    held_names: HashSet<String>,
    progress: watch::Sender<Progress>,
    /// The TAPs that were there before the start, by index.
    found_at_start: HashSet<u32>,
    was_record_damaged: bool,
    /// Until then an adopted TAP keeps its addresses, if a name in its settings has not resolved.
    awaits_names_until: Option<Instant>,
}

impl Supervisor {
    /// Goes on from the last run's records.
    pub async fn new(
        inbox: Inbox,
        fabric: Arc<dyn Fabric>,
        settings: Settings,
        first: Config,
        progress: watch::Sender<Progress>,
    ) -> Result<Self> {
        let links = LinksHandle(inbox);
        let existing = links.existing_at_start().await?;
        let found_at_start: HashSet<_> = existing.iter().map(|tap| tap.index).collect();
        links.forget_taps_but(found_at_start.clone()).await;
        let mut file = RecordFile::beside(&first.socket);
        let loaded = file.load();
        let is_damaged =
            loaded.as_ref().inspect_err(|why| error!("{}", Diagnosis::of(why))).is_err();
        let mut record = loaded.unwrap_or_default();
        // An interface keeps its number only while it exists.
        let names: HashSet<_> = existing.iter().map(Existing::name).collect();
        record.ports.retain(|(name, _)| names.contains(name.as_str()));
        Ok(Self {
            rollout: Rollout::new(links.clone()),
            transfers: Transfers::new(&first.socket, links.netlink().await),
            held_names: HashSet::new(),
            links,
            settings,
            first,
            planning: Planning::new(record, file, fabric, system::look_up),
            progress,
            found_at_start,
            was_record_damaged: is_damaged,
            awaits_names_until: None,
        })
    }

    /// Makes the first interfaces. A failure of the settings ends the start, unless the daemon runs
    /// unattended and has other interfaces to serve. That of an added interface never does.
    pub async fn start(&mut self) -> Result<()> {
        undo::undo(self).await;
        let config = self.first.clone();
        let mut draft = self.draft_with(&config).await?;
        if draft.record().added.is_empty() {
            let survey = Survey::take(&self.links, draft.plan(), false).await?;
            for tap in survey.lost_additions(self.was_record_damaged) {
                info!("{}: restoring it as an added interface", tap.link_name);
                draft.add(added::persistent(tap.record.settings.into()), tap.record.origin.owner());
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
                self.links.locate(config).await.1.filter(|own| !own.is_awaited_by(config))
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
            // A takeover needs a daemon that runs.
            let is_final = !failure.planned.origin.is_added() && !failure.awaits_name();
            first_failure = first_failure.or(is_final.then_some(failure.why));
        }
        config::warnings(&self.planning.plan().configs()).iter().for_each(|own| warn!("{own}"));
        let existing = self.links.existing().await?;
        for Existing { link_name, .. } in
            existing.iter().filter(|tap| tap.status == TapStatus::Unrecorded)
        {
            warn!(
                "{link_name} is an interface of ipoibd's that this daemon has no record of; unless \
                 another daemon is to use it, run `ipoibd remove {link_name}`"
            );
        }
        let is_empty = existing.iter().all(|tap| tap.interface().is_none());
        first_failure.filter(|_| is_empty).map_or(Ok(()), Err)
    }

    /// Makes each change that is asked for, and follows the host in between.
    pub async fn serve(&mut self, mut changes: mpsc::UnboundedReceiver<Change>) -> Infallible {
        let absence_ended = self.links.absence_ended().await;
        loop {
            let is_waiting = self.awaits_names_until.is_some()
                || !self.progress.borrow().out_of_reach.is_empty();
            let must_poll = is_waiting
                || !self.progress.borrow().kept.is_empty()
                || !self.held_names.is_empty()
                || self.transfers.needs_polling();
            tokio::select! {
                Some(change) = changes.recv() => {
                    self.make(change).await;
                    continue;
                }
                () = self.planning.await_change() => {}
                () = absence_ended.notified() => {}
                () = tokio::time::sleep(GUEST_POLL), if must_poll => {
                    let kept = self.progress.borrow().kept.keys().cloned().collect();
                    self.transfers.follow_listeners().ok();
                    if !self.retry_held_names().await && !is_waiting && self.links.all_have_guests(kept).await {
                        continue;
                    }
                }
            }
            if let Err(why) = self.follow_plan(false).await {
                warn!("{}", Diagnosis::of(&why));
            }
        }
    }

    /// Returns whether the next rollout is to try any of them again.
    async fn retry_held_names(&mut self) -> bool {
        let mut is_any_due = false;
        for Planned { config, .. } in
            self.held_names.iter().filter_map(|name| self.planning.plan().find(name))
        {
            if self.links.is_name_free(config).await {
                self.rollout.forget(|name| name == config.name);
                is_any_due = true;
            }
        }
        is_any_due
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
            Change::Takeover { name, patience, force, reply } => {
                drop(reply.send(takeover::run(self, &name, patience, force).await))
            }
            Change::Handback { name, reply } => drop(reply.send(handback::run(self, &name).await)),
        }
    }

    async fn draft_with(&self, config: &Config) -> Result<Planner> {
        let draft = self.planning.draft(|draft| {
            draft.set_tables(Instant::now(), &config.interfaces, self.settings.file())
        })?;
        transfers::yield_to_settings(draft, &self.links).await
    }

    /// New settings are all tried, also those that have failed before.
    async fn adopt(&mut self, config: &Config, draft: Planner) {
        self.planning.adopt(draft);
        self.planning.renew_patience();
        self.rollout.forget(|_| true);
        self.awaits_names_until = None;
        self.links.set_audit_interval(config.audit_interval).await;
    }

    /// Makes the interfaces what the plan says, as far as that can be done.
    async fn enforce(&mut self, force: bool) -> Result<Outcome> {
        let plan = self.planning.plan();
        self.awaits_names_until
            .take_if(|until| *until <= Instant::now() || !plan.has_unresolved_names());
        self.progress.send_modify(|progress| progress.planner = self.planning.planner().clone());
        let log = |why| warn!("{}", Diagnosis::of(&why));
        self.transfers.hand_to_settings(plan).unwrap_or_else(log);
        let outcome = self
            .rollout
            .apply(plan, Mode { force, awaits_names: self.awaits_names_until.is_some() })
            .await?;
        self.transfers.follow_rollout(plan, &self.links).await.unwrap_or_else(log);
        self.held_names.retain(|name| outcome.untouched.contains(name));
        let held = outcome.failures.iter().filter(|own| own.awaits_name());
        self.held_names.extend(held.map(|own| own.planned.config.name.clone()));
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
            for (name, moved) in &outcome.out_of_reach {
                if !progress.out_of_reach.contains_key(name) {
                    warn!("{name}: {moved}, and cannot be opened before it is back");
                }
            }
            progress.out_of_reach.clone_from(&outcome.out_of_reach);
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
        let warnings = self.follow_plan(force).await.map_err(failed)?.warnings;
        self.links.await_steps().await;
        let status = self.links.status(self.progress.subscribe()).await;
        Ok(summary::of_reload(&self.first, &config, self.planning.plan(), &status, warnings))
    }

    /// All that can refuse a reload, before anything has changed.
    async fn prepare_reload(&self, force: bool) -> Result<(Config, Planner)> {
        let config = self.settings.load().await?;
        let draft = self.draft_with(&config).await?;
        if !force {
            let survey = Survey::take(&self.links, draft.plan(), false).await?;
            survey.check_guests(|name| self.is_kept(name))?;
        }
        Ok((config, draft))
    }

    fn is_kept(&self, name: &str) -> bool {
        self.progress.borrow().kept.contains_key(name)
    }

    async fn add(
        &mut self,
        table: InterfaceTable,
        owner: Option<String>,
    ) -> Result<Added, Refusal> {
        let (table_name, waits) = (table.name.clone(), table.wait_for_device || table.optional);
        let table = added::persistent(table);
        let is_new = added::check_request(&table, owner.as_deref(), self.planning.planner())?;
        if is_new {
            self.commit_addition(table, owner, waits).await.map_err(failed)?;
        }
        let name = self.planning.plan().added_name(&table_name).unwrap_or(&table_name).to_owned();
        // The same request again makes an interface that has failed or has been deleted.
        let has_its_tap =
            |tap: &Existing| tap.name() == name && matches!(tap.status, TapStatus::Running(_));
        if !self.links.running().await.iter().any(has_its_tap) {
            self.rollout.forget(|own| own == name);
        }
        let failure = self.follow_plan(false).await.err().map(Diagnosis::from);
        let Some(why) = failure.or_else(|| self.progress.borrow().failures.get(&name).cloned())
        else {
            return Ok(Added { name });
        };
        if is_new && let Ok(draft) = self.planning.draft(|draft| draft.remove(&table_name)) {
            self.planning.adopt(draft);
            self.follow_plan(false).await.ok();
        }
        Err(failed(why))
    }

    /// The record comes before the interface, so that a crash leaves no TAP without an owner.
    async fn commit_addition(
        &mut self,
        table: InterfaceTable,
        owner: Option<String>,
        waits: bool,
    ) -> Result<()> {
        let existing = self.links.existing().await?;
        let config = table.clone().with_entries(Vec::new(), Vec::new());
        let (place, absent) = self.links.locate(&config).await;
        if let Some(absent) = absent.filter(|_| !waits) {
            bail!(absent.why);
        }
        // An interface that is only kept for its guests becomes the added one.
        let others =
            existing.iter().filter(|tap| tap.interface().is_some() && !self.is_kept(tap.name()));
        added::check_link_is_free(Wanted { config: &config, place }, others)?;
        let draft = self.planning.draft(|draft| draft.add(table, owner))?;
        added::check_is_planned(&config.name, draft.plan())?;
        let survey = Survey::take(&self.links, draft.plan(), false).await?;
        survey.check_guests(|name| name != config.name)?;
        self.planning.commit(draft)
    }

    /// The host would be cut off with an interface that it has been moved to, so that is handed back.
    async fn remove(&mut self, name: &str, force: bool) -> Result<(), Refusal> {
        if self.planning.plan().find(name).is_some_and(|own| own.origin.is_takeover()) {
            match handback::run(self, name).await {
                Err(refusal) if force && refusal.code != Code::Failed => {}
                outcome => return outcome.map(drop),
            }
        }
        let existing = self.links.existing().await.map_err(failed)?;
        let (table_name, tap) = added::find_removable(name, self.planning.planner(), &existing)?;
        if let Some(tap) = tap.filter(|_| !force)
            && let Some(&count) = self.links.count_guests([tap]).await.get(&tap.index)
        {
            let cause = format!("{} has {}", tap.link_name, in_words(count));
            return Err(added::conflict(cause, "stop them first, or use --force"));
        }
        let draft = self.planning.draft(|draft| draft.remove(&table_name)).map_err(failed)?;
        self.planning.commit(draft).context("nothing has changed").map_err(failed)?;
        if let Some(tap) = tap {
            self.links.remove(tap).await;
        }
        self.follow_plan(false).await.ok();
        Ok(())
    }

    /// Stops every interface, and leaves its groups. After a start that has failed, just those TAPs
    /// stay that were there before it.
    pub async fn stop(mut self, has_started: bool) {
        undo::undo(&mut self).await;
        let must_stay = |tap: &Existing| {
            if has_started {
                tap.record.settings.persist
            } else {
                self.found_at_start.contains(&tap.index)
            }
        };
        if !self.rollout.stop_all(must_stay).await {
            self.planning.forget_history();
        }
        self.links.await_leaves().await;
    }
}

fn failed(why: impl Into<Diagnosis>) -> Refusal {
    Refusal::new(Code::Failed, why)
}
