//! The groups that the host's sockets listen and send to.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use fabric_soft::{Direction, SaMode, Subnet, SubnetConfig};
use ipoibd::report::Why;
use wire::Mgid;
use wire::sa::JoinState;

use crate::support::*;

#[track_caller]
fn await_left(host: &Host, mgid: Mgid) {
    wait_for("the leave", || host.membership(mgid).is_empty() && !host.is_attached(mgid));
}

#[track_caller]
fn await_reason(host: &Host, mgid: Mgid, words: &str) {
    let reason = || host.group(mgid).and_then(|group| group.reason).unwrap_or_default();
    assert!(eventually(|| reason().contains(words)), "the reason is `{}`", reason());
}

#[test]
fn a_socket_joins_and_leaves_its_group() {
    let [a, b] = hosts(&Subnet::default());
    // The MGIDs are by RFC 4391, 4.
    for (group, expected) in
        [("239.1.2.3", "ff12:401b:ffff::f01:203"), ("ff05::1:3", "ff12:601b:ffff::1:3")]
    {
        let (listener, mgid) = (Listener::join(&b, ip(group)), expected.parse().unwrap());
        listener.await_from(&a);
        assert_eq!(b.membership(mgid), JoinState::FULL);
        assert_eq!(b.group(mgid).unwrap().holders[0].why, Why::Host { groups: vec![ip(group)] });
        drop(listener);
        await_left(&b, mgid);
    }
}

#[test]
fn a_source_specific_listener_hears_only_its_source() {
    let [a, b, c] = hosts(&Subnet::default());
    let listener = Listener::bind(&c, ip("232.1.1.1"));
    listener.join_source(Ipv4Addr::new(10, 77, 0, 1), Ipv4Addr::new(10, 77, 0, 3));
    let witness = Listener::join(&c, ip("232.1.1.1"));
    witness.await_from(&b);
    listener.sender(&b).send(b"unwanted").unwrap();
    witness.await_from(&b);
    assert_eq!(listener.drain(), 0);
    drop(witness);
    listener.await_from(&a);
    drop(listener);
    await_left(&c, mgid(ip("232.1.1.1")));
}

/// Leaves one of two groups that have something in common, and hears the other still.
fn leave_one_of(subnet: &Subnet, groups: [&str; 2], check: impl Fn(Mgid, Mgid)) {
    let [a, b] = hosts(subnet);
    let [leaves, stays] = groups.map(ip);
    let listeners = [leaves, stays].map(|group| Listener::join(&b, group));
    listeners.iter().for_each(|listener| listener.await_from(&a));
    check(mgid(leaves), mgid(stays));
    let [leaver, stayer] = listeners;
    drop(leaver);
    let is_for_leaver = |why: &Why| matches!(why, Why::Host { groups } if groups.contains(&leaves));
    let holders = || b.group(mgid(leaves)).map(|group| group.holders).unwrap_or_default();
    wait_for("the leave", || !holders().iter().any(|holder| is_for_leaver(&holder.why)));
    b.await_agreement();
    assert_eq!(b.is_attached(mgid(leaves)), mgid(leaves) == mgid(stays));
    stayer.await_from(&a);
}

#[test]
fn groups_that_share_a_mac_are_apart() {
    leave_one_of(&Subnet::default(), ["239.1.1.1", "238.129.1.1"], |x, y| assert_ne!(x, y));
}

#[test]
fn groups_that_share_an_mgid_are_counted() {
    leave_one_of(&Subnet::default(), ["ff05::42", "ff08::42"], |x, y| assert_eq!(x, y));
}

#[test]
fn groups_that_share_an_mlid_are_apart() {
    let config = SubnetConfig { consolidate_solicited_node: true, ..SubnetConfig::default() };
    let subnet = Subnet::new(config);
    let [a, b] = hosts(&subnet);
    let [leaves, stays] = ["ff02::1:ff00:99", "ff02::1:ff00:2"].map(|group| mgid(ip(group)));
    b.ip("address add fd77::99/64 dev ipoib0");
    await_reachable((&a, a.ipv6), (&b, ip("fd77::99")));
    assert_eq!(subnet.group(leaves).unwrap().mlid, subnet.group(stays).unwrap().mlid);
    b.ip("address delete fd77::99/64 dev ipoib0");
    await_left(&b, leaves);
    a.ip("neighbour flush dev ipoib0");
    a.ping("fd77::2");
}

