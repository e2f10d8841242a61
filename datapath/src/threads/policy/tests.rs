//! Tests the policy on turns recorded under real programs, and on traffic that reacts to its
//! choices.
//!
//! A line of a recording is a turn that moved something: the time since the last and its own, in
//! tenths of a microsecond; the datagrams sent and received; the frames; and whether it left work.

use super::*;

const MANY_REQUESTS: &str = include_str!("turns/many-requests.txt");
const ONE_REQUEST: &str = include_str!("turns/one-request.txt");
const STREAM: &str = include_str!("turns/stream.txt");
const FLOOD: &str = include_str!("turns/flood.txt");
const EXCHANGES: &str = include_str!("turns/exchanges.txt");
const PINGS: &str = include_str!("turns/pings.txt");
const ALL: [&str; 6] = [ONE_REQUEST, MANY_REQUESTS, STREAM, FLOOD, PINGS, EXCHANGES];

const MICROSECOND: Duration = Duration::from_micros(1);
const TICK: Duration = Duration::from_millis(4);

/// A policy, its clock, and what it last chose.
struct Rig {
    policy: Policy,
    now: Instant,
    choice: (Rank, Wait),
    /// The time spent yielding.
    awake: Duration,
}

impl Rig {
    fn new() -> Self {
        Self::with(&PacketOptions::default())
    }

    fn with(options: &PacketOptions) -> Self {
        let (now, choice) = (Instant::now(), (Rank::Ahead, Wait::Sleep(None)));
        Self { policy: Policy::new(options, now), now, choice, awake: Duration::ZERO }
    }

    fn turn(&mut self, length: Duration, datagrams: [u32; 2], frames: u32, has_more: bool) {
        let start = self.now;
        self.now += length;
        self.choice =
            self.policy.after(&Turn { start, end: self.now, datagrams, frames, has_more });
    }

    /// Lets time pass, with the empty turns that the policy asks for. Nothing ends a nap early.
    fn idle(&mut self, time: Duration) {
        let mut end = self.now + time;
        loop {
            let step = match self.choice.1 {
                Wait::Nothing | Wait::Yield => self.policy.scale.spin() / 4,
                // A timer is late, and a wake-up takes time.
                Wait::Nap(length) | Wait::Sleep(Some(length)) => length * 5 / 4,
                Wait::Sleep(None) => break,
            };
            if self.now + step >= end {
                if matches!(self.choice.1, Wait::Nap(_)) {
                    end = self.now + step;
                }
                break;
            }
            self.now += step;
            self.awake += if self.choice.1 == Wait::Yield { step } else { Duration::ZERO };
            self.turn(Duration::ZERO, [0, 0], 0, false);
        }
        self.now = end;
    }

    /// The percentage of the turns after which it chose each strategy.
    fn replay(&mut self, recording: &str) -> [usize; 4] {
        let mut counts = [0; 4];
        for line in recording.lines().skip(1) {
            let numbers: Vec<u32> = line.split(' ').map(|word| word.parse().unwrap()).collect();
            let [gap, length, sent, received, frames, has_more] = numbers[..] else { panic!() };
            self.idle(match (MICROSECOND * gap / 10, self.choice.1) {
                // The recorded gap was itself one nap.
                (gap, Wait::Nap(length)) if gap < length * 2 => length,
                (gap, _) => gap,
            });
            self.turn(MICROSECOND * length / 10, [sent, received], frames, has_more > 0);
            counts[self.policy.strategy as usize] += 1;
        }
        counts.map(|count| count * 100 / counts.iter().sum::<usize>())
    }

    /// Like [`Rig::replay`], once the policy has had time to learn.
    fn replay_twice(&mut self, recording: &str) -> [usize; 4] {
        self.replay(recording);
        self.replay(recording)
    }
}

