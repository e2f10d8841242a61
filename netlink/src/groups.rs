//! The IP multicast groups that the host has joined.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::PoisonError;

use crate::address::AddressHeader;
use crate::connection::IGMP;
use crate::error::{Failure, empty_on};
use crate::message::{IPV4, IPV6, Message};
use crate::{Error, Netlink, Result};

const IPV6_LINK_SCOPE: u8 = 2;
/// A list of up to this many groups comes in one part.
const ONE_PART: usize = 32;

/// The groups of some interfaces, less those that never reach a wire.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memberships {
    /// Each interface's index with each of its groups.
    pub groups: BTreeSet<(u32, IpAddr)>,
    /// How many entries the kernel had to list, which is what the call cost. An older one lists
    /// the IPv4 groups of every interface.
    pub listed: usize,
}

impl Netlink {
    /// The groups that any of these interfaces has joined, less those that never reach a wire.
    pub fn groups(&self, indices: &[u32]) -> Result<BTreeSet<IpAddr>> {
        let found = self.memberships(&indices.iter().copied().collect())?;
        Ok(found.groups.into_iter().map(|(_, group)| group).collect())
    }

    /// The same for each interface apart.
    pub fn memberships(&self, indices: &BTreeSet<u32>) -> Result<Memberships> {
        let list = || Ok([self.ipv4_groups(indices)?, self.ipv6_groups(indices)?].concat());
        let mut entries: Vec<_> = list()?;
        let listed = entries.len();
        // A long list comes in parts. If a group leaves between two, the kernel skips another and
        // does not say so; a second pass, whose parts then end elsewhere, fills the gap.
        if listed > ONE_PART {
            entries.extend(list()?);
        }
        let groups = entries.into_iter().filter(|(index, _)| indices.contains(index)).collect();
        Ok(Memberships { groups, listed })
    }

    fn ipv4_groups(&self, indices: &BTreeSet<u32>) -> Result<Vec<(u32, IpAddr)>> {
        match self.dump_groups(IPV4, indices) {
            Err(failure) if failure.errno() == Some(libc::EOPNOTSUPP) => {
                self.read_igmp().map_err(Error::during(format_args!("read {IGMP}")))
            }
            dumped => dumped.map_err(Error::during("list the IPv4 groups")),
        }
    }

    fn ipv6_groups(&self, indices: &BTreeSet<u32>) -> Result<Vec<(u32, IpAddr)>> {
        empty_on(&[libc::EOPNOTSUPP], self.dump_groups(IPV6, indices))
            .map_err(Error::during("list the IPv6 groups"))
    }

    fn dump_groups(
        &self,
        family: u8,
        indices: &BTreeSet<u32>,
    ) -> std::result::Result<Vec<(u32, IpAddr)>, Failure> {
        let mut groups = Vec::new();
        for &index in indices {
            let found = self.dump_addresses(libc::RTM_GETMULTICAST, family, index, parse)?;
            groups.extend(found.into_iter().map(|group| (index, group)));
        }
        Ok(groups)
    }

    fn read_igmp(&self) -> io::Result<Vec<(u32, IpAddr)>> {
        let mut igmp = self.igmp.lock().unwrap_or_else(PoisonError::into_inner);
        let file = igmp.as_mut().map_err(|error| {
            error.raw_os_error().map_or(error.kind().into(), io::Error::from_raw_os_error)
        })?;
        let mut table = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut table)?;
        // An interface's name need not be UTF-8.
        Ok(parse_igmp(&String::from_utf8_lossy(&table)))
    }
}

pub(crate) fn parse(message: Message<'_>) -> Option<IpAddr> {
    let (_, attributes) = message.split::<AddressHeader>()?;
    attributes.ip(libc::IFA_MULTICAST).filter(|group| match group {
        IpAddr::V4(_) => true,
        IpAddr::V6(group) => group.octets()[1] & 0x0f >= IPV6_LINK_SCOPE,
    })
}

/// A line that starts with an index opens an interface. The indented ones below it are its
/// groups, each printed as if its bytes were an integer in host order.
fn parse_igmp(table: &str) -> Vec<(u32, IpAddr)> {
    let mut groups = Vec::new();
    let mut interface = None;
    for line in table.lines() {
        let first = line.split_ascii_whitespace().next().unwrap_or_default();
        if !line.starts_with('\t') {
            interface = first.parse().ok();
        } else if let (Some(index), Ok(group)) = (interface, u32::from_str_radix(first, 16)) {
            groups.push((index, Ipv4Addr::from(group.to_ne_bytes()).into()));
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
        let expected = [(1, [224, 0, 0, 1]), (12, [239, 255, 255, 250]), (12, [224, 0, 0, 251])];
        assert_eq!(parse_igmp(table), expected.map(|(index, group)| (index, IpAddr::from(group))));
    }
}
