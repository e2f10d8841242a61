//! The two kinds of link-layer address, as ARP and neighbour discovery carry them.

use std::fmt::Debug;

use wire::{Gid, LinkAddr, Mac, Qpn};

use crate::{Malformed, field};

/// All 20 bytes of an IPoIB address. Datagram mode ignores the first (RFC 4391, 9.1.1), but a
/// program such as `arping` expects its own address back just as it sent it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlaggedLinkAddr {
    /// Which connected modes the interface offers (RFC 4755, 3.1).
    pub flags: u8,
    /// The other 19 bytes.
    pub address: LinkAddr,
}

impl From<LinkAddr> for FlaggedLinkAddr {
    fn from(address: LinkAddr) -> Self {
        Self { flags: 0, address }
    }
}

/// What a receive completion says about a datagram's sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The source QP.
    pub qpn: Qpn,
    /// The GRH's source, if there was a GRH.
    pub gid: Option<Gid>,
}

impl Origin {
    fn is(self, address: LinkAddr) -> bool {
        self.qpn == address.qpn && self.gid.is_none_or(|gid| gid == address.gid)
    }
}

/// A link-layer address: [`Mac`], [`LinkAddr`] or [`FlaggedLinkAddr`].
pub trait Hardware: Copy + Debug + Default + Eq {
    /// The hardware type in ARP and BOOTP.
    const TYPE: u8;
    /// Its size on the wire.
    const LEN: usize;
    /// The zeros before the address in a neighbour discovery option.
    const OPTION_PADDING: usize;

    /// Reads the address at `offset`.
    fn read(bytes: &[u8], offset: usize) -> Result<Self, Malformed>;

    /// Appends the address.
    fn write(&self, out: &mut Vec<u8>);

    /// Reads what follows the type and length of a neighbour discovery option.
    fn read_option(body: &[u8], _origin: Option<Origin>) -> Result<Self, Malformed> {
        Self::read(body, Self::OPTION_PADDING)
    }
}

impl Hardware for Mac {
    const TYPE: u8 = 1;
    const LEN: usize = 6;
    const OPTION_PADDING: usize = 0;

    fn read(bytes: &[u8], offset: usize) -> Result<Self, Malformed> {
        field(bytes, offset).map(Self)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.0);
    }
}

impl Hardware for LinkAddr {
    const TYPE: u8 = 32;
    const LEN: usize = Self::LEN;
    const OPTION_PADDING: usize = 2;

    fn read(bytes: &[u8], offset: usize) -> Result<Self, Malformed> {
        Self::parse(bytes.get(offset..).unwrap_or_default()).map_err(|_| Malformed::Truncated)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.to_bytes());
    }

    fn read_option(body: &[u8], origin: Option<Origin>) -> Result<Self, Malformed> {
        FlaggedLinkAddr::read_option(body, origin).map(|flagged| flagged.address)
    }
}

impl Hardware for FlaggedLinkAddr {
    const TYPE: u8 = LinkAddr::TYPE;
    const LEN: usize = LinkAddr::LEN;
    const OPTION_PADDING: usize = LinkAddr::OPTION_PADDING;

    fn read(bytes: &[u8], offset: usize) -> Result<Self, Malformed> {
        let [flags] = field(bytes, offset)?;
        Ok(Self { flags, address: LinkAddr::read(bytes, offset)? })
    }

    fn write(&self, out: &mut Vec<u8>) {
        let mut bytes = self.address.to_bytes();
        bytes[0] = self.flags;
        out.extend(bytes);
    }

    /// RFC 4391, 9.3 puts the padding before the address, and dnsmasq puts it after. Both ends
    /// can be zero at once: a low QPN starts with zeros, and a GUID may end in them.
    fn read_option(body: &[u8], origin: Option<Origin>) -> Result<Self, Malformed> {
        let standard = Self::read(body, Self::OPTION_PADDING)?;
        let shifted = Self::read(body, 0)?;
        let is_sender = |read: Self| origin.is_some_and(|origin| origin.is(read.address));
        // Subnet prefixes are link-local or site-local, unless an administrator chose another.
        let has_usual_prefix = |read: Self| matches!(read.address.gid.0, [0xfe, 0x80 | 0xc0, ..]);

        if !body.ends_with(&[0, 0]) || is_sender(standard) {
            return Ok(standard);
        }
        let is_shifted = is_sender(shifted)
            || !has_usual_prefix(standard)
                && (has_usual_prefix(shifted) || !body.starts_with(&[0, 0]));
        Ok(if is_shifted { shifted } else { standard })
    }
}
