//! A stack that has the host's MAC, and that we cannot see into, gets its groups as a guest does.

use std::net::IpAddr;
use std::time::Duration;

use translate::ethernet;
use translate::membership::{self, Timing};
use wire::Mac;

use super::rig::*;
use crate::Report;

const GROUP: [u8; 4] = [239, 1, 2, 3];

/// Each group that has been joined or left, and which of the two.
fn take_changes(rig: &mut Rig) -> Vec<(IpAddr, bool)> {
    let change = |report| match report {
        Report::GuestJoined(group) => Some((group, true)),
        Report::GuestLeft(group) => Some((group, false)),
        _ => None,
    };
    rig.reports.drain(..).filter_map(change).collect()
}

#[test]
fn a_report_counts_unless_it_is_from_an_address_of_the_hosts() {
    let mut rig = Rig::new();
    for (source, is_report, change) in
        [(HOST_IP, true, None), (GUEST_IP, true, Some(true)), (GUEST_IP, false, Some(false))]
    {
        let packet = igmp(source, GROUP, is_report);
        rig.host_sends([HOST_MAC, Mac::of_group(GROUP.into())], ethernet::IPV4, &packet);
        rig.advance(2000);
        assert_eq!(take_changes(&mut rig), Vec::from_iter(change.map(|on| (GROUP.into(), on))));
    }
}

#[test]
fn a_guest_that_joins_every_group_leaves_room_for_the_others() {
    let mut rig = Rig::new();
    let mut join = |number: u8, groups: u16| {
        let ip = [10, 0, 0, number];
        rig.add_guest(guest(number.into()), ip);
        for group in (0..groups).map(u16::to_be_bytes).map(|[high, low]| [239, number, high, low]) {
            let macs = [guest(number.into()), Mac::of_group(group.into())];
            rig.host_sends(macs, ethernet::IPV4, &igmp(ip, group, true));
        }
        take_changes(&mut rig).len()
    };
    assert_eq!([join(7, 5000), join(8, 100)], [4096, 32]);
}

#[test]
fn the_time_for_answering_a_query_grows_with_the_number_of_answers() {
    for (groups, tenths) in [(1_u16, 1), (1500, 3)] {
        let mut rig = Rig::new();
        for group in (0..groups).map(u16::to_be_bytes).map(|[high, low]| [239, 1, high, low]) {
            let macs = [GUEST_MAC, Mac::of_group(group.into())];
            rig.host_sends(macs, ethernet::IPV4, &igmp_v3(GUEST_IP, group));
        }
        rig.to_host.clear();
        rig.advance(55_000);
        let (_, query) =
            rig.to_host.iter().find(|(to, _)| to.ether_type == ethernet::IPV4).unwrap();
        // The type and the Max Resp Code follow a header with a router alert (RFC 3376, 4).
        assert_eq!(query[24..26], [0x11, tenths]);
    }
}

#[test]
fn an_answer_to_our_query_reaches_the_fabric_only_if_a_router_has_asked_too() {
    let timing =
        Timing { max_response: Duration::from_secs(10), interval: Duration::from_secs(125) };
    let mut query = Vec::new();
    membership::igmp_query(None, timing, &mut query);
    for router_asks in [false, true] {
        let mut rig = Rig::new();
        let leaves = |rig: &mut Rig, is_report| {
            let macs = [GUEST_MAC, Mac::of_group(GROUP.into())];
            rig.host_sends(macs, ethernet::IPV4, &igmp(GUEST_IP, GROUP, is_report));
            rig.to_fabric.pop().is_some()
        };
        assert!(leaves(&mut rig, true));
        if router_asks {
            rig.peer_sends(PEER, true, ethernet::IPV4, &query).unwrap();
        }
        for _ in 0..3 {
            rig.advance(55_000);
            assert_eq!(leaves(&mut rig, true), router_asks);
        }
        assert_eq!(take_changes(&mut rig), [(GROUP.into(), true)]);
        assert!(leaves(&mut rig, false));
    }
}

#[test]
fn an_address_from_which_its_owner_answers_queries_is_not_asked_for() {
    for (reporter, is_asked) in [(GUEST_MAC, false), (guest(8), true)] {
        let mut rig = Rig::new();
        rig.add_guest(GUEST_MAC, GUEST_IP);
        for _ in 0..6 {
            rig.advance(55_000);
            let macs = [reporter, Mac::of_group(GROUP.into())];
            rig.host_sends(macs, ethernet::IPV4, &igmp(GUEST_IP, GROUP, true));
        }
        let mut asked = rig.to_host.iter().filter_map(|(_, packet)| asked_for::<Mac>(packet));
        assert_eq!(asked.any(|ip| ip == IpAddr::from(GUEST_IP)), is_asked);
    }
}

#[test]
fn a_probe_joins_its_group_for_good_only_if_the_address_is_not_the_hosts() {
    let (ip, group) = ("fd00::7".parse().unwrap(), "ff02::1:ff00:7".parse().unwrap());
    for is_the_hosts in [false, true] {
        let mut rig = Rig::new();
        rig.take_ipv6(HOST_MAC, ip);
        assert_eq!(take_changes(&mut rig), [(group, true)]);
        if is_the_hosts {
            rig.set_addresses(&[ip.into()]);
        }
        rig.advance(70_000);
        assert_eq!(take_changes(&mut rig), Vec::from_iter(is_the_hosts.then_some((group, false))));
        assert_eq!(rig.take_announcements(), [(ip.into(), OWN); 3]);
        assert_eq!(rig.forwarder.next_deadline().is_none(), is_the_hosts);
    }
}
