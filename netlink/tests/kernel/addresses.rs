//! Addresses and neighbours.

use std::net::{Ipv6Addr, SocketAddrV6};

use ipoib_netlink::{Address, Netlink, Observer};
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};
use wire::Mac;

use crate::support::*;

/// What `ip` shows for an address of `near`; null if it has none such.
fn shown(address: &str) -> Value {
    let all = ip_json("address show dev near")[0]["addr_info"].take();
    let found = all.as_array().unwrap().iter().find(|entry| entry["local"] == address);
    found.cloned().unwrap_or_default()
}

fn find(netlink: &Netlink, index: u32, text: &str) -> Option<Address> {
    netlink.addresses(index).unwrap().into_iter().find(|address| address.cidr == cidr(text))
}

#[test]
fn added_with_scope_and_broadcast_then_deleted() {
    isolated(|netlink| {
        let near = cable();
        for (text, scope, broadcast) in [
            ("10.1.2.3/20", "global", Some("10.1.15.255")),
            ("10.9.0.0/31", "global", None),
            ("169.254.7.7/16", "link", Some("169.254.255.255")),
            ("fd00::1/64", "global", None),
            ("fe80::214:5a1:b2c3:11/64", "link", None),
        ] {
            let cidr = cidr(text);
            netlink.add_address(near, cidr).unwrap();
            let entry = shown(&cidr.address.to_string());
            assert_eq!(entry["prefixlen"], cidr.prefix_len);
            assert_eq!(entry["scope"], scope);
            assert_eq!(entry["broadcast"].as_str(), broadcast);
            let listed = find(&netlink, near, text).unwrap();
            assert!(listed.permanent);

            netlink.delete_address(near, cidr).unwrap();
            netlink.delete_address(near, cidr).unwrap();
            assert!(shown(&cidr.address.to_string()).is_null());
        }
    });
}

#[test]
fn adding_again_is_silent() {
    isolated(|netlink| {
        ip("link add near type veth peer name far");
        let add = |text| netlink.add_address(index_of("near"), cidr(text)).unwrap();
        let both = ["10.0.0.1/24", "fd00::1/64"];
        both.into_iter().for_each(add);
        let mut observer = Observer::open(&netlink).unwrap();
        both.into_iter().for_each(add);
        assert!(!observer.read(&netlink).unwrap().touches(index_of("near")));
    });
}

#[test]
fn adding_corrects_a_prefix_or_a_lifetime() {
    isolated(|netlink| {
        let near = cable();
        ip("address add fd00::1/48 dev near");
        ip("address add 10.0.0.1/24 dev near valid_lft 900 preferred_lft 900");
        assert!(!find(&netlink, near, "10.0.0.1/24").unwrap().permanent);
        netlink.add_address(near, cidr("fd00::1/64")).unwrap();
        netlink.add_address(near, cidr("10.0.0.1/24")).unwrap();
        assert_eq!(shown("fd00::1")["prefixlen"], 64);
        assert_eq!(shown("10.0.0.1")["valid_life_time"], u32::MAX);
    });
}

#[test]
fn duplicate_detection_shows() {
    isolated(|netlink| {
        ip("link add near type veth peer name far\naddress add fd00::1/64 dev far nodad");
        ip("address add fd00::1/64 dev near\naddress add fd00::2/64 dev near");
        let near = index_of("near");
        let state = |text| find(&netlink, near, text).unwrap();
        assert!(state("fd00::2/64").tentative && !state("fd00::1/64").dad_failed);
        ip("link set far up\nlink set near up");
        wait_for("the conflict", || state("fd00::1/64").dad_failed.then_some(()));
        wait_for("the unique address", || (!state("fd00::2/64").tentative).then_some(()));
    });
}

#[test]
fn slaac_uses_the_token() {
    // RFC 4861, 4.2 and 4.6.2: an advertisement, and an on-link, autonomous prefix for an hour.
    const ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 64, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    const PREFIX: [u8; 16] = [3, 4, 64, 0xc0, 0, 0, 14, 16, 0, 0, 14, 16, 0, 0, 0, 0];
    isolated(|netlink| {
        ipv6_sysctl("default/accept_dad", "0");
        let near = cable();
        netlink.set_ipv6_token(near, "::214:5a1:b2c3:11".parse().ok()).unwrap();

        let router = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
        router.set_multicast_hops_v6(255).unwrap();
        let all_nodes = SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, index_of("far"));
        let prefix: Ipv6Addr = "fd01::".parse().unwrap();
        let packet = [ADVERTISEMENT, PREFIX, prefix.octets()].concat();
        let address = wait_for("the SLAAC address", || {
            router.send_to(&packet, &all_nodes.into()).ok()?;
            find(&netlink, near, "fd01::214:5a1:b2c3:11/64")
        });
        assert!(!address.permanent);
    });
}

#[test]
fn only_chosen_dynamic_neighbours_are_deleted() {
    isolated(|netlink| {
        let near = cable();
        ip("neigh add 10.0.0.1 lladdr 02:00:00:00:00:01 dev near nud reachable
            neigh add fd00::1 lladdr 02:00:00:00:00:01 dev near nud stale
            neigh add 10.0.0.2 lladdr 02:00:00:00:00:01 dev near nud permanent
            neigh add 10.0.0.3 lladdr 02:00:00:00:00:03 dev near nud reachable
            neigh add 10.0.0.4 dev near nud failed
            neigh add 10.0.0.5 lladdr 02:00:00:00:00:01 dev far nud reachable");
        let listed = |index| {
            let mut neighbours = netlink.neighbours(index).unwrap();
            neighbours.sort();
            neighbours
                .iter()
                .map(|entry| format!("{} {}", entry.ip, entry.mac.0[5]))
                .collect::<Vec<_>>()
        };
        assert_eq!(listed(near), ["10.0.0.1 1", "10.0.0.2 1", "10.0.0.3 3", "fd00::1 1"]);
        assert_eq!(
            netlink.delete_neighbours(Some(near), |mac| mac == Mac([2, 0, 0, 0, 0, 1])).unwrap(),
            2
        );
        assert_eq!(listed(near), ["10.0.0.2 1", "10.0.0.3 3"]);
        assert_eq!(listed(index_of("far")), ["10.0.0.5 1"]);
        assert!(ip_json("neigh show fd00::1 dev near")[0]["lladdr"].is_null());
    });
}

#[test]
fn only_unfinished_resolutions_are_abandoned() {
    isolated(|netlink| {
        let near = cable();
        ip("neigh add 10.0.0.1 lladdr 02:00:00:00:00:01 dev near nud reachable
            neigh add 10.0.0.2 dev near nud incomplete
            neigh add 10.0.0.3 dev far nud incomplete");
        netlink.abandon_resolutions(near).unwrap();
        let is_incomplete = |entry| ip_json(entry)[0]["state"][0] == "INCOMPLETE";
        assert!(!is_incomplete("neigh show 10.0.0.2 dev near"));
        assert!(is_incomplete("neigh show 10.0.0.3 dev far"));
        assert_eq!(netlink.neighbours(near).unwrap().len(), 1);
    });
}
