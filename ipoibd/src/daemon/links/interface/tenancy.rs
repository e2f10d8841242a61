//! A guest stays in the partition that it was put in, whatever the SM or the settings come to say.

use wire::ipoib::Partition;

use crate::daemon::environment::Environment;
use crate::daemon::host::guests;
use crate::daemon::links::taps::Existing;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tenancy {
    /// The partition that the TAP was last in, in this run or an earlier one.
    pub home: Option<Partition>,
    /// Whether guests keep it from going to another.
    pub is_held: bool,
}

impl Tenancy {
    /// A start takes the partition's lock before it opens the TAP, so it needs this first.
    pub fn of(
        existing: Option<&Existing>,
        wanted: Option<Partition>,
        environment: &Environment,
    ) -> Self {
        let Some(existing) = existing else { return Self::default() };
        let mut tenancy = Self { home: existing.partition, is_held: false };
        tenancy.review(wanted, existing.index, environment);
        tenancy
    }

    /// Looks for guests on the TAP, if the interface would otherwise leave its home for `wanted`.
    pub fn review(&mut self, wanted: Option<Partition>, tap: u32, environment: &Environment) {
        let would_move = self.home.zip(wanted).is_some_and(|(home, wanted)| home != wanted);
        self.is_held = would_move && guests::exist(tap, environment);
    }

    /// The partition that the interface is kept in.
    pub fn held(self) -> Option<Partition> {
        self.home.filter(|_| self.is_held)
    }
}
