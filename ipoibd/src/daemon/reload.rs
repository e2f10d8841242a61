//! A reload, from reading the files to saying what is in force.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use tokio::sync::oneshot;
use tracing::{error, info, warn};

use super::adapters::engine_config;
use super::change_queue::InProgress;
use super::inbox::Input;
use super::lifecycle::guests;
use super::state::Daemon;
use crate::config::{self, Config, InterfaceConfig, Source};
use crate::control::{Code, Refusal, Reloaded, Reply};
use crate::diagnosis::{Diagnosis, no_thread};
use crate::plan::Origin;
use crate::service::last_settings;

const LONGEST_READ: Duration = Duration::from_secs(30);
/// How long the answer waits for interfaces that still have steps to take.
const LONGEST_SETTLING: Duration = Duration::from_secs(40);

impl Daemon {
    pub(super) fn begin_reload(
        &mut self,
        now: Instant,
        force: bool,
        reply: Reply<Reloaded>,
    ) -> Option<InProgress> {
        let Some(source) = self.changes.source.clone() else {
            return self.take_settings(now, Ok(self.config.clone()), force, reply);
        };
        let ((done, config), inbox) = (oneshot::channel(), self.environment.inbox.clone());
        let spawned = std::thread::Builder::new().name("reload".into()).spawn(move || {
            done.send(source.load()).ok();
            inbox.send(Input::Wake);
        });
        match spawned.map_err(no_thread).context("cannot start a thread to read the files") {
            Ok(_) => Some(InProgress::Reading { config, since: now, force, reply }),
            Err(why) => self.take_settings(now, Err(why), force, reply),
        }
    }

    pub(super) fn await_files(
        &mut self,
        now: Instant,
        mut config: oneshot::Receiver<anyhow::Result<Config>>,
        since: Instant,
        force: bool,
        reply: Reply<Reloaded>,
    ) -> Option<InProgress> {
        let outcome = match config.try_recv() {
            Ok(outcome) => outcome,
            Err(_) if now < since + LONGEST_READ => {
                return Some(InProgress::Reading { config, since, force, reply });
            }
            Err(_) => Err(anyhow!("the files were not read in {} s", LONGEST_READ.as_secs())),
        };
        self.take_settings(now, outcome, force, reply)
    }

    pub(super) fn take_settings(
        &mut self,
        now: Instant,
        config: anyhow::Result<Config>,
        force: bool,
        reply: Reply<Reloaded>,
    ) -> Option<InProgress> {
        match config.and_then(|config| self.replace_settings(now, config, force)) {
            Ok(failures) => Some(InProgress::Reloading { failures, since: now, reply }),
            Err(why) => {
                let why = Diagnosis::of(&why).context("nothing has changed");
                error!("not reloaded, and {why}");
                self.changes.last_reload_failed = true;
                reply.send(Err(Refusal::new(Code::Failed, why))).ok();
                None
            }
        }
    }

    /// Fails if the settings would take a guest's link away, or lead it elsewhere.
    fn spare_guests(&self, now: Instant, new: &Config) -> anyhow::Result<()> {
        let plan = self.planning.preview(now, &new.interfaces, &self.environment)?;
        let present = self.environment.fabric.ports()?;
        let mut harms = Vec::new();
        for interface in self.interfaces.values() {
            let (old, port) = (&interface.config, self.port_of(interface));
            let keeps_port = |new: &InterfaceConfig| {
                let picked = || self.planning.planner().pick_port(&present, new).ok();
                (&new.device, new.port) == (&old.device, old.port)
                    || picked().map(|port| port.guid) == interface.port_guid()
            };
            let harm = match plan.find(&old.name).map(|planned| &planned.config) {
                None => "be removed",
                Some(new) if !keeps_port(new) => "leave its port",
                Some(new) if interface.would_change_partition(new, port) => "leave its partition",
                Some(_) => continue,
            };
            let count = interface.guest_count(&self.environment.netlink);
            harms.extend(
                (count > 0).then(|| {
                    format!("{} has {} and would {harm}", interface.name(), guests(count))
                }),
            );
        }
        let cure = "stop the guests first, or use `ipoibd reload --force`";
        ensure!(harms.is_empty(), Diagnosis::new(harms.join(", "), cure));
        Ok(())
    }

    /// Returns the settings that cannot change while the daemon runs.
    fn replace_settings(
        &mut self,
        now: Instant,
        new: Config,
        force: bool,
    ) -> anyhow::Result<Vec<String>> {
        if !force {
            self.spare_guests(now, &new)?;
        }
        let file = self.changes.source.as_ref().and_then(Source::file);
        self.planning.edit(&self.environment)?.set_tables(now, &new.interfaces, file);
        // A reload also tries again what has failed, and gives back what has been deleted.
        self.rollout.tried.clear();
        self.rollout.warnings.clear();
        self.rollout.moves_guests = force;
        if let Some(source) = &self.changes.source {
            last_settings::save(source, &new);
        }
        if new.audit_interval != self.config.audit_interval {
            let interval = engine_config(&new).audit_interval;
            self.ports.values_mut().for_each(|port| port.set_audit_interval(now, interval));
        }
        let old = &mut self.config;
        let fixed = [
            ("socket", new.socket != old.socket),
            ("socket_group", new.socket_group != old.socket_group),
            ("metrics", new.metrics != old.metrics),
        ];
        (old.audit_interval, old.interfaces) = (new.audit_interval, new.interfaces);
        let changed = fixed.into_iter().filter(|&(_, has_changed)| has_changed);
        Ok(changed
            .map(|(key, _)| format!("`{key}` changes only when the daemon is restarted"))
            .collect())
    }

    /// Called once the plan has been carried out.
    pub(super) fn finish_reload(
        &mut self,
        now: Instant,
        mut failures: Vec<String>,
        since: Instant,
        reply: Reply<Reloaded>,
    ) -> Option<InProgress> {
        let is_busy = self
            .interfaces
            .values()
            .any(|own| own.deadline().is_some_and(|due| due <= now) || own.is_checking_addresses());
        if is_busy && now < since + LONGEST_SETTLING {
            return Some(InProgress::Reloading { failures, since, reply });
        }
        self.rollout.moves_guests = false;
        failures.iter().for_each(|failure| warn!("{failure}"));
        let mut warnings = std::mem::take(&mut self.rollout.warnings);
        let doubts = config::warnings(&self.planning.plan().configs());
        warnings.extend(doubts.into_iter().inspect(|doubt| warn!("{doubt}")));
        let statuses = self.status().interfaces;
        for own in statuses.iter().filter(|own| own.source.as_deref() != Some(Origin::ADDED)) {
            if own.device_absent {
                warnings.extend((!own.optional).then(|| own.why_down()));
            } else if own.ifindex.is_none() {
                failures.push(own.why_down());
            }
            failures.extend(own.problems.iter().map(|problem| format!("{}: {problem}", own.name)));
        }
        self.changes.last_reload_failed = !failures.is_empty();
        if failures.is_empty() {
            info!("reloaded the configuration");
        } else {
            warn!("reloaded the configuration, of which some is not in force; see `ipoibd status`");
        }
        reply.send(Ok(Reloaded { failures, warnings })).ok();
        None
    }
}
