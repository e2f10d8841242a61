//! Ports: finding them, their attributes and events, and their channel to the SA.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use wire::sa::Mad;
use wire::{Gid, Guid, Lid, Mtu, PKey, Qpn};

use crate::Result;
use crate::memory::Region;
use crate::raw::{QpHints, QueueSizes, RawQueuePair};

/// The adapters that one host has.
pub trait Fabric: Send + Sync {
    /// Every port present, in the order in which the kernel numbers its own interfaces.
    /// A host without RDMA support has none, which is no error.
    fn ports(&self) -> Result<Vec<PortName>>;

    /// Opens a port in any state.
    fn open(&self, device: &str, port: u8) -> Result<Box<dyn Port>>;
}

/// An open port. What was made from it stays valid after it is dropped.
pub trait Port: Send {
    /// Reads the port's attributes afresh.
    fn info(&self) -> Result<PortInfo>;

    /// Readable while [`Port::next_event`] has something.
    fn event_fd(&self) -> BorrowedFd<'_>;

    /// The oldest event of this port or of the queues made from it.
    fn next_event(&mut self) -> Option<Event>;

    /// Opens a channel to the SA, which need not be running.
    fn open_sa(&self) -> Result<Box<dyn SaChannel>>;

    /// Makes one UD QP, in RESET, with one CQ for both of its queues, and registers `memory`. It
    /// follows those `hints` that the adapter can.
    fn create_qp(
        &self,
        memory: Arc<Region>,
        sizes: QueueSizes,
        hints: QpHints,
    ) -> Result<RawQueuePair>;

    /// How many datagrams the port has dropped for want of a receive buffer, on any of its QPs.
    /// `None` if the adapter does not count them. It may sleep.
    fn out_of_buffer(&self) -> Option<u64>;

    /// The version of the adapter's firmware, if it has any.
    fn firmware(&self) -> Option<String> {
        None
    }

    /// The name that the device has now, if it can be renamed and is still there.
    fn present_name(&self) -> Option<String>;

    /// For each interface of the kernel's IPoIB on the adapter, in any port and namespace, how many
    /// objects its protection domain has. Each group and each path in use adds one. The object goes
    /// within a second of its last use, but may stay if the interface is set down.
    fn kernel_ipoib_objects(&mut self) -> Result<Vec<u64>>;

    /// The queue pairs of those interfaces, and whether each is up. Enhanced IPoIB shows none. The
    /// time that this takes grows with the number of queue pairs of all programs.
    fn kernel_ipoib_queue_pairs(&mut self) -> Result<Vec<(Qpn, bool)>>;
}

/// Carries requests to the SA and their replies back. It never retries.
pub trait SaChannel: Send {
    /// Sends one request. A reply that takes longer than `timeout` may be discarded.
    fn send(&mut self, to: &SaAddress, request: &Mad, timeout: Duration) -> Result<()>;

    /// Readable while [`SaChannel::receive`] has something.
    fn fd(&self) -> BorrowedFd<'_>;

    /// The oldest reply, with a table's segments joined. A time-out yields nothing: the
    /// caller keeps its own deadlines.
    fn receive(&mut self) -> Result<Option<SaReceipt>>;
}

/// One reply from the management QP. The caller must check who sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaReceipt {
    /// The sender's LID.
    pub from: Lid,
    /// The MAD, from its first header on.
    pub message: Vec<u8>,
}

/// Where the SA is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SaAddress {
    /// The subnet manager's LID.
    pub lid: Lid,
    /// The service level to reach it on.
    pub sl: u8,
    /// The index of the default partition's key.
    pub pkey_index: u16,
    /// The SA's well-known GID, on a port that must send a GRH.
    pub gid: Option<Gid>,
}

/// What identifies a port, whatever its state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    /// The device, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub port: u8,
    /// The port's GUID.
    pub guid: Guid,
    /// The device's GUID.
    pub node_guid: Guid,
    /// What the port speaks.
    pub link_layer: LinkLayer,
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.port)
    }
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// Has LIDs and an SA.
    InfiniBand,
    /// RoCE or iWARP, which have neither.
    Ethernet,
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// No physical link.
    Down,
    /// Linked, and waiting for a subnet manager.
    Init,
    /// Being configured.
    Armed,
    /// Carries traffic.
    Active,
}

/// A port's attributes at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortInfo {
    /// Its logical state.
    pub state: PortState,
    /// Its first GID.
    pub gid: Gid,
    /// Its base LID.
    pub lid: Lid,
    /// It owns 2 to the power of this many LIDs.
    pub lmc: u8,
    /// The master subnet manager's LID.
    pub sm_lid: Lid,
    /// The service level to reach it on.
    pub sm_sl: u8,
    /// The largest packet that the port can ever receive.
    pub max_mtu: Mtu,
    /// The largest packet on its present link.
    pub active_mtu: Mtu,
    /// The link's speed, or 0 if it is unknown.
    pub mbps: u32,
    /// Whether every packet must have a GRH, as on some virtual functions.
    pub grh_required: bool,
    /// The P_Key table, by index. Empty entries are invalid keys.
    pub pkeys: Vec<PKey>,
}

impl PortInfo {
    const SA_GUID: Guid = Guid(0x0200_0000_0000_0002);

    /// The index and entry for `pkey`'s partition: a full one if there is one, else a limited one.
    pub fn find_pkey(&self, pkey: PKey) -> Option<(u16, PKey)> {
        pkey.find_in(&self.pkeys)
    }

    /// Where to send SA requests, once the port is active.
    pub fn sa_address(&self) -> Option<SaAddress> {
        (self.state == PortState::Active && self.sm_lid.is_unicast()).then(|| SaAddress {
            lid: self.sm_lid,
            sl: self.sm_sl,
            pkey_index: self.find_pkey(PKey::DEFAULT).map_or(0, |(index, _)| index),
            gid: self.grh_required.then(|| Gid::new(self.gid.prefix(), Self::SA_GUID)),
        })
    }
}

/// An asynchronous event of the adapter. Port events carry no values: read [`Port::info`] again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// The port became active.
    PortActive,
    /// The port left the active state.
    PortError,
    /// The port has another LID.
    LidChange,
    /// The port has another GID.
    GidChange,
    /// The P_Key table changed.
    PKeyChange,
    /// The subnet manager has another LID. Some drivers never raise this.
    SmChange,
    /// The SA has forgotten the port's memberships.
    ClientReregister,
    /// This QP went to the error state.
    QpFatal(Qpn),
    /// This QP of an SRQ is in the error state, and the CQ has a completion for every buffer that
    /// it took. After a fatal error this may never come.
    LastWqeReached(Qpn),
    /// The SRQ that was made from this QP has failed, and so have all its QPs, for good.
    SrqError(Qpn),
    /// This QP's CQ overran or failed, and is useless.
    CqError(Qpn),
    /// The adapter is gone. Raised once, and last.
    DeviceFatal,
}
