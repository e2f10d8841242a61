//! The numbers by which the daemon's parts name each other.

use mcast_core::QpId;

use crate::control::{ClientId, MembershipId};

/// Also names the interface's QP to the join engine. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InterfaceId(pub u32);

impl From<InterfaceId> for QpId {
    fn from(id: InterfaceId) -> Self {
        Self(id.0)
    }
}

impl From<QpId> for InterfaceId {
    fn from(id: QpId) -> Self {
        Self(id.0)
    }
}

/// One membership that a client of the control socket holds.
pub type MembershipKey = (ClientId, MembershipId);
