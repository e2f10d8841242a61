//! Attaches to a TAP that exists or creates one, and gives it the settings that never change.

use std::fs;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use datapath::{Tap, macs};
use netlink::{AddrGenMode, Netlink};
use tracing::warn;
use wire::{Guid, Mac, Mtu, ipoib};

use crate::config::InterfaceConfig;
use crate::daemon::links::alias::Alias;
use crate::daemon::links::taps::{self, Existing};
use crate::diagnosis::Diagnosis;
use crate::service::network_manager;

/// What every IPoIB link of today offers, for an interface that has not met its link yet.
pub const USUAL_MTU: u32 = 2044;
pub const GONE: &str = "the new interface has gone";

/// Returns the TAP, its index, and whether it existed.
pub fn open(
    config: &InterfaceConfig,
    port: Option<Guid>,
    existing: Option<&Existing>,
    netlink: &Netlink,
) -> Result<(Tap, u32, bool)> {
    let own_mac = port.map(|guid| macs::own(guid, config.pkey));
    let mut earlier = existing.map(|own| netlink.link_by_index(own.index)).transpose()?.flatten();
    if earlier.is_none()
        && let Some(link) = netlink.link_by_name(&config.name)?
    {
        // An administrator may have changed the alias of a TAP of ours.
        let cause = format!("the name {} is in use by an interface that is not ours", link.name);
        ensure!(
            own_mac == Some(link.mac) || Alias::marks(&link),
            Diagnosis::new(cause, "choose another with --name")
        );
        earlier = Some(link);
    }
    let name = earlier.as_ref().map_or(&config.name, |link| &link.name);
    let (tap, link) = taps::attach(name, config.offload, readers(name, config), netlink)?;
    let (index, is_new) = (link.index, earlier.is_none());
    if is_new {
        netlink.set_mac(index, own_mac.unwrap_or_else(|| placeholder(config)))?;
        netlink.set_alias(index, &Alias::new(&config.name).to_string())?;
        netlink.set_mtu(index, config.mtu.map_or(USUAL_MTU, u32::from))?;
    }
    netlink.set_gso_max_segs(index, datapath::MAX_SEGMENTS.try_into()?)?;
    set_up(index, netlink)?;
    Ok((tap, index, !is_new))
}

/// Gives a TAP the settings that it loses with its namespace, and sets it up.
pub fn set_up(index: u32, netlink: &Netlink) -> netlink::Result<()> {
    if netlink.link_by_index(index)?.is_some_and(|link| link.ipv6.is_some()) {
        netlink.set_addr_gen_mode(index, AddrGenMode::None)?;
    }
    netlink.promote_secondaries(index)?;
    netlink.set_up(index, true)
}

/// `None` asks for a TAP of one queue.
fn readers(name: &str, config: &InterfaceConfig) -> Option<usize> {
    if !network_manager::expects_one_queue(name) {
        return Some(config.workers);
    }
    warn!(
        "{name}: NetworkManager's profile is for a TAP of one queue, where one sender can delay the \
         others; set tun.multi-queue to yes in it, and reboot"
    );
    None
}

/// Whether a broadcast group could have given a TAP this MTU. Any other is somebody's limit.
pub fn is_mtu_of_a_link(mtu: u32) -> bool {
    Mtu::from_bytes(mtu as usize + ipoib::HEADER_LEN).is_some()
}

/// The MAC for a TAP whose port is not known yet. It can be told from any other, also by the next
/// run, and from that of any other host.
pub fn placeholder(config: &InterfaceConfig) -> Mac {
    static MACHINE: LazyLock<Vec<u8>> =
        LazyLock::new(|| fs::read("/etc/machine-id").unwrap_or_default());
    let bytes = MACHINE.iter().chain(config.name.as_bytes());
    let seed = bytes.fold(0_u64, |seed, &byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
    macs::own(Guid(seed), config.pkey)
}