#[test]
fn a_duplicate_address_is_found_and_a_unique_one_passes() {
    let [_holder, b] = hosts(&Subnet::default());
    b.sysctl("ipv6/conf/ipoib0/accept_dad", "1");
    b.ip("address add fd77::1/64 dev ipoib0");
    b.ip("address add fd77::42/64 dev ipoib0");
    wait_for("the duplicate", || b.ip("address show dadfailed").contains("fd77::1/"));
    wait_for("the unique address", || b.ip("address show -tentative").contains("fd77::42/"));
}

#[test]
fn a_sender_joins_only_to_send_and_a_later_listener_hears() {
    for (offered, state) in [(true, JoinState::SEND_ONLY_FULL), (false, JoinState::FULL)] {
        let config = SubnetConfig { send_only_full: offered, ..SubnetConfig::default() };
        let ([a, b], group) = (hosts(&Subnet::new(config)), ip("239.2.2.2"));
        Listener::bind(&b, group).sender(&a).send(b"to nobody").unwrap();
        wait_for("the join", || !a.membership(mgid(group)).is_empty());

        Listener::join(&b, group).await_from(&a);
        assert_eq!(a.membership(mgid(group)), state);
        assert_eq!(a.group(mgid(group)).unwrap().holders[0].why, Why::Sender);
        assert!(!a.is_attached(mgid(group)));
    }
}

#[test]
fn a_sender_that_listens_for_a_while_goes_on_sending() {
    let ([a, b], group) = (hosts(&Subnet::default()), ip("239.2.2.3"));
    let far = Listener::join(&b, group);
    far.await_from(&a);
    Listener::join(&a, group).await_from(&b);
    wait_for("the detachment", || !a.is_attached(mgid(group)));
    far.await_from(&a);
    a.await_agreement();
    assert_eq!(a.membership(mgid(group)), JoinState::SEND_ONLY_FULL);
}

#[test]
fn a_bounded_number_of_packets_wait_for_a_senders_join() {
    let ([a, b], group) = (hosts(&Subnet::default()), ip("239.3.3.3"));
    let listener = Listener::join(&b, group);
    b.await_up();
    a.subnet.set_sa_mode(SaMode::Busy);
    let sender = listener.sender(&a);
    let mut sent = 0;
    wait_for("the queue to overflow", || {
        (0..100).for_each(|_| sent += sender.send(b"?").unwrap() as u64);
        a.count("tx_backlog_full") > 0
    });
    a.subnet.set_sa_mode(SaMode::Answer);
    let mut heard = 0;
    wait_for("each packet to be heard or counted", || {
        heard += listener.drain();
        heard as u64 + b.udp_overflows() + a.count("tx_backlog_full") == sent
    });
    assert!(heard > 0);
}

#[test]
fn a_refused_group_costs_few_requests_and_one_log_line() {
    let ([a], group) = (hosts(&Subnet::default()), ip("239.4.4.4"));
    wait_for("the join for MLD reports", || !a.membership(mgid(ip("ff02::16"))).is_empty());
    a.subnet.set_mlid_limit(0);
    let sender = Listener::bind(&a, group).sender(&a);
    let (before, start) = (a.adapter.sa_requests(), Instant::now());
    for _ in 0..1000 {
        sender.send(b"?").unwrap();
        std::thread::sleep(Duration::from_millis(1));
    }
    wait_for("the drops", || a.count("tx_no_group") + a.count("tx_backlog_full") >= 1000);
    let requests = a.adapter.sa_requests() - before;
    assert!(requests <= 10 * (start.elapsed().as_secs() + 1), "{requests} requests");
    assert_eq!(a.log().matches(&mgid(group).to_string()).count(), 1);
}

