//! Guests' QPs through the safe rings, on each provider.

use std::collections::BTreeMap;
use std::time::Instant;

use fabric::raw::{QpHints, QpState, QueueSizes};
use fabric::{
    Error, Fabric, Keys, Polled, Port, QpControl, QueueOptions, QueuePair, RingSizes, Rings,
};
use ib_fabric_soft::{Adapter, AdapterConfig, Counter, Datagram, Provider, SrqStatus, Subnet};
use wire::{Grh, PKey, QKey, Qpn};

const BUFFERS: u32 = 256;
const KEYS: Keys = Keys { pkey: PKey::DEFAULT, pkey_index: 0, qkey: QKey(7) };
const OTHER_PARTITION: Keys = Keys { pkey: PKey(0x8001), pkey_index: 1, qkey: QKey(7) };

struct Node {
    adapter: Adapter,
    port: Box<dyn Port>,
    control: QpControl,
    rings: Vec<Rings>,
    /// What the polls have counted.
    polled: Polled,
    repairs: usize,
}

impl Node {
    fn new(config: AdapterConfig) -> Self {
        let adapter = Subnet::default().add_adapter(config);
        adapter.set_pkeys(Some(vec![KEYS.pkey, OTHER_PARTITION.pkey]));
        let port = adapter.host().open("soft0", 1).unwrap();
        let rings = RingSizes {
            queues: QueueSizes { send: 64, receive: BUFFERS },
            poll_batch: 16,
            send_bytes: 32 * 1024,
            space_bytes: 4096,
            space_datagrams: 4,
        };
        let options = QueueOptions { rings, workers: 2, hints: QpHints::default() };
        let QueuePair { mut control, rings, .. } = QueuePair::new(&*port, &options).unwrap();
        control.set_keys(KEYS).unwrap();
        Self { adapter, port, control, rings, polled: Polled::default(), repairs: 0 }
    }

    fn add_guests<const N: usize>(&mut self) -> [Qpn; N] {
        [(); N].map(|()| self.control.add_guest().unwrap())
    }

    fn srq(&self) -> Option<SrqStatus> {
        self.adapter.srq(self.control.qpn())
    }

    /// Returns whether the adapter took the datagram.
    fn arrive(&self, qpn: Qpn, Keys { pkey, qkey, .. }: Keys, number: u32) -> bool {
        let before = self.adapter.counter(Counter::RxPackets);
        let payload = &number.to_le_bytes();
        self.adapter.inject(&Datagram { qpn, pkey, qkey, payload, ..Datagram::default() }).unwrap();
        self.adapter.counter(Counter::RxPackets) > before
    }

    /// Gives a worker its next batch, which it keeps until its next poll.
    fn poll(&mut self, worker: usize) -> Vec<(Qpn, u32)> {
        let polled = self.rings[worker].1.poll(|buffer| buffer[Grh::LEN].into()).unwrap();
        self.polled.times_empty += polled.times_empty;
        self.polled.failed_receives += polled.failed_receives;
        self.batch(worker)
    }

    fn batch(&mut self, worker: usize) -> Vec<(Qpn, u32)> {
        let Some(batch) = self.rings[worker].1.received() else { return Vec::new() };
        let number = |index| u32::from_le_bytes(batch.bytes(index)[Grh::LEN..].try_into().unwrap());
        batch
            .completions()
            .iter()
            .enumerate()
            .map(|(index, done)| (done.qpn, number(index)))
            .collect()
    }

    /// All that waits, by number. Every buffer is back with the adapter afterwards.
    fn receive(&mut self) -> Vec<(Qpn, u32)> {
        let batches = std::iter::repeat_with(|| [self.poll(0), self.poll(1)].concat());
        let mut all: Vec<_> = batches.take_while(|batch| !batch.is_empty()).flatten().collect();
        all.sort_by_key(|&(_, number)| number);
        all
    }

    fn step(&mut self, now: Instant) -> bool {
        let was_repaired = self.control.guests().step(now);
        self.repairs += usize::from(was_repaired == Some(true));
        was_repaired.is_some()
    }

    fn pass_events(&mut self) {
        while let Some(event) = self.port.next_event() {
            self.control.note_event(event);
        }
    }

    /// Takes every step that needs no time to pass.
    fn settle(&mut self) {
        let now = Instant::now();
        self.pass_events();
        while self.step(now) {
            self.pass_events();
        }
    }

    #[track_caller]
    fn assert_all_receive(&mut self, qps: &[Qpn], keys: Keys) {
        let sent: Vec<_> = qps.iter().copied().zip(0..).collect();
        assert!(sent.iter().all(|&(qpn, number)| self.arrive(qpn, keys, number)));
        assert_eq!(self.receive(), sent);
        let posted = [self.adapter.qps()[0].empty_buffers, self.srq().unwrap().empty_buffers];
        assert_eq!(posted, [BUFFERS as usize; 2]);
    }
}

fn on_each_provider(test: impl Fn(&mut Node)) {
    for provider in Provider::EACH {
        println!("on {provider:?}");
        test(&mut Node::new(AdapterConfig { provider, ..AdapterConfig::default() }));
    }
}

