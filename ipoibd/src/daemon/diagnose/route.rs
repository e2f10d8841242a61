//! The host's side of a diagnosis: which interface leads to the target, and whether it is up.

use std::net::IpAddr;

use netlink::NextHop;

use super::inquiry::Inquiry;
use crate::control::{Code, Refusal, Reply};
use crate::daemon::interface::Interface;
use crate::daemon::sa_reader::SaReader;
use crate::daemon::state::Daemon;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::peer::{LocalEnd, Steps};
use crate::report::{Finding, Reachability, Target, Verdict};

/// The interface to ask through and whom to ask for, or why there is none.
type Way<'a> = Result<(&'a Interface, Target), Diagnosis>;

impl Daemon {
    /// `chosen` is the interface that the client named, or else the only one, or else why not.
    pub(in crate::daemon) fn diagnose(
        &self,
        target: Target,
        chosen: Result<&Interface, Refusal>,
        is_named: bool,
        reply: Reply<Reachability>,
    ) {
        let mut steps = Steps::default();
        let way = match target {
            Target::Address(ip) if !is_named && !is_link_local(ip) => {
                self.route(ip, None, &mut steps)
            }
            Target::Address(ip) => chosen.and_then(|own| self.route(ip, Some(own), &mut steps)),
            Target::Port(_) => chosen.map(|own| Ok((own, target))),
        };
        let outcome = match way {
            Ok(Ok((interface, hop))) => return self.inquire(interface, hop, steps, reply),
            Ok(Err(fault)) => Ok(steps.end(Verdict::NoRoute, "route", fault)),
            Err(refusal) => Err(refusal),
        };
        drop(reply.send(outcome));
    }

    fn route<'a>(
        &'a self,
        ip: IpAddr,
        only: Option<&'a Interface>,
        steps: &mut Steps,
    ) -> Result<Way<'a>, Refusal> {
        let netlink = &self.environment.netlink;
        let hop = netlink.next_hop(ip, only.map(Interface::host_index));
        let hop = hop.map_err(|error| Refusal::new(Code::Failed, error))?;
        let no_way = |cause: String, cure: &str| Ok(Err(Diagnosis::new(cause, cure)));
        let (index, gateway) = match hop {
            Some(NextHop::Link { index, gateway }) => (index, gateway),
            Some(NextHop::Local) => {
                return no_way(format!("{ip} is this host's own address"), "ask from another host");
            }
            Some(_) => return no_way(format!("{ip} is a broadcast address"), "name one peer"),
            None => {
                let through =
                    only.map(|own| format!(" through {}", own.name())).unwrap_or_default();
                return no_way(
                    format!("the host has no route to {ip}{through}"),
                    &self.route_cure(),
                );
            }
        };
        let device = netlink.link_by_index(index).ok().flatten();
        let device = device.map_or(index.to_string(), |link| link.name);
        // Of a bond's ports, the one in use speaks for it.
        let below = self.interfaces.values().filter(|own| own.devices().any(|i| i == index));
        let Some(interface) = only.or(below.min_by_key(|own| (!own.is_up(), own.is_standby())))
        else {
            let cause = format!("the host routes {ip} through {device}, which is not ipoibd's");
            return no_way(cause, &self.route_cure());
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
    fn route_cure(&self) -> String {
        let cure = "give an interface an address in that subnet, or a route to it";
        match self.interfaces.values().find(|own| !own.is_up()) {
            Some(own) => format!("{cure}; note that {}", own.status(self.port_of(own)).why_down()),
            None => cure.into(),
        }
    }

    fn inquire(
        &self,
        interface: &Interface,
        hop: Target,
        mut steps: Steps,
        reply: Reply<Reachability>,
    ) {
        let port = self.port_of(interface);
        let status = interface.status(port);
        let facts = port.and_then(|port| Some((port, port.info()?, interface.link_record()?)));
        let Some((port, info, group)) = facts.filter(|_| interface.is_up()) else {
            let fault = Diagnosis::new(status.why_down(), "`ipoibd doctor` checks each step");
            return drop(reply.send(Ok(steps.end(Verdict::LinkDown, "interface", fault))));
        };
        if hop == Target::Port(port.guid()) {
            let fault = Diagnosis::new(format!("{hop} is our own port"), "ask from another host");
            return drop(reply.send(Ok(steps.end(Verdict::NoRoute, "route", fault))));
        }
        let link =
            LocalEnd { port: info.clone(), group: *group, is_limited: status.limited_member };
        let (name, port_name) = (interface.name(), port.name());
        let text = format!("{name} is up on {port_name}, in partition {}", group.pkey.full());
        steps.push(Finding::ok("interface", text));

        let inbox = self.environment.inbox.clone();
        let sa = SaReader::new(&inbox, port.guid());
        let inquiry = Inquiry { interface: interface.id, link, inbox, sa };
        tokio::spawn(async move { reply.send(inquiry.run(hop, steps).await) });
    }
}

/// Every interface has a route to these, so the host's choice among them would mean nothing.
fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
