//! What the control plane and the packet thread tell each other.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fabric::{Keys, QueuePair};
use translate::dhcp::Identity;
use wire::ipoib::Partition;
use wire::{AddressVector, Guid, Lid, LinkAddr, Mac, Mgid, Qpn};

use crate::{Counters, limits};

/// What the control plane asks of the packet path. Commands are carried out in order. A callback
/// runs on a worker, so it must not wait.
pub enum Command {
    /// Installs a queue pair from [`crate::PacketOptions::create_queue_pair`], or takes the present
    /// one away. Either ends the link.
    SetQueuePair(Option<Box<QueuePair>>),
    /// Starts, changes or ends the link. A start or change is answered by [`Report::LinkSet`].
    SetLink(Option<LinkConfig>),
    /// Describes the host behind the TAP.
    SetHost(Host),
    /// Sets whether the host is kept out: nothing that it sends leaves, and no unicast reaches it.
    SetGuestsOnly(bool),
    /// Attaches the QP to a group. Answered by [`Report::Attached`].
    Attach(Mgid, Lid),
    /// Detaches the QP from a group.
    Detach(Mgid, Lid),
    /// Answers [`Report::NeedGroup`], and again whenever the answer changes.
    GroupRoute(Mgid, Option<AddressVector>),
    /// Withdraws a group's route, as if it were idle. The next packet to it asks anew.
    ForgetGroup(Mgid),
    /// Answers [`Report::NeedPath`], exactly once.
    Path(LinkAddr, PathOutcome),
    /// Marks every path as stale, so that the SA is asked again at its next use. It stays in use
    /// meanwhile.
    RefreshPaths,
    /// Says that those who listened behind the TAP may have gone. A group is left unless it is soon
    /// reported again.
    RecheckListeners,
    /// Takes in the addresses that a bond's other port or an earlier run knew. Each is announced
    /// once its owner has answered an ARP request or a solicitation for it.
    RestoreLocalAddresses(LocalAddresses),
    /// Takes in peers that the kernel's interface knew, so that the host can send to them at once.
    RestorePeers(Vec<(IpAddr, LinkAddr)>),
    /// Announces every address behind the TAP again.
    Announce,
    /// Asks for the addresses behind the TAP, in the form that [`Command::RestoreLocalAddresses`]
    /// takes.
    LocalAddresses(Box<dyn FnOnce(LocalAddresses) + Send>),
    /// Asks for the addresses that the host has answered for although the interface lacks them.
    ConfirmedAliases(Box<dyn FnOnce(Vec<IpAddr>) + Send>),
    /// The adapter has raised an event about a QP, which may be the interface's or a guest's.
    CheckQueuePair(fabric::Event),
    /// Shows every datagram to an observer, for as long as it returns true.
    Observe(Observer),
    /// Asks for the counters and the tables' sizes.
    Stats(Box<dyn FnOnce(Stats) + Send>),
    /// Asks for the peers and guests.
    Neighbours(Box<dyn FnOnce(Vec<Neighbour>) + Send>),
    /// Asks the fabric who has an address, three times in 1.2 s, by ARP or neighbour discovery.
    Probe(IpAddr, ProbeReply),
    /// Answers [`Report::PortClaimsHeld`].
    ResolvePortClaims {
        /// Whether the claims are sent. They are dropped if the addresses are the kernel's.
        is_ours: bool,
    },
}

/// Receives every interface that answered a [`Command::Probe`].
pub type ProbeReply = Box<dyn FnOnce(Result<Vec<LinkAddr>, ProbeError>) + Send>;

/// Why a [`Command::Probe`] was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProbeError {
    /// There is no link.
    #[error("the link is down")]
    LinkDown,
    /// Too many probes are running.
    #[error("{} probes are running already", limits::PROBES)]
    Busy,
}

impl ProbeError {
    /// What the operator can do about it.
    pub fn cure(&self) -> Option<&'static str> {
        (*self == Self::Busy).then_some("try again in a moment")
    }
}

/// The addresses behind the TAP that the kernel does not list on the interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalAddresses {
    /// The addresses that guests have claimed.
    pub guests: Vec<(IpAddr, Mac)>,
    /// The addresses that the host has claimed, for another of its devices or as a proxy.
    pub aliases: Vec<IpAddr>,
    /// A few peers, whose addresses serve as the sender of our ARP requests for the others.
    pub peers: Vec<(Ipv4Addr, Mac)>,
    /// The peers that they route through, and know by MACs that no packet explains.
    pub gateways: Vec<LinkAddr>,
}