#[test]
fn the_srq_lasts_from_the_first_guest_to_the_last() {
    on_each_provider(|node| {
        for _ in 0..2 {
            assert_eq!((node.srq(), node.adapter.live_qps()), (None, 1));
            let [one, two] = node.add_guests();
            node.assert_all_receive(&[one, node.control.qpn(), two], KEYS);
            node.control.guests().remove(one);
            node.settle();
            node.assert_all_receive(&[two], KEYS);
            node.control.guests().remove(two);
            node.settle();
            assert_eq!(node.control.guests().deadline(), None);
        }
    });
}

#[test]
fn a_batch_outlives_its_srq_and_is_not_posted_to_the_next() {
    on_each_provider(|node| {
        let [old] = node.add_guests();
        node.arrive(old, KEYS, 2);
        node.poll(0);
        node.control.guests().remove(old);
        node.settle();
        let [new] = node.add_guests();
        node.arrive(new, KEYS, 4);
        assert_eq!(node.batch(0), [(old, 2)]);
        assert_eq!(node.receive(), [(new, 4)]);
        node.assert_all_receive(&[new], KEYS);
    });
}

#[test]
fn a_flood_empties_only_its_own_ring_and_each_is_counted() {
    on_each_provider(|node| {
        let ([guest], host) = (node.add_guests(), node.control.qpn());
        let few = BUFFERS - 1;
        for (to_guest, to_host, times_empty) in
            [(few, few, 0), (999, few, 1), (few, 999, 1), (999, 999, 2), (few, few, 0)]
        {
            let flood = |qpn, count| (0..count).filter(|&n| node.arrive(qpn, KEYS, n)).count();
            let taken = [flood(guest, to_guest), flood(host, to_host)];
            assert_eq!(taken, [to_guest, to_host].map(|count| count.min(BUFFERS) as usize));
            assert_eq!(node.receive().len(), taken[0] + taken[1]);
            assert_eq!(std::mem::take(&mut node.polled).times_empty, times_empty);
        }
    });
}

#[test]
fn receiving_for_guests_does_not_allocate() {
    on_each_provider(|node| {
        let ([guest], host) = (node.add_guests(), node.control.qpn());
        // Both rings fill one worker's inbox.
        (0..BUFFERS)
            .for_each(|_| assert!(node.arrive(guest, KEYS, 0) && node.arrive(host, KEYS, 0)));
        let mut count = 0;
        let allocations = allocation_counter::measure(|| {
            let (_, ring) = &mut node.rings[0];
            while ring.poll(|_| 0).is_ok()
                && let Some(batch) = ring.received()
            {
                count += batch.completions().len();
            }
        });
        assert_eq!((count, allocations.count_total), (2 * BUFFERS as usize, 0));
    });
}

#[test]
fn the_srq_shrinks_to_what_the_adapter_and_the_locked_memory_allow() {
    let buffers = |max_srq_wr, srq_memory_limit| {
        let mut node =
            Node::new(AdapterConfig { max_srq_wr, srq_memory_limit, ..Default::default() });
        node.control.add_guest().map(|_| node.srq().unwrap().empty_buffers)
    };
    assert_eq!(buffers(100, usize::MAX).unwrap(), 100);
    assert_eq!(buffers(9999, 600_000).unwrap(), 128);
    assert_eq!(buffers(100, 300_000).unwrap(), 64);
    assert!(matches!(buffers(9999, 100_000), Err(Error::LockedMemory { .. })));
    assert!(buffers(0, usize::MAX).is_err());
}

#[test]
fn a_refused_guest_changes_nothing() {
    let mut node = Node::new(AdapterConfig { guest_qp_limit: 0, ..AdapterConfig::default() });
    assert!(node.control.add_guest().is_err() && node.srq().is_none());
    node.adapter.set_guest_qp_limit(1);
    let [guest] = node.add_guests();
    assert!(node.control.add_guest().is_err() && !node.rings[0].1.is_damaged());
    node.assert_all_receive(&[guest, node.control.qpn()], KEYS);
}

#[test]
fn guests_follow_the_keys_and_deliver_nothing_with_the_old_ones() {
    let other_qkey = Keys { qkey: QKey(8), ..KEYS };
    on_each_provider(|node| {
        let guests: [_; 3] = node.add_guests();
        for [old, new] in
            [[KEYS, OTHER_PARTITION], [OTHER_PARTITION, other_qkey], [other_qkey, KEYS]]
        {
            // One datagram is in an inbox, one in the CQ, and one comes after the change.
            node.arrive(guests[0], old, 1);
            node.poll(0);
            node.arrive(guests[1], old, 2);
            node.control.set_keys(new).unwrap();
            assert!(node.arrive(guests[2], old, 3));
            node.step(Instant::now());
            assert_eq!(node.receive(), []);
            assert!(node.arrive(guests[2], old, 4));
            node.settle();
            assert!(!node.arrive(guests[2], old, 5));
            node.assert_all_receive(&guests, new);
        }
        assert_eq!(node.repairs, 0);
    });
}

