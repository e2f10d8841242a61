//! What the engine knows of its port.

use wire::{Gid, Lid, Mtu, PKey};

/// An active port's attributes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The GID that joins are made for.
    pub gid: Gid,
    /// Where the SA is. Replies from elsewhere are ignored.
    pub sm_lid: Lid,
    /// The largest packet on its link.
    pub active_mtu: Mtu,
    /// The P_Key table, by index.
    pub pkeys: Vec<PKey>,
}

/// An event after which no membership of the port can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    /// The port left the active state, if only for a moment.
    PortError,
    /// The port has another LID.
    LidChange,
    /// Another subnet manager is the master.
    SmChange,
    /// The SA asks its clients to register again.
    Reregister,
}
