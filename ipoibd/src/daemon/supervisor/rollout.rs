//! Brings the interfaces from whatever exists to what a plan lists, one in each turn of the loop.
//!
//! It makes no difference whether a TAP is running or was left by an earlier run. So a start, a
//! reload and a restart end in the same state.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use datapath::{Command, TapError};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::pairing::{Wanted, pair};
use crate::config::InterfaceConfig;
use crate::daemon::host::{NoPort, guests};
use crate::daemon::inbox::Inbox;
use crate::daemon::links::Place;
use crate::daemon::links::interface::Assignment;
use crate::daemon::links::taps::{Existing, Standing};
use crate::diagnosis::Diagnosis;
use crate::plan::{Plan, Planned};

/// A successor needs the old QP's locked memory, but a slow adapter may take long to detach it.
const QP_PATIENCE: Duration = Duration::from_millis(200);
const THREAD_PATIENCE: Duration = Duration::from_secs(1);
/// The last owner of a TAP may still be closing it, so a start is tried this often.
const TRIES_OF_A_BUSY_TAP: u32 = 10;
const BUSY_TAP_PAUSE: Duration = Duration::from_millis(100);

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
    pub fn diagnosis(&self) -> Diagnosis {
        let mut diagnosis = Diagnosis::of(&self.why);
        if self.goes_on {
            diagnosis.cause += ", so it goes on with its earlier settings";
        }
        diagnosis
    }
}

/// A plan, matched with what exists.
struct Survey<'a> {
    pairs: Vec<(Wanted<'a>, &'a Planned, Option<Existing>)>,
    /// The TAPs that the plan has no use for.
    unpaired: Vec<Existing>,
    /// How many guests each TAP has whose name, port or partition may change, by its index.
    guests: HashMap<u32, usize>,
}

pub struct Rollout {
    links: Inbox,
    /// What was last tried under each name. It is not tried again until it changes, or is forgotten.
    tried: HashMap<String, Assignment>,
}

impl Rollout {
    pub fn new(links: Inbox) -> Self {
        Self { links, tried: HashMap::new() }
    }

    /// Has the next rollout try these settings again, and give back what has been deleted.
    pub fn forget(&mut self, is_due: impl Fn(&str) -> bool) {
        self.tried.retain(|name, _| !is_due(name));
    }

    pub async fn existing(&self) -> netlink::Result<Vec<Existing>> {
        self.links.call(|links, _| links.survey()).await
    }

    pub async fn count_guests(&self, tap: &Existing) -> usize {
        let index = Some(tap.index).filter(|_| !matches!(tap.standing, Standing::Departed(_)));
        self.links
            .call(move |links, _| index.map_or(0, |at| guests::count(at, links.environment())))
            .await
    }

    /// Where settings lead, and why their port cannot be used now.
    pub async fn locate(&self, config: &InterfaceConfig) -> (Place, Option<NoPort>) {
        let config = config.clone();
        self.links.call(move |links, now| links.locate(now, &config)).await
    }