#[test]
fn each_load_finds_its_strategy_whatever_came_before() {
    // Each machine's first load has the lone packets from which the policy learns its pace.
    let (lab, native) = (&ALL[..4], &ALL[4..]);
    let cases = [
        ("many requests", MANY_REQUESTS, lab, Strategy::Defer),
        ("one request at a time", ONE_REQUEST, lab, Strategy::Poll),
        ("a stream", STREAM, lab, Strategy::Nap),
        ("a flood", FLOOD, lab, Strategy::Nap),
        ("large exchanges", EXCHANGES, native, Strategy::Defer),
    ];
    for (what, recording, machine, strategy) in cases {
        for (number, earlier) in machine.iter().enumerate() {
            let mut rig = Rig::new();
            rig.replay(machine[0]);
            rig.replay(earlier);
            let shares = rig.replay_twice(recording);
            assert!(shares[strategy as usize] >= 75, "{what} after load {number}: {shares:?}");
        }
    }
}

#[test]
fn it_stays_awake_for_a_reply_and_not_for_the_next_request() {
    let mut rig = Rig::new();
    rig.replay(PINGS);
    let (start, awake) = (rig.now, rig.awake);
    let [naps, _, polls, sleeps] = rig.replay(PINGS);
    assert!(naps == 0 && polls >= 40 && sleeps >= 45, "{naps} {polls} {sleeps}");
    assert!((rig.awake - awake) * 10 < rig.now - start);
}

#[test]
fn after_any_load_an_idle_worker_soon_has_its_priority_and_no_timer() {
    for recording in ALL {
        let mut rig = Rig::new();
        rig.replay(recording);
        rig.idle(LONGEST_DEFERRAL * 2);
        assert_eq!(rig.choice, (Rank::Ahead, Wait::Sleep(None)));
    }
}

#[test]
fn beside_a_program_that_computes_it_all_but_stops_giving_way() {
    let (soon, second) = (MICROSECOND * 20, Duration::from_secs(1));
    for (pause, busy_poll) in [(soon, None), (second, None), (soon, Some(second))] {
        let mut rig = Rig::with(&PacketOptions { busy_poll, ..PacketOptions::default() });
        let mut stalls = Vec::new();
        for exchange in 0..100_000 {
            for (datagrams, gap) in [([1, 0], pause), ([0, 1], soon)] {
                // The program then keeps the core until the next tick.
                if rig.choice.0 == Rank::Ahead {
                    rig.idle(gap);
                } else {
                    rig.now += gap.max(TICK);
                    stalls.push(exchange);
                }
                rig.turn(MICROSECOND * 5, datagrams, 1, false);
            }
        }
        assert!((1..=20).contains(&stalls.len()), "{stalls:?}");
    }
}

#[test]
fn a_worker_that_never_runs_out_of_work_does_not_stay_the_programs_equal() {
    let mut rig = Rig::new();
    rig.replay_twice(ONE_REQUEST);
    while rig.choice.0 != Rank::Equal {
        rig.replay(ONE_REQUEST);
    }
    (0..4).for_each(|_| rig.turn(MICROSECOND * 900, [64, 0], 64, true));
    assert_eq!(rig.choice, (Rank::Ahead, Wait::Nothing));
}

#[test]
fn the_settings_rule_strategies_out() {
    let shares = |options: PacketOptions| {
        let replays = ALL.map(|recording| Rig::with(&options).replay_twice(recording));
        [0, 1, 2].map(|strategy| replays.iter().any(|shares| shares[strategy] > 0))
    };
    let defaults = PacketOptions::default;
    assert_eq!(shares(defaults()), [true; 3]);
    assert_eq!(shares(PacketOptions { naps: false, ..defaults() }), [false, false, true]);
    assert_eq!(shares(PacketOptions { busy_poll: Some(Duration::ZERO), ..defaults() }), [false; 3]);
}

#[test]
fn a_poll_lasts_as_long_as_the_setting_says_or_else_by_the_processors_speed() {
    let awake_after = |busy_poll, unit: u32| {
        let mut rig = Rig::with(&PacketOptions { busy_poll, naps: false, ..Default::default() });
        for datagrams in [[1, 0], [0, 1]].repeat(100) {
            rig.idle(MICROSECOND * unit * 2);
            rig.turn(MICROSECOND * unit, datagrams, 1, false);
        }
        let before = rig.awake;
        rig.idle(Duration::from_secs(1));
        (rig.awake - before).as_micros() / 100 * 100
    };
    assert_eq!([5, 100].map(|unit| awake_after(None, unit)), [100, 2000]);
    assert_eq!([5, 100].map(|unit| awake_after(Some(MICROSECOND * 700), unit)), [700, 700]);
}
