//! What each of a worker's lanes is for.

use std::ops::Range;

/// The kernel gives a TAP no more.
const MOST_QUEUES: usize = 256;

/// Queue `n` is lane `n % lanes()` of worker `n / lanes()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// A frame that is too short for its headers gets queue 0, so that is never the host's. With 1
    /// here, it is no guest's either.
    first_guest_lane: u32,
    /// How many lanes the guests have for each of the three kinds of traffic.
    per_guest_kind: u32,
    host_other: u32,
}

/// The lanes for each kind of traffic.
pub struct Kinds {
    /// ICMP, IGMP, and whatever is not IP.
    pub control: Range<u32>,
    pub tcp: Range<u32>,
    pub other: Range<u32>,
}

impl Layout {
    pub const WIDE: Self = Self { first_guest_lane: 1, per_guest_kind: 4, host_other: 6 };
    /// With more than 12 workers the flows are spread enough, and the wide layout does not fit.
    pub const NARROW: Self = Self { first_guest_lane: 0, per_guest_kind: 1, host_other: 3 };

    pub fn for_workers(workers: usize) -> Self {
        if workers * Self::WIDE.lanes() as usize <= MOST_QUEUES { Self::WIDE } else { Self::NARROW }
    }

    pub const fn lanes(self) -> u32 {
        self.host().other.end
    }

    pub const fn guests(self) -> Kinds {
        let (at, n) = (self.first_guest_lane, self.per_guest_kind);
        Kinds { other: at..at + n, tcp: at + n..at + 2 * n, control: at + 2 * n..at + 3 * n }
    }

    /// TCP has one lane, since it slows itself down and each lane in use costs a read that finds
    /// nothing.
    pub const fn host(self) -> Kinds {
        let n = self.guests().control.end;
        Kinds { control: n..n + 1, tcp: n + 1..n + 2, other: n + 2..n + 2 + self.host_other }
    }
}
