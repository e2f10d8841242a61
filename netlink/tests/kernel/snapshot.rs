//! Moving all that one interface has to another.

use std::collections::BTreeMap;
use std::fs;

use ipoib_netlink::{Link, Netlink, Route, Snapshot};
use serde_json::Value;

use crate::support::{index_of, ip, ip_json, ipv6_sysctl, isolated, wait_for};

const SETTINGS: &str = "\
address add 10.0.0.2/24 dev near
address add 10.0.0.3/24 dev near label near:1
address add 10.0.1.2/24 dev near metric 7
address add 10.0.2.2 peer 10.0.2.1 dev near
address add 10.0.3.2/24 dev near
address add fd00::2/64 dev near
address add fd00::3/64 dev near noprefixroute
address add 10.0.0.9/24 dev far
address add fd01::9/64 dev far
route delete 10.0.3.0/24
route add 10.3.0.0/16 dev near table 700
route add 10.4.0.0/16 via 10.0.0.1 dev near src 10.0.0.3 mtu lock 1300 initcwnd 20 proto static
route add 10.5.0.0/16 via 10.9.9.9 dev near onlink table 9
route add 10.6.0.0/16 nexthop via 10.0.0.1 dev near weight 3 nexthop via 10.0.0.8 dev far
route add 10.7.0.0/16 dev far src 10.0.0.2
route add 1.1.1.1 via 10.0.0.1 dev near
route add default via 10.0.0.1 dev near
route append default via 10.0.0.8 dev far
route add fd02::/64 via fd00::1 dev near src fd00::3 pref high table 9
route add fd03::/64 nexthop via fd00::1 dev near nexthop via fd01::1 dev far
neighbour add 10.0.0.7 lladdr 02:00:00:00:00:07 dev near
neighbour add proxy fd00::77 dev near";

fn link(netlink: &Netlink, name: &str) -> Link {
    netlink.link_by_name(name).unwrap().unwrap()
}

/// What iproute2 shows of `near`. IPv6's order among equal routes means nothing.
fn listing() -> Vec<Value> {
    let sorted = |mut list: Value| {
        list.as_array_mut().unwrap().sort_by_key(ToString::to_string);
        list
    };
    vec![
        ip_json("address show dev near")[0]["addr_info"].take(),
        ip_json("-4 route show table all"),
        sorted(ip_json("-6 route show table all")),
        ip_json("neighbour show dev near nud permanent"),
        ip_json("-6 neighbour show proxy dev near"),
    ]
}

/// Gives `near` its settings, and makes `next`, which is down.
fn set_up() {
    ipv6_sysctl("default/addr_gen_mode", "1");
    for name in ["near", "far", "next"] {
        ip(&format!("link add {name} type veth peer name {name}-peer"));
        ipv6_sysctl(&format!("{name}-peer/disable_ipv6"), "1");
        ip(&format!("link set {name}-peer up"));
    }
    ip("link set near up\nlink set far up");
    ip(&SETTINGS.lines().take(9).collect::<Vec<_>>().join("\n"));
    wait_for("DAD", || (!ip_json("address").to_string().contains("tentative")).then_some(()));
    ip(&SETTINGS.lines().skip(9).collect::<Vec<_>>().join("\n"));
}

/// Has `next` take the name and the settings of `near`.
fn replace(netlink: &Netlink, snapshot: &Snapshot) {
    let (old, new) = (index_of("near"), index_of("next"));
    ip("link set near down\nlink set near name old\nlink set next name near\nlink set near up");
    let mut failures = snapshot.sysctls.give(&link(netlink, "near"));
    failures.extend(snapshot.give_addresses(netlink, new));
    netlink.flush_addresses(old).unwrap();
    failures.extend(snapshot.give_routes(netlink, &BTreeMap::from([(old, new)])));
    failures.extend(snapshot.neighbours.iter().filter_map(|own| own.give(netlink, new).err()));
    assert!(failures.is_empty(), "{failures:?}");
    assert_eq!(netlink.addresses(old).unwrap(), []);
}

