//! The IP multicast groups that the host has joined.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::address::{self, AddressHeader};
use crate::channel::Channel;
use crate::error::{Failure, empty_on};
use crate::message::{IPV4, IPV6, Message};
use crate::{Error, Netlink, Result};

const IPV6_LINK_SCOPE: u8 = 2;
/// A list of up to this many groups comes in one part.
const ONE_PART: usize = 32;

/// The groups of some interfaces, without the interface-local ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Memberships {
    /// Each interface's index with each of its groups.
    pub groups: BTreeSet<(u32, IpAddr)>,
    /// How many entries the kernel had to list, which is what the call cost. An older one lists
    /// the IPv4 groups of every interface.
    pub listed: usize,
}

impl Netlink {
    /// The groups that each of these interfaces has joined.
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
        let dumped = dump(&mut self.channel(), IPV4, indices);
        match dumped {
            Err(failure) if failure.errno() == Some(libc::EOPNOTSUPP) => self.igmp().read(),
            dumped => dumped.map_err(Error::during("list the IPv4 groups")),
        }
    }

    fn ipv6_groups(&self, indices: &BTreeSet<u32>) -> Result<Vec<(u32, IpAddr)>> {
        empty_on(&[libc::EOPNOTSUPP], dump(&mut self.channel(), IPV6, indices))
            .map_err(Error::during("list the IPv6 groups"))
    }
}

fn dump(
    channel: &mut Channel,
    family: u8,
    indices: &BTreeSet<u32>,
) -> std::result::Result<Vec<(u32, IpAddr)>, Failure> {
    let mut groups = Vec::new();
    for &index in indices {
        let found = address::dump(channel, libc::RTM_GETMULTICAST, family, index, parse)?;
        groups.extend(found.into_iter().map(|group| (index, group)));
    }
    Ok(groups)
}

pub(crate) fn parse(message: Message<'_>) -> Option<IpAddr> {
    let (_, attributes) = message.split::<AddressHeader>()?;
    attributes.ip(libc::IFA_MULTICAST).filter(|group| match group {
        IpAddr::V4(_) => true,
        IpAddr::V6(group) => group.octets()[1] & 0x0f >= IPV6_LINK_SCOPE,
    })
}
