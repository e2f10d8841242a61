//! The host's side of a diagnosis: which interface leads to the target, and whether it is up.

use std::net::IpAddr;

use netlink::NextHop;

use super::inquiry::Inquiry;
use crate::control::{Code, Refusal};
use crate::daemon::links::Links;
use crate::daemon::links::interface::Interface;
use crate::daemon::links::sa_reader::SaReader;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::peer::{LocalEnd, Steps};
use crate::report::{Finding, Reachability, Target, Verdict};

/// The interface to ask through and whom to ask for, or why there is none.
type Way<'a> = Result<(&'a Interface, Target), Diagnosis>;

/// `chosen` is the interface that the client named, or else the only one, or else why not.
pub fn diagnose(
    links: &Links,
    target: Target,
    chosen: Result<&Interface, Refusal>,
    is_named: bool,
) -> impl Future<Output = Result<Reachability, Refusal>> + use<> {
    let mut steps = Steps::default();
    let way = match target {
        Target::Address(ip) if !is_named && !is_link_local(ip) => {
            route(links, ip, None, &mut steps)
        }
        Target::Address(ip) => chosen.and_then(|own| route(links, ip, Some(own), &mut steps)),
        Target::Port(_) => chosen.map(|own| Ok((own, target))),
    };
    let prepared = way.map(|way| {
        let (interface, hop) = way.map_err(|fault| (Verdict::NoRoute, "route", fault))?;
        Ok((prepare(links, interface, hop, &mut steps)?, hop))
    });
    async move {
        match prepared? {
            Ok((inquiry, hop)) => inquiry.run(hop, steps).await,
            Err((verdict, step, fault)) => Ok(steps.end(verdict, step, fault)),
        }
    }
}

fn route<'a>(
    links: &'a Links,
    ip: IpAddr,
    only: Option<&'a Interface>,
    steps: &mut Steps,
) -> Result<Way<'a>, Refusal> {
    if let Some(own) = only.filter(|own| own.host().is_away() || own.host().is_opaque) {
        let note = format!(
            "the routes above {} are not known, so {ip} is taken to be on its link",
            own.name()
        );
        steps.push(Finding::note("route", note));
        return Ok(Ok((own, Target::Address(ip))));
    }
    let netlink = &links.environment().netlink;
    let hop = netlink.next_hop(ip, only.map(|own| own.host().top.index));
    let hop = hop.map_err(|error| Refusal::new(Code::Failed, error))?;
    let no_way = |cause: String, cure: &str| Ok(Err(Diagnosis::new(cause, cure)));
    let (index, gateway) = match hop {
        Some(NextHop::Link { index, gateway }) => (index, gateway),
        Some(NextHop::Local) => {
            return no_way(format!("{ip} is this host's own address"), "ask from another host");
        }
        Some(_) => return no_way(format!("{ip} is a broadcast address"), "name one peer"),
        None => {
            let through = only.map(|own| format!(" through {}", own.name())).unwrap_or_default();
            return no_way(format!("the host has no route to {ip}{through}"), &route_cure(links));
        }
    };
    let device = netlink.link_by_index(index).ok().flatten();
    let device = device.map_or(index.to_string(), |link| link.name);
    // Of a bond's ports, the one in use speaks for it.
    let below =
        links.interfaces().values().filter(|own| own.host().present_devices().any(|i| i == index));
    let Some(interface) =
        only.or(below.min_by_key(|own| (!own.is_up(), own.observed().is_standby())))
    else {
        let cause = format!("the host routes {ip} through {device}, which is not ipoibd's");
        let opaque = links.interfaces().values().find(|own| own.host().is_opaque);
        let cure = opaque.map(|own| format!("if it is above {0}, use --interface {0}", own.name()));
        return no_way(cause, &cure.unwrap_or_else(|| route_cure(links)));
    };
    steps.push(match gateway {
        None => Finding::ok("route", format!("{ip} is on the link of {device}")),
        Some(gateway) => Finding::note(
            "route",
            format!(
                "{ip} is behind the gateway {gateway} on {device}; the rest is about that \
                     gateway, and says nothing of the way beyond it"
            ),
        ),
    });
    Ok(Ok((interface, Target::Address(gateway.unwrap_or(ip)))))
}

/// An interface that is down may be why the route is missing.
fn route_cure(links: &Links) -> String {
    let cure = "give an interface an address in that subnet, or a route to it";
    match links.interfaces().values().find(|own| !own.is_up()) {
        Some(own) => {
            format!("{cure}; note that {}", own.view(links.port_of(own)).status().why_down())
        }
        None => cure.into(),
    }
}

fn prepare(
    links: &Links,
    interface: &Interface,
    hop: Target,
    steps: &mut Steps,
) -> Result<Inquiry, (Verdict, &'static str, Diagnosis)> {
    let port = links.port_of(interface);
    let status = interface.view(port).status();
    let facts = port.and_then(|port| Some((port, port.info()?, interface.link_record()?)));
    let Some((port, info, group)) = facts.filter(|_| interface.is_up()) else {
        let fault = Diagnosis::new(status.why_down(), "`ipoibd doctor` checks each step");
        return Err((Verdict::LinkDown, "interface", fault));
    };
    if hop == Target::Port(port.guid()) {
        let fault = Diagnosis::new(format!("{hop} is our own port"), "ask from another host");
        return Err((Verdict::NoRoute, "route", fault));
    }
    let link = LocalEnd { port: info.clone(), group: *group, is_limited: status.limited_member };
    let (name, port_name) = (interface.name(), port.name());
    let text = format!("{name} is up on {port_name}, in partition {}", group.pkey.full());
    steps.push(Finding::ok("interface", text));

    let inbox = links.environment().inbox.clone();
    let sa = SaReader::new(&inbox, port.guid());
    Ok(Inquiry { interface: interface.id(), link, inbox, sa })
}

/// Every interface has a route to these, so the host's choice among them would mean nothing.
fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
