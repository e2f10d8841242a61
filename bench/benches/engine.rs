//! The join engine, against the software fabric's SA, whose time is included.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::time::Instant;

use divan::Bencher;
use fabric::{Fabric, SaAddress, SaChannel};
use fabric_soft::{AdapterConfig, Subnet};
use mcast_core::{Config, Engine, Event, Handle, JoinRequest, Output, Port, PortEvent};
use wire::ipoib::Partition;
use wire::{Mgid, PKey};

const GROUPS: [u32; 2] = [1, 1000];

fn main() {
    divan::main();
}

/// A port that has joined the broadcast group and some others.
struct Member {
    engine: Engine,
    now: Instant,
    sa: (Box<dyn SaChannel>, SaAddress),
    joined_events: u32,
    _subnet: Subnet,
}

fn mgid(number: u32) -> Mgid {
    let group = Ipv4Addr::from_bits(0xef00_0000 + number);
    Partition::new(PKey::DEFAULT).group(group.into())
}

impl Member {
    fn of(groups: u32) -> Self {
        let subnet = Subnet::default();
        let port = subnet.add_adapter(AdapterConfig::default()).host().open("soft0", 1).unwrap();
        let (info, now) = (port.info().unwrap(), Instant::now());
        let sa = (port.open_sa().unwrap(), info.sa_address().unwrap());
        let mut engine = Engine::new(now, 1, Config::default());
        let (gid, sm_lid, active_mtu) = (info.gid, info.sm_lid, info.active_mtu);
        engine.set_port(now, Some(Port { gid, sm_lid, active_mtu, pkeys: info.pkeys }));
        engine.join(now, JoinRequest::broadcast(Partition::new(PKey::DEFAULT)));
        let mut member = Self { engine, now, sa, joined_events: 0, _subnet: subnet };
        member.run_until_idle(1);
        for number in 0..groups {
            member.join(number);
        }
        member
    }

    fn join(&mut self, number: u32) -> Handle {
        let link = self.engine.default_record(PKey::DEFAULT).unwrap();
        let handle = self.engine.join(self.now, JoinRequest::listener(mgid(number), &link));
        self.run_until_idle(1);
        handle
    }

    fn join_and_release(&mut self, number: u32) {
        let handle = self.join(number);
        self.engine.release(self.now, handle);
        self.run_until_idle(0);
    }

    /// Carries MADs and skips waits until the engine is idle, and checks how many joins ended.
    fn run_until_idle(&mut self, joins: u32) {
        self.joined_events = 0;
        loop {
            while let Some(output) = self.engine.poll_output() {
                self.act(output);
            }
            if let Some(reply) = self.sa.0.receive().unwrap() {
                self.engine.handle_mad(self.now, reply.from, &reply.message);
            } else if self.engine.is_idle() {
                return assert_eq!(self.joined_events, joins);
            } else {
                self.now = self.engine.poll_timeout().unwrap();
                self.engine.handle_timeout(self.now);
            }
        }
    }

    fn act(&mut self, output: Output) {
        match output {
            Output::SendMad { mad, timeout } => self.sa.0.send(&self.sa.1, &mad, timeout).unwrap(),
            Output::Event { event: Event::Joined(_), .. } => self.joined_events += 1,
            _ => {}
        }
    }
}

#[divan::bench(args = GROUPS)]
fn look_up_among(bencher: Bencher, groups: u32) {
    let (member, mgid) = (Member::of(groups), mgid(groups / 2));
    bencher.bench_local(|| member.engine.lookup(black_box(mgid)).unwrap());
}

/// A second user of a group, which needs no request.
#[divan::bench(args = GROUPS)]
fn share_and_release_among(bencher: Bencher, groups: u32) {
    let mut member = Member::of(groups);
    bencher.bench_local(|| member.join_and_release(0));
}

#[divan::bench(args = GROUPS)]
fn join_and_leave_among(bencher: Bencher, groups: u32) {
    let mut member = Member::of(groups);
    bencher.bench_local(|| member.join_and_release(groups));
}

#[divan::bench(args = GROUPS, sample_count = 20)]
fn reregister(bencher: Bencher, groups: u32) {
    let mut member = Member::of(groups);
    bencher.bench_local(|| {
        member.engine.handle_event(member.now, PortEvent::Reregister);
        member.run_until_idle(groups + 1);
    });
}
