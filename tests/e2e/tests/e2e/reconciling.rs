//! The kernel refuses, drops or keeps what the settings ask for.

use fabric_soft::Subnet;
use ipoibd::config::RouteTemplate;
use netlink::{Prefix, Route};
use serde_json::{Value, json};

use crate::support::*;

const DISABLE_IPV6: &str = "ipv6/conf/ipoib0/disable_ipv6";

fn route(to: &str, len: u8, via: &str) -> RouteTemplate {
    Route { via: Some(ip(via)), ..Route::new(Prefix { address: ip(to), len }) }.into()
}

fn has_route(host: &Host, to: &str) -> bool {
    let family = if to.contains(':') { "-6" } else { "-4" };
    host.ip(&format!("{family} route show {to}")).contains("dev ipoib0")
}

#[test]
fn a_refused_address_stops_no_other_and_comes_when_it_can() {
    let [mut a, b] = hosts_with(&Subnet::default(), |host| host.settings().addresses.truncate(1));
    a.sysctl(DISABLE_IPV6, "1");
    a.settings().addresses = ["fd77::9/64", "10.77.0.9/16"].map(|a| a.parse().unwrap()).into();
    a.reload();
    wait_for("the IPv4 address", || a.addresses("ipoib0") == [ip("10.77.0.9")]);
    await_reachable((&b, b.ipv4), (&a, ip("10.77.0.9")));
    let problems = a.status().problems;
    assert!(
        matches!(&problems[..], [one] if one.cause.contains("fd77::9/64") && one.cure.contains("disable_ipv6"))
    );
    assert_eq!(a.log().matches("cannot add fd77::9/64").count(), 1);

    a.sysctl(DISABLE_IPV6, "0");
    wait_for("the IPv6 address", || a.addresses("ipoib0").contains(&ip("fd77::9")));
    wait_for("the end of the problem", || a.status().problems.is_empty());
}

#[test]
fn ipv6_returns_whole_after_it_was_disabled() {
    let [a, b] = hosts(&Subnet::default());
    let addresses = a.addresses("ipoib0");
    for is_seen_off in [true, false, false, false] {
        a.sysctl(DISABLE_IPV6, "1");
        if is_seen_off {
            wait_for("the refusal", || !a.status().problems.is_empty());
        }
        a.sysctl(DISABLE_IPV6, "0");
        wait_for("every address", || a.addresses("ipoib0") == addresses);
    }
    await_traffic(&b, &a);
}

#[test]
fn an_administrators_routes_outlast_a_change_of_address() {
    let [mut a] = hosts(&Subnet::default());
    a.ip("route add 10.99.0.0/16 via 10.77.0.254");
    a.ip("route add fd99::/64 via fd77::254");
    // The second change also restarts the interface.
    for (number, offload) in [(8, true), (9, false)] {
        let (ipv4, ipv6) = (format!("10.77.0.{number}"), format!("fd77::{number}"));
        let (old, new) = (a.addresses("ipoib0"), [ip(&ipv4), ip(&ipv6)]);
        let cidrs = [format!("{ipv4}/16"), format!("{ipv6}/64")];
        a.settings().addresses = cidrs.map(|cidr| cidr.parse().unwrap()).into();
        a.settings().offload = offload;
        a.reload();
        wait_for("the new addresses alone", || {
            let present = a.addresses("ipoib0");
            present.len() == old.len() && new.iter().all(|address| present.contains(address))
        });
        assert!(has_route(&a, "10.99.0.0/16") && has_route(&a, "fd99::/64"));
    }
}

#[test]
fn configured_routes_follow_the_link_and_the_settings() {
    let routes = [route("10.99.0.0", 16, "10.77.0.254"), route("fd99::", 64, "fd77::254")];
    let [mut a] = hosts_with(&Subnet::default(), |host| {
        (host.settings().routes, host.settings().persist) = (routes.to_vec(), true);
    });
    let has_both = |a: &Host| has_route(a, "10.99.0.0/16") && has_route(a, "fd99::/64");
    assert!(has_both(&a));
    a.ip("link set ipoib0 down");
    a.ip("link set ipoib0 up");
    wait_for("the routes", || has_both(&a));

    // A gateway that is on no subnet yet is refused, until an address brings its subnet.
    a.settings().routes[0] = route("10.98.0.0", 16, "10.66.0.254");
    a.reload();
    wait_for("the refusal", || {
        a.status().problems.iter().any(|p| p.cause.contains("10.98.0.0/16"))
    });
    assert!(!has_route(&a, "10.99.0.0/16"));
    a.ip("address add 10.66.0.1/24 dev ipoib0");
    wait_for("the route", || has_route(&a, "10.98.0.0/16") && a.status().problems.is_empty());

    a.ip("route add 10.97.0.0/16 via 10.77.0.254");
    a.stop();
    a.settings().routes.clear();
    a.start();
    let left = ["10.98.0.0/16", "fd99::/64", "10.97.0.0/16"].map(|to| has_route(&a, to));
    assert_eq!(left, [false, false, true]);
}