#[test]
fn another_interface_gets_every_address_route_neighbour_and_sysctl() {
    isolated(|netlink| {
        set_up();
        let sysctls = [("ipv4/conf", "rp_filter", "2"), ("ipv6/neigh", "ucast_solicit", "9")];
        let path = |folder: &str, name: &str| format!("/proc/sys/net/{folder}/near/{name}");
        sysctls
            .iter()
            .for_each(|(folder, name, value)| fs::write(path(folder, name), value).unwrap());
        let before = listing();
        let stored =
            serde_json::to_vec(&Snapshot::take(&netlink, &link(&netlink, "near")).unwrap());
        replace(&netlink, &serde_json::from_slice(&stored.unwrap()).unwrap());
        assert!(!ip_json("address show dev near").to_string().contains("tentative"));
        let is_whole = |now: Vec<Value>| {
            now[2].as_array().unwrap().len() == before[2].as_array().unwrap().len()
                && !format!("{now:?}").contains("linkdown")
        };
        wait_for("the carrier and the local routes", || is_whole(listing()).then_some(()));
        listing().iter().zip(&before).for_each(|(now, before)| assert_eq!(now, before));
        for (folder, name, value) in sysctls {
            assert_eq!(fs::read_to_string(path(folder, name)).unwrap().trim(), value);
        }
    });
}

#[test]
fn what_expires_goes_on_expiring_and_an_advertised_route_steps_back() {
    isolated(|netlink| {
        set_up();
        ip("address add 10.8.0.2/24 dev near valid_lft 900 preferred_lft 800\n\
            route add ::/0 via fd00::1 dev near proto ra expires 700");
        replace(&netlink, &Snapshot::take(&netlink, &link(&netlink, "near")).unwrap());
        let address = ip_json("address show dev near to 10.8.0.2")[0]["addr_info"].take();
        let address =
            address.as_array().unwrap().iter().find(|own| own["local"].is_string()).unwrap();
        let route = &ip_json("-6 route show default")[0];
        for (left, most) in [
            (&address["valid_life_time"], 900),
            (&address["preferred_life_time"], 800),
            (&route["expires"], 700),
        ] {
            assert!((most - 99..=most).contains(&left.as_u64().unwrap()), "{left}");
        }
        assert_eq!(route["metric"], 1025);
    });
}

#[test]
fn only_a_route_with_nothing_more_is_plain_and_can_become_ours() {
    isolated(|netlink| {
        set_up();
        let near = link(&netlink, "near");
        let routes = Snapshot::take(&netlink, &near).unwrap().routes;
        let plain =
            routes.iter().filter(|own| !own.is_automatic()).filter_map(|own| own.plain().ok());
        let plain: std::collections::BTreeSet<Route> = plain.collect();
        assert_eq!(
            plain.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["0.0.0.0/0 via 10.0.0.1", "1.1.1.1/32 via 10.0.0.1", "10.3.0.0/16 table 700"]
        );
        netlink.adopt_routes(near.index, &plain).unwrap();
        plain.iter().for_each(|&route| netlink.add_route(near.index, route).unwrap());
        assert_eq!(Snapshot::take(&netlink, &near).unwrap().routes.len(), routes.len());
        assert_eq!(plain, netlink.own_routes(near.index).unwrap().into_iter().collect());
    });
}

#[test]
fn a_route_that_the_kernel_would_refuse_now_or_that_is_too_wide_is_made_to_fit() {
    isolated(|netlink| {
        set_up();
        ip(
            "route add 10.9.9.1 dev near\nroute add 10.10.0.0/16 via 10.9.9.1 mtu 1500 initcwnd 7\n\
            route delete 10.9.9.1\nlink set far down",
        );
        let mut snapshot = Snapshot::take(&netlink, &link(&netlink, "near")).unwrap();
        assert!(snapshot.routes.iter().any(|route| route.has_dead_hop()));
        snapshot.limit_mtu(1400);
        replace(&netlink, &snapshot);
        let [half, onlink] = ["10.6.0.0/16", "10.10.0.0/16"]
            .map(|to| ip_json(&format!("route show {to}"))[0].take());
        assert_eq!(
            [&half["gateway"], &half["dev"], &onlink["flags"][0]],
            ["10.0.0.1", "near", "onlink"]
        );
        assert_eq!([&onlink["metrics"][0]["mtu"], &onlink["metrics"][0]["initcwnd"]], [1400, 7]);
    });
}

#[test]
fn an_ipv6_route_that_falls_behind_another_rail_and_a_hidden_route_are_found() {
    isolated(|netlink| {
        set_up();
        ip("address add fd00::9/64 dev far nodad");
        let snapshot = Snapshot::take(&netlink, &link(&netlink, "near")).unwrap();
        replace(&netlink, &snapshot);
        let near = index_of("near");
        let outranked = snapshot.outranked(&netlink, near).unwrap();
        assert_eq!(
            outranked.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["fd00::/64 metric 256"]
        );

        ip("nexthop add id 1 via 10.0.0.1 dev near");
        assert!(!netlink.hides_routes(near).unwrap());
        fs::write("/proc/sys/net/ipv4/nexthop_compat_mode", "0").unwrap();
        assert_eq!(
            [near, index_of("far")].map(|index| netlink.hides_routes(index).unwrap()),
            [true, false]
        );
    });
}
