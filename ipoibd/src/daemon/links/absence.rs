//! The TAPs that have been moved to another network namespace, such as a container's.
//!
//! Such a TAP's index means nothing here, and another link may take it. So while it is away it goes
//! by a stand-in, a number that no link can have. That names its record, and no request made with it
//! can reach a link of the host's.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use datapath::{Tap, macs};
use netlink::{ForeignLink, Link, LinkKind, Netlink};
use serde::{Deserialize, Serialize};
use wire::Mac;

use super::alias::Alias;
use super::records::TapRecord;
use super::taps::{Existing, TapStatus};
use crate::daemon::environment::Environment;
use crate::report::plain;
use crate::service::holder;

/// The kernel's indices are positive values of an `int`.
const FIRST_STAND_IN: u32 = 1 << 31;

pub fn new_stand_in() -> u32 {
    fastrand::u32(FIRST_STAND_IN..)
}

pub fn is_stand_in(index: u32) -> bool {
    index >= FIRST_STAND_IN
}

/// What a TAP had when it left. That tells an administrator's changes from the container's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Absence {
    /// The name in its settings.
    pub name: String,
    #[serde(with = "plain")]
    pub mac: Mac,
    pub mtu_limit: Option<u32>,
}

/// Where the TAP behind a descriptor is.
pub enum Location {
    Here(u32),
    Elsewhere { name: String, mac: Mac },
    Deleted,
}

/// `likely` is the index that a persistent TAP may have here, if that is known.
///
/// `TUNGETDEVNETNS` would name the namespace, but before Linux 6.10 it can revive one that is being
/// destroyed, and crash the kernel.
pub fn locate(tap: &Tap, likely: Option<u32>, netlink: &Netlink) -> netlink::Result<Location> {
    let (Ok(name), Ok(mac)) = (tap.name(), tap.mac()) else { return Ok(Location::Deleted) };
    let by_index = likely.map(|index| netlink.link_by_index(index)).transpose()?.flatten();
    let by_name = netlink.link_by_name(&name)?.filter(|link| link.mac == mac);
    for link in by_index.into_iter().chain(by_name).filter(|link| link.is_persistent) {
        // A container can give its TAP the name and the MAC of one of the host's. So the link must
        // also follow a change that is made through the descriptor.
        let seen = tap.set_persistent(false).map(|()| netlink.link_by_index(link.index));
        tap.set_persistent(true).ok();
        let seen = seen.ok().transpose()?.flatten();
        if seen.is_some_and(|link| link.kind == LinkKind::Tun && !link.is_persistent) {
            return Ok(Location::Here(link.index));
        }
    }
    Ok(Location::Elsewhere { name, mac })
}

/// Opens the TAP with this stand-in through its holder.
pub fn borrow(stand_in: u32, record: &TapRecord, environment: &Environment) -> Result<Tap> {
    let queues = holder::borrow(&environment.records.holder_socket(stand_in));
    let tap = queues.and_then(|queues| Tap::from_queues(queues, record.settings.workers));
    tap.context("cannot open it in its network namespace")
}

/// Finds a TAP that no program has open, in another namespace, by its record.
pub fn find_foreign(record: &TapRecord, netlink: &Netlink) -> netlink::Result<Option<ForeignLink>> {
    netlink.find_foreign_link(|link| is_idle_tap_of(record, link))
}

fn is_idle_tap_of(record: &TapRecord, link: &Link) -> bool {
    let own_mac = record.port.map(|port| macs::own(port, record.settings.pkey));
    link.kind == LinkKind::Tun
        && (link.open_queues == 0 && !link.carrier)
        && [record.mac, own_mac].contains(&Some(link.mac))
}

/// Follows up each record that is not of a `running` interface, nor of a TAP that is here. It returns
/// the TAPs that are away. One that has come back gets its record under its new index.
pub fn survey(
    running: &BTreeSet<u32>,
    environment: &Environment,
) -> netlink::Result<Vec<Existing>> {
    let Environment { netlink, records, .. } = environment;
    let mut away = Vec::new();
    for old in records.indices().difference(running).copied() {
        if netlink.link_by_index(old)?.is_some_and(|link| link.kind == LinkKind::Tun) {
            continue;
        }
        let Ok(Some(mut record)) = records.load_tap(old) else { continue };
        let Some((index, status)) = trace(old, &mut record, environment)? else { continue };
        if index != old {
            let TapRecord { settings, mac, absence, .. } = &mut record;
            let (name, mac) = (settings.name.clone(), mac.unwrap_or_default());
            absence.get_or_insert(Absence { name, mac, mtu_limit: None });
            records.move_tap(old, index, &record);
        }
        if is_stand_in(index) {
            let (link_name, partition) = (record.settings.name.clone(), record.partition());
            let is_reconstructed = false;
            away.push(Existing { status, index, link_name, partition, record, is_reconstructed });
        }
    }
    Ok(away)
}

/// The index or the stand-in of the TAP that had the index `old`. `None` if it has been deleted.
fn trace(
    old: u32,
    record: &mut TapRecord,
    environment: &Environment,
) -> netlink::Result<Option<(u32, TapStatus)>> {
    let Environment { netlink, records, .. } = environment;
    if let Ok(tap) = borrow(old, record, environment) {
        return Ok(match locate(&tap, None, netlink)? {
            Location::Elsewhere { .. } => Some((old, TapStatus::Stopped)),
            Location::Here(index) => {
                record.mac = tap.mac().ok();
                Some((index, TapStatus::Stopped))
            }
            Location::Deleted => None,
        });
    }
    // Another daemon may have made a TAP with the same MAC, after ours was deleted.
    let is_back = |link: &&Link| {
        is_idle_tap_of(record, link)
            && (record.absence.is_some() || !Alias::marks(link))
            && !matches!(records.load_tap(link.index), Ok(Some(_)))
    };
    let find_here = || Ok(netlink.links()?.iter().find(is_back).map(|link| link.index));
    if let Some(index) = find_here()? {
        return Ok(Some((index, TapStatus::Stopped)));
    }
    if find_foreign(record, netlink)?.is_some() {
        let stand_in = if is_stand_in(old) { old } else { new_stand_in() };
        return Ok(Some((stand_in, TapStatus::OutOfReach)));
    }
    // It may have come back during the search.
    Ok(find_here()?.map(|index| (index, TapStatus::Stopped)))
}
