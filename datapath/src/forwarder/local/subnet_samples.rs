//! One IPv4 address from each of a few subnets, so that an ARP request can have a sender that its
//! receiver has a route to.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use wire::Mac;

use crate::limits;

/// ARP does not tell prefix lengths, so addresses that share these bits count as one subnet.
const SUBNET_BITS: u32 = 24;

/// The oldest comes first.
#[derive(Debug, Default)]
pub struct SubnetSamples(VecDeque<(Ipv4Addr, Mac)>);

impl SubnetSamples {
    /// A subnet keeps its first address. Returns whether anything has changed.
    pub fn note(&mut self, ip: Ipv4Addr, mac: Mac) -> bool {
        match self.0.iter_mut().find(|(known, _)| common_bits(*known, ip) >= SUBNET_BITS) {
            Some((known, old)) => *known == ip && std::mem::replace(old, mac) != mac,
            None => {
                if self.0.len() == limits::SAMPLED_SUBNETS {
                    self.0.pop_front();
                }
                self.0.push_back((ip, mac));
                true
            }
        }
    }

    pub fn forget(&mut self, ip: Ipv4Addr) {
        self.0.retain(|&(known, _)| known != ip);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Ipv4Addr, Mac)> {
        self.0.iter().copied()
    }

    /// The other address that has the longest prefix in common with `target`.
    pub fn nearest(&self, target: Ipv4Addr) -> Option<(Ipv4Addr, Mac)> {
        self.iter().filter(|&(ip, _)| ip != target).max_by_key(|&(ip, _)| common_bits(ip, target))
    }
}

pub fn common_bits(one: Ipv4Addr, other: Ipv4Addr) -> u32 {
    (one.to_bits() ^ other.to_bits()).leading_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_keeps_its_first_address_and_follows_its_mac() {
        let mut samples = SubnetSamples::default();
        let notes =
            [([10, 1, 0, 5], 2), ([10, 1, 0, 6], 4), ([10, 1, 0, 5], 6), ([10, 9, 0, 1], 8)];
        assert_eq!(
            notes.map(|(ip, n)| samples.note(ip.into(), Mac([n; 6]))),
            [true, false, true, true]
        );
        assert_eq!(
            samples.nearest([10, 1, 7, 7].into()),
            Some(([10, 1, 0, 5].into(), Mac([6; 6])))
        );
        assert_eq!(
            samples.nearest([10, 1, 0, 5].into()),
            Some(([10, 9, 0, 1].into(), Mac([8; 6])))
        );
    }

    #[test]
    fn the_table_is_bounded() {
        let mut samples = SubnetSamples::default();
        (0..1000)
            .for_each(|subnet| _ = samples.note(Ipv4Addr::from_bits(subnet << 8), Mac([2; 6])));
        assert_eq!(samples.iter().count(), limits::SAMPLED_SUBNETS);
    }
}
