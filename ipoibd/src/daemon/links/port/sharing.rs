//! Who else uses the port. The SA has one membership for the kernel's IPoIB and us, so either's
//! leave cuts the other off, and it tells nobody.
//!
//! An interface in another namespace raises no event here, and may not even be listed. But each has
//! a protection domain, whose number of objects rises and falls with its groups.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use netlink::KernelIpoib;
use wire::{Guid, Mgid, PKey, Qpn};

/// The kernel says that it leaves before its request reaches the SA, and retries that.
const REJOIN_AFTER: [Duration; 4] = {
    let ms = Duration::from_millis;
    [ms(50), ms(250), ms(1000), ms(2250)]
};
/// How often the objects are counted while there is an interface to watch.
const WATCHFUL_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL_FOR_EACH_NAMESPACE: Duration = Duration::from_millis(10);
/// A leave is decided on a count that is no older.
const FRESH_FOR: Duration = Duration::from_millis(20);
/// An interface that is down has its queue pair, and nothing else.
const OBJECTS_WHILE_DOWN: u64 = 1;

/// The kernel's use of one partition on the port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum KernelUse {
    #[default]
    None,
    /// An interface in another namespace uses it, or may.
    Elsewhere,
    /// This interface is up in our own namespace.
    Beside(String),
}

/// What to do about memberships that the kernel may have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    Check(PKey),
    Rejoin(PKey),
    RejoinGroup(Mgid),
}

/// The kernel's interfaces on the adapter, as far as they can be listed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub own: Vec<KernelIpoib>,
    /// Each with the id of its namespace.
    pub foreign: Vec<(i32, KernelIpoib)>,
}

impl Listing {
    fn all(&self) -> impl Iterator<Item = &KernelIpoib> {
        self.own.iter().chain(self.foreign.iter().map(|(_, ib)| ib))
    }
}

pub struct Sharing {
    port: Guid,
    /// The partitions that our interfaces are in or have been in, each with whether the settings
    /// forbid any leave.
    partitions: BTreeMap<PKey, bool>,
    /// The objects of each interface on the adapter, unless the kernel would not tell.
    objects: Option<Vec<u64>>,
    counted: Option<Instant>,
    listing: Listing,
    /// Whether an interface may have come, gone or changed its state since the listing.
    is_listing_stale: bool,
    /// How many of those that are not listed are up, if their queue pairs have told.
    hidden_and_up: Option<usize>,
    repairs: BTreeSet<(Instant, Repair)>,
}

impl Sharing {
    pub fn new(port: Guid) -> Self {
        Self {
            port,
            partitions: BTreeMap::new(),
            objects: None,
            counted: None,
            listing: Listing::default(),
            is_listing_stale: true,
            hidden_and_up: None,
            repairs: BTreeSet::new(),
        }
    }

    pub fn add_partition(&mut self, pkey: PKey, is_forced: bool) {
        self.partitions.insert(pkey, is_forced);
    }

    /// Each partition, and whether none of its groups may be left.
    pub fn verdicts(&self) -> impl Iterator<Item = (PKey, bool)> {
        let all = self.partitions.iter();
        all.map(|(&pkey, &is_forced)| (pkey, is_forced || self.use_of(pkey) != KernelUse::None))
    }

    pub fn use_of(&self, pkey: PKey) -> KernelUse {
        let is_there = |ib: &KernelIpoib| (ib.guid, ib.pkey) == (self.port, pkey);
        // One in another namespace can come up at any time, and nothing says so.
        let is_elsewhere = self.listing.foreign.iter().any(|(_, ib)| is_there(ib));
        match self.listing.own.iter().find(|ib| ib.up && is_there(ib)) {
            Some(ib) => KernelUse::Beside(ib.name.clone()),
            None if is_elsewhere || self.is_unsure() => KernelUse::Elsewhere,
            None => KernelUse::None,
        }
    }

    /// Whether an interface that is not listed, and so may be in any partition, may be up.
    fn is_unsure(&self) -> bool {
        self.objects.as_ref().is_none_or(|objects| {
            self.suspects_hidden() || (self.is_listing_stale && busy(objects) > 0)
        })
    }

    fn hidden(&self) -> usize {
        self.interfaces_on_adapter().unwrap_or(0).saturating_sub(self.listing.all().count())
    }

