//! Values that differ from host to host: those with placeholders, and host names as addresses.
//!
//! A value is checked twice: with example values when it is read, so that a mistake shows on any
//! host, and with the true ones when it is used.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use netlink::Cidr;

use super::value::{self, invalid};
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
pub(super) const EXAMPLE: Placeholders = Placeholders { hostname: "h", device: "d", port: 1, n: 1 };

impl Placeholders<'_> {
    /// Replaces each placeholder. Braces in the values themselves are left alone.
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
pub(super) fn check<T>(template: &str, parse: impl Fn(&str) -> Result<T>) -> Result<String> {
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

/// A name to look up, and the family of the address that is wanted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName {
    pub name: String,
    pub is_ipv6: bool,
}

/// Whether the text is meant as a name. The resolver would take a mistyped address such as
/// `10.0.1` for 10.0.0.1, so nothing that starts with a number counts.
pub(super) fn is_host_name(text: &str) -> bool {
    let first_label = text.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let is_number = match first_label.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => first_label.bytes().all(|byte| byte.is_ascii_digit()),
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.len() <= LONGEST_HOST_NAME && text.bytes().all(is_allowed) && !is_number
}

/// An entry of `addresses` as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressTemplate(String);

impl AddressTemplate {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The address on one host; `None` while its host name has none.
    pub fn resolve(
        &self,
        values: &Placeholders,
        look_up: impl FnOnce(HostName) -> Option<IpAddr>,
    ) -> Result<Option<Cidr>> {
        Ok(match Address::parse(&values.fill(&self.0)?)? {
            Address::Literal(address) => Some(address),
            Address::Named { host, prefix_len } => {
                look_up(host).map(|address| Cidr { address, prefix_len })
            }
        })
    }

    /// The entry as `ip` would spell it, if it is the same on every host.
    pub(super) fn normalized(&self) -> Option<Self> {
        self.0.parse::<Cidr>().ok().map(Self::from)
    }
}

impl FromStr for AddressTemplate {
    type Err = Diagnosis;

    fn from_str(text: &str) -> Result<Self> {
        check(text, Address::parse).map(Self)
    }
}

impl From<Cidr> for AddressTemplate {
    fn from(address: Cidr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for AddressTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An entry of `addresses` with its placeholders filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Address {
    Literal(Cidr),
    /// A prefix longer than 32 bits asks for the name's IPv6 address.
    Named {
        host: HostName,
        prefix_len: u8,
    },
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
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
