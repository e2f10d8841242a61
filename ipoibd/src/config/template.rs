//! Values that differ from host to host: those with placeholders, and host names as addresses.
//!
//! A value is checked twice: with example values when it is read, so that a mistake shows on any
//! host, and with the true ones when it is used.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink::{Cidr, Prefix, Route};

use super::value::{self, excerpt, invalid};
use crate::diagnosis::Diagnosis;

type Result<T> = std::result::Result<T, Diagnosis>;

/// The limit of RFC 1035, 2.3.4, without the root's dot and the first length byte.
const LONGEST_HOST_NAME: usize = 253;

/// What the placeholders stand for.
#[derive(Clone, Copy, Debug)]
pub struct Placeholders<'a> {
    pub hostname: &'a str,
    pub device: &'a str,
    pub port: u8,
    pub n: usize,
}

/// The shortest values, so that whatever is too long with these is too long on every host.
const EXAMPLE: Placeholders = Placeholders { hostname: "h", device: "d", port: 1, n: 1 };

impl Placeholders<'_> {
    /// Replaces each placeholder. What a value brings in is not looked at again.
    pub fn fill(&self, template: &str) -> Result<String> {
        let mut pieces = template.split('{');
        let mut text = String::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let (value, rest) = match piece.split_once('}') {
                Some(("hostname", rest)) => (self.hostname.into(), rest),
                Some(("device", rest)) => (self.device.into(), rest),
                Some(("port", rest)) => (self.port.to_string(), rest),
                Some(("n", rest)) => (self.n.to_string(), rest),
                _ => {
                    let unknown = piece.split_inclusive('}').next().unwrap_or_default();
                    let cure = "use {hostname}, {device}, {port} or {n}";
                    return Err(invalid(&format!("{{{unknown}"), "a placeholder", cure));
                }
            };
            text.extend([&value, rest]);
        }
        Ok(text)
    }

    /// Braces are allowed in an interface's name, so one with no valid placeholders stands as it is.
    pub fn fill_name(&self, template: &str) -> Result<String> {
        match self.fill(template) {
            Ok(name) => value::interface_name(&name),
            Err(fault) => value::interface_name(template).map_err(|_| fault),
        }
    }
}

/// Why the text's braces are not placeholders, if they are not.
pub fn unknown_placeholder(template: &str) -> Option<Diagnosis> {
    EXAMPLE.fill(template).err()
}

/// Whether the text cannot be filled in before its port is known.
pub fn needs_port(template: &str) -> bool {
    template.contains("{device}") || template.contains("{port}")
}

/// Whether the ports of one table can each get another value.
pub fn varies_by_port(template: &str) -> bool {
    needs_port(template) || template.contains("{n}")
}

/// Checks `template` with example values, and says so if the fault is in the result.
fn check<T>(template: &str, parse: impl Fn(&str) -> Result<T>) -> Result<String> {
    let example = EXAMPLE.fill(template)?;
    match parse(&example) {
        Ok(_) => Ok(template.into()),
        Err(fault) if example == template => Err(fault),
        Err(Diagnosis { cause, cure }) => {
            Err(Diagnosis::new(format!("with its placeholders filled in, {cause}"), cure))
        }
    }
}

/// Checks the value of `name`.
pub fn name(text: &str) -> Result<String> {
    match unknown_placeholder(text) {
        Some(_) => EXAMPLE.fill_name(text),
        None => check(text, value::interface_name),
    }
}

/// Checks an entry of `addresses`.
pub fn address(text: &str) -> Result<String> {
    check(text, Address::parse)
}

/// Checks a route's `to`.
pub fn destination(text: &str) -> Result<String> {
    check(text, parse_destination)
}

/// Checks a route's `via`.
pub fn gateway(text: &str) -> Result<String> {
    check(text, Gateway::parse)
}

/// A question for the system's resolver.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName {
    pub name: String,
    pub is_ipv6: bool,
}

/// Whether the text is meant as a name. The resolver would take a mistyped address such as
/// `10.0.1` for 10.0.0.1, so nothing that starts with a number counts.
fn is_host_name(text: &str) -> bool {
    let first_label = text.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let is_number = match first_label.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => first_label.bytes().all(|byte| byte.is_ascii_digit()),
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.len() <= LONGEST_HOST_NAME && text.bytes().all(is_allowed) && !is_number
}

