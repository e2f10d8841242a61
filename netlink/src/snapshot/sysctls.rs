//! An interface's own sysctls (ip-sysctl.rst). Netlink can set only some of them.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};

use crate::{Error, Link};

const FOLDERS: [&str; 4] = ["ipv4/conf", "ipv4/neigh", "ipv6/conf", "ipv6/neigh"];
const IPV6_MTU: (&str, &str) = ("ipv6/conf", "mtu");
const LEFT_OUT: [&str; 7] = [
    // This cannot be written.
    "mc_forwarding",
    // These are other units for a setting beside them.
    "base_reachable_time",
    "retrans_time",
    "unres_qlen",
    // The daemon chooses these for a TAP, and its choice is not meant for another interface.
    "addr_gen_mode",
    "stable_secret",
    "promote_secondaries",
];

/// The values of one interface, by folder, such as `ipv4/conf`, and by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sysctls(BTreeMap<String, BTreeMap<String, String>>);

impl Sysctls {
    /// Reads those of an interface or of `default`, in the calling thread's namespace.
    pub fn of(entry: &str) -> Self {
        let read = |folder| {
            let files = fs::read_dir(format!("/proc/sys/net/{folder}/{entry}"));
            let values = files.into_iter().flatten().flatten().filter_map(|file| {
                let name = file.file_name().into_string().ok();
                let name = name.filter(|name| !LEFT_OUT.contains(&name.as_str()))?;
                Some((name, fs::read_to_string(file.path()).ok()?.trim().to_owned()))
            });
            (String::from(folder), values.collect())
        };
        Self(FOLDERS.into_iter().map(read).collect())
    }

    /// IPv6's MTU is left out unless it has been lowered, since it follows the link's.
    pub(super) fn of_link(link: &Link) -> Self {
        let mut all = Self::of(&link.name);
        let ipv6 = all.0.entry(IPV6_MTU.0.into()).or_default();
        ipv6.retain(|name, value| name != IPV6_MTU.1 || *value != link.mtu.to_string());
        all
    }

    /// Each as its folder, its name and its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.0.iter().flat_map(|(folder, values)| {
            values.iter().map(move |(name, value)| (folder.as_str(), name.as_str(), value.as_str()))
        })
    }

    /// Those that `other` has too, with another value.
    pub fn differing<'a>(
        &'a self,
        other: &Self,
    ) -> impl Iterator<Item = (&'a str, &'a str, &'a str)> {
        self.iter().filter(|&(folder, name, value)| {
            other.0.get(folder).and_then(|values| values.get(name)).is_some_and(|own| own != value)
        })
    }

    /// Writes those that differ on `link`. Setting it up resets IPv6's MTU, so call this again then.
    pub fn give(&self, link: &Link) -> Vec<Error> {
        let fits = |&(folder, name, value): &(&str, &str, &str)| {
            (folder, name) != IPV6_MTU || value.parse().is_ok_and(|mtu: u32| mtu <= link.mtu)
        };
        let write = |(folder, name, value)| {
            let path = format!("/proc/sys/net/{folder}/{}/{name}", link.name);
            fs::write(&path, value).map_err(Error::during(format_args!("write {path}"))).err()
        };
        self.differing(&Self::of(&link.name)).filter(fits).filter_map(write).collect()
    }
}
