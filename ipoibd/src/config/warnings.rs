//! Settings that are allowed, but seldom meant.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::IpAddr;

use super::settings::InterfaceConfig;
use super::template::{needs_port, unknown_placeholder, varies_by_port};

/// Enough to show a mistake that was copied into every table.
const MOST_WARNINGS: usize = 20;

/// One sentence for each setting that is probably a mistake, with its cure.
pub fn warnings<A: Display, R>(tables: &[InterfaceConfig<A, R>]) -> Vec<String> {
    const CURE: &str = "peers will reach it through either one";
    let mut warnings = Vec::new();
    let mut holders = HashMap::new();
    for (index, table) in tables.iter().enumerate() {
        let name = &table.name;
        if let Some(fault) = unknown_placeholder(name) {
            warnings.push(format!("the name {name} is used as it is, because {fault}"));
        }
        if table.has_pattern() && !varies_by_port(name) {
            warnings.push(format!(
                "only the first port that matches can have the name {name}: put {{n}} in it"
            ));
        }
        if let Some(device) = table.device.as_ref().filter(|own| own.to_string().contains('{')) {
            warnings.push(format!(
                "braces have no meaning in `device`, so {device} matches no adapter: write a \
                 pattern such as mlx5_[01]"
            ));
        }
        for address in own_addresses(&table.addresses) {
            // The same text can mean two addresses if it names the port.
            let is_same_everywhere = !needs_port(&address);
            let (first, other) = *holders.entry(address.clone()).or_insert((index, name));
            if first != index && is_same_everywhere {
                warnings.push(format!("{address} is on both {other} and {name}: {CURE}"));
            } else if table.has_pattern() && varies_by_port(name) && !varies_by_port(&address) {
                warnings.push(format!(
                    "{address} will be on every interface {name}: put {{n}} in the address"
                ));
            }
        }
    }
    warnings.truncate(MOST_WARNINGS);
    warnings
}

/// The addresses without their prefix lengths. Link-local ones are left out, because each may be
/// on many links.
fn own_addresses(addresses: &[impl Display]) -> impl Iterator<Item = String> {
    addresses.iter().map(ToString::to_string).filter_map(|entry| {
        let text = entry.split('/').next()?;
        match text.parse() {
            Ok(IpAddr::V6(ip)) if ip.is_unicast_link_local() => None,
            Ok(ip) => Some(ip.to_string()),
            Err(_) => Some(text.into()),
        }
    })
}
