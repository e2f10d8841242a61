//! Living beside the kernel's IPoIB on one port and partition. The SA has one membership for both
//! of us, so either's leave cuts the other off.

use std::time::{Duration, Instant};

use mcast_core::Engine;
use netlink::{Changes, Netlink};
use wire::{Guid, PKey};

/// The kernel says that its interface is down before its leaves reach the SA, and retries them.
const REJOIN_AFTER: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_millis(1000), Duration::from_millis(2250)];

pub struct Sharing {
    port: Guid,
    pkey: PKey,
    /// The kernel's interfaces that are up, by index.
    kernel_users: Vec<u32>,
    rejoins: Vec<Instant>,
    /// What the engine has been told.
    shared: Option<bool>,
    ever_shared: bool,
}

impl Sharing {
    pub fn new(port: Guid, pkey: PKey) -> Self {
        Self {
            port,
            pkey,
            kernel_users: Vec::new(),
            rejoins: Vec::new(),
            shared: None,
            ever_shared: false,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.shared == Some(true)
    }

    /// Identifiers that have yielded to the kernel's stay so, since it may come back at any time.
    pub fn ever_shared(&self) -> bool {
        self.ever_shared
    }

    /// Looks for the kernel's interfaces in this namespace.
    pub fn look(
        &mut self,
        now: Instant,
        changes: &Changes,
        netlink: &Netlink,
    ) -> netlink::Result<()> {
        let mut neighbours = netlink.kernel_ipoib()?;
        neighbours.retain(|kernel| kernel.guid == self.port && kernel.pkey == self.pkey);
        let up: Vec<_> =
            neighbours.iter().filter(|kernel| kernel.up).map(|kernel| kernel.index).collect();
        let has_left = neighbours.iter().any(|kernel| changes.went_down.contains(&kernel.index))
            || self.kernel_users.iter().any(|index| !up.contains(index));
        if has_left {
            self.rejoins = REJOIN_AFTER.map(|delay| now + delay).into();
        }
        self.kernel_users = up;
        Ok(())
    }

    /// Tells the engine what is due. Returns whether [`Sharing::is_shared`] has changed.
    pub fn apply(&mut self, now: Instant, configured: bool, engine: &mut Engine) -> bool {
        if self.rejoins.extract_if(.., |due| *due <= now).count() > 0 {
            engine.rejoin_partition(now, self.pkey);
        }
        let shared = configured || !self.kernel_users.is_empty();
        self.ever_shared |= shared;
        let changed = self.shared.replace(shared) != Some(shared);
        if changed {
            engine.set_shared(now, self.pkey, shared);
        }
        changed
    }
}
