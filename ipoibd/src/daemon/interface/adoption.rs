//! Finds the TAP of an earlier run, or makes a new one.

use std::time::{Duration, Instant};

use datapath::{Tap, TapError, macs};
use fabric::PortName;
use netlink::{Link, LinkKind, Netlink};
use tracing::warn;
use wire::ipoib::Partition;
use wire::{Guid, PKey};

use crate::config::InterfaceConfig;
use crate::diagnosis::Diagnosis;
use crate::service::network_manager;

/// Starts the alias of every TAP of ours, which marks it as one that may be adopted.
const ALIAS_MARK: &str = "ipoibd";
const LONGEST_CLOSE: Duration = Duration::from_secs(1);

/// The configured name in an alias finds a TAP that has been renamed since.
pub fn alias_start(name: &str) -> String {
    format!("{ALIAS_MARK} ({name})")
}

pub fn alias(name: &str, port: &PortName, partition: Partition) -> String {
    format!("{} on {port}, partition {}", alias_start(name), partition.pkey())
}

fn has_alias(link: &Link, start: &str) -> bool {
    link.kind == LinkKind::Tun && link.alias.as_ref().is_some_and(|alias| alias.starts_with(start))
}

/// The index of the TAP that an earlier run left for these settings, and the partition it was in.
pub fn earlier_home(name: &str, netlink: &Netlink) -> netlink::Result<Option<(u32, Partition)>> {
    let link = match netlink.link_by_name(name)? {
        Some(link) => Some(link).filter(|link| has_alias(link, ALIAS_MARK)),
        None => netlink.links()?.into_iter().find(|link| has_alias(link, &alias_start(name))),
    };
    Ok(link.and_then(|link| {
        let (_, digits) = link.alias.as_ref()?.rsplit_once(", partition 0x")?;
        Some((link.index, Partition::new(PKey(u16::from_str_radix(digits, 16).ok()?))))
    }))
}

/// Opens the TAP of an earlier run, or else a new one. Says whether it is an earlier run's.
fn open_tap(
    config: &InterfaceConfig,
    port: Option<Guid>,
    netlink: &Netlink,
) -> anyhow::Result<(Tap, bool)> {
    if let Some(link) = netlink.link_by_name(&config.name)? {
        let has_our_mac = port.is_some_and(|guid| link.mac == macs::own(guid, config.pkey));
        if !(has_alias(&link, ALIAS_MARK) || has_our_mac) {
            let cause =
                format!("the name {} is in use by an interface that is not ours", link.name);
            return Err(Diagnosis::new(cause, "choose another with --name").into());
        }
        return Ok((adopt(&link, config, netlink)?, true));
    }
    let mut renamed =
        netlink.links()?.into_iter().filter(|link| has_alias(link, &alias_start(&config.name)));
    // One that cannot be opened belongs to a daemon that still runs.
    match renamed.find_map(|link| adopt(&link, config, netlink).ok()) {
        Some(tap) => Ok((tap, true)),
        None => Ok((attach(&config.name, config, netlink)?, false)),
    }
}

/// The kernel keeps a second program off a TAP of one queue, but not off one of several.
fn adopt(link: &Link, config: &InterfaceConfig, netlink: &Netlink) -> anyhow::Result<Tap> {
    if link.open_queues > 0 {
        return Err(TapError::NameInUse.into());
    }
    attach(&link.name, config, netlink)
}

/// A daemon that starts at the same moment shows only in the count of queues afterwards.
fn attach(name: &str, config: &InterfaceConfig, netlink: &Netlink) -> anyhow::Result<Tap> {
    let tap = if network_manager::expects_one_queue(name) {
        warn!(
            "{name}: NetworkManager's profile is for a TAP of one queue, where one sender can delay \
             the others; set tun.multi-queue to yes in it, and reboot"
        );
        Tap::open(name, config.offload, None)?
    } else {
        Tap::open(name, config.offload, Some(config.workers))?
    };
    if netlink.link_by_name(name)?.is_some_and(|link| link.open_queues as usize > tap.queues()) {
        return Err(TapError::NameInUse.into());
    }
    Ok(tap)
}

/// The last owner of a TAP of ours may still be closing it.
pub fn open_tap_patiently(
    config: &InterfaceConfig,
    port: Option<Guid>,
    netlink: &Netlink,
) -> anyhow::Result<(Tap, bool)> {
    let start = Instant::now();
    loop {
        let outcome = open_tap(config, port, netlink);
        let cause = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref);
        if !matches!(cause, Some(TapError::NameInUse)) || start.elapsed() >= LONGEST_CLOSE {
            return outcome;
        }
        std::thread::sleep(LONGEST_CLOSE / 100);
    }
}

/// Removes a persistent TAP of ours that nobody has open.
pub fn discard_if_ours(name: &str, netlink: &Netlink) {
    let Ok(Some(link)) = netlink.link_by_name(name) else { return };
    if link.alias.as_ref().is_some_and(|alias| alias.starts_with(ALIAS_MARK)) {
        // If it cannot be opened, it is in someone else's hands.
        let _ =
            adopt(&link, &InterfaceConfig::default(), netlink).map(|tap| tap.set_persistent(false));
    }
}