    /// Whether [`Sharing::set_queue_pairs`] could tell something.
    pub fn suspects_hidden(&self) -> bool {
        self.hidden() > 0
            && self.hidden_and_up != Some(0)
            && self.objects.as_deref().is_some_and(|all| busy(all) > 0)
    }

    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    pub fn shared_partitions(&self) -> impl Iterator<Item = PKey> {
        self.partitions.keys().copied().filter(|&pkey| self.use_of(pkey) != KernelUse::None)
    }

    pub fn interfaces_on_adapter(&self) -> Option<usize> {
        self.objects.as_ref().map(Vec::len)
    }

    pub fn has_fresh_count(&self, now: Instant) -> bool {
        self.counted.is_some_and(|counted| now < counted + FRESH_FOR)
    }

    pub fn needs_listing(&self) -> bool {
        self.is_listing_stale
    }

    pub fn set_objects(&mut self, now: Instant, objects: Option<Vec<u64>>) {
        if let Some((old, new)) = self.objects.as_ref().zip(objects.as_ref()) {
            let has_left = new.iter().zip(old).any(|(new, old)| new < old);
            if busy(new) < busy(old) && self.is_unsure() {
                self.rejoin_shared(now);
            } else if has_left {
                let checks: Vec<_> =
                    self.shared_partitions().map(|pkey| (now, Repair::Check(pkey))).collect();
                self.repairs.extend(checks);
            }
        }
        self.hidden_and_up.take_if(|up| *up == 0 && objects != self.objects);
        self.is_listing_stale |= shape(&objects) != shape(&self.objects);
        (self.objects, self.counted) = (objects, Some(now));
    }

    /// Takes the queue pair of each interface, and whether it is up.
    pub fn set_queue_pairs(&mut self, now: Instant, mut all: Vec<(Qpn, bool)>) {
        all.retain(|(qpn, _)| self.listing.all().all(|ib| ib.qpn != *qpn));
        let up =
            (all.len() == self.hidden()).then(|| all.iter().filter(|(_, is_up)| *is_up).count());
        if up.zip(self.hidden_and_up).is_some_and(|(new, old)| new < old) {
            self.rejoin_shared(now);
        }
        self.hidden_and_up = up;
    }

    fn rejoin_shared(&mut self, now: Instant) {
        for pkey in self.shared_partitions().collect::<Vec<_>>() {
            self.repeat(now, Repair::Rejoin(pkey));
        }
    }

    /// `went_down` has those of our own namespace that have been down since the last listing.
    pub fn set_listing(&mut self, now: Instant, listing: Listing, went_down: &BTreeSet<u32>) {
        let users = |listing: &Listing| -> BTreeSet<_> {
            let up = listing.all().filter(|ib| ib.up && ib.guid == self.port);
            up.map(|ib| (ib.pkey, ib.qpn.0)).collect()
        };
        let (old, new) = (users(&self.listing), users(&listing));
        let flapped =
            listing.own.iter().filter(|ib| ib.guid == self.port && went_down.contains(&ib.index));
        let left: BTreeSet<_> =
            old.difference(&new).map(|&(pkey, _)| pkey).chain(flapped.map(|ib| ib.pkey)).collect();
        left.into_iter().for_each(|pkey| self.repeat(now, Repair::Rejoin(pkey)));
        self.hidden_and_up.take_if(|up| *up == 0 && listing != self.listing);
        (self.listing, self.is_listing_stale) = (listing, false);
    }

    /// Plans the repair several times, in place of what was planned for it.
    pub fn repeat(&mut self, now: Instant, repair: Repair) {
        // A repair that is put off again and again would never be made.
        self.repairs.retain(|&(due, planned)| planned != repair || due <= now + REJOIN_AFTER[0]);
        self.repairs.extend(REJOIN_AFTER.map(|delay| (now + delay, repair)));
    }

    pub fn poll_repair(&mut self, now: Instant) -> Option<Repair> {
        self.repairs.first().filter(|(due, _)| *due <= now)?;
        self.repairs.pop_first().map(|(_, repair)| repair)
    }

    /// When to count and list again, if that is before the next tick.
    pub fn next_look(&self) -> Option<Instant> {
        let foreign = u32::try_from(self.listing.foreign.len()).unwrap_or(u32::MAX);
        let is_watchful = foreign > 0 || self.shared_partitions().next().is_some();
        let pause = WATCHFUL_INTERVAL.max(INTERVAL_FOR_EACH_NAMESPACE * foreign);
        if self.is_listing_stale {
            self.counted
        } else {
            Some(self.counted? + pause).filter(|_| is_watchful)
        }
    }

    pub fn next_repair(&self) -> Option<Instant> {
        self.repairs.first().map(|&(due, _)| due)
    }
}

