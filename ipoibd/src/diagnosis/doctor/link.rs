//! The steps on the fabric's side. They change nothing at the SA.

use clap::Args;
use datapath::PacketOptions;
use fabric::{Fabric, Port, PortInfo, PortName, SaChannel};
use wire::sa::{McMemberRecord, Status};
use wire::{Guid, Mtu, PKey, QKey};

use super::sa::{self, GroupAnswer, GroupQueries};
use crate::config::{DeviceChoice, pick_port, value};
use crate::diagnosis;
use crate::diagnosis::findings::{Findings, Stopped};
use crate::report::{InterfaceStatus, LinkState};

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
    /// The largest IP packet, if the group was looked at.
    pub mtu: Option<u32>,
}

pub struct OpenPort {
    pub name: PortName,
    pub port: Box<dyn Port>,
    pub channel: Box<dyn SaChannel>,
}

/// Examines one link after another, and asks the SA as little as it can.
pub struct Examiner<'a> {
    fabric: &'a dyn Fabric,
    host: fn(&mut Findings) -> Result<(), Stopped>,
    queries: GroupQueries,
}

impl<'a> Examiner<'a> {
    /// `host` makes the host's own checks, between those of the adapter and those of the subnet.
    pub fn new(fabric: &'a dyn Fabric, host: fn(&mut Findings) -> Result<(), Stopped>) -> Self {
        Self { fabric, host, queries: GroupQueries::default() }
    }

    pub fn fabric(&self) -> &'a dyn Fabric {
        self.fabric
    }

    /// `running` is the daemon's interface on the link. If that is up, the SA is asked only to
    /// show that it is there, which one question does for a whole port.
    pub fn examine(
        &mut self,
        target: &Target,
        options: &PacketOptions,
        running: Option<&InterfaceStatus>,
        findings: &mut Findings,
    ) -> Result<UsableLink, Stopped> {
        const SM: &str = "subnet manager";
        let OpenPort { name, port, mut channel } = open_port(self.fabric, target, findings)?;
        findings.require("locked memory", options.create_queue_pair(&*port))?;
        findings.ok("locked memory", "one interface's rings fit");
        (self.host)(findings)?;

        let (info, pkey) = examine_port(&*port, target.pkey, findings)?;
        let answers = format!("it answers at LID {}", info.sm_lid);
        let joined = running.filter(|own| own.state == LinkState::Up).and_then(|own| own.qkey);
        if let Some(qkey) = joined.filter(|_| self.queries.has_answered(&info)) {
            findings.ok(SM, answers);
            findings.ok("broadcast group", format!("the daemon has joined it, with Q_Key {qkey}"));
            return Ok(UsableLink { guid: name.guid, pkey, qkey: Some(qkey), mtu: None });
        }
        let answer =
            findings.require(SM, self.queries.broadcast_group(&mut *channel, &info, pkey))?;
        if let GroupAnswer::Silent = answer {
            findings.require(SM, Err(diagnosis::sa_silent(&info)))?;
        }
        findings.ok(SM, answers);
        let group = examine_group(answer, &info, pkey, findings)?;
        let (qkey, mtu) = (group.map(|group| group.qkey), group.as_ref().and_then(sa::link_mtu));
        Ok(UsableLink { guid: name.guid, pkey, qkey, mtu })
    }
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
    answer: GroupAnswer,
    port: &PortInfo,
    pkey: PKey,
    findings: &mut Findings,
) -> Result<Option<McMemberRecord>, Stopped> {
    const STEP: &str = "broadcast group";
    let found = match answer {
        GroupAnswer::Found(group) => Ok(group),
        GroupAnswer::Absent => {
            Err(diagnosis::broadcast_refused(Status::NO_RECORDS, port, pkey, None))
        }
        GroupAnswer::Withheld | GroupAnswer::Silent => {
            findings.note(STEP, "the SA does not show it to this port, so only a join can test it");
            return Ok(None);
        }
    };
    let group = findings.require(STEP, found)?;
    findings.require(STEP, diagnosis::group_fits(port, &group))?;
    let McMemberRecord { mgid, qkey, sl, .. } = group;
    let (mtu, rate) = (group.mtu.value, group.rate.value);
    findings.ok(STEP, format!("{mgid} has Q_Key {qkey}, MTU {mtu}, SL {sl} and {rate}"));
    if mtu < Mtu::B2048 {
        findings.note(STEP, "its MTU is too small for IPv6, which needs 1280 bytes");
    }
    Ok(Some(group))
}
