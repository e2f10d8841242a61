//! A plan, matched with the TAPs that exist. Taking a survey changes no interface.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};

use super::handle::LinksHandle;
use super::pairing::{Wanted, pair};
use crate::daemon::links::Place;
use crate::daemon::links::taps::Existing;
use crate::diagnosis::Diagnosis;
use crate::plan::{Plan, Planned};

pub struct Survey<'a> {
    pub pairs: Vec<(Wanted<'a>, &'a Planned, Option<Existing>)>,
    /// The TAPs that the plan has no use for.
    pub unpaired: Vec<Existing>,
    /// How many guests each TAP has whose name, port or partition may change, by its index.
    pub guests: HashMap<u32, usize>,
}

impl<'a> Survey<'a> {
    /// With `force`, guests do not keep a TAP on its link.
    pub async fn take(links: &LinksHandle, plan: &'a Plan, force: bool) -> Result<Self> {
        let existing = links.existing().await?;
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
        // Without a record, only a TAP's alias says which port "the first" has been for it.
        for tap in others.iter().filter(|tap| tap.is_reconstructed) {
            if let Some((own, port)) = by_name.get(tap.name()).zip(tap.record.port)
                && own.config.device.is_none()
                && own.config.port.is_none_or(|number| Some(number) == tap.record.settings.port)
            {
                links.assume_port(own.config, port).await;
            }
        }
        let guests = links.count_guests(others.iter().copied()).await;
        for own in &mut wanted {
            if !others.is_empty() && !stay.contains(own.config.name.as_str()) {
                own.place = links.locate(own.config).await.0;
            }
        }
        let places = pair(&wanted, &existing, |tap| !force && guests.contains_key(&tap.index));
        let mut existing: Vec<_> = existing.into_iter().map(Some).collect();
        let taps: Vec<_> = places.into_iter().map(|at| existing[at?].take()).collect();
        let pairs = wanted.into_iter().zip(&plan.interfaces).zip(taps);
        Ok(Self {
            pairs: pairs.map(|((wanted, planned), tap)| (wanted, planned, tap)).collect(),
            unpaired: existing.into_iter().flatten().collect(),
            guests,
        })
    }

    fn guests_of(&self, tap: &Existing) -> usize {
        self.guests.get(&tap.index).copied().unwrap_or(0)
    }

    /// The TAPs of added interfaces that the plan lacks, because their record was lost. Where that
    /// `was_damaged`, any TAP counts that has guests and of which nothing else is known.
    pub fn lost_additions(&self, was_damaged: bool) -> Vec<Existing> {
        let was_added = |tap: &&Existing| {
            tap.record.origin.is_added()
                || (was_damaged && tap.is_reconstructed && self.guests_of(tap) > 0)
        };
        self.unpaired.iter().filter(was_added).cloned().collect()
    }

    /// Fails if the plan would take a guest's link away, or lead it elsewhere.
    pub fn check_guests(&self, is_kept: impl Fn(&str) -> bool) -> Result<()> {
        let is_planned =
            |tap: &Existing| self.pairs.iter().any(|(own, ..)| own.config.name == tap.name());
        let removed = self.unpaired.iter().filter(|tap| tap.is_ours() && !is_kept(tap.name()));
        let moved = self.pairs.iter().filter_map(|(wanted, _, tap)| match tap.as_ref()? {
            tap if !wanted.keeps_port_of(tap) => Some((tap, "leave its port")),
            tap if !wanted.keeps_partition_of(tap) => Some((tap, "leave its partition")),
            _ => None,
        });
        let harms: Vec<_> = (removed
            .map(|tap| (tap, if is_planned(tap) { "leave its port" } else { "be removed" }))
            .chain(moved))
        .filter(|(tap, _)| self.guests_of(tap) > 0)
        .map(|(tap, harm)| {
            format!("{} has {} and would {harm}", tap.link_name, in_words(self.guests_of(tap)))
        })
        .collect();
        let cure = "stop the guests first, or use `ipoibd reload --force`";
        ensure!(harms.is_empty(), Diagnosis::new(harms.join(", "), cure));
        Ok(())
    }
}

pub fn in_words(guests: usize) -> String {
    format!("{guests} guest{}", if guests == 1 { "" } else { "s" })
}
