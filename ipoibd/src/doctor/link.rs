//! The steps on the fabric's side. The only MAD that they send is a Get.

use std::time::{Duration, Instant};

use fabric::{Fabric, PortInfo, QueuePair, SaChannel};
use rustix::event::{PollFd, PollFlags, Timespec};
use wire::sa::{McMemberRecord, Message, Status};
use wire::{Guid, Mtu, PKey, QKey};

use super::{Findings, Stopped};
use crate::config::{DeviceChoice, pick_port};
use crate::diagnosis::{self, Diagnosis};

const TRIES: u32 = 4;
const TRY_TIMEOUT: Duration = Duration::from_secs(1);

/// The link to examine, as `run` would be told it.
#[derive(Debug, Default, PartialEq)]
pub struct Target {
    pub device: Option<DeviceChoice>,
    pub port: Option<u8>,
    pub pkey: Option<PKey>,
}

/// A link that the fabric allows.
#[derive(Debug)]
pub struct Link {
    pub guid: Guid,
    pub pkey: PKey,
    pub qkey: QKey,
}

/// `host` runs between the steps on this machine and those that depend on the subnet.
pub fn examine(
    fabric: &dyn Fabric,
    target: &Target,
    findings: &mut Findings,
    host: fn(&mut Findings) -> Result<(), Stopped>,
) -> Result<Link, Stopped> {
    let ports = findings.require("adapter", fabric.ports())?;
    let name =
        findings.require("adapter", pick_port(&ports, target.device.as_ref(), target.port))?;
    findings.ok("adapter", format!("{name} is InfiniBand, with GUID {}", name.guid));

    let port = findings.require("device files", fabric.open(&name.device, name.port))?;
    let mut sa = findings.require("device files", port.open_sa())?;
    findings.ok("device files", "those for verbs and for management open");

    findings.require("locked memory", QueuePair::new(&*port, datapath::RING_SIZES))?;
    findings.ok("locked memory", "one interface's rings fit");
    host(findings)?;

    let info = findings.require("port", port.info())?;
    findings.require("port", diagnosis::port_active(&info))?;
    let (lid, mtu, gbps) = (info.lid, info.active_mtu, f64::from(info.mbps) / 1000.0);
    findings.ok("port", format!("active, with LID {lid}, MTU {mtu} and {gbps} Gb/s"));

    let (index, pkey) = findings.require("P_Key", diagnosis::usable_pkey(&info, target.pkey))?;
    findings.ok("P_Key", format!("{pkey} is at index {index}"));
    if !pkey.is_full() {
        findings.note("P_Key", "the port is a limited member, and reaches only full members");
    }

    let answer = findings.require("subnet manager", ask_for_group(&mut *sa, &info, pkey))?;
    findings.ok("subnet manager", format!("it answers at LID {}", info.sm_lid));
    let group = examine_group(answer, &info, pkey, findings)?;
    Ok(Link { guid: name.guid, pkey, qkey: group.qkey })
}

/// The broadcast group's record, or the SA's refusal.
type Answer = Result<McMemberRecord, Status>;

fn examine_group(
    answer: Answer,
    port: &PortInfo,
    pkey: PKey,
    findings: &mut Findings,
) -> Result<McMemberRecord, Stopped> {
    const STEP: &str = "broadcast group";
    let found = answer.map_err(|status| diagnosis::broadcast_refused(status, port, pkey, None));
    let group = findings.require(STEP, found)?;
    findings.require(STEP, diagnosis::group_fits(port, &group))?;
    let McMemberRecord { mgid, qkey, sl, .. } = group;
    let (mtu, rate) = (group.mtu.value, group.rate.value);
    findings.ok(STEP, format!("{mgid} has Q_Key {qkey}, MTU {mtu}, SL {sl} and {rate}"));
    if mtu < Mtu::B2048 {
        findings.note(STEP, "its MTU is too small for IPv6, which needs 1280 bytes");
    }
    Ok(group)
}

fn ask_for_group(sa: &mut dyn SaChannel, port: &PortInfo, pkey: PKey) -> Result<Answer, Diagnosis> {
    let silent = || diagnosis::sa_silent(port);
    let address = port.sa_address().ok_or_else(silent)?;
    for tid in 1..=TRIES {
        sa.send(&address, &diagnosis::broadcast_query(pkey, tid.into()), TRY_TIMEOUT)?;
        match await_answer(sa, port)? {
            Some(Err(Status::BUSY)) if tid < TRIES => std::thread::sleep(TRY_TIMEOUT / 4),
            Some(Err(Status::BAD_ATTRIBUTE)) => break,
            Some(answer) => return Ok(answer),
            None => {}
        }
    }
    Err(silent())
}

/// Every try asks the same, so a late reply to an earlier one will do.
fn await_answer(sa: &mut dyn SaChannel, port: &PortInfo) -> fabric::Result<Option<Answer>> {
    let deadline = Instant::now() + TRY_TIMEOUT;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let Some(receipt) = sa.receive()? else {
            let left = Timespec::try_from(left).unwrap_or_default();
            // An interrupted wait only goes round again.
            rustix::event::poll(&mut [PollFd::new(&sa.fd(), PollFlags::IN)], Some(&left)).ok();
            continue;
        };
        if receipt.from == port.sm_lid
            && let Ok(Message { header, data, .. }) = Message::parse(&receipt.message)
        {
            return Ok(match header.status {
                Status::OK => McMemberRecord::parse(data).ok().map(Ok),
                status => Some(Err(status)),
            });
        }
    }
    Ok(None)
}