#[test]
fn an_address_that_an_administrator_deletes_stays_away_until_a_reload() {
    let [a] = hosts(&Subnet::default());
    a.ip(&format!("address delete {}/16 dev ipoib0", a.ipv4));
    a.ip("link set ipoib0 down");
    a.await_down("administratively down");
    a.ip("link set ipoib0 up");
    wait_for("the IPv6 address", || a.addresses("ipoib0").contains(&a.ipv6));
    assert!(!a.addresses("ipoib0").contains(&a.ipv4));
    wait_for("the carrier's three changes", || a.count("carrier_changes") == 3);
    a.reload();
    wait_for("the IPv4 address", || a.addresses("ipoib0").contains(&a.ipv4));
}

#[test]
fn an_interface_for_guests_serves_the_host_again_after_a_restart() {
    let [mut a, b] = hosts_with(&Subnet::default(), |host| host.settings().persist = true);
    let (settings, addresses) = (a.settings().clone(), a.addresses("ipoib0"));
    a.settings().guests_only = true;
    a.settings().addresses.clear();
    a.reload();
    wait_for("the addresses to go", || a.addresses("ipoib0").is_empty());
    a.stop();
    *a.settings() = settings;
    a.start();
    assert_eq!(a.addresses("ipoib0"), addresses);
    await_traffic(&b, &a);
}

#[test]
fn a_route_has_the_source_table_and_mtu_of_the_settings_and_no_twin() {
    let [mut a] = hosts_with(&Subnet::default(), |host| host.settings().persist = true);
    let families = [("-4", "10.99.0.0", "10.77.0.254"), ("-6", "fd99::", "fd77::254")];
    let await_routes = |a: &Host, expected: &[Value]| {
        let shown = |(family, to, _): (&str, &str, &str)| {
            let routes = a.ip(&format!("-j {family} route show table all {to}/16"));
            let routes: Vec<Value> = serde_json::from_str(&routes).unwrap();
            routes
                .into_iter()
                .map(|own| json!([own["table"], own["prefsrc"], own["metrics"][0]["mtu"]]))
        };
        wait_for("the routes", || families.into_iter().flat_map(shown).eq(expected.to_vec()));
    };
    // The sources are new, so the IPv6 route has to wait for duplicate address detection.
    let sources = ["10.77.0.9", "fd77::9"];
    a.settings().addresses.extend(["10.77.0.9/16", "fd77::9/64"].map(|own| own.parse().unwrap()));
    for (has_src, table, mtu, restarts) in [
        (true, None, Some(1600), false),
        (true, None, Some(1400), false),
        (false, None, None, true),
        (true, Some(1000), None, false),
        (false, Some(7), Some(1500), true),
        (true, None, Some(1600), true),
    ] {
        let sources = sources.map(|src| has_src.then(|| src.to_owned()));
        let routes = families.iter().zip(sources.clone());
        a.settings().routes = routes
            .map(|(&(_, to, via), src)| RouteTemplate { src, table, mtu, ..route(to, 16, via) })
            .collect();
        if restarts {
            a.stop();
            a.start();
        } else {
            a.reload();
        }
        let table = table.map(|table| table.to_string());
        await_routes(&a, &sources.map(|src| json!([table, src, mtu])));
    }

    // The kernel changes an IPv6 route's MTU with the interface's.
    for (of_interface, of_routes) in [(1500, 1500), (2044, 1600)] {
        a.ip(&format!("link set ipoib0 mtu {of_interface}"));
        await_routes(&a, &sources.map(|src| json!([null, src, of_routes])));
    }
    // With its source, the kernel deletes an IPv4 route, and takes the source off an IPv6 one.
    a.ip("address del 10.77.0.9/16 dev ipoib0");
    a.ip("address del fd77::9/64 dev ipoib0");
    await_routes(&a, &[]);
    a.reload();
    await_routes(&a, &sources.map(|src| json!([null, src, 1600])));
}
