//! The numbers that name things on a subnet.

use std::fmt;

/// A local identifier: the address that switches forward by.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lid(pub u16);

impl Lid {
    /// The lowest multicast LID (MLID).
    pub const FIRST_MULTICAST: Self = Self(0xc000);

    /// Whether a port can own this LID.
    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && self.0 < Self::FIRST_MULTICAST.0
    }

    /// Whether a group can own this LID.
    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::FIRST_MULTICAST.0 && self.0 != 0xffff
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_multicast() { write!(f, "{:#06x}", self.0) } else { write!(f, "{}", self.0) }
    }
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(pub u32);

impl Qpn {
    /// The general services QP, where the SA listens.
    pub const GSI: Self = Self(1);
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(0xff_ffff);
}

/// A partition key: 15 bits of partition, and bit 15 for full membership.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PKey(pub u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);
    const FULL_MEMBER: u16 = 0x8000;

    /// The key with its membership bit set, as MGIDs and SA requests carry it.
    pub const fn full(self) -> Self {
        Self(self.0 | Self::FULL_MEMBER)
    }

    /// Whether the membership bit is set.
    pub const fn is_full(self) -> bool {
        self.0 & Self::FULL_MEMBER != 0
    }

    /// Whether the key names a partition. Empty table entries do not.
    pub const fn is_valid(self) -> bool {
        self.0 & !Self::FULL_MEMBER != 0
    }

    /// Whether both keys name one valid partition, whatever their membership.
    pub const fn same_partition(self, other: Self) -> bool {
        self.is_valid() && self.full().0 == other.full().0
    }

    /// The index and entry of a P_Key table that serve this partition: a full one if there is
    /// one, else a limited one.
    pub fn find_in(self, table: &[Self]) -> Option<(u16, Self)> {
        (0..=u16::MAX)
            .zip(table.iter().copied())
            .filter(|(_, entry)| entry.same_partition(self))
            .min_by_key(|(_, entry)| !entry.is_full())
    }
}

/// A queue key. A UD queue pair accepts only packets that carry its own.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QKey(pub u32);

impl QKey {
    /// The key of management datagrams.
    pub const GSI: Self = Self(0x8001_0000);

    /// Whether bit 31 is set, so that only a privileged process may give it to a QP.
    pub const fn is_controlled(self) -> bool {
        self.0 >> 31 != 0
    }
}

/// A port's globally unique identifier.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(pub u64);

macro_rules! display_as_hex {
    ($($name:ty: $digits:literal),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "0x{:01$x}", self.0, $digits)
            }
        }
    )*};
}
display_as_hex!(Qpn: 6, PKey: 4, QKey: 8, Guid: 16);
crate::debug_as_display!(Lid, Qpn, PKey, QKey, Guid);
