//! The TAPs that exist: those of running interfaces, and those that an earlier run left.

use anyhow::{Result, ensure};
use datapath::{Tap, TapError, macs};
use netlink::{Link, LinkKind, Netlink};
use tracing::{info, warn};
use wire::ipoib::Partition;

use super::absence;
use super::alias::Alias;
use super::kernel_names::{self, Seat};
use super::records::TapRecord;
use crate::config::{DeviceChoice, InterfaceConfig};
use crate::daemon::environment::Environment;
use crate::daemon::ids::InterfaceId;
use crate::diagnosis::Diagnosis;
use crate::plan::Origin;

/// A TAP that new settings may take over.
#[derive(Clone, Debug)]
pub struct Existing {
    pub status: TapStatus,
    /// For one in another namespace, this is a [stand-in](absence).
    pub index: u32,
    /// Its present name, which an administrator may have changed.
    pub link_name: String,
    /// The partition that it was last in.
    pub partition: Option<Partition>,
    pub record: TapRecord,
    /// Whether `record` is only what the kernel could tell.
    pub is_reconstructed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TapStatus {
    Running(InterfaceId),
    /// The interface runs, but its TAP has been deleted.
    Gone(InterfaceId),
    /// This daemon left it.
    Stopped,
    /// This daemon left it, and it is in another namespace with no descriptor to open it by.
    OutOfReach,
    /// It has no record here, so a daemon with another socket may have left it.
    Unrecorded,
    /// Another daemon has it open, or is still closing it.
    InUse,
}

impl Existing {
    /// The name in its settings.
    pub fn name(&self) -> &str {
        &self.record.settings.name
    }

    pub fn interface(&self) -> Option<InterfaceId> {
        match self.status {
            TapStatus::Running(id) | TapStatus::Gone(id) => Some(id),
            TapStatus::Stopped
            | TapStatus::OutOfReach
            | TapStatus::Unrecorded
            | TapStatus::InUse => None,
        }
    }

    pub fn is_ours(&self) -> bool {
        self.interface().is_some()
            || matches!(self.status, TapStatus::Stopped | TapStatus::OutOfReach)
    }

    /// Whether it is in another namespace, or was deleted there.
    pub fn is_away(&self) -> bool {
        absence::is_stand_in(self.index)
    }

    /// Describes a link that no interface of this daemon has, if it is a TAP of ipoibd's.
    pub fn find(link: &Link, environment: &Environment) -> Option<Self> {
        (link.kind == LinkKind::Tun).then_some(())?;
        let (alias, records) = (Alias::of(link), &environment.records);
        let loaded = records.load_tap(link.index);
        let is_damaged =
            loaded.as_ref().inspect_err(|why| warn!("{}", Diagnosis::of(why))).is_err();
        let record = loaded.ok().flatten().filter(|record| {
            alias.is_some() || macs::is_own_kind(link.mac) || record.mac == Some(link.mac)
        });
        let is_reconstructed = record.is_none();
        let is_ours = !is_reconstructed || is_damaged || records.has_guests(&alias.as_ref()?.name);
        let record = record.or_else(|| Some(reconstruct(link, alias.as_ref()?, environment)))?;
        let status = match (link.open_queues > 0 || link.carrier, is_ours) {
            (true, _) => TapStatus::InUse,
            (false, true) => TapStatus::Stopped,
            (false, false) => TapStatus::Unrecorded,
        };
        let partition = alias.and_then(|alias| alias.place).map(|(.., partition)| partition);
        let partition = partition.filter(|_| record.absence.is_none()).or(record.partition());
        Some(Self {
            status,
            index: link.index,
            link_name: link.name.clone(),
            partition,
            record,
            is_reconstructed,
        })
    }

