//! What belongs to an interface, and has no key in a file.

use netlink::{LinkKind, NeighbourKind, Route, Rule, Sysctls};

use super::Source;
use crate::config::InterfaceConfig;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::inventory::Role;

const AT_BOOT: &str = "see that a network manager or a script sets it at each boot";

pub fn list(
    source: &Source,
    config: &InterfaceConfig,
    rules: &[Rule],
    losses: &mut Vec<Diagnosis>,
) {
    let link = &source.holder.link;
    if !link.up {
        losses.push(Diagnosis::new(
            "it is down, so the kernel shows none of its routes and IPv6 addresses",
            "set it up and import again, or add them; ipoibd will set it up",
        ));
    } else if !link.carrier {
        let cause = "it has no link, and the boot would wait for one";
        losses.push(Diagnosis::new(cause, "remove its table if it is not meant to work"));
    }
    losses.extend(source.master.map(|master| {
        let kind = match master.link.kind {
            LinkKind::Vrf { .. } => "the VRF ",
            LinkKind::Bond { .. } => "the bond ",
            LinkKind::Team { .. } => "the team ",
            LinkKind::Tun | LinkKind::Bridge | LinkKind::Other => "",
        };
        let cause = format!("the file does not make it a port of {kind}{}", master.link.name);
        Diagnosis::new(cause, "have a network manager do that for ipoibd's Ethernet interface")
    }));
    for rule in rules.iter().filter(|rule| concerns(rule, source, config)) {
        losses.push(Diagnosis::new(format!("the file cannot hold the rule \"{rule}\""), AT_BOOT));
    }
    let group = format!("the file cannot hold the link's group {}", link.group);
    losses.extend((link.group != 0).then(|| Diagnosis::new(group, AT_BOOT)));
    losses.extend(sysctls(source));
    for neighbour in &source.snapshot.neighbours {
        let kind = match neighbour.kind {
            NeighbourKind::Learned { .. } => continue,
            NeighbourKind::Permanent => "static",
            NeighbourKind::Proxy => "proxy",
        };
        let cause = format!("the file cannot hold the {kind} neighbour {}", neighbour.ip);
        losses.push(Diagnosis::new(cause, "if it is still needed, have a script enter it"));
    }
    if let (Role::Kernel(_), Some(token)) = (&source.holder.role, link.ipv6.and_then(|v6| v6.token))
    {
        let cause = format!("the file cannot hold the IPv6 token {token}");
        losses.push(Diagnosis::new(cause, "ipoibd makes its own from the port's GUID"));
    }
}

/// Whether the rule names the interface, one of its addresses or a table of its routes.
fn concerns(rule: &Rule, source: &Source, config: &InterfaceConfig) -> bool {
    let usual = [Route::DEFAULT_TABLE, Route::MAIN_TABLE, Route::LOCAL_TABLE];
    let mut tables = source.snapshot.routes.iter().filter_map(|route| route.summary().table);
    let has_address = |network: &netlink::Prefix| {
        config.addresses.iter().any(|cidr| network.contains(cidr.address))
    };
    [&rule.iif, &rule.oif].into_iter().flatten().any(|name| name == source.name())
        || rule.from.iter().chain(&rule.to).any(has_address)
        || tables.any(|table| rule.table == Some(table) && !usual.contains(&table))
}

/// Those that a new interface would not get.
fn sysctls(source: &Source) -> Vec<Diagnosis> {
    let (own, default) = (&source.snapshot.sysctls, Sysctls::of("default"));
    // Only the first namespace shows the defaults for neighbours, but `lo` starts with them.
    let lacks = |folder| default.iter().all(|(own, ..)| own != folder);
    let loopback = Sysctls::of("lo");
    let of_neighbours = own.differing(&loopback).filter(|&(folder, ..)| lacks(folder));
    let entry = source.name().replace('.', "/");
    let loss = |(folder, name, value): (&str, &str, &str)| {
        let sysctl = format!("net.{}.{entry}.{name} = {value}", folder.replace('/', "."));
        Diagnosis::new(
            format!("the file cannot hold the sysctl {sysctl}"),
            "put it in /etc/sysctl.d",
        )
    };
    own.differing(&default).chain(of_neighbours).map(loss).collect()
}
