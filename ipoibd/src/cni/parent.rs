//! The host's link that a pod's macvlan is made on.

use netlink::{Link, LinkKind, Netlink};
use wire::PKey;

use super::error::{Code, Result};
use crate::report::{InterfaceStatus, LinkState};

/// The kernel's `MAX_NEST_DEV`. It ends a walk that races with a rearrangement.
const MOST_MASTERS: usize = 8;

/// One of the daemon's interfaces, or a bond or a bridge above some of them.
pub struct Parent {
    pub name: String,
    /// The daemon's interfaces that lead from it to the fabric.
    pub interfaces: Vec<String>,
    /// The partition that the pod must be in, if the network names one.
    pub pkey: Option<PKey>,
}

impl Parent {
    pub fn interface(name: &str, pkey: Option<PKey>) -> Self {
        Self { name: name.into(), interfaces: vec![name.into()], pkey }
    }

    /// The one of the daemon's interfaces that comes nearest to carrying the pod's traffic.
    pub fn interface_among(&self, all: Vec<InterfaceStatus>) -> Result<InterfaceStatus> {
        let below = all.into_iter().filter(|own| self.interfaces.contains(&own.name));
        let best = below.min_by_key(|own| own.state != LinkState::Up).ok_or_else(|| {
            let cause = format!("the daemon no longer has the interface {}", self.name);
            Code::TRY_AGAIN_LATER.error(cause, "create the pod again")
        })?;
        match self.pkey.zip(best.pkey) {
            Some((wanted, present)) if !wanted.same_partition(present) => {
                let cause = format!("{} has gone from partition {wanted} to {present}", best.name);
                Err(Code::TRY_AGAIN_LATER.error(cause, "create the pod again"))
            }
            _ => Ok(best),
        }
    }

    /// Fails where the kernel would refuse a macvlan, since its error would not say why.
    pub fn usable_link(&self, interface: &InterfaceStatus, host: &Netlink) -> Result<Link> {
        let tap = host.link_by_name(&interface.name)?;
        let is_here = tap.is_some_and(|tap| Some(tap.index) == interface.ifindex);
        let Some(link) = host.link_by_name(&self.name)?.filter(|_| is_here) else {
            let cause = format!("{} is not in the plugin's network namespace", interface.name);
            let cure = "move it there, or choose another partition";
            return Err(Code::INVALID_CONFIGURATION.error(cause, cure));
        };
        let Some(top) = masters_of(&link, host)?.pop() else { return Ok(link) };
        let cure = match top.kind {
            LinkKind::Bridge | LinkKind::Bond { .. } | LinkKind::Team { .. } => {
                format!("set `master` to {}", top.name)
            }
            _ => "attach the pod with that switch's own plugin, or choose another partition".into(),
        };
        let cause = format!("{} is a port of {}, and so takes no macvlan", link.name, top.name);
        Err(Code::INVALID_CONFIGURATION.error(cause, cure))
    }
}

/// The interface, or why it carries no traffic.
pub fn working(interface: InterfaceStatus) -> Result<InterfaceStatus> {
    if interface.state == LinkState::Up {
        return Ok(interface);
    }
    Err(Code::TRY_AGAIN_LATER.error(interface.why_down(), "`ipoibd doctor` says more"))
}

/// The link's master, that one's master and so on. A VRF does not count, as it takes no frames.
pub fn masters_of(link: &Link, host: &Netlink) -> Result<Vec<Link>> {
    let mut masters = Vec::new();
    while masters.len() < MOST_MASTERS
        && let Some(index) = masters.last().unwrap_or(link).master
        && let Some(master) = host.link_by_index(index)?
        && !matches!(master.kind, LinkKind::Vrf { .. })
    {
        masters.push(master);
    }
    Ok(masters)
}
