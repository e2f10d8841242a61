//! The ports, the SA's queue and the clock.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use wire::sa::Mad;

use crate::clients::Client;
use crate::sa::{LINK, Sa, link_record};

pub const TIME_LIMIT: Duration = Duration::from_secs(300);
const TICK: Duration = Duration::from_millis(100);

/// An SA that serves requests in order, at a fixed rate. Like OpenSM, it drops an arrival in
/// silence while it has a queue and the last request that it served had waited too long.
#[derive(Clone, Copy)]
pub struct Server {
    pub capacity: u32,
    pub queue_limit: Duration,
}

/// The requests that reached the SA over some time, dropped ones included.
#[derive(Default)]
pub struct Load {
    pub duration: Duration,
    per_tick: Vec<u64>,
}

impl Load {
    pub fn requests(&self) -> u64 {
        self.per_tick.iter().sum()
    }

    /// The highest rate, a second, over any `ticks` tenths of a second in a row.
    pub fn peak(&self, ticks: usize) -> u64 {
        let windows = self.per_tick.windows(ticks.min(self.per_tick.len()).max(1));
        windows.map(|window| window.iter().sum::<u64>()).max().unwrap_or(0) * 10 / ticks as u64
    }

    fn count_request(&mut self) {
        let tick = usize::try_from(self.duration.as_micros() / TICK.as_micros()).expect("minutes");
        self.per_tick.resize(tick + 1, 0);
        self.per_tick[tick] += 1;
    }
}

pub struct Subnet<C> {
    now: Instant,
    clients: Vec<C>,
    timers: BTreeSet<(Instant, usize)>,
    waiting: BTreeSet<usize>,
    server: Server,
    sa: Sa,
    /// Each request's arrival and port. The first is being served, until `served_at`.
    queue: VecDeque<(Instant, usize, Mad)>,
    served_at: Instant,
    last_wait: Duration,
    load: Load,
}

fn new_sa() -> Sa {
    let mut sa = Sa::new(&[link_record(LINK)], 0xc000);
    sa.free_mlids.extend(0xc001..0xffff);
    sa
}

impl<C: Client> Subnet<C> {
    /// A subnet whose ports have all joined their groups, at an SA that has just lost them.
    pub fn new(ports: usize, server: Server) -> Self {
        let (now, mut old_sa) = (Instant::now(), new_sa());
        Self {
            now,
            clients: (0..ports).map(|index| C::joined(now, index, &mut old_sa)).collect(),
            timers: BTreeSet::new(),
            waiting: BTreeSet::new(),
            server,
            sa: new_sa(),
            queue: VecDeque::new(),
            served_at: now,
            last_wait: Duration::ZERO,
            load: Load::default(),
        }
    }

    /// How many ports have a group that is not joined.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn reregister(&mut self) -> Load {
        for port in 0..self.clients.len() {
            self.drive(port, C::reregister);
        }
        self.run(TIME_LIMIT, |subnet| subnet.waiting.is_empty())
    }

    pub fn idle(&mut self, duration: Duration) -> Load {
        self.run(duration, |_| false)
    }

    fn run(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Load {
        let (start, end) = (self.now, self.now + limit);
        while !is_done(self) && self.now < end {
            let timer = self.timers.first().copied();
            let served = (!self.queue.is_empty()).then_some(self.served_at);
            self.now = served.into_iter().chain(timer.map(|(at, _)| at)).fold(end, Instant::min);
            self.load.duration = self.now - start;
            if served == Some(self.now) {
                self.serve();
            } else if let Some((_, port)) = timer.filter(|(at, _)| *at == self.now) {
                self.drive(port, C::handle_timeout);
            }
        }
        std::mem::take(&mut self.load)
    }

    fn serve(&mut self) {
        let Some((arrival, port, request)) = self.queue.pop_front() else { return };
        self.last_wait = self.now - arrival;
        self.served_at = self.now + self.service_time();
        let reply = self.sa.answer(&request);
        self.drive(port, |client, now| client.handle_reply(now, &reply));
    }

    fn drive(&mut self, port: usize, input: impl FnOnce(&mut C, Instant)) {
        if let Some(at) = self.clients[port].next_timeout() {
            self.timers.remove(&(at, port));
        }
        input(&mut self.clients[port], self.now);
        while let Some(request) = self.clients[port].next_request(self.now) {
            self.arrive(port, request);
        }
        self.timers.extend(self.clients[port].next_timeout().map(|at| (at, port)));
        if self.clients[port].is_joined() {
            self.waiting.remove(&port);
        } else {
            self.waiting.insert(port);
        }
    }

    fn arrive(&mut self, port: usize, request: Mad) {
        self.load.count_request();
        if self.queue.is_empty() {
            self.served_at = self.now + self.service_time();
        }
        if self.queue.len() <= 1 || self.last_wait <= self.server.queue_limit {
            self.queue.push_back((self.now, port, request));
        }
    }

    fn service_time(&self) -> Duration {
        Duration::from_secs(1) / self.server.capacity
    }
}