fn busy(objects: &[u64]) -> usize {
    objects.iter().filter(|&&count| count > OBJECTS_WHILE_DOWN).count()
}

/// What changes when an interface comes, goes, starts or stops, and not with each of its peers.
fn shape(objects: &Option<Vec<u64>>) -> Option<Vec<u64>> {
    Some(objects.as_ref()?.iter().map(|&count| count.min(OBJECTS_WHILE_DOWN + 2)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: Guid = Guid(7);
    const OTHER: PKey = PKey(0x8001);

    fn ib0(up: bool) -> KernelIpoib {
        KernelIpoib {
            index: 4,
            name: "ib0".into(),
            up,
            qpn: Qpn(9),
            guid: PORT,
            pkey: PKey::DEFAULT,
            parent: None,
            address: [0; 20],
            broadcast: [0; 20],
        }
    }

    fn seeing(now: Instant, objects: Option<Vec<u64>>, listing: Listing) -> Sharing {
        let mut sharing = Sharing::new(PORT);
        [PKey::DEFAULT, OTHER].into_iter().for_each(|pkey| sharing.add_partition(pkey, false));
        sharing.set_objects(now, objects);
        sharing.set_listing(now, listing, &BTreeSet::new());
        sharing
    }

    fn repairs(sharing: &mut Sharing, now: Instant) -> Vec<Repair> {
        std::iter::from_fn(|| sharing.poll_repair(now + REJOIN_AFTER[3])).collect()
    }

    #[test]
    fn a_listed_interface_shares_its_partition_and_a_hidden_one_that_is_busy_all() {
        use KernelUse::{Beside, Elsewhere, None as Unused};
        let own = |up| Listing { own: vec![ib0(up)], foreign: vec![] };
        let pod = Listing { own: vec![], foreign: vec![(0, ib0(true))] };
        for (objects, listing, expected) in [
            (Some(vec![1]), own(false), [Unused, Unused]),
            (Some(vec![5]), own(true), [Beside("ib0".into()), Unused]),
            (Some(vec![5]), pod, [Elsewhere, Unused]),
            (Some(vec![1, 1]), own(false), [Unused, Unused]),
            (Some(vec![1, 5]), own(false), [Elsewhere, Elsewhere]),
            (None, own(false), [Elsewhere, Elsewhere]),
        ] {
            let sharing = seeing(Instant::now(), objects, listing);
            assert_eq!([PKey::DEFAULT, OTHER].map(|pkey| sharing.use_of(pkey)), expected);
        }
    }

    #[test]
    fn a_hidden_interface_that_stops_and_keeps_its_objects_is_known_by_its_queue_pair() {
        let now = Instant::now();
        let mut sharing = seeing(now, Some(vec![5]), Listing::default());
        for (queue_pairs, shared, rejoins) in
            [(vec![], 2, 0), (vec![(Qpn(9), true)], 2, 0), (vec![(Qpn(9), false)], 0, 2 * 4)]
        {
            sharing.set_queue_pairs(now, queue_pairs);
            assert_eq!(
                (sharing.shared_partitions().count(), repairs(&mut sharing, now).len()),
                (shared, rejoins)
            );
        }
        sharing.set_objects(now, Some(vec![6]));
        assert_eq!(sharing.shared_partitions().count(), 2);
    }

    #[test]
    fn no_group_is_left_between_a_new_count_and_the_listing_that_explains_it() {
        let now = Instant::now();
        let mut sharing =
            seeing(now, Some(vec![1]), Listing { own: vec![], foreign: vec![(0, ib0(false))] });
        sharing.set_objects(now, Some(vec![2]));
        assert_eq!((sharing.shared_partitions().count(), sharing.next_look()), (2, Some(now)));
    }

    #[test]
    fn fewer_objects_call_for_a_check_and_an_interface_that_stops_for_four_rejoins() {
        let now = Instant::now();
        let mut sharing =
            seeing(now, Some(vec![6]), Listing { own: vec![], foreign: vec![(0, ib0(true))] });
        sharing.set_objects(now, Some(vec![5]));
        assert_eq!(repairs(&mut sharing, now), [Repair::Check(PKey::DEFAULT)]);
        sharing.set_listing(now, Listing::default(), &BTreeSet::new());
        assert_eq!(repairs(&mut sharing, now), [Repair::Rejoin(PKey::DEFAULT); 4]);
        sharing.set_objects(now, Some(vec![]));
        assert_eq!(repairs(&mut sharing, now).len(), 2 * 4);
    }
}
