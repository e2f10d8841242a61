//! The choice of a DHCP client identifier.

use std::fmt;

/// What the host's DHCP requests carry as option 61.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DhcpClientId {
    /// `ff:00:00:00:00:00:02:00:00:02:c9:00:` and the port's GUID.
    Default,
    /// `20:` and the port's GUID.
    Guid,
    /// Whatever the DHCP client sent.
    Client,
    /// From 2 to 255 bytes.
    Literal(Vec<u8>),
}

impl fmt::Display for DhcpClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Guid => f.write_str("guid"),
            Self::Client => f.write_str("client"),
            Self::Literal(bytes) => {
                let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                f.write_str(&bytes.join(":"))
            }
        }
    }
}
