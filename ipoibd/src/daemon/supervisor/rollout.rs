//! Brings the interfaces from whatever exists to what a plan lists, one in each turn of the loop.
//!
//! It makes no difference whether a TAP is running or was left by an earlier run. So a start, a
//! reload and a restart end in the same state.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use tracing::warn;

use super::handle::LinksHandle;
use super::survey::{Survey, in_words};
use crate::config::InterfaceConfig;
use crate::daemon::links::interface::Assignment;
use crate::daemon::links::kernel_names::NameHeld;
use crate::daemon::links::taps::{Existing, TapStatus};
use crate::diagnosis::Diagnosis;
use crate::plan::{Plan, Planned};
use crate::report::Moved;

#[derive(Clone, Copy, Default)]
pub struct Mode {
    /// Whether guests may be cut off, or taken to another partition.
    pub force: bool,
    /// Whether a TAP keeps its addresses and routes while its new settings wait for the resolver.
    pub awaits_names: bool,
}

#[derive(Default)]
pub struct Outcome {
    pub failures: Vec<Failure>,
    /// The planned interfaces whose settings had been tried before.
    pub untouched: HashSet<String>,
    /// The interfaces that no settings ask for, and that run on for their guests.
    pub kept: HashMap<String, Diagnosis>,
    /// The TAPs that cannot be started before they are back from another namespace.
    pub out_of_reach: HashMap<String, Moved>,
    /// What was done as asked, and may not have been meant.
    pub warnings: Vec<String>,
}

/// A planned interface that could not be started.
pub struct Failure {
    pub planned: Planned,
    pub why: anyhow::Error,
    /// Whether its TAP runs as it did before.
    goes_on: bool,
}

impl Failure {
    /// Whether it can be started once the kernel's interface with its name is down, or taken over.
    pub fn awaits_name(&self) -> bool {
        self.why.is::<NameHeld>()
    }

    pub fn diagnosis(&self) -> Diagnosis {
        let mut diagnosis = Diagnosis::of(&self.why);
        if self.goes_on {
            diagnosis.cause += ", so it goes on with its earlier settings";
        }
        diagnosis
    }
}

pub struct Rollout {
    links: LinksHandle,
    /// What was last tried under each name. It is not tried again until it changes, or is forgotten.
    tried: HashMap<String, Assignment>,
}

impl Rollout {
    pub fn new(links: LinksHandle) -> Self {
        Self { links, tried: HashMap::new() }
    }

    /// Has the next rollout try these settings again, and give back what has been deleted.
    pub fn forget(&mut self, is_due: impl Fn(&str) -> bool) {
        self.tried.retain(|name, _| !is_due(name));
    }

    pub async fn apply(&mut self, plan: &Plan, mode: Mode) -> Result<Outcome> {
        let Survey { pairs, unpaired, guests } =
            Survey::take(&self.links, plan, mode.force).await?;
        let names: HashSet<_> =
            plan.interfaces.iter().map(|own| own.config.name.as_str()).collect();
        self.tried.retain(|name, _| names.contains(name.as_str()));
        let mut due = Vec::new();
        let mut outcome = Outcome::default();
        for (wanted, planned, tap) in pairs {
            let mut new = assignment(
                planned,
                tap.as_ref().filter(|tap| mode.awaits_names && wanted.keeps_partition_of(tap)),
            );
            match tap.as_ref().filter(|tap| tap.is_away()) {
                Some(tap) if tap.status == TapStatus::OutOfReach => {
                    self.tried.remove(&new.config.name);
                    outcome.out_of_reach.insert(new.config.name, self.links.whereabouts(tap).await);
                    continue;
                }
                // The end of a namespace deletes a TAP, where it would give an adapter's link back.
                Some(Existing { status: TapStatus::Gone(_), .. }) => {
                    self.tried.remove(&new.config.name);
                }
                Some(tap) => outcome.warnings.extend(keep_queues(&mut new.config, tap)),
                None => {}
            }
            if self.tried.insert(new.config.name.clone(), new.clone()).as_ref() != Some(&new) {
                due.push((planned, new, tap));
            } else {
                outcome.untouched.insert(new.config.name);
            }
        }

        // Whatever stops comes first, because another interface may take over its name or partition.
        let is_in_the_way =
            |tap: &Existing| names.contains(tap.name()) || names.contains(&*tap.link_name);
        let dropped = unpaired.into_iter().filter(Existing::is_ours);
        let (first, last): (Vec<_>, Vec<_>) =
            dropped.partition(|tap| tap.interface().is_some() || is_in_the_way(tap));
        for mut tap in first {
            if guests.contains_key(&tap.index) && is_in_the_way(&tap) {
                self.move_aside(&mut tap).await;
            }
            self.drop_or_keep(guests.get(&tap.index), tap, mode.force, &mut outcome).await;
        }
        for (_, new, slot) in &mut due {
            let Some(tap) = slot else { continue };
            if let TapStatus::Gone(_) = tap.status {
                self.links.remove(tap).await;
                *slot = None;
                continue;
            }
            if !self.links.can_become(tap, &new.config).await {
                self.links.stop(tap, "the interface is restarting with new settings").await;
            }
            // Tables may have swapped their names.
            if tap.name() != new.config.name
                && tap.link_name != new.config.name
                && is_in_the_way(tap)
            {
                self.move_aside(tap).await;
            }
        }
        // An interface that exists keeps its partition if a new one wants that too.
        due.sort_by_key(|(.., tap)| tap.is_none());
        for (planned, new, tap) in due {
            outcome.failures.extend(self.start_or_reconfigure(planned, new, tap, mode.force).await);
        }
        // A failure that ends a start must not cost the TAPs that the last run left.
        if outcome.failures.iter().all(|own| own.planned.config.wait_for_device) {
            for tap in last {
                self.drop_or_keep(guests.get(&tap.index), tap, mode.force, &mut outcome).await;
            }
        }
        Ok(outcome)
    }

