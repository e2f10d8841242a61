//! Snapshots of the daemon's state. Tables, JSON and metrics are views of these.

mod diagnoses;
pub(crate) mod plain;
mod reachability;
mod stats;

use std::net::IpAddr;

use netlink::Cidr;
use serde::{Deserialize, Serialize};
use wire::sa::JoinState;
use wire::{Gid, Guid, Lid, Mac, Mgid, PKey, QKey, Qpn, Rate};

use crate::diagnosis::Diagnosis;
pub use reachability::{Finding, Outcome, Reachability, Target, Verdict};
pub use stats::{Bucket, Counts, DaemonStats, Histogram, InterfaceStats, PortStats, Stats};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub interfaces: Vec<InterfaceStatus>,
}

/// One interface. What is not yet known is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InterfaceStatus {
    pub name: String,
    pub state: LinkState,
    /// Why it is down or, if it is up, why the first of `unresolved` has no address.
    pub reason: Option<String>,
    pub ifindex: Option<u32>,
    /// Where it is, if it has been moved to another network namespace. It has no `ifindex` then.
    pub moved: Option<Moved>,
    /// The IP addresses that it has now, whoever gave them.
    pub addresses: Option<Vec<InterfaceAddress>>,
    pub device: Option<String>,
    pub port: Option<u8>,
    #[serde(with = "plain")]
    pub guid: Option<Guid>,
    #[serde(with = "plain")]
    pub mac: Option<Mac>,
    #[serde(with = "plain")]
    pub qpn: Option<Qpn>,
    #[serde(with = "plain")]
    pub gid: Option<Gid>,
    #[serde(with = "plain")]
    pub lid: Option<Lid>,
    #[serde(with = "plain")]
    pub sm_lid: Option<Lid>,
    #[serde(with = "plain")]
    pub pkey: Option<PKey>,
    #[serde(with = "plain")]
    pub qkey: Option<QKey>,
    /// The interface's MTU, without the IPoIB header.
    pub mtu: Option<u32>,
    pub sl: Option<u8>,
    /// The broadcast group's rate.
    #[serde(with = "plain", rename = "rate_mbps")]
    pub rate: Option<Rate>,
    /// Whether the daemon leaves no group, because a kernel interface may need the membership.
    pub shared: bool,
    pub offload: bool,
    /// The kinds of outgoing packet whose checksums are left to the adapter, such as `tcp4`.
    pub checksum_offload: Vec<String>,
    /// The packet threads, and how many of them have a queue of the TAP to send from.
    pub workers: Option<usize>,
    pub tap_queues: Option<usize>,
    /// The packet threads' nice value.
    pub nice: Option<i32>,
    pub rx_buffers: Option<u32>,
    pub tx_buffers: Option<u32>,
    /// What was asked for and is not in force. The link may be up meanwhile.
    #[serde(flatten, with = "diagnoses::problems")]
    pub problems: Vec<Diagnosis>,
    /// What is in force and probably not meant.
    #[serde(flatten, with = "diagnoses::warnings")]
    pub warnings: Vec<Diagnosis>,
    /// Whether the port is only a limited member of the partition, and so cannot reach others
    /// that are.
    pub limited_member: bool,
    /// How the port's memberships are checked at the SA.
    pub audit: Option<String>,
    /// Whether the SA answers the port's requests.
    pub sm_reachable: Option<bool>,
    /// Where its settings came from: a file's path, `flags` or `add`.
    pub source: Option<String>,
    /// The label that the program which added it gave.
    pub owner: Option<String>,
    pub guests_only: bool,
    /// Whether `wait` passes over it while its device is absent.
    pub optional: bool,
    /// Whether the host has no port that fits its `device`.
    pub device_absent: bool,
    /// The host names in its settings that have no address yet.
    pub unresolved: Vec<String>,
    /// The IPv6 addresses in its settings that duplicate address detection has not passed.
    pub tentative: Vec<IpAddr>,
    /// Those of its addresses that another node has.
    pub duplicates: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InterfaceAddress {
    #[serde(serialize_with = "plain::serialize", deserialize_with = "plain::any_cidr")]
    pub address: Cidr,
    /// The link that has it: the interface itself, or a bond, a bridge or an ipvlan above it.
    pub interface: String,
    pub state: AddressState,
}

/// What duplicate address detection says. The order is that of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AddressState {
    /// Another node has it.
    Duplicate,
    Tentative,
    Usable,
}

/// An interface's place in another network namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Moved {
    /// Its name there.
    pub name: String,
    /// The namespace's name and id, as `ip netns list-id` shows them, if it has any.
    pub netns: Option<String>,
    pub netnsid: Option<i32>,
}

impl std::fmt::Display for Moved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let namespace = match (&self.netns, self.netnsid) {
            (Some(name), _) => format!("the network namespace {name}"),
            (None, Some(id)) => format!("the network namespace with the id {id}"),
            (None, None) => "another network namespace".into(),
        };
        write!(f, "the interface has been moved to {namespace}, where it is {}", self.name)
    }
}

impl InterfaceStatus {
    pub(crate) fn why_down(&self) -> String {
        format!("{} is down: {}", self.name, self.reason.as_deref().unwrap_or("it is starting"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    /// It carries traffic.
    Up,
    #[default]
    Down,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Groups {
    pub groups: Vec<Group>,
}

/// One port's membership of one group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub device: String,
    pub port: u8,
    #[serde(with = "plain")]
    pub mgid: Mgid,
    #[serde(with = "plain")]
    pub mlid: Option<Lid>,
    pub state: GroupState,
    /// What the SA has granted.
    #[serde(with = "plain")]
    pub join_state: JoinState,
    /// Whether a QP of ours is attached.
    pub attached: bool,
    /// Why it is not joined, or not attached.
    pub reason: Option<String>,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupState {
    #[default]
    Joining,
    Joined,
    Failed,
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub interface: String,
    #[serde(flatten)]
    pub why: Why,
}

/// Why a group is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "why", rename_all = "snake_case")]
pub enum Why {
    /// It defines the link.
    Broadcast,
    /// The host listens to these IP groups.
    Host { groups: Vec<IpAddr> },
    /// Something bridged behind the interface listens.
    Guest,
    /// The kernel's IPoIB on the same port sends its IGMP and MLD leaves to this group.
    Kernel,
    /// Packets were sent to it lately.
    Sender,
    /// A program asked through the control socket.
    Client { pid: Option<u32> },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Neighbours {
    pub neighbours: Vec<Neighbour>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub interface: String,
    pub kind: NeighbourKind,
    pub ips: Vec<IpAddr>,
    #[serde(with = "plain")]
    pub mac: Mac,
    #[serde(with = "plain")]
    pub qpn: Option<Qpn>,
    #[serde(with = "plain")]
    pub gid: Option<Gid>,
    #[serde(with = "plain")]
    pub lid: Option<Lid>,
    /// What a peer's node calls itself, if the SA says.
    pub node_description: Option<String>,
    pub state: NeighbourState,
    /// The time since a packet last came from it.
    pub last_heard_seconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NeighbourKind {
    /// A node across the fabric.
    #[default]
    Peer,
    /// A container or virtual machine behind the interface, on a bridge or a macvlan.
    Guest,
}

/// How far the path to a neighbour is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NeighbourState {
    /// It has been heard from, and no path has been asked for.
    #[default]
    Known,
    Resolving,
    Reachable,
    /// The path is in use while it is asked for again.
    Stale,
    Failed,
    /// A guest, which needs no path.
    Local,
}
