//! Decides which existing TAP each planned interface takes over. It is a pure function.

use std::collections::HashMap;

use crate::config::InterfaceConfig;
use crate::daemon::links::Place;
use crate::daemon::links::taps::{Existing, TapStatus};

/// Settings, and where they lead.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub config: &'a InterfaceConfig,
    pub place: Place,
}

impl Wanted<'_> {
    pub fn keeps_port_of(self, tap: &Existing) -> bool {
        let (old, new) = (&tap.record.settings, self.config);
        (&old.device, old.port) == (&new.device, new.port)
            || self.place.port.is_some_and(|port| tap.record.port == Some(port))
    }

    pub fn keeps_partition_of(self, tap: &Existing) -> bool {
        tap.record.settings.pkey == self.config.pkey
            || self.place.partition.is_some_and(|partition| tap.partition == Some(partition))
    }

    pub fn keeps_link_of(self, tap: &Existing) -> bool {
        self.keeps_port_of(tap) && self.keeps_partition_of(tap)
    }
}

/// For each of `wanted`, the place of its TAP in `existing`.
///
/// A TAP goes to the settings with its name, or else to those for its port and partition, which
/// rename it. But a TAP for which `is_pinned` holds stays on its link even if its name goes elsewhere.
pub fn pair(
    wanted: &[Wanted<'_>],
    existing: &[Existing],
    is_pinned: impl Fn(&Existing) -> bool,
) -> Vec<Option<usize>> {
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (at, tap) in existing.iter().enumerate() {
        by_name.entry(tap.name()).or_default().push(at);
    }
    let mut pairs = vec![None; wanted.len()];
    let mut is_taken = vec![false; existing.len()];
    let mut pass = |needs_name: bool, fits: &dyn Fn(Wanted<'_>, &Existing) -> bool| {
        for (pair, &own) in pairs.iter_mut().zip(wanted).filter(|(pair, _)| pair.is_none()) {
            let is_free_and_fits = |&at: &usize| !is_taken[at] && fits(own, &existing[at]);
            *pair = if needs_name {
                by_name
                    .get(own.config.name.as_str())
                    .into_iter()
                    .flatten()
                    .copied()
                    .find(is_free_and_fits)
            } else {
                (0..existing.len()).find(is_free_and_fits)
            };
            pair.iter().for_each(|&at| is_taken[at] = true);
        }
    };
    // Another daemon's TAP is waited for, or refused, only where it has the very name.
    let may_adopt = |own: Wanted<'_>, tap: &Existing| {
        tap.status != TapStatus::InUse || tap.link_name == own.config.name
    };
    // A TAP with no record may be another daemon's, so it goes to no interface that would delete it.
    let may_rename = |own: Wanted<'_>, tap: &Existing| match tap.status {
        TapStatus::Running(_) | TapStatus::Stopped | TapStatus::OutOfReach => {
            own.keeps_link_of(tap)
        }
        TapStatus::Unrecorded => own.config.persist && own.keeps_link_of(tap),
        TapStatus::InUse | TapStatus::Gone(_) => false,
    };
    // An interface stays in its guests' partition by itself, but not on their port.
    let may_move = |own: Wanted<'_>, tap: &Existing| {
        !is_pinned(tap) || own.place.port.zip(tap.record.port).is_none_or(|(new, old)| new == old)
    };
    pass(true, &|own, tap| may_adopt(own, tap) && own.keeps_link_of(tap));
    pass(false, &|own, tap| is_pinned(tap) && may_rename(own, tap));
    pass(true, &|own, tap| may_adopt(own, tap) && may_move(own, tap));
    pass(false, &may_rename);
    // An administrator may have renamed the TAP first, and then the table.
    pass(false, &|own, tap| tap.link_name == own.config.name && may_move(own, tap));
    pairs
}

#[cfg(test)]
mod tests {
    use wire::ipoib::Partition;
    use wire::{Guid, PKey};

    use super::*;
    use crate::daemon::links::records::TapRecord;
    use crate::plan::Origin;

    /// Such as `a1`, for the name `a` in partition 1. With `a0` the P_Key is left to the port, whose
    /// first is 1.
    fn settings(word: &str) -> (InterfaceConfig, Partition) {
        let number: u16 = word[1..2].parse().unwrap();
        let pkey = (number > 0).then_some(PKey(0x8000 | number));
        let config = InterfaceConfig { name: word[..1].into(), pkey, ..InterfaceConfig::default() };
        (config, Partition::new(pkey.unwrap_or(PKey(0x8001))))
    }

    /// The name that each wanted interface's TAP had. A `!` marks a TAP with guests, and a `?` one
    /// that another daemon has open.
    fn pairs(existing: &str, wanted: &str) -> String {
        let tap = |word: &str| {
            let (config, partition) = settings(word);
            Existing {
                status: if word.ends_with('?') { TapStatus::InUse } else { TapStatus::Stopped },
                index: word.ends_with('!').into(),
                link_name: config.name.clone(),
                partition: Some(partition),
                is_reconstructed: false,
                record: TapRecord::new(config, Origin::Settings("flags".into()), Some(Guid(1))),
            }
        };
        let existing: Vec<_> = existing.split(' ').map(tap).collect();
        let settings: Vec<_> = wanted.split(' ').map(settings).collect();
        let place = |partition| Place { port: Some(Guid(1)), partition: Some(partition) };
        let wanted: Vec<_> =
            settings.iter().map(|(config, own)| Wanted { config, place: place(*own) }).collect();
        let pairs = pair(&wanted, &existing, |tap| tap.index == 1);
        pairs.into_iter().map(|at| at.map_or("-", |at| existing[at].name())).collect()
    }

    #[test]
    fn a_tap_follows_its_name_or_else_its_link_and_guests_keep_it_on_their_link() {
        for (existing, wanted, expected) in [
            ("a1 b2", "b2 a1 c3", "ba-"),
            ("a1", "a2", "a"),
            ("a1", "b1", "a"),
            ("a0", "b1", "a"),
            ("a1", "b2", "-"),
            ("a1", "a2 b1", "a-"),
            ("a1!", "a2 b1", "-a"),
            ("a1!", "a2", "a"),
            ("a1 b2", "a2 b1", "ab"),
            ("a1! b2", "a2 b1", "ba"),
            ("a1?", "b1", "-"),
            ("a1?", "a1", "a"),
        ] {
            assert_eq!(pairs(existing, wanted), expected, "{existing} -> {wanted}");
        }
    }
}
