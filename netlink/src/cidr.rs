//! An interface address with its prefix length.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use crate::Prefix;

/// A unicast address and the length of its subnet's prefix, as in `10.0.0.1/24`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr {
    /// The interface's own address.
    pub address: IpAddr,
    /// How many leading bits name the subnet.
    pub prefix_len: u8,
}

impl Cidr {
    /// The subnet that the address is in.
    pub fn subnet(self) -> Prefix {
        Prefix::of(self.address, self.prefix_len)
    }

    /// The subnet's directed broadcast. IPv6 has none, nor has a /31 (RFC 3021) or a /32.
    pub fn broadcast(self) -> Option<Ipv4Addr> {
        match self.address {
            IpAddr::V4(address) if self.prefix_len < 31 => {
                Some(address | Ipv4Addr::from_bits(u32::MAX >> self.prefix_len))
            }
            _ => None,
        }
    }
}

/// Why text is not a [`Cidr`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CidrError {
    /// The part before the slash is not an IP address.
    #[error("{0:?} is not an IP address")]
    Address(String),
    /// The address is a group, the broadcast address or all zeros.
    #[error("{0} cannot be an interface's address")]
    NotUnicast(IpAddr),
    /// There is no slash. Assuming a full-length prefix would leave every peer unreachable.
    #[error("{} has no prefix length", example.address)]
    NoPrefix {
        /// The address with its family's usual prefix length.
        example: Cidr,
    },
    /// A dotted netmask stands in place of the length.
    #[error("the prefix is a length, not a netmask")]
    Netmask(Cidr),
    /// The part after the slash is not a length that the family allows.
    #[error("{text:?} is not a prefix length")]
    Prefix {
        /// What was written.
        text: String,
        /// The number of bits in the address.
        max: u8,
    },
}

impl CidrError {
    /// What to write instead.
    pub fn cure(&self) -> String {
        match self {
            Self::Address(_) => "write one like 10.0.0.1/24 or fd00::1/64".into(),
            Self::NotUnicast(_) => "use a unicast address".into(),
            Self::NoPrefix { example } => format!("write it like {example}"),
            Self::Netmask(cidr) => format!("write {cidr}"),
            Self::Prefix { max, .. } => format!("use a number from 0 to {max}"),
        }
    }
}

impl FromStr for Cidr {
    type Err = CidrError;

    fn from_str(text: &str) -> Result<Self, CidrError> {
        let text = text.trim();
        let (address, prefix) = text.split_once('/').unwrap_or((text, ""));
        let address: IpAddr = address.parse().map_err(|_| CidrError::Address(address.into()))?;
        if address.is_multicast() || address.is_unspecified() || address == Ipv4Addr::BROADCAST {
            return Err(CidrError::NotUnicast(address));
        }
        let (usual, max) = if address.is_ipv4() { (24, 32) } else { (64, 128) };
        let with = |prefix_len| Self { address, prefix_len };
        if prefix.is_empty() {
            return Err(CidrError::NoPrefix { example: with(usual) });
        }
        match (prefix.parse(), netmask_len(prefix)) {
            (Ok(len), _) if len <= max => Ok(with(len)),
            (_, Some(len)) if address.is_ipv4() => Err(CidrError::Netmask(with(len))),
            _ => Err(CidrError::Prefix { text: prefix.into(), max }),
        }
    }
}

fn netmask_len(text: &str) -> Option<u8> {
    let mask = text.parse::<Ipv4Addr>().ok()?.to_bits();
    u8::try_from(mask.count_ones()).ok().filter(|&len| mask.leading_ones() == u32::from(len))
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_len)
    }
}

impl fmt::Debug for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_in_normal_form() {
        for (typed, normal) in [
            ("10.0.0.1/24", "10.0.0.1/24"),
            (" 10.0.0.1/0\r", "10.0.0.1/0"),
            ("FD00:0::0001/128", "fd00::1/128"),
        ] {
            assert_eq!(typed.parse::<Cidr>().unwrap().to_string(), normal);
        }
    }

    #[test]
    fn errors_give_the_cure() {
        for (typed, cure) in [
            ("", "like 10.0.0.1/24"),
            ("10.0.0/24", "like 10.0.0.1/24"),
            ("10.1.1.1", "like 10.1.1.1/24"),
            ("fd00::7/", "like fd00::7/64"),
            ("10.0.0.1/255.255.240.0", "write 10.0.0.1/20"),
            ("10.0.0.1/255.0.255.0", "from 0 to 32"),
            ("10.0.0.1/33", "from 0 to 32"),
            ("fd00::1/300", "from 0 to 128"),
            ("224.0.0.1/24", "unicast"),
            ("255.255.255.255/32", "unicast"),
            ("::/64", "unicast"),
        ] {
            let message = typed.parse::<Cidr>().unwrap_err().cure();
            assert!(message.contains(cure), "{typed:?} gave: {message}");
        }
    }

    #[test]
    fn only_roomy_ipv4_subnets_have_a_broadcast() {
        let broadcast = |text: &str| text.parse::<Cidr>().unwrap().broadcast();
        assert_eq!(broadcast("10.0.0.1/0"), Some(Ipv4Addr::BROADCAST));
        assert_eq!(broadcast("10.0.0.1/30"), Some(Ipv4Addr::new(10, 0, 0, 3)));
        assert_eq!(["10.0.0.1/31", "10.0.0.1/32", "fd00::1/8"].map(broadcast), [None; 3]);
    }
}
