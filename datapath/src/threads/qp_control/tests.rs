//! Who waits for whom. The tests take the thread's steps themselves, so no order is left to chance.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use fabric::{Fabric, Port, QueuePair};
use fabric_soft::{Adapter, AdapterConfig, Subnet};
use wire::{Lid, Mac, Mgid, Qpn};

use super::{ControlThread, Job, JobResult};
use crate::PacketOptions;

const TIMEOUT: Duration = Duration::from_secs(20);

struct Rig {
    thread: ControlThread,
    results: Receiver<JobResult>,
    adapter: Adapter,
    port: Box<dyn Port>,
}

impl Rig {
    fn new() -> Self {
        let adapter = Subnet::default().add_adapter(AdapterConfig::default());
        let port = adapter.host().open("soft0", 1).unwrap();
        let (result, results) = mpsc::channel();
        let thread = ControlThread::new(mpsc::channel().1, Default::default(), move |_, done| {
            drop(result.send(done))
        });
        let mut rig = Self { thread, results, adapter, port };
        rig.replace_queue_pair();
        rig
    }

    fn replace_queue_pair(&mut self) {
        let QueuePair { control, .. } =
            PacketOptions::default().create_queue_pair(&*self.port).unwrap();
        let (replacement, epoch) = (Some(Box::new(control)), self.thread.epoch + 1);
        self.thread.execute(Job::Replace { replacement, epoch, rings: 0, failure_report: None });
    }

    /// Takes one step, and passes on the events that it has raised.
    fn step(&mut self) -> bool {
        let has_stepped = self.thread.take_next_step();
        while let Some(event) = self.port.next_event() {
            self.thread.execute(Job::NoteEvent(event));
        }
        has_stepped
    }

    /// Returns the guest's QPN, and how many steps it waited for.
    fn add_guest(&mut self) -> (Qpn, usize) {
        self.thread.execute(Job::AddGuest(Mac::default()));
        let mut steps = 0;
        loop {
            assert!(self.step());
            if let Ok(JobResult::GuestAdded(_, qpn)) = self.results.try_recv() {
                return (qpn.unwrap(), steps);
            }
            steps += 1;
        }
    }

    fn add_guests(&mut self, count: usize) -> Vec<Qpn> {
        (0..count).map(|_| self.add_guest().0).collect()
    }
}

#[test]
fn sixteen_guests_take_turns_with_one_attachment() {
    let mut rig = Rig::new();
    let attach = |number| {
        Job::Attach(Mgid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, number]), Lid(0xc000))
    };
    rig.thread.attachments.extend((0..250).map(attach));
    (0..250).for_each(|_| rig.thread.execute(Job::AddGuest(Mac::default())));
    while rig.adapter.live_qps() < 1 + 250 {
        assert!(rig.step());
    }
    assert_eq!(rig.adapter.attachments().len(), 250 / 16);
}

#[test]
fn thousands_of_removals_hold_up_no_new_guest() {
    let mut rig = Rig::new();
    rig.add_guests(2000).into_iter().for_each(|qpn| rig.thread.execute(Job::RemoveGuest(qpn)));
    assert!((0..100).all(|_| rig.add_guest().1 <= 2));
    while rig.step() {}
    assert_eq!(rig.adapter.live_qps(), 1 + 100);
}

#[test]
fn removals_keep_up_with_a_spray_of_guests() {
    let mut rig = Rig::new();
    for _ in 0..500 {
        let (qpn, _) = rig.add_guest();
        rig.thread.execute(Job::RemoveGuest(qpn));
        assert!(rig.adapter.live_qps() <= 4);
    }
}

#[test]
fn a_new_queue_pair_waits_for_none_of_the_old_guests() {
    let mut rig = Rig::new();
    rig.add_guests(1000);
    rig.replace_queue_pair();
    assert_eq!((rig.adapter.qps().len(), rig.adapter.live_qps()), (1, 1 + 1000));
    assert!(rig.add_guest().1 <= 1);
    let mut left = rig.adapter.live_qps();
    while rig.step() {
        left -= 1;
        assert_eq!(rig.adapter.live_qps(), left);
    }
    assert_eq!(left, 2);
}

#[test]
fn a_job_goes_ahead_of_the_guests_and_a_stop_destroys_them_all() {
    let mut rig = Rig::new();
    rig.add_guests(250);
    rig.replace_queue_pair();
    // Together they would take longer than the test waits.
    rig.adapter.set_guest_delay(Duration::from_millis(200));
    let (jobs, queue) = mpsc::channel();
    let thread = thread::spawn(move || rig.thread.run(&queue));
    jobs.send(Job::NoteEvent(fabric::Event::QpFatal(rig.adapter.qps()[0].qpn))).unwrap();
    assert!(matches!(rig.results.recv_timeout(TIMEOUT), Ok(JobResult::ErrorNoted)));
    rig.adapter.set_guest_delay(Duration::ZERO);
    drop(jobs);
    thread.join().unwrap();
    assert_eq!(rig.adapter.live_qps(), 0);
}

#[test]
fn a_qp_is_repaired_although_its_last_event_never_comes() {
    let mut rig = Rig::new();
    let (qpn, _) = rig.add_guest();
    rig.adapter.fail_qp(qpn);
    let (jobs, queue) = mpsc::channel();
    jobs.send(Job::NoteEvent(fabric::Event::QpFatal(qpn))).unwrap();
    thread::spawn(move || rig.thread.run(&queue));
    assert!(matches!(rig.results.recv_timeout(TIMEOUT), Ok(JobResult::GuestRepaired)));
}
