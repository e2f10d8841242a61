//! Queue sizes, signalling and notification.

use fabric::Error;
use fabric::raw::CompletionStatus::Success;
use fabric::raw::{PostError, PostResult, SendRequest};

use super::pair;
use crate::Side::{A, B};
use crate::rig::{counted, wait_for};
use crate::{Endpoint, Fault, Rig, is_ready};

const DEPTH: usize = Endpoint::DEPTH as usize;

#[track_caller]
fn assert_full_after(count: usize, outcome: PostResult) {
    let PostError { posted, cause } = outcome.unwrap_err();
    assert_eq!(posted, count);
    assert!(matches!(cause, Error::QueueFull), "{cause}");
}

pub fn queues_have_exactly_their_size(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let request = a.request(b.address(), b"one of many");
    let mut overfill = || assert_full_after(DEPTH, b.post_buffers(Endpoint::DEPTH + 1, 99));
    if rig.maps_queues() {
        overfill()
    } else {
        counted(rig, B, "rq_full", overfill)
    }
    counted(rig, A, "sq_full", || assert_full_after(DEPTH, a.post(&[request; DEPTH + 1])));

    // Only polling frees an entry, but for one of a mapped receive queue.
    if rig.maps_queues() {
        b.completion();
        assert_full_after(DEPTH, b.post_buffers(Endpoint::DEPTH + 1, 99));
    } else {
        assert_full_after(0, b.post_buffers(1, 99));
        b.completion();
        assert_full_after(1, b.post_buffers(2, 99));
    }
    assert_full_after(0, a.post(&[request]));
    a.completion();
    assert_full_after(1, a.post(&[request; 2]));
    assert_eq!(a.statuses(), [Success; DEPTH]);
    assert_eq!(b.statuses(), [Success; DEPTH]);
}

pub fn later_completion_frees_unsignalled_sends(rig: &dyn Rig) {
    let (mut a, b) = pair(rig);
    let request = a.request(b.address(), b"quiet");
    let chain: [_; DEPTH] =
        std::array::from_fn(|id| SendRequest { id: id as u64, signalled: id == 4, ..request });
    a.post(&chain).unwrap();
    assert_full_after(0, a.post(&[request]));
    assert_eq!(a.completion().id, 4);
    assert!(a.poll().is_none());
    assert_full_after(5, a.post(&chain));
}

pub fn arming_is_for_one_later_completion(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let to = b.address();
    let mut arrive = || counted(rig, B, "rx_packets", || a.send(to, b"news"));
    b.listen(4);
    b.receives.acknowledge().expect("there need be nothing to acknowledge");
    arrive();
    b.receives.arm().unwrap();
    assert!(!is_ready(b.receives.notification_fd()), "for a completion that was there already");

    arrive();
    wait_for("a notification", || is_ready(b.receives.notification_fd()).then_some(()));
    assert_eq!(b.statuses(), [Success; 2]);
    assert!(is_ready(b.receives.notification_fd()), "polling does not acknowledge");
    b.receives.acknowledge().unwrap();
    arrive();
    assert_eq!(b.statuses(), [Success]);
    assert!(!is_ready(b.receives.notification_fd()), "without arming again");

    b.receives.arm().unwrap();
    b.send(a.address(), b"a send notifies too");
    wait_for("a notification", || is_ready(b.receives.notification_fd()).then_some(()));
}

pub fn held_sends_wait_and_keep_their_order(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let chain = [b"1", b"2", b"3"].map(|payload| a.request(b.address(), payload));
    b.listen(3);
    rig.apply(Fault::HoldSends(A));
    let posted = a.post(&chain);
    let early = (a.poll(), b.poll());
    rig.apply(Fault::ReleaseSends(A));

    posted.unwrap();
    assert!(matches!(early, (None, None)));
    assert_eq!([b.payload(), b.payload(), b.payload()], [b"1", b"2", b"3"]);
    assert_eq!(a.statuses(), [Success; 3]);
}
