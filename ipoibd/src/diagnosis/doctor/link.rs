//! The steps on the fabric's side. They change nothing at the SA.

use clap::Args;
use fabric::{Fabric, Port, PortInfo, PortName, SaChannel};
use mcast_core::{Query, QueryError, Records};
use wire::ipoib::Partition;
use wire::sa::{McMemberRecord, Status};
use wire::{Guid, Mtu, PKey, QKey};

use super::sa;
use crate::config::{DeviceChoice, pick_port, value};
use crate::diagnosis;
use crate::diagnosis::findings::{Findings, Stopped};

/// The link to examine, as `run` would be told it.
#[derive(Args, Debug, Default, PartialEq)]
pub struct Target {
    /// The adapter, or a port's GUID [default: every port]
    #[arg(long, value_name = "NAME|GUID", value_parser = value::device)]
    pub device: Option<DeviceChoice>,
    /// The adapter's port, from 1
    #[arg(long, value_name = "N", value_parser = value::port)]
    pub port: Option<u8>,
    /// The partition [default: the one at index 0]
    #[arg(long, value_name = "KEY", value_parser = value::pkey)]
    pub pkey: Option<PKey>,
}

/// A link that the fabric allows.
#[derive(Debug)]
pub struct UsableLink {
    pub guid: Guid,
    pub pkey: PKey,
    /// `None` if the SA does not show the broadcast group.
    pub qkey: Option<QKey>,
}

pub struct OpenPort {
    pub name: PortName,
    pub port: Box<dyn Port>,
    pub channel: Box<dyn SaChannel>,
}

/// Examines the adapter, then calls `host` for the host's own checks, and then examines the subnet.
pub fn examine(
    fabric: &dyn Fabric,
    target: &Target,
    findings: &mut Findings,
    host: fn(&mut Findings) -> Result<(), Stopped>,
) -> Result<UsableLink, Stopped> {
    let OpenPort { name, port, mut channel } = open_port(fabric, target, findings)?;
    findings
        .require("locked memory", datapath::PacketOptions::default().create_queue_pair(&*port))?;
    findings.ok("locked memory", "one interface's rings fit");
    host(findings)?;

    let (info, pkey) = examine_port(&*port, target.pkey, findings)?;
    let query = Query::group(Partition::new(pkey).broadcast());
    let answer = findings.require("subnet manager", sa::ask(&mut *channel, &info, query))?;
    if let Err(QueryError::NoAnswer | QueryError::PortDown) = answer {
        findings.require("subnet manager", Err(diagnosis::sa_silent(&info)))?;
    }
    findings.ok("subnet manager", format!("it answers at LID {}", info.sm_lid));
    let group = examine_group(answer, &info, pkey, findings)?;
    Ok(UsableLink { guid: name.guid, pkey, qkey: group.map(|group| group.qkey) })
}

/// Finds the port, and opens its device files.
pub fn open_port(
    fabric: &dyn Fabric,
    target: &Target,
    findings: &mut Findings,
) -> Result<OpenPort, Stopped> {
    let ports = findings.require("adapter", fabric.ports())?;
    let name =
        findings.require("adapter", pick_port(&ports, target.device.as_ref(), target.port))?;
    findings.about_port(&name);
    findings.ok("adapter", format!("{name} is InfiniBand, with GUID {}", name.guid));

    let port = findings.require("device files", fabric.open(&name.device, name.port))?;
    let channel = findings.require("device files", port.open_sa())?;
    findings.ok("device files", "those for verbs and for management open");
    Ok(OpenPort { name, port, channel })
}

/// Checks that the port is active and in the partition, and gives its key there.
pub fn examine_port(
    port: &dyn Port,
    wanted: Option<PKey>,
    findings: &mut Findings,
) -> Result<(PortInfo, PKey), Stopped> {
    let info = findings.require("port", port.info())?;
    findings.require("port", diagnosis::port_active(&info))?;
    let PortInfo { lid, active_mtu: mtu, .. } = info;
    let gbps = f64::from(info.mbps) / 1000.0;
    findings.ok("port", format!("active, with LID {lid}, MTU {mtu} and {gbps} Gb/s"));

    let (index, pkey) = findings.require("P_Key", diagnosis::usable_pkey(&info, wanted))?;
    findings.ok("P_Key", format!("{pkey} is at index {index}"));
    if !pkey.is_full() {
        findings.note("P_Key", "the port is a limited member, and reaches only full members");
    }
    Ok((info, pkey))
}

fn examine_group(
    answer: Result<Records, QueryError>,
    port: &PortInfo,
    pkey: PKey,
    findings: &mut Findings,
) -> Result<Option<McMemberRecord>, Stopped> {
    const STEP: &str = "broadcast group";
    let Ok(records) = answer else {
        findings.note(STEP, "the SA does not show it to this port, so only a join can test it");
        return Ok(None);
    };
    let found = records.first().and_then(|bytes| McMemberRecord::parse(bytes).ok());
    let absent = || diagnosis::broadcast_refused(Status::NO_RECORDS, port, pkey, None);
    let group = findings.require(STEP, found.ok_or_else(absent))?;
    findings.require(STEP, diagnosis::group_fits(port, &group))?;
    let McMemberRecord { mgid, qkey, sl, .. } = group;
    let (mtu, rate) = (group.mtu.value, group.rate.value);
    findings.ok(STEP, format!("{mgid} has Q_Key {qkey}, MTU {mtu}, SL {sl} and {rate}"));
    if mtu < Mtu::B2048 {
        findings.note(STEP, "its MTU is too small for IPv6, which needs 1280 bytes");
    }
    Ok(Some(group))
}
