//! Finds the TAP of an earlier run, or makes a new one.

use std::time::{Duration, Instant};

use datapath::{Tap, TapError, macs};
use netlink::{Link, LinkKind, Netlink};
use wire::Guid;

use crate::config::InterfaceConfig;
use crate::diagnosis::Diagnosis;

/// Starts the alias of every TAP of ours, which marks it as one that may be adopted.
const ALIAS_MARK: &str = "ipoibd";
const LONGEST_CLOSE: Duration = Duration::from_secs(1);

/// The configured name in an alias finds a TAP that has been renamed since.
pub fn alias_start(name: &str) -> String {
    format!("{ALIAS_MARK} ({name})")
}

/// Opens the TAP of an earlier run, or else a new one. Says whether it is an earlier run's.
fn open_tap(
    config: &InterfaceConfig,
    port: Option<Guid>,
    netlink: &Netlink,
) -> anyhow::Result<(Tap, bool)> {
    let has_alias = |link: &Link, start: &str| {
        link.kind == LinkKind::Tun
            && link.alias.as_ref().is_some_and(|alias| alias.starts_with(start))
    };
    if let Some(link) = netlink.link_by_name(&config.name)? {
        let has_our_mac = port.is_some_and(|guid| link.mac == macs::own(guid, config.pkey));
        if !(has_alias(&link, ALIAS_MARK) || has_our_mac) {
            let cause =
                format!("the name {} is in use by an interface that is not ours", link.name);
            return Err(Diagnosis::new(cause, "choose another with --name").into());
        }
        return Ok((Tap::open(&config.name, config.offload)?, true));
    }
    let mut renamed =
        netlink.links()?.into_iter().filter(|link| has_alias(link, &alias_start(&config.name)));
    // One that cannot be opened belongs to a daemon that still runs.
    match renamed.find_map(|link| Tap::open(&link.name, config.offload).ok()) {
        Some(tap) => Ok((tap, true)),
        None => Ok((Tap::open(&config.name, config.offload)?, false)),
    }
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

/// Removes a persistent TAP that nobody has open.
pub fn discard(name: &str) {
    // If it cannot be opened, it is in someone else's hands.
    let _ = Tap::open(name, false).map(|tap| tap.set_persistent(false));
}