/// An entry of `addresses` with its placeholders filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Literal(Cidr),
    /// A prefix longer than 32 bits asks for the name's IPv6 address.
    Named {
        host: HostName,
        prefix_len: u8,
    },
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if text.trim().contains([',', ' ']) {
            let cure = r#"write a list such as ["10.0.0.2/24", "fd00::2/64"], or repeat --address"#;
            return Err(invalid(text, "one address", cure));
        }
        let (name, length) = text.split_once('/').unwrap_or((text, ""));
        if !is_host_name(name) {
            return value::address(text).map(Self::Literal);
        }
        let Some(prefix_len) = length.parse().ok().filter(|&length: &u8| length <= 128) else {
            let cure = "write an address such as 10.0.0.2/24, or a host name with a prefix length \
                        such as node7-ib/24; for DHCP, give no address and run a client";
            return Err(invalid(text, "an address with a prefix length", cure));
        };
        let host = HostName { name: name.into(), is_ipv6: prefix_len > 32 };
        Ok(Self::Named { host, prefix_len })
    }
}

/// A route's `via` with its placeholders filled in.
enum Gateway {
    Literal(IpAddr),
    Named(String),
}

impl Gateway {
    fn parse(text: &str) -> Result<Self> {
        match text.parse::<IpAddr>() {
            Ok(ip) if !ip.is_multicast() && !ip.is_unspecified() => Ok(Self::Literal(ip)),
            _ if is_host_name(text) => Ok(Self::Named(text.into())),
            _ => {
                let cure = "give an address such as 10.0.0.1 or a host name, with no prefix length";
                Err(invalid(text, "a gateway", cure))
            }
        }
    }
}

/// `None` is the default route, whose family is its gateway's.
fn parse_destination(text: &str) -> Result<Option<Prefix>> {
    if text.eq_ignore_ascii_case("default") {
        return Ok(None);
    }
    let fault = || invalid(text, "a network", "give one such as 10.1.0.0/16, or \"default\"");
    let (address, len) = text.split_once('/').map_or((text, None), |(ip, len)| (ip, Some(len)));
    let address: IpAddr = address.parse().map_err(|_| fault())?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    let len = len.map_or(Some(bits), |len| len.parse().ok().filter(|&len: &u8| len <= bits));
    let len = len.ok_or_else(fault)?;
    let host_bits = u32::from(bits - len);
    let network: IpAddr = match address {
        IpAddr::V4(ip) => (ip & Ipv4Addr::from_bits(u32::MAX.unbounded_shl(host_bits))).into(),
        IpAddr::V6(ip) => (ip & Ipv6Addr::from_bits(u128::MAX.unbounded_shl(host_bits))).into(),
    };
    if network != address {
        let cure = format!("write {network}/{len} for the network, or {address} for the one host");
        return Err(invalid(text, "the first address of its network", cure));
    }
    Ok(Some(Prefix { address, len }))
}

/// An entry of `routes` as it was written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RouteTemplate {
    pub to: String,
    pub via: Option<String>,
    pub metric: Option<u32>,
}

impl RouteTemplate {
    /// The route and, if its `via` is still to be looked up, that gateway's name.
    pub fn fill(&self, values: &Placeholders) -> Result<(Route, Option<HostName>)> {
        let to = parse_destination(&values.fill(&self.to)?)?;
        let gateway = self.via.as_ref().map(|via| Gateway::parse(&values.fill(via)?));
        let (via, name) = match gateway.transpose()? {
            Some(Gateway::Literal(ip)) => (Some(ip), None),
            Some(Gateway::Named(name)) => (None, Some(name)),
            None => (None, None),
        };
        let any = match via {
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let to = to.unwrap_or(Prefix { address: any, len: 0 });
        let is_ipv6 = to.address.is_ipv6();
        if let Some(via) = via.filter(|via| via.is_ipv6() != is_ipv6) {
            let cause = format!("the route to {} has the gateway {via}", excerpt(&self.to));
            return Err(Diagnosis::new(cause, "make both IPv4, or both IPv6"));
        }
        Ok((
            Route { via, metric: self.metric, ..Route::new(to) },
            name.map(|name| HostName { name, is_ipv6 }),
        ))
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fill(&EXAMPLE).map(drop)
    }

    /// Its `to` and its `via`.
    pub fn texts(&self) -> impl Iterator<Item = &String> {
        [&self.to].into_iter().chain(&self.via)
    }

    /// The route, if it is the same on every host.
    pub(super) fn literal(&self) -> Option<Route> {
        let (route, gateway_name) = self.fill(&EXAMPLE).ok()?;
        (gateway_name.is_none() && !self.texts().any(|text| text.contains('{'))).then_some(route)
    }
}

impl From<Route> for RouteTemplate {
    fn from(Route { to, via, metric, .. }: Route) -> Self {
        Self { to: to.to_string(), via: via.map(|via| via.to_string()), metric }
    }
}
