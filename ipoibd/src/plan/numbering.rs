//! Which ports a table stands for, and the number `{n}` of each.

use std::collections::HashSet;

use fabric::LinkLayer;

use crate::config::{HostPort, InterfaceTable, pick_among};

/// A port that a table has taken. It stays taken while its adapter is away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumberedPort {
    /// See [`table_key`].
    pub table: String,
    pub n: usize,
    pub port: HostPort,
}

/// What identifies a table from one reading of the files to the next. A pattern may be widened
/// or narrowed without renumbering the interfaces that remain.
fn table_key(table: &InterfaceTable) -> String {
    if table.has_pattern() {
        return table.name.clone();
    }
    let device = table.device.as_ref().map(ToString::to_string).unwrap_or_default();
    format!("{}/{device}/{}", table.name, table.port.unwrap_or_default())
}

/// Gives the ports of a table that has gone to a new one that fits them all, as when it is renamed.
pub fn follow_renames<'a>(
    tables: impl Iterator<Item = &'a InterfaceTable> + Clone,
    numbered: &mut [NumberedPort],
) {
    let keys: HashSet<_> = tables.clone().map(table_key).collect();
    let known: HashSet<_> = numbered.iter().map(|own| own.table.clone()).collect();
    for table in tables.filter(|table| !known.contains(&table_key(table))) {
        let mut earlier = numbered.chunk_by_mut(|one, other| one.table == other.table);
        let is_renamed = |ports: &&mut [NumberedPort]| {
            !keys.contains(&ports[0].table) && ports.iter().all(|own| fits(table, &own.port))
        };
        if let Some(ports) =
            earlier.find(is_renamed).filter(|ports| table.has_pattern() || ports.len() == 1)
        {
            ports.iter_mut().for_each(|own| own.table = table_key(table));
        }
    }
}

/// The table's ports, by number. Those in `earlier` keep theirs, and a new port gets the lowest
/// that is free.
pub fn number_ports(
    table: &InterfaceTable,
    present: &[HostPort],
    earlier: &[NumberedPort],
) -> Vec<NumberedPort> {
    let key = table_key(table);
    let earlier: Vec<_> = earlier.iter().filter(|old| old.table == key).collect();
    let mut taken: Vec<NumberedPort> = Vec::new();
    let has = |taken: &[NumberedPort], port: &HostPort| {
        taken.iter().any(|own| own.port.name.guid == port.name.guid)
    };
    for &old in &earlier {
        let is_new = |port: &HostPort| earlier.iter().all(|e| e.port.name.guid != port.name.guid);
        // A renamed adapter has the same GUID, and a replacement has the same place.
        let renamed = present.iter().find(|port| port.name.guid == old.port.name.guid);
        let replaced =
            || present.iter().find(|port| has_same_place(port, &old.port) && is_new(port));
        // Under a name that the table does not match, it goes on as the port that it was.
        let port = renamed.or_else(replaced).filter(|port| fits(table, port));
        let port = port.unwrap_or(&old.port);
        if fits(table, port) && !has(&taken, port) && taken.iter().all(|own| own.n != old.n) {
            taken.push(NumberedPort { port: port.clone(), ..old.clone() });
        }
    }
    if table.has_pattern() || taken.is_empty() {
        for port in candidates(table, present) {
            if !has(&taken, port) {
                let n = (0..).find(|&n| taken.iter().all(|own| own.n != n)).unwrap_or_default();
                taken.push(NumberedPort { table: key.clone(), n, port: port.clone() });
            }
        }
    }
    taken.sort_by_key(|own| own.n);
    taken
}

fn has_same_place(one: &HostPort, other: &HostPort) -> bool {
    let is_same_adapter =
        if one.pci.is_some() { one.pci == other.pci } else { one.name.device == other.name.device };
    is_same_adapter && one.name.port == other.name.port
}

/// A virtual function has the GUID 0, and cannot be used, until its host gives it one.
fn fits(table: &InterfaceTable, port: &HostPort) -> bool {
    port.name.link_layer == LinkLayer::InfiniBand
        && port.name.guid.0 != 0
        && port.fits(table.device.as_ref())
        && table.port.is_none_or(|number| number == port.name.port)
}

/// The present ports that the table stands for, in the order of their numbers.
fn candidates<'a>(table: &InterfaceTable, present: &'a [HostPort]) -> Vec<&'a HostPort> {
    let mut ports: Vec<_> = present.iter().filter(|port| fits(table, port)).collect();
    if !table.has_pattern() {
        let picked = pick_among(present, table.device.as_ref(), table.port).ok();
        ports.retain(|port| Some(&port.name) == picked.as_ref());
    }
    ports.sort_by_key(|&HostPort { name, pci }| {
        // The length comes before the digits, so that mlx5_2 comes before mlx5_10.
        let stem = name.device.trim_end_matches(|c: char| c.is_ascii_digit());
        (pci.is_none(), *pci, stem, name.device.len(), &name.device, name.port)
    });
    ports
}
