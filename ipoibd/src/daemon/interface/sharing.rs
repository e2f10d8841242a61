//! Living beside the kernel's IPoIB on one port and partition. The SA has one membership for both
//! of us, so either's leave cuts the other off.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use netlink::KernelIpoib;
use wire::{Guid, PKey};

/// The kernel says that its interface is down before its leaves reach the SA, and retries them.
const REJOIN_AFTER: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_millis(1000), Duration::from_millis(2250)];

#[derive(Default)]
pub struct Sharing {
    /// The kernel's interfaces that are up, by index.
    kernel_users: Vec<u32>,
    rejoins: Vec<Instant>,
}

impl Sharing {
    /// Takes the kernel's interfaces in this namespace, and those that have been down since the
    /// last call. Returns the name of one that is up on this port and partition.
    pub fn update<'a>(
        &mut self,
        now: Instant,
        (port, pkey): (Guid, PKey),
        interfaces: impl Iterator<Item = &'a KernelIpoib>,
        went_down: &BTreeSet<u32>,
    ) -> Option<String> {
        let rivals: Vec<_> = interfaces.filter(|ib| (ib.guid, ib.pkey) == (port, pkey)).collect();
        let up: Vec<_> = rivals.iter().filter(|ib| ib.up).map(|ib| ib.index).collect();
        let has_left = rivals.iter().any(|ib| went_down.contains(&ib.index))
            || self.kernel_users.iter().any(|index| !up.contains(index));
        if has_left {
            self.rejoins = REJOIN_AFTER.map(|delay| now + delay).into();
        }
        self.kernel_users = up;
        rivals.iter().find(|ib| ib.up).map(|ib| ib.name.clone())
    }

    /// Whether the partition's groups are to be joined again now.
    pub fn take_rejoin(&mut self, now: Instant) -> bool {
        self.rejoins.extract_if(.., |due| *due <= now).count() > 0
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.rejoins.first().copied()
    }
}
