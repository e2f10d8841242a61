//! Multicast groups, by whichever route this kernel offers.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipoib_netlink::{Netlink, Observer};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::support::*;

/// A socket may hold only 20 IPv4 groups.
const GROUPS_PER_SOCKET: usize = 20;

fn join(index: u32, groups: &[IpAddr]) -> Socket {
    let socket = Socket::new(Domain::IPV6, Type::DGRAM, None).unwrap();
    let interface = InterfaceIndexOrAddress::Index(index);
    for group in groups {
        match group {
            IpAddr::V4(group) => socket.join_multicast_v4_n(group, &interface).unwrap(),
            IpAddr::V6(group) => socket.join_multicast_v6(group, index).unwrap(),
        }
    }
    socket
}

fn group(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn match_ip_maddress_less_the_interface_local() {
    isolated(|netlink| {
        ipv6_sysctl("default/addr_gen_mode", "1");
        let (near, far) = (cable(), index_of("far"));
        let ours = ["239.129.2.3", "224.0.0.251", "ff05::1:3", "ff31::7"].map(group);
        let _held = (join(near, &ours), join(far, &[group("239.9.9.9")]));

        let shown = ip_json("maddress show dev near")[0]["maddr"].take();
        let addresses =
            shown.as_array().unwrap().iter().filter_map(|entry| entry["address"].as_str());
        let mut expected: BTreeSet<_> = addresses.map(group).collect();
        assert!(expected.remove(&group("ff01::1")) && expected.remove(&group("ff31::7")));
        assert_eq!(groups(&netlink, &[near]), expected);
        expected.insert(group("239.9.9.9"));
        assert_eq!(groups(&netlink, &[near, far]), expected);
    });
}

#[test]
fn a_thousand_of_each_family_come_and_go() {
    isolated(|netlink| {
        ipv6_sysctl("default/addr_gen_mode", "1");
        let near = cable();
        let before = groups(&netlink, &[near]);
        let ipv4 = (0..1000).map(|i| IpAddr::from(Ipv4Addr::from_bits(0xef01_0000 + i)));
        let ipv6 = (0..1000).map(|i| Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 1, i).into());
        let all: Vec<_> = ipv4.chain(ipv6).collect();
        let held: Vec<_> = all.chunks(GROUPS_PER_SOCKET).map(|some| join(near, some)).collect();
        assert_eq!(groups(&netlink, &[near]), &before | &all.into_iter().collect());
        drop(held);
        assert_eq!(groups(&netlink, &[near]), before);
    });
}

#[test]
fn events_come_exactly_when_promised() {
    isolated(|netlink| {
        ip("link set lo up");
        let loopback = index_of("lo");
        let mut observer = Observer::open(&netlink).unwrap();
        for text in ["239.1.2.3", "ff05::5"] {
            let held = join(loopback, &[group(text)]);
            let mut expect = |is_join| {
                let expected =
                    observer.has_group_events().then(|| (loopback, group(text), is_join));
                assert_eq!(observer.read(&netlink).unwrap().memberships, expected.as_slice());
            };
            expect(true);
            drop(held);
            expect(false);
        }
    });
}

#[test]
fn connection_stays_with_the_namespace_that_opened_it() {
    isolated(|here| {
        let elsewhere = Elsewhere::new();
        let theirs = group("239.7.7.7");
        let (there, index, _held) = elsewhere.on_thread(|| {
            let index = cable();
            (Netlink::open().unwrap(), index, join(index, &[theirs]))
        });
        assert!(groups(&there, &[index]).contains(&theirs));
        assert!(there.link_by_name("near").unwrap().is_some());
        elsewhere.on_thread(|| {
            assert!(!groups(&here, &[index]).contains(&theirs));
            assert!(here.link_by_name("near").unwrap().is_none());
        });
    });
}
