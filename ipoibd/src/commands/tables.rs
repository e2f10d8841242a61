//! The snapshots as tables, with numbers written as the InfiniBand tools write them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;

use wire::PKey;

use crate::output::{Table, or_dash, printable};
use crate::report::{
    AddressState, Groups, Holder, InterfaceAddress, InterfaceStatus, LinkState, Neighbours, Status,
    Why,
};

/// The table names no more addresses for one interface.
const MOST_ADDRESSES: usize = 16;

pub fn status(status: &Status) -> String {
    let header = [
        "NAME", "STATE", "DEVICE", "PORT", "PKEY", "MTU", "LID", "QPN", "QKEY", "SL", "MAC", "GID",
    ];
    let rows =
        status.interfaces.iter().map(|interface| {
            [
                interface.name.clone(),
                word(interface.state),
                or_dash(interface.device.as_ref()),
                or_dash(interface.port),
                // `ibv_devinfo` and sysfs show a limited member's key without the membership bit.
                or_dash(interface.pkey.map(|pkey| {
                    if interface.limited_member { PKey(pkey.0 & 0x7fff) } else { pkey }
                })),
                or_dash(interface.mtu),
                or_dash(interface.lid),
                or_dash(interface.qpn),
                or_dash(interface.qkey),
                or_dash(interface.sl),
                or_dash(interface.mac),
                or_dash(interface.gid),
            ]
        });
    let none = status.interfaces.is_empty().then(|| "the daemon has no interface".into());
    let notes = status.interfaces.iter().flat_map(notes).chain(none).chain(sources(status));
    let notes: String = notes.map(|note| printable(&note) + "\n").collect();
    format!("{}{}{notes}", Table::new(header, rows), if notes.is_empty() { "" } else { "\n" })
}

/// Gives a line to each source of settings, unless the command line is the only source.
fn sources(status: &Status) -> Vec<String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for interface in &status.interfaces {
        let source = match (interface.source.as_deref(), &interface.owner) {
            (Some("add"), Some(owner)) => format!("added by {owner}"),
            (Some("add"), None) => "added with `ipoibd add`".into(),
            (Some(source), _) => format!("from {source}"),
            (None, _) => continue,
        };
        names.entry(source).or_default().push(interface.name.as_str());
    }
    if names.keys().eq(["from flags"]) {
        return Vec::new();
    }
    names.iter().map(|(source, names)| format!("{source}: {}", names.join(", "))).collect()
}

/// What an interface's row cannot show.
fn notes(interface: &InterfaceStatus) -> Vec<String> {
    let is_up = interface.state == LinkState::Up;
    let moved = interface.moved.as_ref().map(ToString::to_string);
    let addresses = own_addresses(interface);
    let facts = [
        addresses.as_deref(),
        moved.as_deref(),
        interface.reason.as_deref().filter(|_| is_up),
        (is_up && interface.sm_reachable == Some(false)).then_some(
            "the subnet manager does not answer, so no new peer or group can be reached",
        ),
        interface.limited_member.then_some(
            "the port is a limited member of the partition, and reaches only its full members",
        ),
    ];
    let audit = match interface.audit.as_deref() {
        Some("rejoin") => Some(
            "the subnet administrator does not list the port's memberships, so they are checked \
             by joining again, which is slower",
        ),
        Some("off") => {
            Some("memberships are not checked, so one that is lost in silence stays lost")
        }
        _ => None,
    };
    let rings = interface.rx_buffers.zip(interface.tx_buffers).zip(interface.workers);
    let rings = rings.map(|((rx, tx), n)| format!("workers {n}, rx_buffers {rx}, tx_buffers {tx}"));
    let kinds = Some(interface.checksum_offload.join(", ")).filter(|kinds| !kinds.is_empty());
    let checksums = kinds.map(|kinds| format!("the adapter fills in the checksums of {kinds}"));
    let diagnoses = interface.problems.iter().chain(&interface.warnings).map(ToString::to_string);
    let facts = facts
        .into_iter()
        .chain([audit, rings.as_deref(), checksums.as_deref()])
        .flatten()
        .map(String::from)
        .chain(diagnoses.filter(|line| Some(line) != interface.reason.as_ref()));
    let down = (!is_up).then(|| interface.why_down());
    down.into_iter().chain(facts.map(|fact| format!("{}: {fact}", interface.name))).collect()
}

/// If there are too many to name, those that cannot be used are named first.
fn own_addresses(interface: &InterfaceStatus) -> Option<String> {
    let mut addresses: Vec<_> = interface.addresses.as_ref()?.iter().collect();
    if addresses.is_empty() {
        return (!interface.guests_only).then(|| "no IP address".into());
    }
    let left_out = addresses.len().saturating_sub(MOST_ADDRESSES);
    if left_out > 0 {
        addresses.sort_by_key(|own| own.state);
    }
    let describe = |own: &InterfaceAddress| {
        let mut text = own.address.to_string();
        if own.interface != interface.name {
            text += &format!(" on {}", own.interface);
        }
        if own.state != AddressState::Usable {
            text += &format!(" ({})", word(own.state));
        }
        text
    };
    let rest = (left_out > 0).then(|| format!("and {left_out} more, which --json lists"));
    let named = addresses.into_iter().take(MOST_ADDRESSES).map(describe);
    Some(format!("addresses {}", list(named.chain(rest), ", ")))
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
        Why::Kernel => "watching the kernel".into(),
        Why::Sender => "sender".into(),
        Why::Client { pid: Some(pid) } => format!("client pid {pid}"),
        Why::Client { pid: None } => "client".into(),
    };
    format!("{} ({why})", holder.interface)
}

pub fn neighbours(neighbours: &Neighbours) -> String {
    let header = ["INTERFACE", "IP", "MAC", "QPN", "GID", "LID", "KIND", "STATE", "HEARD", "NODE"];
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
            or_dash(neighbour.last_heard_seconds.map(|seconds| format!("{seconds}s ago"))),
            or_dash(neighbour.node_description.as_ref()),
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
