//! Whether somebody has lowered an interface's MTU.
//!
//! The kernel shows only the lesser of the administrator's MTU and the broadcast group's. So 2044 is
//! a choice on a link that carries 4092, and only the SA can say what the link carries.

use fabric::{Fabric, PortName};
use wire::PKey;

use super::Source;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::doctor::sa::{self, GroupAnswer, GroupQueries};
use crate::diagnosis::inventory::Role;

/// What a link carries with OpenSM's default MTU, and with InfiniBand's largest.
const USUAL: u32 = 2044;
const LARGEST: u32 = 4092;

pub struct LinkMtus<'a> {
    fabric: &'a dyn Fabric,
    queries: GroupQueries,
}

impl<'a> LinkMtus<'a> {
    pub fn new(fabric: &'a dyn Fabric) -> Self {
        Self { fabric, queries: GroupQueries::default() }
    }

    /// `None` if the SA does not say, or if this user may not ask it.
    pub fn of(&mut self, name: &PortName, pkey: PKey) -> Option<u32> {
        let port = self.fabric.open(&name.device, name.port).ok()?;
        let (info, mut channel) = (port.info().ok()?, port.open_sa().ok()?);
        match self.queries.broadcast_group(&mut *channel, &info, pkey).ok()? {
            GroupAnswer::Found(group) => sa::link_mtu(&group),
            GroupAnswer::Absent | GroupAnswer::Withheld | GroupAnswer::Silent => None,
        }
    }
}

/// The value for `mtu`.
pub fn lowered(
    source: &Source,
    link_mtu: impl FnOnce() -> Option<u32>,
    losses: &mut Vec<Diagnosis>,
) -> Option<u16> {
    let link = &source.holder.link;
    let mode = std::fs::read(format!("/sys/class/net/{}/mode", link.name));
    let is_connected = link.mtu > LARGEST || mode.is_ok_and(|mode| mode == b"connected\n");
    if is_connected {
        let cause = format!(
            "it is in connected mode with MTU {}, and ipoibd has only datagram mode, whose MTU is \
             at most the broadcast group's",
            link.mtu
        );
        losses.push(cause.into());
    }
    // A TAP has the usual MTU until it meets its link.
    let is_waiting = matches!(source.holder.role, Role::Replacement(_)) && !link.carrier;
    if link.mtu >= LARGEST || (is_waiting && link.mtu == USUAL) {
        return None;
    }
    let is_lowered = is_lowered(link.mtu, link_mtu(), is_connected || !link.carrier);
    if is_lowered.is_none() {
        losses.push(Diagnosis::new(
            format!("the MTU {} is left out, since it may be no lower than the link's", link.mtu),
            "if you have lowered it, add `mtu`; as root, ipoibd asks the subnet manager",
        ));
    }
    link.mtu.try_into().ok().filter(|_| is_lowered == Some(true))
}

/// `None` if there is no telling. In connected mode or without a link, the MTU `may_exceed` the link's.
fn is_lowered(mtu: u32, link_mtu: Option<u32>, may_exceed: bool) -> Option<bool> {
    match link_mtu {
        Some(most) => Some(mtu < most),
        None => (mtu < USUAL || (mtu > USUAL && !may_exceed)).then_some(true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_mtu_below_the_link_s_counts() {
        for (mtu, link_mtu, may_exceed, expected) in [
            (2044, Some(2044), false, Some(false)),
            (2044, Some(4092), false, Some(true)),
            (1020, Some(1020), false, Some(false)),
            (3000, Some(2044), true, Some(false)),
            (3000, Some(4092), true, Some(true)),
            (1500, None, true, Some(true)),
            (3000, None, false, Some(true)),
            (3000, None, true, None),
            (2044, None, false, None),
        ] {
            assert_eq!(is_lowered(mtu, link_mtu, may_exceed), expected, "{mtu} on {link_mtu:?}");
        }
    }
}