/// Sees datagrams on a worker, so it must not wait, and returns false to be removed. It is also
/// called with `None` every second, so that it can be removed while the link is silent.
pub type Observer = Box<dyn FnMut(Option<&Datagram<'_>>) -> bool + Send>;

/// What the packet path tells the control plane. Its tables bound how many are on their way.
#[derive(Debug)]
pub enum Report {
    /// Whether the QP took the link's keys. If not, there is no link.
    LinkSet(LinkConfig, fabric::Result<()>),
    /// Whether the QP is attached to a group.
    Attached(Mgid, Lid, fabric::Result<()>),
    /// There is something to send to this peer.
    NeedPath(LinkAddr),
    /// There is something to send to this group. The need lasts until [`Report::GroupIdle`].
    NeedGroup(Mgid),
    /// Nothing has been sent to this group for a minute, or the link has ended.
    GroupIdle(Mgid),
    /// The adapter has made no QP for this guest. This comes once until it makes one again.
    GuestRefused(Mac, fabric::Error),
    /// The first guest began to listen to this IP group.
    GuestJoined(IpAddr),
    /// The last guest stopped listening to it.
    GuestLeft(IpAddr),
    /// The host has sent IGMP, MLD or a DAD probe, so its groups may have changed.
    HostGroupsChanged,
    /// Another QP of our port has said that it leaves this IP group, which ends our membership too.
    PortLeaves(IpAddr),
    /// No peer can be reached at these MACs, so the host should resolve their addresses again.
    StaleMacs(Vec<Mac>),
    /// This queue pair is beyond repair. The thread has dropped it, and ended the link.
    QueuePairFailed(Qpn, fabric::Error),
    /// Another port claims an address of the host's. This comes once a minute for an address.
    AddressConflict {
        /// The address.
        ip: IpAddr,
        /// The interface that claims it.
        rival: LinkAddr,
    },
    /// The addresses behind the TAP have changed. The interface's next run should be given these
    /// with [`Command::RestoreLocalAddresses`].
    LocalAddresses(LocalAddresses),
    /// Claims to IPv6 addresses that are made from the port's GUID are held until
    /// [`Command::ResolvePortClaims`].
    PortClaimsHeld,
}

/// The link's parameters, which come from the port and the broadcast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkConfig {
    /// Our own address.
    pub address: LinkAddr,
    /// Our LID. A new one is a reason to announce our addresses.
    pub lid: Lid,
    /// The partition, from which every MGID is derived.
    pub partition: Partition,
    /// The QP's keys.
    pub keys: Keys,
    /// The largest IP packet.
    pub mtu: usize,
}

/// The IP stack that owns the interface, or the bond or bridge above it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// Where unicast to the interface's own QP goes.
    pub mac: Mac,
    /// The MAC of the bridge's port, to which the bridge sends the answer to a probe, or else `mac`.
    pub port_mac: Mac,
    /// Its addresses, less any that duplicate address detection has not passed.
    pub addresses: Vec<IpAddr>,
    /// Those of `addresses` that belong to an ipvlan, which never transmits a frame addressed to
    /// its own MAC.
    pub ipvlan_addresses: BTreeSet<IpAddr>,
    /// Whether it forwards IPv6, which its advertisements must say.
    pub is_router: bool,
    /// Whether the interface is a bridge's port, so that guests are to be expected.
    pub is_bridged: bool,
    /// Whether the interface is a bond's port.
    pub is_bonded: bool,
    /// Whether it discards by itself every IP packet that has a source address.
    pub is_isolated: bool,
    /// Whether the interface is a bond's standby port, which must not announce addresses.
    pub is_standby: bool,
    /// Whether it drops received multicast, as a standby port must if its bond would take a copy
    /// from every port.
    pub is_muted: bool,
    /// What DHCP servers know it as.
    pub dhcp_identity: Identity,
    /// Its other interfaces on the same link.
    pub rails: Rails,
}

/// The host's other interfaces in the partition. Linux answers ARP for any of its addresses on each
/// of them, and uses any as the sender of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rails {
    /// The addresses that those interfaces answer for, and this one therefore must not.
    pub addresses: BTreeSet<Ipv4Addr>,
    /// The interfaces that are the kernel's. They answer for our addresses too.
    pub kernel: Vec<(Guid, Qpn)>,
}

/// The end of a path query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathOutcome {
    /// The SA gave this path.
    Found(AddressVector),
    /// The SA has none.
    Refused,
    /// The SA did not answer. An old path stays in use.
    Unanswered,
}

/// A datagram on its way to or from the adapter.
#[derive(Debug)]
pub struct Datagram<'a> {
    /// Whether we are sending it.
    pub outbound: bool,
    /// Its sender. The GID is zero where it is unknown.
    pub source: LinkAddr,
    /// Its destination: an interface, or QP 0xffffff and an MGID.
    pub destination: LinkAddr,
    /// Its bytes from the IPoIB header on, end to end.
    pub parts: [&'a [u8]; 2],
}

/// The packet thread's figures.
#[derive(Clone, Debug)]
pub struct Stats {
    /// Totals.
    pub counters: Counters,
    /// The present size of each table, by name.
    pub tables: Vec<(&'static str, u64)>,
}

/// A peer or a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// The MAC that the host knows it by.
    pub mac: Mac,
    /// Which side of the TAP it is on, and what is known of it there.
    pub kind: NeighbourKind,
    /// The time since it was last heard.
    pub silence: Duration,
    /// A guest's addresses, or the last few that a peer claimed and no other has claimed since,
    /// newest first.
    pub ips: Vec<IpAddr>,
}

/// Which side of the TAP a [`Neighbour`] is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourKind {
    /// An interface on the fabric.
    Peer {
        /// Its port and queue pair.
        address: LinkAddr,
        /// The LID of its path, or else the one that it was last heard from.
        lid: Option<Lid>,
        /// The state of the path to it.
        path: PathState,
    },
    /// A station behind the TAP that is not the host.
    Guest {
        /// Its queue pair, once it has one.
        qpn: Option<Qpn>,
    },
}

/// The state of the path to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    /// Nothing has been sent, so none was asked for.
    Unused,
    /// The SA has been asked for the first time.
    Resolving,
    /// It is known.
    Resolved,
    /// It is in use while the SA is asked again.
    Refreshing,
    /// The SA gave none.
    Failed,
}
