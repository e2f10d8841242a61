//! A group's name in the engine.

use wire::Mgid;
use wire::ipoib::Partition;

use crate::Handle;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Named(Mgid),
    /// The group that the SA has yet to choose an MGID for, on behalf of this handle.
    Unnamed(Handle),
}

impl Key {
    pub fn mgid(self) -> Mgid {
        match self {
            Self::Named(mgid) => mgid,
            Self::Unnamed(_) => Mgid::ZERO,
        }
    }

    /// The broadcast group of the IPoIB link that this group is on.
    pub fn link(self) -> Option<Self> {
        Partition::of(self.mgid()).map(|partition| Self::Named(partition.broadcast()))
    }

    pub fn is_broadcast(self) -> bool {
        self.link() == Some(self)
    }
}

/// Which groups go first, and get scarce MLIDs and attachments. The highest priority sorts lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    Broadcast,
    Essential,
    #[default]
    Ordinary,
}
