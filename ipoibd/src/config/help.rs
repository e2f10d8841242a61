//! The keys as `ipoibd.toml(5)` describes them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use wire::PKey;

use super::device::DeviceChoice;
use super::dhcp::DhcpClientId;
use super::key::{Key, Table};
use super::node::Value;
use super::route::RouteTemplate;
use super::settings::{Config, InterfaceTable};
use super::template::AddressTemplate;

/// What the manual says of one key. Words in backquotes are literal.
pub struct KeyHelp {
    pub name: &'static str,
    pub kind: String,
    pub default: String,
    pub flag: Option<&'static str>,
    pub description: String,
}

/// Each table's name, and its keys.
pub fn key_help() -> [(&'static str, Vec<KeyHelp>); 3] {
    [
        ("daemon", of_table::<Config>()),
        ("interface", of_table::<InterfaceTable>()),
        ("route", of_table::<RouteTemplate>()),
    ]
}

fn of_table<T: Table>() -> Vec<KeyHelp> {
    let table = T::default();
    let help = |key: &Key<T>| {
        let value = (key.print)(&table).filter(|node| node.value != Value::List(Vec::new()));
        let default = key.default_help.map(String::from).or(value.map(|node| format!("`{node}`")));
        KeyHelp {
            name: key.name,
            kind: (key.kind)(&table),
            default: default.unwrap_or("none".into()),
            flag: key.flag,
            description: format!("{}. {}", key.help, key.details).trim_end().into(),
        }
    };
    T::KEYS.iter().map(help).collect()
}

/// The TOML type in which a setting is written.
pub trait Kind {
    fn kind() -> String;
}

pub fn kind_of<T: Kind>(_setting: &T) -> String {
    T::kind()
}

macro_rules! kind {
    ($name:literal: $($type:ty),+) => {$(
        impl Kind for $type {
            fn kind() -> String {
                $name.into()
            }
        }
    )+};
}

kind!("string": String, PathBuf, SocketAddr, PKey, DeviceChoice, DhcpClientId, AddressTemplate);
kind!("integer": i8, u8, u16, u32, usize, Duration);
kind!("boolean": bool);
kind!("table": RouteTemplate);

impl<T: Kind> Kind for Option<T> {
    fn kind() -> String {
        T::kind()
    }
}

impl<T: Kind> Kind for Vec<T> {
    fn kind() -> String {
        format!("list of {}s", T::kind())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::node::Node;

    /// Returns how many of the keys' details start with a range.
    fn check_ranges<T: Table>() -> usize {
        let ranges = T::KEYS.iter().filter_map(|key| {
            let (least, rest) = key.details.strip_prefix("From ")?.split_once(" to ")?;
            let most = rest.split([' ', ',', '.']).next()?;
            Some((key, [least, most].map(|number| number.parse::<i64>().unwrap())))
        });
        let check = |(key, [least, most]): &(&Key<T>, [i64; 2])| {
            let is_read = |number| (key.read)(&mut T::default(), &Node::text(number)).is_ok();
            let outcomes = [least - 1, *least, *most, most + 1].map(is_read);
            assert_eq!(outcomes, [false, true, true, false], "{}", key.name);
        };
        ranges.inspect(check).count()
    }

    #[test]
    fn each_range_is_the_parsers() {
        let counts = [
            check_ranges::<Config>(),
            check_ranges::<InterfaceTable>(),
            check_ranges::<RouteTemplate>(),
        ];
        assert!(!counts.contains(&0));
    }

    #[test]
    fn the_default_interval_of_audits_is_the_engines() {
        let keys = of_table::<Config>();
        let key = keys.iter().find(|key| key.name == "audit_interval").unwrap();
        let engines = mcast_core::Config::default().audit_interval;
        assert_eq!(key.default, engines.as_secs().to_string());
    }
}
