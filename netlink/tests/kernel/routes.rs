//! Routes, with iproute2 as the second opinion.

use ipoib_netlink::{Prefix, Route};

use crate::support::*;

fn route(to: &str, len: u8, via: Option<&str>, metric: Option<u32>) -> Route {
    let to = Prefix { address: to.parse().unwrap(), len };
    Route { to, via: via.map(|via| via.parse().unwrap()), metric }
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

#[test]
fn a_gateway_off_the_link_is_refused() {
    isolated(|netlink| {
        let error = netlink.add_route(cable(), route("10.1.0.0", 16, Some("10.9.9.9"), None));
        let message = error.unwrap_err().to_string();
        assert!(message.starts_with("cannot add the route to 10.1.0.0/16 via 10.9.9.9: "));
    });
}
