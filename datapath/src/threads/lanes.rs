//! Which of a worker's TAP queues to read next. Those that have frames share each turn equally.

use crate::tap::MOST_LANES;

/// A set of lanes, with one bit for each.
pub type LaneSet = u32;
const _: () = assert!(MOST_LANES <= LaneSet::BITS as usize);

/// How much may be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub frames: usize,
    pub bytes: usize,
}

#[derive(Debug, Default)]
pub struct Lanes {
    /// The lanes that were readable at the last poll, and at the one before.
    seen: [LaneSet; 2],
    /// The readable lanes that have not had their share yet.
    due: LaneSet,
    /// The lane that is being read. A turn may end early, so the next one goes on from here.
    lane: u32,
    /// What is left of its share.
    left: Option<Budget>,
    expects_one_frame: bool,
    has_cut_short: bool,
}

impl Lanes {
    /// Starts a round of the lanes that a poll has found readable.
    #[inline]
    pub fn start_round(&mut self, readable: LaneSet) {
        let seen = [readable, self.seen[0]];
        *self = Self { seen, due: readable, lane: self.lane, ..Self::default() };
    }

    /// The lane to read now, until the round is over.
    ///
    /// Unless a batch is expected, only one frame is read after a pause, so that it is not held up
    /// by a second read that finds nothing.
    #[inline]
    pub fn next(&mut self, round: Budget, expects_batch: bool) -> Option<usize> {
        if self.left.is_none() {
            let later = self.due & (LaneSet::MAX << self.lane << 1);
            let lane = if later == 0 { self.due } else { later }.trailing_zeros();
            let bit = LaneSet::checked_shl(1, lane)?;
            self.due &= !bit;
            self.lane = lane;
            self.expects_one_frame = !expects_batch && self.seen[1] & bit == 0;
            let busy_lanes = self.seen[0].count_ones() as usize;
            let frames = if self.expects_one_frame { 1 } else { round.frames.div_ceil(busy_lanes) };
            self.left = Some(Budget { frames, bytes: round.bytes / busy_lanes });
        }
        Some(self.lane as usize)
    }

    /// Notes the length of the frame that the lane gave, or that it had none.
    #[inline]
    pub fn note_read(&mut self, len: Option<usize>) {
        let left = self.left.zip(len).map(|(left, len)| Budget {
            frames: left.frames - 1,
            bytes: left.bytes.saturating_sub(len),
        });
        self.left = left.filter(|left| left.frames > 0 && left.bytes > 0);
        self.has_cut_short |= len.is_some() && self.left.is_none() && !self.expects_one_frame;
    }

    /// The lanes that the last poll found readable.
    #[inline]
    pub fn readable(&self) -> LaneSet {
        self.seen[0]
    }

    /// Whether the round has probably left frames behind.
    #[inline]
    pub fn have_more(&self) -> bool {
        self.has_cut_short || self.due != 0 || self.left.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND: Budget = Budget { frames: 4, bytes: 100_000 };

    /// The lanes of the frames that a round reads, until it ends or has read `most`.
    fn round(lanes: &mut Lanes, queues: &mut [Vec<usize>], most: usize) -> Vec<usize> {
        let readable = queues.iter().enumerate().filter(|(_, frames)| !frames.is_empty());
        lanes.start_round(readable.map(|(lane, _)| 1 << lane).sum());
        let mut read = Vec::new();
        while read.len() < most
            && let Some(lane) = lanes.next(ROUND, true)
        {
            let frame = queues[lane].pop();
            lanes.note_read(frame);
            read.extend(frame.map(|_| lane));
        }
        read
    }

    #[test]
    fn a_full_lane_gets_no_more_than_its_share_of_frames_or_bytes() {
        let mut lanes = Lanes::default();
        let mut queues = [vec![64], vec![2000; 1000], vec![65_000; 1000]];
        assert_eq!(round(&mut lanes, &mut queues, 99), [1, 1, 2, 0]);
        assert!(lanes.have_more());
        assert_eq!(round(&mut lanes, &mut [vec![], vec![2000; 3]], 99), [1, 1, 1]);
        assert!(!lanes.have_more());
    }

    #[test]
    fn rounds_that_a_full_send_queue_ends_early_still_reach_every_lane() {
        let (mut lanes, mut queues) = (Lanes::default(), [(); MOST_LANES].map(|()| vec![2000; 9]));
        let read = [(); MOST_LANES].map(|()| round(&mut lanes, &mut queues, 1)[0]);
        assert_eq!(read, std::array::from_fn(|turn| (turn + 1) % MOST_LANES));
    }

    #[test]
    fn a_lone_frame_costs_one_read_and_a_lane_that_stays_readable_is_read_in_batches() {
        let mut lanes = Lanes::default();
        let reads = [0b10, 0b10, 0, 0b10].map(|readable| {
            lanes.start_round(readable);
            let read = || lanes.next(ROUND, false).inspect(|_| lanes.note_read(Some(64)));
            (std::iter::from_fn(read).count(), lanes.have_more())
        });
        assert_eq!(reads, [(1, false), (4, true), (0, false), (1, false)]);
    }
}
