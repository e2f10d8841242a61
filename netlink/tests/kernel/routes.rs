//! Routes, with iproute2 as the second opinion.

use ipoib_netlink::{Netlink, Prefix, Route};

use crate::support::*;

fn route(to: &str, len: u8, via: Option<&str>, metric: Option<u32>) -> Route {
    let to = Prefix { address: to.parse().unwrap(), len };
    Route { via: via.map(|via| via.parse().unwrap()), metric, ..Route::new(to) }
}

#[test]
fn our_routes_come_and_go_and_leave_those_of_others_alone() {
    isolated(|netlink| {
        let near = cable();
        ip("address add 10.0.0.1/24 dev near
            address add fd00::1/64 dev near nodad
            route add default via 10.0.0.9");
        let mut routes = [
            route("0.0.0.0", 0, Some("10.0.0.2"), None),
            route("10.1.0.0", 16, None, Some(7)),
            route("::", 0, Some("fd00::2"), Some(5)),
            route("fd01::", 64, None, None),
        ];
        for route in routes.iter().chain(&routes) {
            netlink.add_route(near, *route).unwrap();
        }
        let gateways = || {
            let defaults = ip_json("route show default");
            defaults.as_array().unwrap().iter().map(|r| r["gateway"].clone()).collect::<Vec<_>>()
        };
        assert_eq!(gateways(), ["10.0.0.9", "10.0.0.2"]);
        assert_eq!(ip_json("route show 10.1.0.0/16")[0]["metric"], 7);
        let mut listed = netlink.own_routes(near).unwrap();
        listed.sort();
        routes.sort();
        assert_eq!(listed, routes);

        for route in routes.iter().chain(&routes) {
            netlink.delete_route(near, *route).unwrap();
        }
        assert_eq!(netlink.own_routes(near).unwrap(), []);
        assert_eq!(gateways(), ["10.0.0.9"]);
    });
}

/// Makes `near`, with an address of each family.
fn addressed_cable() -> u32 {
    let near = cable();
    ip("address add 10.0.0.1/24 dev near\naddress add fd00::1/64 dev near nodad");
    near
}

fn sorted(netlink: &Netlink, index: u32) -> Vec<Route> {
    let mut routes = netlink.own_routes(index).unwrap();
    routes.sort();
    routes
}

#[test]
fn source_table_and_mtu_reach_the_kernel_and_are_listed() {
    isolated(|netlink| {
        let near = addressed_cable();
        for (family, to, via, src) in
            [("-4", "10.1.0.0", "10.0.0.2", "10.0.0.1"), ("-6", "fd01::", "fd00::2", "fd00::1")]
        {
            for table in [7, 252, 253, 255, 256, u32::MAX] {
                let plain = route(to, 16, Some(via), None);
                let full =
                    Route { table: Some(table), src: src.parse().ok(), mtu: Some(1400), ..plain };
                netlink.add_route(near, plain).unwrap();
                netlink.add_route(near, full).unwrap();
                let shown =
                    ip_json(&format!("{family} route show {to}/16 table {table}"))[0].take();
                assert_eq!(shown["prefsrc"], src);
                assert_eq!(shown["metrics"][0]["mtu"], 1400);
                assert_eq!(sorted(&netlink, near), [plain, full]);
                netlink.delete_route(near, full).unwrap();
                assert_eq!(sorted(&netlink, near), [plain]);
                netlink.delete_route(near, plain).unwrap();
            }
        }
    });
}

#[test]
fn a_deletion_spares_the_routes_that_the_kernel_would_also_match() {
    isolated(|netlink| {
        let near = addressed_cable();
        for (kept, deleted) in [
            (route("10.1.0.0", 16, None, Some(5)), route("10.1.0.0", 16, None, None)),
            (route("10.1.0.0", 16, Some("10.0.0.2"), None), route("10.1.0.0", 16, None, None)),
            (route("fd01::", 64, Some("fd00::2"), None), route("fd01::", 64, None, None)),
            (route("fd01::", 64, None, Some(5)), route("fd01::", 64, None, Some(0))),
        ] {
            netlink.add_route(near, kept).unwrap();
            netlink.add_route(near, deleted).unwrap();
            for _ in 0..2 {
                netlink.delete_route(near, deleted).unwrap();
                assert_eq!(sorted(&netlink, near), [kept]);
            }
            netlink.delete_route(near, kept).unwrap();
        }
    });
}

#[test]
fn ipv6_routes_that_the_kernel_has_joined_are_listed_and_deleted_one_by_one() {
    isolated(|netlink| {
        let near = addressed_cable();
        let ours = ["fd00::2", "fd00::3"].map(|via| route("fd01::", 64, Some(via), None));
        let come_and_go = || {
            ours.iter().for_each(|&route| netlink.add_route(near, route).unwrap());
            assert_eq!(sorted(&netlink, near), ours);
            netlink.delete_route(near, ours[0]).unwrap();
            assert_eq!(sorted(&netlink, near), [ours[1]]);
            netlink.delete_route(near, ours[1]).unwrap();
        };
        come_and_go();
        ip("route add fd01::/64 via fd00::9");
        come_and_go();
        netlink.delete_route(near, route("fd01::", 64, Some("fd00::9"), None)).unwrap();
        assert_eq!(ip_json("-6 route show fd01::/64")[0]["gateway"], "fd00::9");
    });
}

#[test]
fn a_gateway_off_the_link_is_refused() {
    isolated(|netlink| {
        let error = netlink.add_route(cable(), route("10.1.0.0", 16, Some("10.9.9.9"), None));
        let message = error.unwrap_err().to_string();
        assert!(message.starts_with("cannot add the route to 10.1.0.0/16 via 10.9.9.9: "));
    });
}
