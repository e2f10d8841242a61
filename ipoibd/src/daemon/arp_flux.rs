//! Warns of several interfaces in one IPv4 subnet.
//!
//! Linux answers ARP for any of its addresses on every interface that hears the request, so peers
//! learn whichever port answers first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use netlink::{Cidr, Prefix};

use super::state::Daemon;

impl Daemon {
    /// The warning for each device that has one, by its index.
    pub(super) fn arp_flux(&self) -> BTreeMap<u32, String> {
        let mut partitions = BTreeMap::<_, BTreeSet<_>>::new();
        for interface in self.interfaces.values().filter(|own| own.has_its_tap()) {
            let pkey = interface.partition().map(|partition| partition.pkey());
            partitions.entry(pkey).or_default().insert(interface.host_index());
        }
        let netlink = &self.environment.netlink;
        let mut subnets = BTreeMap::<_, BTreeSet<_>>::new();
        for (pkey, devices) in partitions.iter().filter(|(_, devices)| devices.len() > 1) {
            for address in devices.iter().flat_map(|&i| netlink.addresses(i).unwrap_or_default()) {
                if let Some(key) = pkey.zip(subnet(address.cidr)) {
                    subnets.entry(key).or_default().insert(address.index);
                }
            }
        }
        let mut warnings = BTreeMap::new();
        for ((_, subnet), devices) in subnets.iter().filter(|(_, devices)| devices.len() > 1) {
            let links = devices.iter().filter_map(|&i| netlink.link_by_index(i).ok().flatten());
            for link in links.filter(|link| answers_for_others(&link.name)) {
                let warning = format!(
                    "{} is one of {} interfaces in {subnet} and answers ARP for the others' \
                     addresses, so peers resolve them to the wrong port; run `sysctl \
                     net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2 \
                     net.ipv4.conf.all.rp_filter=2`, and keep that in /etc/sysctl.d",
                    link.name,
                    devices.len()
                );
                warnings.insert(link.index, warning);
            }
        }
        warnings
    }
}

fn subnet(Cidr { address, prefix_len: len }: Cidr) -> Option<Prefix> {
    let IpAddr::V4(address) = address else { return None };
    let mask = !u32::MAX.checked_shr(len.into())?;
    Some(Prefix { address: (address & Ipv4Addr::from_bits(mask)).into(), len })
}

/// Of a setting for `all` and for the device, the kernel uses the larger (ip-sysctl.rst).
fn answers_for_others(device: &str) -> bool {
    let setting = |name| {
        let read = |scope| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}"));
        let values = ["all", device].into_iter().filter_map(|scope| read(scope).ok());
        values.filter_map(|text| text.trim().parse::<u8>().ok()).max().unwrap_or(0)
    };
    !matches!(setting("arp_ignore"), 1 | 2 | 8) && setting("arp_filter") == 0
}
