//! What the planner needs to be told of the system: the host's name, its ports, and addresses.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};

use fabric::Fabric;

use super::Host;
use crate::config::HostPort;
use crate::config::template::HostName;
use crate::diagnosis::Diagnosis;

/// The host's name, up to its first dot.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().into()
}

pub fn host(fabric: &dyn Fabric) -> fabric::Result<Host> {
    Ok(Host { name: host_name(), ports: ports(fabric)? })
}

pub fn ports(fabric: &dyn Fabric) -> fabric::Result<Vec<HostPort>> {
    Ok(fabric.ports()?.iter().map(HostPort::locate).collect())
}

/// Asks the system's resolver, which may block for as long as it likes.
pub fn look_up(host: &HostName) -> Result<IpAddr, Diagnosis> {
    let name = host.name.as_str();
    let found = (name, 0).to_socket_addrs().map_err(|error| {
        let error = error.to_string();
        let cause = error.trim_start_matches("failed to lookup address information: ");
        let cause = format!("the name {name} does not resolve ({cause})");
        Diagnosis::new(cause, "add it to /etc/hosts or to the DNS")
    })?;
    choose(host, found.map(|address| address.ip()))
}

/// Of several addresses, one may well be the host's on another network, so none is guessed at.
pub(super) fn choose(
    HostName { name, is_ipv6 }: &HostName,
    found: impl Iterator<Item = IpAddr>,
) -> Result<IpAddr, Diagnosis> {
    // Debian and systemd give a host's own name a loopback address.
    let is_usable = |ip: &IpAddr| {
        let is_special = ip.is_loopback() || ip.is_multicast() || ip.is_unspecified();
        ip.is_ipv6() == *is_ipv6 && !is_special && *ip != Ipv4Addr::BROADCAST
    };
    let usable: Vec<_> = found.filter(is_usable).collect::<BTreeSet<_>>().into_iter().collect();
    let family = if *is_ipv6 { "IPv6" } else { "IPv4" };
    match usable[..] {
        [address] => Ok(address),
        [] => Err(Diagnosis::new(
            format!("the name {name} has no {family} address that an interface can use"),
            "give it one in /etc/hosts or in the DNS",
        )),
        [first, second, ..] => Err(Diagnosis::new(
            format!("the name {name} has several {family} addresses, such as {first} and {second}"),
            "use a name that has one",
        )),
    }
}