    /// Gives the TAP and its records the name of its new settings.
    pub fn rename(&mut self, name: &str, environment: &Environment) -> Result<()> {
        let Environment { netlink, records, .. } = environment;
        if self.is_away() {
            let old = std::mem::replace(&mut self.record.settings.name, name.into());
            self.link_name = name.into();
            return records.save_tap(self.index, &self.record).and(records.move_guests(&old, name));
        }
        // Only opening a TAP of one queue shows that nobody else has it.
        let _open = self.interface().is_none().then(|| self.attach(netlink)).transpose()?;
        let link = netlink.link_by_index(self.index)?.ok_or(TapError::NameInUse)?;
        if link.name != name {
            let (port, pkey) = (self.record.port, self.partition.map(|own| own.pkey()));
            let seat = Seat {
                port,
                is_port_open: true,
                pkey,
                may_be_first: self.record.settings.pkey.is_none(),
            };
            kernel_names::borrow(name, seat, environment, || Ok(netlink.set_name(&link, name)?))?;
            info!("{}: renamed {name}", link.name);
            kernel_names::give_back(&link.name, port, environment);
        }
        let old = std::mem::replace(&mut self.record.settings.name, name.into());
        self.link_name = name.into();
        // The TAP has its name now, so nothing below may undo the renaming.
        let place = Alias::of(&link).and_then(|alias| alias.place);
        let outcomes = [
            records.save_tap(self.index, &self.record),
            records.move_guests(&old, name),
            netlink
                .set_alias(self.index, &Alias { name: name.into(), place }.to_string())
                .map_err(Into::into),
        ];
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .for_each(|why| warn!("{}", Diagnosis::of(&why)));
        Ok(())
    }

    /// Deletes a TAP that no interface has open. One that cannot be opened is another daemon's.
    pub fn discard(&self, environment: &Environment) {
        let netlink = &environment.netlink;
        let is_deleted = if self.status == TapStatus::OutOfReach {
            let found = absence::find_foreign(&self.record, netlink).ok().flatten();
            found.is_some_and(|link| netlink.delete_foreign_link(&link).is_ok())
        } else {
            let tap = if self.is_away() {
                absence::borrow(self.index, &self.record, environment)
            } else {
                self.attach(netlink)
            };
            tap.is_ok_and(|tap| tap.set_persistent(false).is_ok())
        };
        if is_deleted {
            environment.records.forget(self.index, self.name());
            info!("{}: removed", self.link_name);
            kernel_names::give_back(&self.link_name, self.record.port, environment);
        }
    }

    fn attach(&self, netlink: &Netlink) -> Result<Tap> {
        Ok(attach(&self.link_name, false, None, netlink)?.0)
    }
}

/// What the kernel says of the settings of a TAP that has no usable record.
fn reconstruct(link: &Link, alias: &Alias, environment: &Environment) -> TapRecord {
    let guests_only = link.ipv4.is_isolated() && link.ipv6.is_none();
    let mut settings =
        InterfaceConfig { name: alias.name.clone(), guests_only, ..Default::default() };
    let mut guid = None;
    if let Some((device, number, partition)) = alias.place.clone() {
        let ports = environment.fabric.ports().unwrap_or_default();
        guid = ports
            .iter()
            .find(|port| port.device == device && port.port == number)
            .map(|port| port.guid);
        // The MAC tells whether the settings named the partition.
        let had_no_pkey = guid.is_some_and(|guid| link.mac == macs::own(guid, None));
        settings.pkey = (!had_no_pkey).then(|| partition.pkey());
        settings.device = Some(DeviceChoice::Name(device));
        settings.port = Some(number);
    }
    TapRecord::new(settings, Origin::Settings("an earlier run".into()), guid)
}

/// Opens the TAP of this name, or creates it. The kernel keeps a second program off a TAP of one
/// queue, but on one of several that program shows only in the count of queues.
pub fn attach(
    name: &str,
    offload: bool,
    readers: Option<usize>,
    netlink: &Netlink,
) -> Result<(Tap, Link)> {
    ensure!(
        netlink.link_by_name(name)?.is_none_or(|link| link.open_queues == 0),
        TapError::NameInUse
    );
    let tap = Tap::open(name, offload, readers)?;
    let link = netlink.link_by_name(name)?.filter(|link| link.open_queues as usize <= tap.queues());
    Ok((tap, link.ok_or(TapError::NameInUse)?))
}
