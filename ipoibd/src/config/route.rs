//! An entry of `routes`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink::{Prefix, Route};

use super::key::{Key, Table, keys};
use super::misspelling;
use super::node::{Fault, Node, Value};
use super::print::Print;
use super::template::{self, EXAMPLE, HostName, Placeholders};
use super::value::{self, excerpt, invalid};
use crate::diagnosis::Diagnosis;

pub(super) const ROUTE_EXAMPLE: &str = r#"write routes = [{ to = "default", via = "10.0.0.1" }]"#;
/// RFC 8200, 5.
pub const SMALLEST_IPV6_MTU: u16 = 1280;

keys! {
    pub const ROUTE_KEYS: &[Key<RouteTemplate>];

    /// An entry of `routes` as it was written.
    pub struct RouteTemplate {
        /// The network, such as 10.1.0.0/16, or "default"
        to: String = String::new() => one(|text| template::check(text, destination)),
            default_help("none"),
            details("Every route needs this key. The default route is IPv4, unless `via` or \
                `src` is an IPv6 address.");

        /// The gateway's address or host name, unless the network is on the link
        via: Option<String> = None => optional(|text| template::check(text, gateway));

        /// Of several routes to one network, the one with the lowest metric is used
        metric: Option<u32> = None => optional(value::metric),
            default_help("0 for IPv4, and 1024 for IPv6"),
            details("From 0 to 4294967295.");

        /// The source address to prefer, or its host name
        src: Option<String> = None => optional(|text| template::check(text, source)),
            default_help("the kernel's choice");

        /// The routing table: a number, main, local or default
        table: Option<u32> = None => optional(value::routing_table),
            default_help("that of the interface's VRF, or else main"),
            details("The three names are written as strings.");

        /// An MTU below the interface's
        mtu: Option<u16> = None => optional(value::mtu),
            default_help("the interface's"),
            details("From 68 to 4092, and for IPv6 at least 1280.");
    }

    not keys {}
}

impl Table for RouteTemplate {
    const KEYS: &[Key<Self>] = ROUTE_KEYS;

    fn unknown_key(key: &str) -> Diagnosis {
        misspelling::in_a_route(key)
    }

    fn finish(&mut self, node: &Node) -> Result<(), Fault> {
        let checked = if !matches!(node.value, Value::Table(_)) {
            Err(Diagnosis::new("a route is a table", ROUTE_EXAMPLE))
        } else if self.to.is_empty() {
            Err(Diagnosis::new("the route has no `to`", ROUTE_EXAMPLE))
        } else {
            self.resolve(&EXAMPLE, |_| None).map(drop)
        };
        checked.map_err(|diagnosis| node.fault(diagnosis))
    }
}

impl RouteTemplate {
    /// The route on one host; `None` while one of its host names has no address. `look_up` is
    /// asked for each of them even then.
    pub fn resolve(
        &self,
        values: &Placeholders,
        mut look_up: impl FnMut(HostName) -> Option<IpAddr>,
    ) -> Result<Option<Route>, Diagnosis> {
        let to = destination(&values.fill(&self.to)?)?;
        let via = self.via.as_ref().map(|via| gateway(&values.fill(via)?)).transpose()?;
        let src = self.src.as_ref().map(|src| source(&values.fill(src)?)).transpose()?;
        let literal = |role, host: &Option<Host>| match host {
            Some(Host::Literal(ip)) => Some((role, *ip)),
            _ => None,
        };
        let mut literals = literal("gateway", &via).into_iter().chain(literal("source", &src));
        // The default route is of the family of its gateway or its source.
        let any = match literals.clone().next() {
            Some((_, IpAddr::V6(_))) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let to = to.unwrap_or(Prefix { address: any, len: 0 });
        let is_ipv6 = to.address.is_ipv6();
        if let Some((role, ip)) = literals.find(|(_, ip)| ip.is_ipv6() != is_ipv6) {
            let cause = format!("the route to {} has the {role} {ip}", excerpt(&self.to));
            return Err(Diagnosis::new(cause, "make both IPv4, or both IPv6"));
        }
        if let Some(mtu) = self.mtu.filter(|&mtu| is_ipv6 && mtu < SMALLEST_IPV6_MTU) {
            let cause = format!("the IPv6 route to {} has the MTU {mtu}", excerpt(&self.to));
            return Err(Diagnosis::new(cause, format!("give {SMALLEST_IPV6_MTU} or more")));
        }

        let mut address = |host| match host {
            Host::Literal(ip) => Some(ip),
            Host::Named(name) => look_up(HostName { name, is_ipv6 }),
        };
        let (via, src) = (via.map(&mut address), src.map(&mut address));
        Ok((via != Some(None) && src != Some(None)).then(|| Route {
            to,
            via: via.flatten(),
            metric: self.metric,
            table: self.table,
            src: src.flatten(),
            mtu: self.mtu.map(u32::from),
        }))
    }

    /// The values that may hold placeholders.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        [&self.to].into_iter().chain(&self.via).chain(&self.src).map(String::as_str)
    }

    /// The entry as `ip` would spell it, if it is the same on every host.
    pub(super) fn normalized(&self) -> Option<Self> {
        let route = self.resolve(&EXAMPLE, |_| None).ok()??;
        (!self.texts().any(|text| text.contains('{'))).then(|| route.into())
    }
}

impl From<Route> for RouteTemplate {
    fn from(Route { to, via, metric, table, src, mtu }: Route) -> Self {
        Self {
            to: to.to_string(),
            via: via.map(|via| via.to_string()),
            metric,
            src: src.map(|src| src.to_string()),
            table,
            mtu: mtu.map(|mtu| mtu.try_into().unwrap_or(u16::MAX)),
        }
    }
}

impl Print for RouteTemplate {
    fn print(&self) -> Option<Node> {
        Some(Value::Table(self.normal_form()).into())
    }
}

/// A `via` or a `src` with its placeholders filled in.
enum Host {
    Literal(IpAddr),
    Named(String),
}

fn gateway(text: &str) -> Result<Host, Diagnosis> {
    host(text, "a gateway")
}

fn source(text: &str) -> Result<Host, Diagnosis> {
    host(text, "a source address")
}

fn host(text: &str, what: &str) -> Result<Host, Diagnosis> {
    match text.parse::<IpAddr>() {
        Ok(ip) if !ip.is_multicast() && !ip.is_unspecified() => Ok(Host::Literal(ip)),
        _ if template::is_host_name(text) => Ok(Host::Named(text.into())),
        _ => {
            let cure = "give an address such as 10.0.0.1 or a host name, with no prefix length";
            Err(invalid(text, what, cure))
        }
    }
}

/// `None` is the default route.
fn destination(text: &str) -> Result<Option<Prefix>, Diagnosis> {
    if text.eq_ignore_ascii_case("default") {
        return Ok(None);
    }
    let fault = || invalid(text, "a network", "give one such as 10.1.0.0/16, or \"default\"");
    let (address, len) = text.split_once('/').map_or((text, None), |(ip, len)| (ip, Some(len)));
    let address: IpAddr = address.parse().map_err(|_| fault())?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    let len = len.map_or(Some(bits), |len| len.parse().ok().filter(|&len: &u8| len <= bits));
    let len = len.ok_or_else(fault)?;
    let network = Prefix::of(address, len).address;
    if network != address {
        let cure = format!("write {network}/{len} for the network, or {address} for the one host");
        return Err(invalid(text, "the first address of its network", cure));
    }
    Ok(Some(Prefix { address, len }))
}
