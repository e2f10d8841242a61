//! The IP multicast groups that the host has joined.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::PoisonError;

use crate::address::AddressHeader;
use crate::error::{Failure, empty_on};
use crate::message::{IPV4, IPV6, Message};
use crate::{Error, Netlink, Result};

/// Every kernel dumps its IPv6 groups, but older ones list their IPv4 groups only here.
pub(crate) const IGMP: &str = "/proc/thread-self/net/igmp";
const IPV6_LINK_SCOPE: u8 = 2;

impl Netlink {
    /// The groups that any of these interfaces has joined, less those that never reach a wire.
    pub fn groups(&self, indices: &[u32]) -> Result<BTreeSet<IpAddr>> {
        let mut groups = BTreeSet::new();
        // A long list comes in parts. If a group leaves between two, the kernel skips another and
        // does not say so; a second pass, whose parts then end elsewhere, fills the gap.
        for _pass in 0..2 {
            groups.extend(self.ipv4_groups(indices)?);
            let ipv6 = empty_on(&[libc::EOPNOTSUPP], self.dump_groups(IPV6, indices));
            groups.extend(ipv6.map_err(Error::during("list the IPv6 groups"))?);
        }
        Ok(groups)
    }

    fn ipv4_groups(&self, indices: &[u32]) -> Result<Vec<IpAddr>> {
        match self.dump_groups(IPV4, indices) {
            Err(failure) if failure.errno() == Some(libc::EOPNOTSUPP) => {
                self.read_igmp(indices).map_err(Error::during(format_args!("read {IGMP}")))
            }
            dumped => dumped.map_err(Error::during("list the IPv4 groups")),
        }
    }

    fn dump_groups(
        &self,
        family: u8,
        indices: &[u32],
    ) -> std::result::Result<Vec<IpAddr>, Failure> {
        let mut groups = Vec::new();
        for &index in indices {
            groups.extend(self.dump_addresses(libc::RTM_GETMULTICAST, family, index, parse)?);
        }
        Ok(groups)
    }

    fn read_igmp(&self, indices: &[u32]) -> io::Result<Vec<IpAddr>> {
        let mut igmp = self.igmp.lock().unwrap_or_else(PoisonError::into_inner);
        let file =
            igmp.as_mut().map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
        let mut table = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut table)?;
        // An interface's name need not be UTF-8.
        Ok(parse_igmp(&String::from_utf8_lossy(&table), indices))
    }
}

fn parse(message: Message<'_>) -> Option<IpAddr> {
    let (_, attributes) = message.split::<AddressHeader>()?;
    attributes.ip(libc::IFA_MULTICAST).filter(|group| match group {
        IpAddr::V4(_) => true,
        IpAddr::V6(group) => group.octets()[1] & 0x0f >= IPV6_LINK_SCOPE,
    })
}

/// A line that starts with an index opens an interface. The indented ones below it are its
/// groups, each printed as if its bytes were an integer in host order.
fn parse_igmp(table: &str, indices: &[u32]) -> Vec<IpAddr> {
    let mut groups = Vec::new();
    let mut wanted = false;
    for line in table.lines() {
        let first = line.split_ascii_whitespace().next().unwrap_or_default();
        if !line.starts_with('\t') {
            wanted = first.parse().is_ok_and(|index| indices.contains(&index));
        } else if wanted && let Ok(group) = u32::from_str_radix(first, 16) {
            groups.push(Ipv4Addr::from(group.to_ne_bytes()).into());
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A long name runs into its colon, and an index may be the start of another.
    #[test]
    #[cfg(target_endian = "little")]
    fn igmp_table_is_read_by_interface() {
        let table = "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
            1\tlo        :     1      V3\n\
            \t\t\t\t010000E0     1 0:00000000\t\t0\n\
            12\tipoib0.8001:     2      V3\n\
            \t\t\t\tFAFFFFEF     1 0:00000000\t\t0\n\
            \t\t\t\tFB0000E0     2 0:00000000\t\t0\n";
        assert_eq!(
            parse_igmp(table, &[12]),
            [[239, 255, 255, 250], [224, 0, 0, 251]].map(IpAddr::from)
        );
        assert_eq!(parse_igmp(table, &[1, 2]), [IpAddr::from([224, 0, 0, 1])]);
    }
}