#[test]
fn a_join_whose_reply_is_lost_is_still_left() {
    let ([a], group) = (hosts(&Subnet::default()), ip("239.5.5.5"));
    a.adapter.drop_sa(Direction::Rx, fabric_soft::ALL);
    let listener = Listener::join(&a, group);
    wait_for("the SA to list us", || a.membership(mgid(group)) == JoinState::FULL);
    drop(listener);
    a.adapter.drop_sa(Direction::Rx, 0);
    await_left(&a, mgid(group));
}

#[test]
fn one_interface_holds_a_thousand_groups() {
    /// The default of `net.ipv4.igmp_max_memberships`.
    const PER_SOCKET: usize = 20;
    let [a, b] = hosts(&Subnet::default());
    let before = b.adapter.attachments().len();
    let groups: Vec<_> = (0..1000).map(|n| Ipv4Addr::from_bits(0xef06_0000 + n)).collect();
    let join = |groups: &[Ipv4Addr]| {
        let (socket, own) = (b.udp(ip("0.0.0.0")), Ipv4Addr::new(10, 77, 0, 2));
        groups.iter().for_each(|group| socket.join_multicast_v4(group, &own).unwrap());
        socket
    };
    let sockets: Vec<UdpSocket> = groups.chunks(PER_SOCKET).map(join).collect();
    wait_for("the joins", || b.adapter.attachments().len() == before + 1000);

    b.subnet.start_sm();
    wait_for("the rejoins", || b.adapter.memberships().len() >= before + 1000);
    b.await_agreement();
    assert_eq!(b.adapter.attachments().len(), before + 1000);
    let sender = a.udp(a.ipv4);
    for (socket, groups) in sockets.iter().zip(groups.chunks(PER_SOCKET)) {
        let port = socket.local_addr().unwrap().port();
        let send = |&group| assert_eq!(sender.send_to(b"?", (IpAddr::V4(group), port)).unwrap(), 1);
        groups.iter().for_each(send);
        let mut heard = 0;
        wait_for("a datagram to each group", || {
            heard += std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count();
            heard == PER_SOCKET
        });
    }
    drop(sockets);
    wait_for("the leaves", || b.adapter.attachments().len() == before);
    b.await_agreement();
}

/// With `limit` in force a new group says why it fails, and old ones work. It works once lifted.
fn exhaust(limit: impl Fn(&Host, usize), words: &str) {
    let [a, b] = hosts(&Subnet::default());
    await_traffic(&a, &b);
    let old = Listener::join(&b, ip("239.7.7.1"));
    old.await_from(&a);
    limit(&b, 0);
    let new = Listener::join(&b, ip("239.7.7.2"));
    await_reason(&b, mgid(ip("239.7.7.2")), words);
    old.await_from(&a);
    await_traffic(&a, &b);
    limit(&b, usize::MAX);
    new.await_from(&a);
}

#[test]
fn the_rest_works_when_mlids_run_out() {
    exhaust(|host, limit| host.subnet.set_mlid_limit(limit), "out of multicast LIDs");
}

#[test]
fn the_rest_works_when_attachments_run_out() {
    exhaust(|host, limit| host.adapter.set_attachment_limit(limit), "attachments");
}

#[test]
fn on_a_shared_port_groups_are_detached_and_never_left() {
    let [mut a] = hosts_with(&Subnet::default(), |host| host.settings().shared = true);
    let listener = Listener::join(&a, ip("239.8.8.8"));
    a.await_up();
    wait_for("the attachment", || a.is_attached(mgid(ip("239.8.8.8"))));
    let held = a.adapter.memberships();
    drop(listener);
    wait_for("the detachment", || !a.is_attached(mgid(ip("239.8.8.8"))));
    a.stop();
    // The host's own reports may have added groups that it sends to.
    assert!(held.iter().all(|(&mgid, &state)| a.membership(mgid).contains(state)));
}
