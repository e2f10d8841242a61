//! The client identifier, option 61. Servers match it byte for byte.

use std::fmt;

use wire::{Guid, LinkAddr, Mac};

use crate::hardware::Hardware;

/// This has RFC 4361's form, with Mellanox's enterprise number in the DUID.
const MELLANOX_PREFIX: [u8; 12] = [0xff, 0, 0, 0, 0, 0, 0x02, 0, 0, 0x02, 0xc9, 0];

/// The value of option 61: a type, then an identifier.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientId(Vec<u8>);

impl ClientId {
    /// Any identifier of 2 to 255 bytes (RFC 2132, 9.14).
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (2..=255).contains(&bytes.len()).then(|| Self(bytes.to_vec()))
    }

    /// `ff:00:00:00:00:00:02:00:00:02:c9:00` and the GUID: Mellanox's convention, which boot
    /// firmware and most existing reservations follow.
    pub fn mellanox(guid: Guid) -> Self {
        Self([&MELLANOX_PREFIX[..], &guid.0.to_be_bytes()].concat())
    }

    /// `20` and the GUID, as cloud-init sends.
    pub fn of_guid(guid: Guid) -> Self {
        Self([&[LinkAddr::TYPE][..], &guid.0.to_be_bytes()].concat())
    }

    /// RFC 4361's form: `ff`, the MAC's last four bytes as the IAID, and its DUID-LL.
    pub fn of_mac(Mac(mac): Mac) -> Self {
        Self([&[0xff], &mac[2..], &[0, 3, 0, Mac::TYPE], &mac].concat())
    }

    /// The option's value.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Whether it only repeats an Ethernet `chaddr`, as many clients' default does.
    pub(super) fn is_just(&self, mac: Mac) -> bool {
        self.0.split_first() == Some((&Mac::TYPE, &mac.0))
    }

    /// Whether a client on an Ethernet would make it up by itself: from its MAC alone, or as an IAID
    /// and a DUID (RFC 4361, 6.1; RFC 8415, 11.1).
    pub(super) fn is_made_up(&self, mac: Mac) -> bool {
        match self.as_bytes() {
            [0xff, _, _, _, _, 0, 1..=4, ..] => !self.0.starts_with(&MELLANOX_PREFIX),
            bytes => bytes.len() <= 1 + Mac::LEN && bytes.ends_with(&mac.0),
        }
    }

    /// A locally administered unicast MAC. Servers store it in their leases, so it is the same on
    /// every host and in every release.
    pub(super) fn invent_mac(&self) -> Mac {
        let digest = self.digest();
        let [_, _, a, b, c, d, e, f] = (digest ^ digest >> 48).to_be_bytes();
        Mac([a & !0x01 | 0x02, b, c, d, e, f])
    }

    /// 64-bit FNV-1a.
    pub(super) fn digest(&self) -> u64 {
        self.0.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }
}

/// Bytes in hex between colons, as DHCP servers' files have them.
impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes: Vec<_> = self.0.iter().map(|byte| format!("{byte:02x}")).collect();
        f.write_str(&bytes.join(":"))
    }
}

impl fmt::Debug for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
