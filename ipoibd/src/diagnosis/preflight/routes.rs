//! Whether the kernel would accept an interface's routes, and whether any would be lost.

use std::collections::BTreeSet;
use std::net::IpAddr;

use netlink::{Address, Route};

use super::{Candidate, Preflight};
use crate::diagnosis::Diagnosis;
use crate::diagnosis::findings::Findings;
use crate::diagnosis::inventory::{HostLink, Role, is_link_local, link_local};

const STEP: &str = "routes";

enum Objection {
    /// The kernel would refuse the route.
    Refused(Diagnosis),
    /// The route needs an address that another program may give.
    Doubtful(Diagnosis),
}

pub fn examine(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let routes = &own.config().routes;
    let earlier_steps = findings.steps().len();
    for route in routes {
        let gateway = route.via.and_then(|via| examine_gateway(preflight, own, route, via));
        let source = route.src.and_then(|src| examine_source(preflight, own, route, src));
        for objection in gateway.into_iter().chain(source) {
            match objection {
                Objection::Refused(why) => findings.fault(STEP, &why),
                Objection::Doubtful(why) => findings.warn(STEP, &why),
            }
        }
    }
    examine_losses(preflight, own, findings);
    if findings.steps().len() == earlier_steps && !routes.is_empty() {
        findings.ok(STEP, "each gateway is on the link, and each source is the host's");
    }
}

/// Looks for destinations that the host would lose with the interface that this one replaces.
fn examine_losses(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let config = own.config();
    let subnets = config.addresses.iter().map(|cidr| (cidr.subnet(), None));
    let kept: BTreeSet<_> =
        config.routes.iter().map(|route| (route.to, route.table)).chain(subnets).collect();
    // In a VRF, a route with no table goes into the VRF's.
    let has_master = preflight.predecessor(own).is_some_and(|old| old.link.master.is_some());
    let is_kept = |old: &Route| {
        let table = old.table.unwrap_or(Route::MAIN_TABLE);
        let is_unplaced = old.table.is_none() || has_master;
        kept.contains(&(old.to, Some(table))) || (is_unplaced && kept.contains(&(old.to, None)))
    };
    for route in own.old_routes.iter().filter(|old| !is_kept(old)) {
        let cause = format!("{} has the route {route} now, which the file lacks", config.name);
        let cure = "add it to `routes`, unless a network manager will set it";
        findings.warn(STEP, &Diagnosis::new(cause, cure));
    }
}

fn examine_gateway(
    preflight: &Preflight,
    own: &Candidate,
    route: &Route,
    via: IpAddr,
) -> Option<Objection> {
    let config = own.config();
    let why = |what: &str, cure: &str| {
        Diagnosis::new(format!("the gateway {via} of the route to {} {what}", route.to), cure)
    };
    let cure = "give the router's address as `via`, or none for a network on the link";
    if config.addresses.iter().any(|cidr| cidr.broadcast().is_some_and(|all| all == via)) {
        return Some(Objection::Refused(why("is a broadcast address", cure)));
    } else if config.addresses.iter().any(|cidr| cidr.address == via) {
        // IPv4 takes this for a route with no gateway.
        let kind = if via.is_ipv6() { Objection::Refused } else { Objection::Doubtful };
        return Some(kind(why("is the interface's own address", cure)));
    } else if route.has_gateway_on_link(&config.addresses, &config.routes) {
        return None;
    }
    let predecessors = preflight.links.iter().filter(|old| own.is_at(old.role.place()));
    let present =
        || predecessors.clone().flat_map(|old| old.addresses.iter().map(move |a| (old, a)));
    let mut on_subnet = present().filter(|(_, address)| address.cidr.subnet().contains(via));
    let is_left_to_others = if config.addresses.is_empty() {
        on_subnet.next().is_some() || present().all(|(_, a)| is_link_local(a.cidr.address))
    } else {
        on_subnet.any(|(old, address)| is_given_by_others(old, address))
    };
    Some(if is_left_to_others {
        let cure = "see that DHCP or a network manager gives the interface an address there";
        Objection::Doubtful(why("is in no subnet that the file gives the interface", cure))
    } else {
        let cure = format!(
            "correct `via` or the addresses' prefix length; if it is on the link, add the route \
             {{ to = \"{via}\" }}"
        );
        Objection::Refused(why("is not on the link", &cure))
    })
}

fn examine_source(
    preflight: &Preflight,
    own: &Candidate,
    route: &Route,
    src: IpAddr,
) -> Option<Objection> {
    let present = preflight.links.iter().filter(|other| other.link.up || src.is_ipv4());
    let present = present.flat_map(|other| other.addresses.iter().map(move |a| (other, a)));
    let mut holders = present.filter(|(_, address)| address.cidr.address == src);
    let mut planned = preflight.candidates.iter().flat_map(|own| &own.config().addresses);
    if planned.any(|cidr| cidr.address == src)
        || own.port.as_ref().is_ok_and(|port| link_local(port.guid) == src)
        || holders.clone().any(|(other, _)| !preflight.replaces(other))
    {
        return None;
    }
    let why = |what: &str, cure: &str| {
        Diagnosis::new(format!("the source {src} of the route to {} {what}", route.to), cure)
    };
    let has_no_addresses = own.config().addresses.is_empty();
    Some(if holders.any(|(old, address)| has_no_addresses || is_given_by_others(old, address)) {
        let cure = "see that DHCP or a network manager gives the host that address";
        Objection::Doubtful(why("is not among the file's addresses", cure))
    } else {
        let cure = "correct `src`, or add that address to `addresses`";
        Objection::Refused(why("would not be an address of this host", cure))
    })
}

/// Whether the address has come from a lease, or from somebody who configures ipoibd's TAP.
fn is_given_by_others(holder: &HostLink, address: &Address) -> bool {
    !address.permanent || (matches!(holder.role, Role::Tap(_)) && !address.ours)
}