    /// Frees the TAP's name. If that fails, so does the start of whoever wants the name.
    async fn move_aside(&self, tap: &mut Existing) {
        self.links.rename(tap, format!("ipoibd{}", tap.index)).await.ok();
    }

    /// An interface that has guests goes on serving them.
    async fn drop_or_keep(
        &self,
        guests: Option<&usize>,
        tap: Existing,
        force: bool,
        outcome: &mut Outcome,
    ) {
        let name = &tap.link_name;
        if guests.is_none() || force {
            let warning =
                guests.map(|&count| format!("removing {name} cuts off {}", in_words(count)));
            outcome.warnings.extend(warning.inspect(|warning| warn!("{warning}")));
            return self.links.remove(&tap).await;
        }
        let kept = for_guests_alone(&tap);
        if tap.status == TapStatus::OutOfReach {
            outcome.out_of_reach.insert(tap.name().into(), self.links.whereabouts(&tap).await);
        } else if kept.config != tap.record.settings || tap.interface().is_none() {
            let started = self.links.run(kept, Some(tap.clone()), false).await;
            started.unwrap_or_else(|why| warn!("cannot start {name}: {}", Diagnosis::of(&why)));
        }
        let cause = "no settings ask for the interface, and it stays only for its guests";
        let cure = format!("it goes with the last of them, or at `ipoibd remove {name} --force`");
        outcome.kept.insert(tap.name().into(), Diagnosis::new(cause, cure));
    }

    /// An interface whose new settings cannot be started goes on with its earlier ones.
    async fn start_or_reconfigure(
        &self,
        planned: &Planned,
        new: Assignment,
        mut tap: Option<Existing>,
        force: bool,
    ) -> Option<Failure> {
        let name = new.config.name.clone();
        let attempt = async {
            if let Some(tap) = tap.as_mut().filter(|tap| tap.name() != name) {
                self.links.rename(tap, name.clone()).await?;
            }
            self.links.run(new, tap.clone(), force).await
        };
        let why = attempt.await.with_context(|| format!("cannot start {name}")).err()?;
        let goes_on = match tap.filter(Existing::is_ours) {
            Some(tap) if tap.interface().is_none() => {
                self.links.run(earlier(&tap), Some(tap), false).await.is_ok()
            }
            running => running.is_some(),
        };
        Some(Failure { planned: planned.clone(), why, goes_on })
    }

    /// Stops every interface. A TAP stays if `must_stay`, or for its guests. Returns whether any does.
    pub async fn stop_all(&self, must_stay: impl Fn(&Existing) -> bool) -> bool {
        const WHY: &str = "the daemon is stopping";
        let mut all = match self.links.existing().await {
            Ok(all) => all,
            Err(_) => self.links.running().await,
        };
        all.retain(Existing::is_ours);
        let guests = self.links.count_guests(all.iter().filter(|tap| !must_stay(tap))).await;
        let mut is_any_left = false;
        for mut tap in all {
            if !must_stay(&tap) {
                if !guests.contains_key(&tap.index) {
                    self.links.end(&tap, WHY, false).await;
                    continue;
                }
                if tap.interface().is_some() {
                    self.links.run(for_guests_alone(&tap), Some(tap.clone()), false).await.ok();
                    self.links.await_steps().await;
                }
            }
            self.links.stop(&mut tap, WHY).await;
            is_any_left = true;
        }
        is_any_left
    }
}

/// The name server may lie behind the addresses of `earlier`, so they stay while a name has none.
fn assignment(planned: &Planned, earlier: Option<&Existing>) -> Assignment {
    let mut config = planned.config.clone();
    if let Some(earlier) = earlier.filter(|_| !planned.unresolved.is_empty()) {
        let earlier = &earlier.record.settings;
        let (addresses, routes): (HashSet<_>, HashSet<_>) =
            (planned.config.addresses.iter().collect(), planned.config.routes.iter().collect());
        config.addresses.extend(earlier.addresses.iter().filter(|own| !addresses.contains(own)));
        config.routes.extend(earlier.routes.iter().filter(|own| !routes.contains(own)));
    }
    Assignment { config, origin: planned.origin.clone() }
}

/// A TAP in another namespace cannot be opened anew. Returns a warning if the settings need that.
fn keep_queues(config: &mut InterfaceConfig, tap: &Existing) -> Option<String> {
    let InterfaceConfig { workers, offload, .. } = tap.record.settings;
    let differs = (config.workers, config.offload) != (workers, offload);
    (config.workers, config.offload) = (workers, offload);
    differs.then(|| {
        let name = &config.name;
        format!("{name} keeps its `workers` and `offload` until it is back in this namespace")
    })
}

/// What the TAP ran with. It has had its adapter, and so waits for it.
fn earlier(tap: &Existing) -> Assignment {
    let config = InterfaceConfig { wait_for_device: true, ..tap.record.settings.clone() };
    Assignment { config, origin: tap.record.origin.clone() }
}

/// The same without the host's addresses and routes, which would draw traffic from their new place.
fn for_guests_alone(tap: &Existing) -> Assignment {
    let mut kept = earlier(tap);
    kept.config.addresses.clear();
    kept.config.routes.clear();
    kept
}
