//! What one join and one reregister cost, by the number of groups and handles that the port holds.
//! The times include the model SA's.

// The tests use more of the model than this does.
#[allow(dead_code)]
#[path = "../tests/engine/sa.rs"]
mod sa;

use std::time::{Duration, Instant};

use divan::Bencher;
use mcast_core::{Config, Engine, Handle, JoinRequest, Output, PortEvent, QpId};
use sa::{LINK, SM_LID, Sa, link_record};

const GROUPS: [u32; 3] = [10, 1_000, 10_000];

struct Host {
    now: Instant,
    engine: Engine,
    sa: Sa,
}

impl Host {
    fn holding(groups: u32) -> Self {
        let now = Instant::now();
        let engine = Engine::new(now, 1, Config::default());
        let mut host = Self { now, engine, sa: Sa::new(&[link_record(LINK)], 0xc000) };
        host.sa.free_mlids.extend(0xc001..0xffff);
        host.engine.set_port(now, Some(sa::port(sa::gid(1))));
        for index in 0..groups {
            host.listen(index);
        }
        host
    }

    fn listen(&mut self, index: u32) -> Handle {
        let request = JoinRequest::listener(sa::group(index), &link_record(LINK));
        let handle = self.engine.join(self.now, request);
        self.engine.attach(handle, QpId(0));
        self.drain();
        handle
    }

    fn drain(&mut self) {
        while let Some(output) = self.engine.poll_output() {
            match output {
                Output::SendMad { mad, .. } => {
                    self.engine.handle_mad(self.now, SM_LID, &self.sa.answer(&*mad));
                }
                Output::Attach { qp, mgid, mlid } => {
                    self.engine.handle_attach_result(qp, mgid, mlid, Ok(()));
                }
                _ => {}
            }
        }
    }
}

#[divan::bench(args = GROUPS)]
fn join_attach_and_leave(bencher: Bencher, groups: u32) {
    let mut host = Host::holding(groups);
    // Another port's membership spares the model from deleting the group each time.
    let handle = host.listen(groups);
    host.sa.groups.get_mut(&sa::group(groups)).expect("it was joined").sustainers += 1;
    host.engine.release(host.now, handle);
    host.drain();
    bencher.bench_local(|| {
        let handle = host.listen(groups);
        host.engine.release(host.now, handle);
        host.drain();
    });
}

#[divan::bench(args = GROUPS, sample_count = 10)]
fn reregister_and_rejoin_all(bencher: Bencher, groups: u32) {
    let mut host = Host::holding(groups);
    bencher.bench_local(|| {
        host.engine.handle_event(host.now, PortEvent::Reregister);
        host.now += Duration::from_secs(1);
        host.engine.handle_timeout(host.now);
        host.drain();
    });
}

/// The group's other handles should make no difference.
#[divan::bench(args = [1, 250, 250_000])]
fn join_and_release_beside_other_handles(bencher: Bencher, handles: u32) {
    let mut host = Host::holding(0);
    for _ in 0..handles {
        host.listen(0);
    }
    bencher.bench_local(|| {
        let handle = host.listen(0);
        host.engine.release(host.now, handle);
        host.drain();
    });
}

#[divan::bench(sample_count = 3)]
fn release_1024_groups_of_250_clients(bencher: Bencher) {
    let joined = || {
        let mut host = Host::holding(0);
        let groups = (0..250).flat_map(|_| 0..1024);
        (groups.map(|index| host.listen(index)).collect::<Vec<_>>(), host)
    };
    bencher.with_inputs(joined).bench_local_values(|(handles, mut host)| {
        handles.into_iter().for_each(|handle| host.engine.release(host.now, handle));
        host.drain();
    });
}

fn main() {
    divan::main();
}
