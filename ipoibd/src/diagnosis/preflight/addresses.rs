//! Whether an interface's addresses would work where the file puts them.

use std::net::IpAddr;

use netlink::{Cidr, LinkKind};
use wire::PKey;

use super::{Candidate, Preflight};
use crate::config::SMALLEST_IPV6_MTU;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::findings::Findings;
use crate::diagnosis::inventory::{HostLink, Role, is_link_local};

const STEP: &str = "addresses";

pub fn examine(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let config = own.config();
    let earlier_steps = findings.steps().len();
    examine_ipv6(preflight, own, findings);
    for &cidr in config.addresses.iter().filter(|cidr| !is_link_local(cidr.address)) {
        examine_partition(preflight, own, cidr, findings);
        examine_holders(preflight, own, cidr, findings);
        if cidr.broadcast().is_some_and(|broadcast| broadcast == cidr.address) {
            let cause = format!("{cidr} is its subnet's broadcast address");
            findings.fault(STEP, &Diagnosis::new(cause, "correct the address or its length"));
        }
    }
    examine_losses(preflight, own, findings);
    if findings.steps().len() == earlier_steps && !config.addresses.is_empty() {
        let all: Vec<_> = config.addresses.iter().map(Cidr::to_string).collect();
        findings.ok(STEP, all.join(", "));
    }
}

fn examine_ipv6(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let config = own.config();
    let addresses = config.addresses.iter().map(|cidr| cidr.address);
    if !addresses.chain(config.routes.iter().map(|route| route.to.address)).any(|ip| ip.is_ipv6()) {
        return;
    }
    if let Some(mtu) = config.mtu.filter(|&mtu| mtu < SMALLEST_IPV6_MTU) {
        let cause = format!("the MTU {mtu} is too small for the file's IPv6 addresses and routes");
        findings.fault("MTU", &Diagnosis::new(cause, format!("give {SMALLEST_IPV6_MTU} or more")));
    } else if !preflight.new_links_have_ipv6 {
        let why = Diagnosis::new(
            "a new interface has no IPv6 on this host",
            "set the sysctl net.ipv6.conf.default.disable_ipv6 to 0, or this interface's own",
        );
        // Whatever has given IPv6 to the interface of this name may give it to the next one too.
        if preflight.namesake(own).is_some_and(|other| other.link.ipv6.is_some()) {
            findings.warn(STEP, &why);
        } else {
            findings.fault(STEP, &why);
        }
    }
}

/// A P_Key that is valid but wrong gives a link with carrier, on which nobody answers. What gives
/// it away is the partition in which the host uses that address, or that subnet, now.
fn examine_partition(preflight: &Preflight, own: &Candidate, cidr: Cidr, findings: &mut Findings) {
    let Some(wanted) = own.pkey() else { return };
    let users = |fits: &dyn Fn(Cidr) -> bool| -> Vec<(&HostLink, PKey)> {
        let links = preflight.links.iter().filter_map(|other| Some((other, other.role.place()?.1)));
        links.filter(|(other, _)| addresses_of(preflight, other).any(fits)).collect()
    };
    let of_address = users(&|other| other.address == cidr.address);
    let is_exact = !of_address.is_empty();
    let users = if is_exact { of_address } else { users(&|other| other.subnet() == cidr.subnet()) };
    let is_right = users.iter().any(|&(_, pkey)| pkey == wanted);
    let Some((other, pkey)) = users.first().filter(|_| !is_right) else { return };
    let name = &other.link.name;
    let what = if is_exact { cidr.address.to_string() } else { cidr.subnet().to_string() };
    let cause = format!("{name} has {what} in partition {pkey}, and the file has it in {wanted}");
    let cure = format!("set pkey = \"{pkey}\"");
    // An edit to a file that is running is more likely meant than a slip in the first one.
    if is_exact && !matches!(other.role, Role::Tap(_)) {
        let cure = format!("{cure}; if the move is meant, take the address off {name} first");
        findings.fault("P_Key", &Diagnosis::new(cause, cure));
    } else {
        findings.warn("P_Key", &Diagnosis::new(cause, format!("{cure}, unless that is meant")));
    }
}

/// The addresses of an interface, and those of the bond that it is a port of.
fn addresses_of<'a>(preflight: &'a Preflight, of: &'a HostLink) -> impl Iterator<Item = Cidr> {
    let bond = preflight.links.iter().filter(|other| {
        Some(other.link.index) == of.link.master
            && matches!(other.link.kind, LinkKind::Bond { .. } | LinkKind::Team { .. })
    });
    bond.chain([of]).flat_map(|link| &link.addresses).map(|address| address.cidr)
}

/// Looks for an interface that would keep the address.
fn examine_holders(preflight: &Preflight, own: &Candidate, cidr: Cidr, findings: &mut Findings) {
    let holders = preflight.links.iter().filter(|other| {
        !preflight.replaces(other) && other.addresses.iter().any(|a| a.cidr.address == cidr.address)
    });
    for other in holders {
        let name = &other.link.name;
        let is_here = own.is_at(other.role.place());
        let cure = match other.role {
            // A reload renames it.
            Role::Replacement(_) | Role::Tap(_) if is_here => continue,
            Role::Kernel(_) if is_here => {
                format!("set name = \"{name}\" and run `ipoibd takeover {name}`, or take it off")
            }
            _ => "take it off one of the two".into(),
        };
        let cause = format!("{} is on {name} too", cidr.address);
        findings.warn(STEP, &Diagnosis::new(cause, cure));
    }
}

/// Looks for addresses that the host would lose with the interface that this one replaces.
fn examine_losses(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let Some(old) = preflight.predecessor(own) else { return };
    let is_kept = |cidr: &Cidr| own.config().addresses.contains(cidr);
    let is_own = |ip: IpAddr| !is_link_local(ip) && !ip.is_multicast();
    let present = old.addresses.iter().filter(|address| address.permanent).map(|own| own.cidr);
    for cidr in present.filter(|cidr| is_own(cidr.address) && !is_kept(cidr)) {
        let cause = format!("{} has {cidr} now, which the file lacks", old.link.name);
        let cure = "add it to `addresses`, unless a network manager will set it";
        findings.warn(STEP, &Diagnosis::new(cause, cure));
    }
}
