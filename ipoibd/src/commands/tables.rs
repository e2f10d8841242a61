//! The snapshots as tables, with numbers written as the InfiniBand tools write them.

use std::fmt::Debug;
use std::net::IpAddr;

use crate::output::{Table, or_dash, printable};
use crate::report::{Groups, Holder, LinkState, Neighbours, Status, Why};

pub fn status(status: &Status) -> String {
    let header = [
        "NAME", "STATE", "DEVICE", "PORT", "PKEY", "MTU", "LID", "QPN", "QKEY", "SL", "MAC", "GID",
    ];
    let rows = status.interfaces.iter().map(|interface| {
        [
            interface.name.clone(),
            word(interface.state),
            or_dash(interface.device.as_ref()),
            or_dash(interface.port),
            or_dash(interface.pkey),
            or_dash(interface.mtu),
            or_dash(interface.lid),
            or_dash(interface.qpn),
            or_dash(interface.qkey),
            or_dash(interface.sl),
            or_dash(interface.mac),
            or_dash(interface.gid),
        ]
    });
    let notes = status.interfaces.iter().filter_map(|interface| match interface.state {
        LinkState::Down => Some(interface.why_down()),
        LinkState::Up => Some(format!("{}: {}", interface.name, interface.reason.as_ref()?)),
    });
    let notes: String = notes.map(|note| printable(&note) + "\n").collect();
    format!("{}{}{notes}", Table::new(header, rows), if notes.is_empty() { "" } else { "\n" })
}

pub fn groups(groups: &Groups) -> String {
    let header = ["PORT", "MGID", "MLID", "STATE", "MEMBER", "ATTACHED", "HELD BY", "REASON"];
    let rows = groups.groups.iter().map(|group| {
        [
            format!("{}/{}", group.device, group.port),
            group.mgid.to_string(),
            or_dash(group.mlid),
            word(group.state),
            group.join_state.to_string(),
            if group.attached { "yes" } else { "no" }.into(),
            list(group.holders.iter().map(holder), ", "),
            group.reason.clone().unwrap_or_default(),
        ]
    });
    Table::new(header, rows).to_string()
}

fn holder(holder: &Holder) -> String {
    let why = match &holder.why {
        Why::Broadcast => "broadcast".into(),
        Why::Host { groups } => format!("host {}", addresses(groups)),
        Why::Guest => "guest".into(),
        Why::Sender => "sender".into(),
        Why::Client { pid: Some(pid) } => format!("client pid {pid}"),
        Why::Client { pid: None } => "client".into(),
    };
    format!("{} ({why})", holder.interface)
}

pub fn neighbours(neighbours: &Neighbours) -> String {
    let header = ["INTERFACE", "IP", "MAC", "QPN", "GID", "LID", "KIND", "STATE"];
    let rows = neighbours.neighbours.iter().map(|neighbour| {
        [
            neighbour.interface.clone(),
            addresses(&neighbour.ips),
            neighbour.mac.to_string(),
            or_dash(neighbour.qpn),
            or_dash(neighbour.gid),
            or_dash(neighbour.lid),
            word(neighbour.kind),
            word(neighbour.state),
        ]
    });
    Table::new(header, rows).to_string()
}

fn addresses(addresses: &[IpAddr]) -> String {
    list(addresses.iter().map(IpAddr::to_string), ",")
}

fn list(items: impl Iterator<Item = String>, separator: &str) -> String {
    or_dash(items.reduce(|so_far, item| so_far + separator + &item))
}

/// A one-word variant's name, as JSON has it.
fn word(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}
