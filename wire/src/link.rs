//! Link attributes, and the address that a send needs.

use std::fmt;

use crate::{Gid, Lid};

/// An InfiniBand MTU, as its 6-bit code. An unknown code is kept, and has no size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(pub u8);

impl Mtu {
    /// 2048 bytes, which every IPoIB node supports.
    pub const B2048: Self = Self(4);
    /// 4096 bytes, the largest.
    pub const B4096: Self = Self(5);

    /// The MTU of exactly `bytes`: 256, 512, 1024, 2048 or 4096.
    pub fn from_bytes(bytes: usize) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == Some(bytes))
    }

    /// This MTU as far as verbs can use it. Omni-Path has codes above the largest of InfiniBand,
    /// and a link that carries such packets carries those of 4096 bytes too.
    pub fn clamped(self) -> Self {
        self.min(Self::B4096)
    }

    /// The largest payload of one packet.
    pub const fn bytes(self) -> Option<usize> {
        match self.0 {
            1..=5 => Some(128 << self.0),
            _ => None,
        }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes() {
            Some(bytes) => write!(f, "{bytes}"),
            None => write!(f, "code {}", self.0),
        }
    }
}

/// A link rate, as its 6-bit code. Codes are not in order of speed: compare [`Rate::mbps`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rate(pub u8);

impl Rate {
    const FIRST_CODE: u8 = 2;
    const MBPS: [u32; 24] = [
        2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000,
        112_000, 168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
        800_000, 1_200_000, 1_600_000,
    ];

    /// The rate of exactly `mbps` megabits a second.
    pub fn from_mbps(mbps: u32) -> Option<Self> {
        let mut rates = (Self::FIRST_CODE..).zip(Self::MBPS);
        rates.find_map(|(code, known)| (known == mbps).then_some(Self(code)))
    }

    /// Megabits a second, if the code is known.
    pub fn mbps(self) -> Option<u32> {
        let index = self.0.checked_sub(Self::FIRST_CODE)?;
        Self::MBPS.get(usize::from(index)).copied()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mbps() {
            Some(mbps) => write!(f, "{} Gb/s", f64::from(mbps) / 1000.0),
            None => write!(f, "code {}", self.0),
        }
    }
}

/// All that an adapter needs to reach a port or a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    /// The destination's LID or MLID.
    pub dlid: Lid,
    /// Service level.
    pub sl: u8,
    /// The rate to send at; code 0 is the port's own.
    pub rate: Rate,
    /// Which of the sending port's LIDs is the source.
    pub source_path_bits: u8,
    /// Present when packets carry a GRH, as all multicast does.
    pub global: Option<GlobalRoute>,
}

/// The fields of a GRH that a sender chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination port or group.
    pub dgid: Gid,
    /// 20 bits.
    pub flow_label: u32,
    /// 0 within a subnet.
    pub hop_limit: u8,
    /// Traffic class.
    pub tclass: u8,
}