#[test]
fn a_failed_qp_keeps_its_number_and_no_datagram_that_had_arrived_is_lost() {
    on_each_provider(|node| {
        let ([one, two], host) = (node.add_guests(), node.control.qpn());
        for failed in [&[one][..], &[host], &[one, two, host]] {
            let mut sent = vec![(one, 0), (two, 1), (host, 2)];
            assert!(sent.iter().all(|&(qpn, number)| node.arrive(qpn, KEYS, number)));
            failed.iter().for_each(|&qpn| node.adapter.fail_qp(qpn));
            node.pass_events();
            if node.control.repair().unwrap() {
                sent.pop();
            }
            node.settle();
            assert_eq!(node.receive(), sent);
            node.assert_all_receive(&[one, two, host], KEYS);
        }
        assert_eq!(node.repairs, 3);
    });
}

#[test]
fn a_receive_error_is_repaired_without_any_event() {
    on_each_provider(|node| {
        let [guest] = node.add_guests();
        // An adapter that flushes a buffer is the one way to a failed receive through the rings.
        node.adapter.hold_last_wqes();
        node.adapter.fail_qp(guest);
        node.adapter.release_last_wqes();
        node.receive();
        assert!(node.rings[0].1.has_failed_guests() && !node.rings[0].1.is_damaged());
        node.control.guests().note_receive_errors();
        assert!(node.step(Instant::now()) && !node.rings[0].1.has_failed_guests());
        let deadline = node.control.guests().deadline().unwrap();
        assert!(node.step(deadline));
        node.assert_all_receive(&[guest], KEYS);

        // The events, when they do come, find nothing to repair.
        node.settle();
        assert_eq!(node.repairs, 1);
    });
}

#[test]
fn a_qp_is_neither_reset_nor_destroyed_before_its_last_completion() {
    on_each_provider(|node| {
        let [removed, failed, spared] = node.add_guests();
        node.adapter.hold_last_wqes();
        node.control.guests().remove(removed);
        node.adapter.fail_qp(failed);
        node.settle();
        let states: Vec<_> = node.srq().unwrap().qps.iter().map(|qp| qp.state).collect();
        assert_eq!(states, [QpState::Error, QpState::Error, QpState::Rtr]);
        node.adapter.release_last_wqes();
        node.settle();
        assert_eq!(node.adapter.live_qps(), 3);
        node.assert_all_receive(&[failed, spared], KEYS);
    });
}

#[test]
fn a_repair_does_not_wait_for_the_removals() {
    let mut node = Node::new(AdapterConfig::default());
    let [failed, removed @ ..] = node.add_guests::<100>();
    removed.into_iter().for_each(|qpn| node.control.guests().remove(qpn));
    node.adapter.fail_qp(failed);
    node.pass_events();
    (0..2).for_each(|_| assert!(node.step(Instant::now())));
    assert_eq!(node.repairs, 1);
}

#[test]
fn churn_under_traffic_loses_no_buffer_and_no_datagram() {
    on_each_provider(|node| {
        let (mut random, now) = (fastrand::Rng::with_seed(4391), Instant::now());
        let ([kept], host) = (node.add_guests(), node.control.qpn());
        let mut guests = Vec::new();
        let mut under_way = BTreeMap::new();
        let mut batches = [Vec::new(), Vec::new()];
        for number in 0..20_000 {
            match random.u8(..20) {
                0 if guests.len() < 20 => guests.extend(node.add_guests::<1>()),
                1 if !guests.is_empty() => {
                    node.control.guests().remove(guests.swap_remove(random.usize(..guests.len())));
                }
                2 => random.choice(&guests).into_iter().for_each(|&qpn| node.adapter.fail_qp(qpn)),
                3 => node.pass_events(),
                4 if random.bool() => node.adapter.hold_last_wqes(),
                4 => node.adapter.release_last_wqes(),
                5..9 => _ = node.step(now),
                9 | 10 => {
                    // A buffer that was lent twice would have changed under its worker.
                    let worker = random.usize(..2);
                    assert_eq!(node.batch(worker), batches[worker]);
                    batches[worker] = node.poll(worker);
                    for (qpn, number) in &batches[worker] {
                        assert_eq!(under_way.remove(number), Some(*qpn));
                    }
                }
                _ => {
                    let bystanders = [kept, host];
                    let qpn = *random.choice([&guests[..], &bystanders].concat().iter()).unwrap();
                    if node.arrive(qpn, KEYS, number) {
                        under_way.insert(number, qpn);
                    } else {
                        assert!(!bystanders.contains(&qpn));
                    }
                }
            }
        }
        node.adapter.release_last_wqes();
        node.settle();
        let rest: Vec<_> = under_way.into_iter().map(|(number, qpn)| (qpn, number)).collect();
        assert_eq!(node.receive(), rest);
        guests.extend([kept, host]);
        assert_eq!(node.adapter.live_qps(), guests.len());
        node.assert_all_receive(&guests, KEYS);
        assert!(node.repairs > 100 && !node.rings[0].1.is_damaged());
    });
}