    async fn survey<'a>(&self, plan: &'a Plan, force: bool) -> Result<Survey<'a>> {
        let existing = self.existing().await?;
        let configs = plan.interfaces.iter().map(|planned| &planned.config);
        let mut wanted: Vec<_> =
            configs.map(|config| Wanted { config, place: Place::default() }).collect();
        // Most TAPs plainly go on as they are, and spare a look at their guests and at the ports.
        let by_name: HashMap<_, _> =
            wanted.iter().map(|&own| (own.config.name.as_str(), own)).collect();
        let (stay, others): (Vec<_>, Vec<_>) = existing.iter().partition(|tap| {
            by_name
                .get(tap.name())
                .is_some_and(|own| own.keeps_port_of(tap) && own.keeps_partition_of(tap))
        });
        let stay: HashSet<_> = stay.into_iter().map(Existing::name).collect();
        let mut guests = HashMap::new();
        for tap in others.into_iter().filter(|tap| tap.standing != Standing::InUse) {
            guests.insert(tap.index, self.count_guests(tap).await);
        }
        for own in wanted
            .iter_mut()
            .filter(|own| !guests.is_empty() && !stay.contains(own.config.name.as_str()))
        {
            own.place = self.locate(own.config).await.0;
        }
        let has_guests = |tap: &Existing| guests.get(&tap.index).is_some_and(|&count| count > 0);
        let places = pair(&wanted, &existing, |tap| !force && has_guests(tap));
        let mut existing: Vec<_> = existing.into_iter().map(Some).collect();
        let taps: Vec<_> = places.into_iter().map(|at| existing[at?].take()).collect();
        let pairs = wanted.into_iter().zip(&plan.interfaces).zip(taps);
        Ok(Survey {
            pairs: pairs.map(|((wanted, planned), tap)| (wanted, planned, tap)).collect(),
            unpaired: existing.into_iter().flatten().collect(),
            guests,
        })
    }

    /// The TAPs of added interfaces that `plan` lacks, because their record was lost. Where that
    /// `was_damaged`, any TAP counts that has guests and of which nothing else is known.
    pub async fn lost_additions(&self, plan: &Plan, was_damaged: bool) -> Result<Vec<Existing>> {
        let Survey { mut unpaired, guests, .. } = self.survey(plan, false).await?;
        unpaired.retain(|tap| match guests.get(&tap.index) {
            Some(&count) if tap.is_reconstructed() => was_damaged && count > 0,
            Some(_) => tap.record.origin.is_added(),
            None => false,
        });
        Ok(unpaired)
    }

    /// Fails if `plan` would take a guest's link away, or lead it elsewhere. Nothing changes.
    pub async fn check_guests(&self, plan: &Plan, is_kept: impl Fn(&str) -> bool) -> Result<()> {
        let Survey { pairs, unpaired, guests } = self.survey(plan, false).await?;
        let removed = unpaired
            .iter()
            .filter(|tap| tap.is_ours() && !is_kept(tap.name()))
            .map(|tap| (tap, "be removed"));
        let moved = pairs.iter().filter_map(|(wanted, _, tap)| match tap.as_ref()? {
            tap if !wanted.keeps_port_of(tap) => Some((tap, "leave its port")),
            tap if !wanted.keeps_partition_of(tap) => Some((tap, "leave its partition")),
            _ => None,
        });
        let harms = removed.chain(moved).filter_map(|(tap, harm)| {
            let count = *guests.get(&tap.index).filter(|&&count| count > 0)?;
            Some(format!("{} has {} and would {harm}", tap.link_name, in_words(count)))
        });
        let harms: Vec<_> = harms.collect();
        let cure = "stop the guests first, or use `ipoibd reload --force`";
        ensure!(harms.is_empty(), Diagnosis::new(harms.join(", "), cure));
        Ok(())
    }

    pub async fn apply(&mut self, plan: &Plan, mode: Mode) -> Result<Outcome> {
        let Survey { pairs, unpaired, .. } = self.survey(plan, mode.force).await?;
        let names: HashSet<_> =
            plan.interfaces.iter().map(|own| own.config.name.as_str()).collect();
        self.tried.retain(|name, _| names.contains(name.as_str()));
        let (mut due, mut outcome) = (Vec::new(), Outcome::default());
        for (wanted, planned, tap) in pairs {
            let new = assignment(
                planned,
                tap.as_ref().filter(|tap| mode.awaits_names && wanted.keeps_partition_of(tap)),
            );
            if self.tried.insert(new.config.name.clone(), new.clone()).as_ref() != Some(&new) {
                due.push((planned, new, tap));
            } else {
                outcome.untouched.insert(new.config.name);
            }
        }

        // Whatever stops comes first, because another interface may take over its name or partition.
        for tap in unpaired.into_iter().filter(Existing::is_ours) {
            self.drop_or_keep(tap, mode.force, &mut outcome).await;
        }
        for (_, new, slot) in &mut due {
            let Some(tap) = slot else { continue };
            if let Standing::Departed(_) = tap.standing {
                self.remove(tap).await;
                *slot = None;
                continue;
            }
            if !self.can_become(tap, &new.config).await {
                self.stop(tap, "the interface is restarting with new settings").await;
            }
            // Tables may have swapped their names.
            let is_in_the_way = [tap.name(), &tap.link_name]
                .iter()
                .any(|own| *own != new.config.name && names.contains(own));
            if is_in_the_way && tap.name() != new.config.name {
                self.rename(tap, format!("ipoibd{}", tap.index)).await.ok();
            }
        }
        // An interface that exists keeps its partition if a new one wants that too.
        due.sort_by_key(|(.., tap)| tap.is_none());
        for (planned, new, tap) in due {
            outcome.failures.extend(self.start_or_reconfigure(planned, new, tap, mode.force).await);
        }
        Ok(outcome)
    }

    /// An interface that has guests goes on serving them, but the host has no more address on it.
    async fn drop_or_keep(&self, tap: Existing, force: bool, outcome: &mut Outcome) {
        let (name, count) = (&tap.link_name, self.count_guests(&tap).await);
        if count == 0 || force {
            let warning =
                (count > 0).then(|| format!("removing {name} cuts off {}", in_words(count)));
            outcome.warnings.extend(warning.inspect(|warning| warn!("{warning}")));
            return self.remove(&tap).await;
        }
        let mut kept = earlier(&tap);
        kept.config.addresses.clear();
        kept.config.routes.clear();
        if kept.config != tap.record.settings || tap.interface().is_none() {
            let started = self.run(kept, Some(tap.clone()), false).await;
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
                self.rename(tap, name.clone()).await?;
            }
            self.run(new, tap.clone(), force).await
        };
        let why = attempt.await.with_context(|| format!("cannot start {name}")).err()?;
        let goes_on = match tap.filter(Existing::is_ours) {
            Some(tap) if tap.interface().is_none() => {
                self.run(earlier(&tap), Some(tap), false).await.is_ok()
            }
            running => running.is_some(),
        };
        Some(Failure { planned: planned.clone(), why, goes_on })
    }

    async fn run(
        &self,
        new: Assignment,
        mut tap: Option<Existing>,
        moves_guests: bool,
    ) -> Result<()> {
        if let Some(id) = tap.as_ref().and_then(Existing::interface) {
            self.links.call(move |links, now| links.reconfigure(now, id, new, moves_guests)).await;
            return Ok(());
        }
        if let Some(tap) = tap.as_mut().filter(|_| moves_guests) {
            tap.partition = None;
        }
        let mut tries = 1;
        loop {
            let (new, tap) = (new.clone(), tap.clone());
            let outcome =
                self.links.call(move |links, now| links.start(now, new, tap.as_ref())).await;
            let cause = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref);
            if !matches!(cause, Some(TapError::NameInUse)) || tries == TRIES_OF_A_BUSY_TAP {
                return outcome;
            }
            tries += 1;
            sleep(BUSY_TAP_PAUSE).await;
        }
    }

    /// Whether the TAP can take `new` as it is, which is also so if it is not running.
    async fn can_become(&self, tap: &Existing, new: &InterfaceConfig) -> bool {
        let (Some(id), new) = (tap.interface(), new.clone()) else { return true };
        self.links
            .call(move |links, _| {
                links.interfaces().get(&id).is_some_and(|own| own.can_become(&new))
            })
            .await
    }

    async fn rename(&self, tap: &mut Existing, name: String) -> Result<()> {
        let mut own = tap.clone();
        *tap = self
            .links
            .call(move |links, now| links.rename(now, &mut own, &name).map(|()| own))
            .await?;
        Ok(())
    }

    /// Stops the TAP's interface, and leaves the TAP for a successor or for the next run.
    pub async fn stop(&self, tap: &mut Existing, why: &'static str) {
        let Some(id) = tap.interface() else { return };
        // The packet thread's latest report of its guests may not be out yet.
        if let Ok(Some(known)) =
            timeout(THREAD_PATIENCE, self.links.ask(id, Command::LocalAddresses)).await
        {
            let name = tap.name().to_owned();
            let saved = self
                .links
                .call(move |links, _| links.environment().records.save_guests(&name, known));
            saved.await.unwrap_or_else(|why| warn!("{}: {why}", tap.link_name));
        }
        self.end(tap, why, true).await;
        tap.standing = Standing::Dormant;
    }

    pub async fn remove(&self, tap: &Existing) {
        self.end(tap, "the interface has been removed", false).await;
    }

    pub async fn end(&self, tap: &Existing, why: &'static str, keeps_tap: bool) {
        let tap = tap.clone();
        let stopped = self.links.call(move |links, now| match tap.interface() {
            Some(id) => links.stop(now, id, why, keeps_tap),
            None if keeps_tap => None,
            None => {
                tap.discard(links.environment());
                None
            }
        });
        if let Some(queue_pair_is_gone) = stopped.await {
            timeout(QP_PATIENCE, queue_pair_is_gone).await.ok();
        }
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

/// What the TAP ran with. It has had its adapter, and so waits for it.
fn earlier(tap: &Existing) -> Assignment {
    let config = InterfaceConfig { wait_for_device: true, ..tap.record.settings.clone() };
    Assignment { config, origin: tap.record.origin.clone() }
}

pub fn in_words(guests: usize) -> String {
    format!("{guests} guest{}", if guests == 1 { "" } else { "s" })
}
