//! What an administrator decides about a subnet, and a vendor about an adapter.

use fabric::LinkLayer;
use wire::{Guid, Mtu, PKey, QKey, Rate};

/// The subnet manager's settings. The default is OpenSM's.
#[derive(Clone, Debug)]
pub struct SubnetConfig {
    /// In the order of every port's P_Key table. If the default partition is missing, it comes
    /// first, with limited members and without IPoIB.
    pub partitions: Vec<Partition>,
    /// Whether the SA offers and accepts send-only full membership.
    pub send_only_full: bool,
    /// Whether the solicited-node groups of a partition share one MLID.
    pub consolidate_solicited_node: bool,
    /// How many MLIDs may be in use at once.
    pub mlid_limit: usize,
}

impl Default for SubnetConfig {
    fn default() -> Self {
        Self {
            partitions: vec![Partition::ipoib(PKey::DEFAULT)],
            send_only_full: true,
            consolidate_solicited_node: false,
            mlid_limit: usize::MAX,
        }
    }
}

/// How the SA treats requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaMode {
    /// It serves them.
    Answer,
    /// It ignores them, as OpenSM does when overloaded or in its first sweep.
    Silent,
    /// It refuses them as busy.
    Busy,
}

/// What ports hear when the subnet manager moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announce {
    /// A standby takes over, with no groups: `SmChange`, then `ClientReregister`.
    Everything,
    /// The same, under a driver that never raises `SmChange`.
    ReregisterOnly,
    /// Only the ports' attributes show it. Groups and memberships move with the manager.
    Nothing,
}

/// How a port belongs to a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// Its table has no entry.
    None,
    /// It talks only to full members.
    Limited,
    /// It talks to every member.
    Full,
}

/// One entry of a partition file. The link attributes are those of its broadcast group.
#[derive(Clone, Debug)]
pub struct Partition {
    /// The key. Its membership bit is ignored.
    pub pkey: PKey,
    /// Whether the subnet manager makes a broadcast group.
    pub ipoib: bool,
    /// The key that the link's packets carry.
    pub qkey: QKey,
    /// The link's largest packet.
    pub mtu: Mtu,
    /// The rate that every member must sustain.
    pub rate: Rate,
    /// The service level, of paths too.
    pub sl: u8,
    /// Traffic class.
    pub tclass: u8,
    /// The membership of every port that `members` does not name.
    pub everyone: Membership,
    /// Exceptions, by port GUID.
    pub members: Vec<(Guid, Membership)>,
}

impl Partition {
    /// An IPoIB partition with OpenSM's defaults, of which every port is a full member.
    pub fn ipoib(pkey: PKey) -> Self {
        Self {
            pkey,
            ipoib: true,
            qkey: QKey(0x0b1b),
            mtu: Mtu::B2048,
            rate: Rate(3),
            sl: 0,
            tclass: 0,
            everyone: Membership::Full,
            members: Vec::new(),
        }
    }

    /// The entry for a port's P_Key table.
    pub(crate) fn key_for(&self, port: Guid) -> Option<PKey> {
        let exception = self.members.iter().find(|(guid, _)| *guid == port);
        match exception.map_or(self.everyone, |(_, membership)| *membership) {
            Membership::None => None,
            Membership::Limited => Some(PKey(self.pkey.0 & 0x7fff)),
            Membership::Full => Some(self.pkey.full()),
        }
    }
}

/// Whose provider an adapter behaves like, where they differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// mlx4 and mlx5. Resetting or destroying a QP deletes its completions from the CQ, and frees
    /// their SRQ entries. An SRQ holds one less than a power of two, and polling frees an entry.
    Mellanox,
    /// hfi1. A QP's completions stay in the CQ. An SRQ holds what was asked for, and an entry is
    /// free as soon as a QP has taken it.
    Rdmavt,
}

impl Provider {
    /// Every provider.
    pub const EACH: [Self; 2] = [Self::Mellanox, Self::Rdmavt];
}

/// An adapter's capabilities.
#[derive(Clone, Copy, Debug)]
pub struct AdapterConfig {
    /// An Ethernet port can be listed and opened, but the subnet manager never sees it.
    pub link_layer: LinkLayer,
    /// Its largest packet.
    pub mtu: Mtu,
    /// Its link's speed.
    pub rate: Rate,
    /// Whether it refuses addresses without a GRH, as some virtual functions do.
    pub grh_required: bool,
    /// How many attachments its QPs may have in all.
    pub attachment_limit: usize,
    /// How its CQs and SRQs behave.
    pub provider: Provider,
    /// How many buffers an SRQ may be asked to hold.
    pub max_srq_wr: u32,
    /// How many bytes an SRQ may register, as under a limit on locked memory.
    pub srq_memory_limit: usize,
    /// How many QPs its SRQs may have in all.
    pub guest_qp_limit: usize,
}

impl Default for AdapterConfig {
    /// InfiniBand at 100 Gb/s, with an MTU of 4096 and 8192 attachments.
    fn default() -> Self {
        Self {
            link_layer: LinkLayer::InfiniBand,
            mtu: Mtu::B4096,
            rate: Rate(16),
            grh_required: false,
            attachment_limit: 8192,
            provider: Provider::Mellanox,
            max_srq_wr: 16_383,
            srq_memory_limit: usize::MAX,
            guest_qp_limit: usize::MAX,
        }
    }
}
