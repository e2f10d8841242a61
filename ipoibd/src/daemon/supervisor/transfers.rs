//! Looks after the interfaces that have been taken over, for as long as they last.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use netlink::{NeighbourKind, Netlink, Route};
use tracing::{error, info, warn};

use super::handle::LinksHandle;
use super::pairing::Wanted;
use crate::control::Transferred;
use crate::daemon::links::taps::Existing;
use crate::daemon::transfer::journal::{Entry, Journal, Stage};
use crate::daemon::transfer::listeners::Listeners;
use crate::daemon::transfer::swap::{self, Move};
use crate::diagnosis::Diagnosis;
use crate::plan::{Plan, Planner};

pub struct Transfers {
    pub journal: Journal,
    listeners: Listeners,
    netlink: Arc<Netlink>,
}

impl Transfers {
    /// Goes on from the last run's journal.
    pub fn new(socket: &Path, netlink: Arc<Netlink>) -> Self {
        let mut journal = Journal::beside(socket);
        journal.load().unwrap_or_else(|why| error!("{}", Diagnosis::of(&why)));
        Self { journal, listeners: Listeners::default(), netlink }
    }

    pub fn netlink(&self) -> Arc<Netlink> {
        Arc::clone(&self.netlink)
    }

    /// Nothing tells us when a program leaves a group on an interface that is down.
    pub fn needs_polling(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub fn follow_listeners(&mut self) -> Result<(), Diagnosis> {
        let entries = self.journal.entries().iter();
        let taps: BTreeMap<_, _> = entries.filter_map(|own| Some((own.kernel, own.tap?))).collect();
        self.listeners.follow(&taps, &self.netlink)
    }

    /// Call this before a rollout. The routes that the settings have come to name are theirs to change.
    pub fn hand_to_settings(&mut self, plan: &Plan) -> Result<()> {
        let mut configured = Vec::new();
        for entry in self.journal.entries().iter().filter(|own| own.stage == Stage::Taken) {
            if let Some((planned, tap)) =
                plan.find(&entry.name).filter(|own| !own.origin.is_added()).zip(entry.tap)
            {
                let routes = planned.config.routes.iter().copied().map(Route::normalized).collect();
                self.netlink.adopt_routes(tap, &routes)?;
                info!("{}: its settings now come from {}", entry.name, planned.origin.source());
                configured.push(Entry { stage: Stage::Configured, ..entry.clone() });
            }
        }
        if configured.is_empty() { Ok(()) } else { self.journal.record(&configured) }
    }

    /// Call this after a rollout. A TAP that has been made anew gets what the first one was given,
    /// as an added interface gets its addresses again.
    pub async fn follow_rollout(&mut self, plan: &Plan, links: &LinksHandle) -> Result<()> {
        self.journal.forget(|own| !own.is_under_way() && plan.find(&own.name).is_none())?;
        if self.journal.entries().iter().any(|own| !own.is_under_way()) {
            for tap in links.running().await.iter().filter(|tap| !tap.is_away()) {
                let is_new = |own: &&Entry| !own.is_under_way() && own.tap != Some(tap.index);
                let Some(entry) = self.journal.find(tap.name()).filter(is_new).cloned() else {
                    continue;
                };
                if entry.stage == Stage::Taken {
                    refill(&entry, tap, links).await;
                }
                self.journal.record(&[Entry { tap: Some(tap.index), ..entry }])?;
            }
        }
        Ok(self.follow_listeners()?)
    }
}

async fn refill(entry: &Entry, tap: &Existing, links: &LinksHandle) {
    let mut belongings = entry.belongings.clone();
    belongings.ip.neighbours.retain(|own| own.kind == NeighbourKind::Proxy);
    let moves = [Move { name: tap.link_name.clone(), from: None, to: tap.index, belongings }];
    let steps = [swap::prepare, swap::complete];
    let failures = links.change_host(move |netlink| steps.map(|step| step(&moves, netlink)));
    for error in failures.await.into_iter().flatten() {
        warn!("{}: {}", entry.name, Diagnosis::from(error));
    }
}

/// Drops each table of a takeover for which the settings have one with its name and its link, as
/// the file from `ipoibd import` does.
pub async fn yield_to_settings(mut draft: Planner, links: &LinksHandle) -> Result<Planner> {
    for name in draft.taken_over() {
        let mut without = draft.clone();
        without.remove(&name);
        let Some(config) = without.replan(Instant::now()).find(&name).map(|own| own.config.clone())
        else {
            continue;
        };
        let wanted = Wanted { config: &config, place: links.locate(&config).await.0 };
        let existing = links.existing().await?;
        let tap = existing.iter().find(|tap| tap.link_name == name || tap.name() == name);
        if tap.is_none_or(|tap| wanted.keeps_link_of(tap)) {
            draft = without;
        }
    }
    Ok(draft)
}

/// The log has the outcome too, since the operator's session may have died.
pub fn outcome(
    interfaces: Vec<String>,
    what: &str,
    answered: Vec<IpAddr>,
    warnings: Vec<Diagnosis>,
) -> Transferred {
    interfaces.iter().for_each(|name| info!("{name}: {what}"));
    let warnings = warnings.iter().map(ToString::to_string).inspect(|warning| warn!("{warning}"));
    Transferred { interfaces, answered, warnings: warnings.collect() }
}
