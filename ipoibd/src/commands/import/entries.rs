//! An interface's addresses and routes, as nearly as a file can give them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use netlink::{Address, Cidr, Prefix, Route, SavedRoute};

use super::Source;
use crate::config::{LONGEST_LIST, SMALLEST_IPV6_MTU, value};
use crate::diagnosis::Diagnosis;

const BY_OTHERS: &str = "if it is needed, have a network manager or a script set it";

pub fn addresses(source: &Source, losses: &mut Vec<Diagnosis>) -> Vec<Cidr> {
    let mut addresses = Vec::new();
    for saved in &source.snapshot.addresses {
        let Some(Address { mut cidr, permanent, .. }) = saved.summary() else { continue };
        let extras = saved.extras();
        if source.holder.is_generated(cidr) {
            continue;
        } else if cidr.address.is_multicast() {
            losses.push(Diagnosis::new(format!("the group {cidr} is left out"), BY_OTHERS));
            continue;
        } else if !permanent {
            let cause = format!("{cidr} is left out, since it is leased or from SLAAC");
            let cure = "SLAAC goes on by itself; for DHCP, run the client on ipoibd's interface";
            losses.push(Diagnosis::new(cause, cure));
            continue;
        } else if !extras.is_empty() {
            let cause = format!("{cidr} is written without its `{}`", extras.join("`, `"));
            losses.push(Diagnosis::new(cause, BY_OTHERS));
        } else if lacks_its_route(source, cidr) {
            let cause = format!("{cidr} will bring a route to its subnet, which it lacks now");
            losses.push(Diagnosis::new(cause, "give the address alone if that is not wanted"));
        }
        // The length is that of the peer's network, whose route is written in its own right.
        if saved.has_peer() {
            cidr.prefix_len = full_length(cidr.address);
        }
        if !addresses.contains(&cidr) {
            addresses.push(cidr);
        }
    }
    // The order decides the host's choice of a source, and IPv6 lists the newest address first.
    let ipv6 = addresses.partition_point(|cidr| cidr.address.is_ipv4());
    addresses[ipv6..].reverse();
    cut(addresses, "addresses", losses)
}

fn lacks_its_route(source: &Source, cidr: Cidr) -> bool {
    source.snapshot.was_up
        && cidr.prefix_len < full_length(cidr.address)
        && source.snapshot.routes.iter().all(|route| route.summary().to != cidr.subnet())
}

/// `addresses` are those that the file has.
pub fn routes(source: &Source, addresses: &[Cidr], losses: &mut Vec<Diagnosis>) -> Vec<Route> {
    let leased = source.holder.addresses.iter().filter(|own| !own.permanent).map(|own| own.cidr);
    let present: Vec<_> = addresses.iter().copied().chain(leased).collect();
    let subnets: BTreeSet<_> = present.iter().map(|cidr| cidr.subnet()).collect();
    let comes_with_an_address = |saved: &SavedRoute| {
        let Route { to, table, .. } = saved.summary();
        let is_to_subnet = table == source.vrf_table() && subnets.contains(&to);
        saved.is_automatic() && (is_to_subnet || saved.is_broadcast())
    };
    let (mut routes, mut keys) = (Vec::new(), BTreeSet::new());
    for saved in &source.snapshot.routes {
        if saved.comes_with_ipv6() || comes_with_an_address(saved) {
            continue;
        }
        match nearest(saved, losses) {
            Some(route) if keys.insert(route.key()) => routes.push(route),
            Some(route) => {
                let cause = format!("the route {route} is left out, since one like it comes first");
                losses.push(Diagnosis::new(cause, "give each its own metric"));
            }
            None => {}
        }
    }
    // A gateway is off the link if its route has `onlink`, or if the route to it has been left out.
    for route in routes.clone() {
        if let Some(via) = route.via.filter(|_| !route.has_gateway_on_link(&present, &routes)) {
            let to = Prefix::of(via, full_length(via));
            routes.push(Route { table: route.table, ..Route::new(to) });
            let cause =
                format!("the file has a new route to {via}, which puts that gateway on the link");
            losses.push(cause.into());
        }
    }
    // The kernel refuses a gateway that it has no route to yet.
    routes.sort_by_key(|route| route.via.is_some());
    // With no table, a route would go into the VRF's.
    let main = source.vrf_table().map(|_| Route::MAIN_TABLE);
    let routes = routes.into_iter().map(|route| Route { table: route.table.or(main), ..route });
    cut(routes.collect(), "routes", losses)
}

/// The entry that sends the same packets the same way, if there is one.
fn nearest(saved: &SavedRoute, losses: &mut Vec<Diagnosis>) -> Option<Route> {
    let mut route = saved.summary();
    let left_out = |why: &str| format!("the route {saved} is left out, since it {why}");
    if !saved.is_static() {
        let cause = left_out("is from DHCP, a router or a routing daemon, or expires");
        losses.push(Diagnosis::new(cause, "see that its source serves ipoibd's interface too"));
        return None;
    } else if let Err(extra) = saved.plain() {
        if !saved.is_summary_equivalent() {
            losses.push(Diagnosis::new(left_out(&format!("has {extra}")), BY_OTHERS));
            return None;
        }
        let cause = format!("the route {route} has {extra}, and is written without");
        losses.push(Diagnosis::new(cause, BY_OTHERS));
    }
    let least = if route.to.address.is_ipv6() { SMALLEST_IPV6_MTU } else { 0 };
    let fits = |mtu: u32| value::mtu(&mtu.to_string()).is_ok_and(|mtu| mtu >= least);
    if route.mtu.is_some_and(|mtu| !fits(mtu)) {
        let cause = format!("the route {route} is written without its MTU, which is out of range");
        losses.push(cause.into());
        route.mtu = None;
    }
    Some(route)
}

fn full_length(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

fn cut<T>(mut entries: Vec<T>, what: &str, losses: &mut Vec<Diagnosis>) -> Vec<T> {
    if entries.len() > LONGEST_LIST {
        let cause = format!("only {LONGEST_LIST} of its {} {what} fit a table", entries.len());
        losses.push(Diagnosis::new(cause, "have a network manager or a script set the rest"));
        entries.truncate(LONGEST_LIST);
    }
    entries
}
