//! The worker's steps, in order. One that later steps depend on ends them if it fails.

use std::time::Duration;
use std::{io, iter};

use fabric::{Event, Fabric, Keys, Port, PortInfo, PortName};
use fabric_conformance::{Failure, Loopback, Scope};
use wire::sa::McMemberRecord;
use wire::{PKey, QKey};

use super::peer::{self, Peer};
use super::progress::{Message, Progress, Step};
use super::rings::{self, Rings};
use super::sa::SaClient;
use super::subnet::Subnet;
use super::{adapter, system};
use crate::diagnosis::doctor::link::{OpenPort, Target, examine_port, open_port};
use crate::diagnosis::findings::{Findings, Stopped};
use crate::diagnosis::{self, Diagnosis};

/// A datagram to the adapter's own port takes microseconds, but the host may be busy.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn take_all(fabric: &dyn Fabric, target: &Target, peer: Option<Peer>, progress: Progress) {
    try_port(fabric, target, peer, progress).ok();
    progress.send(Message::End);
}

fn try_port(
    fabric: &dyn Fabric,
    target: &Target,
    peer: Option<Peer>,
    progress: Progress,
) -> Result<(), Stopped> {
    let OpenPort { name, port, channel } =
        as_doctor(progress, "adapter", |findings| open_port(fabric, target, findings))?;
    port.firmware().into_iter().for_each(|version| progress.send(Message::Firmware(version)));
    let mut steps = Steps { progress, port, was_active: false, is_lost: false };
    steps.require("locked memory", rings::locked_memory)?;
    steps.require("queues", rings::queues)?;
    let (info, pkey) =
        as_doctor(progress, "port", |findings| examine_port(&*steps.port, target.pkey, findings))?;
    steps.was_active = true;

    let mut subnet = Subnet::new(SaClient::new(channel, info.clone()), pkey, progress);
    steps.require("subnet manager", |step, _| subnet.manager(step))?;
    let link = steps.require("broadcast group", |step, _| subnet.broadcast_group(step))?;
    let model = subnet.model(link);
    steps.attempt("send-only join", |step, _| subnet.send_only_join(step, &model))?;
    let group = steps.require("join", |step, _| subnet.join(step, &model))?;
    steps.attempt("path", |step, _| subnet.own_path(step, model.tclass))?;
    steps.attempt("SA queries", |step, _| subnet.queries(step, group.mgid, name.port))?;

    let (pkey_index, _) = info.find_pkey(pkey).unwrap_or_default();
    let keys = Keys { pkey, pkey_index, qkey: model.qkey };
    let scope = scope(progress, info, keys, group);
    try_cases(&mut steps, fabric, &name, &scope)?;

    let mut rings = steps.require("full queues", |step, port| {
        let mut rings = Rings::new(port)?;
        rings.full_queues(step, &scope)?;
        Ok(rings)
    })?;
    rings.checksums(progress.begin("checksums"), &scope, keys);
    steps.attempt("guests", |step, _| Ok(rings.guests(step, &scope)?))?;
    if let Some(link) = link {
        steps.require("Q_Key", |step, _| {
            rings.set_keys(keys)?;
            step.ok(format!("a QP takes the link's, {}", link.qkey));
            Ok(())
        })?;
    }
    if let Some(peer) = peer {
        let own = peer::OwnEnd { port: &scope.port, keys, link };
        steps.attempt("peer", |step, _| peer::reach(step, peer, own, &mut rings, &mut subnet))?;
    }
    steps.require("leave", |step, _| subnet.leave(step, "the port has left the scratch group"))
}

fn try_cases(
    steps: &mut Steps,
    fabric: &dyn Fabric,
    name: &PortName,
    scope: &Scope,
) -> Result<(), Stopped> {
    let arrives = scope.reaches_itself();
    // A failed case may leave its QP in any state, so the next one gets another.
    let take = |kept: Option<Loopback>| match kept {
        Some(loopback) => Ok(loopback),
        None => Loopback::new(fabric.open(&name.device, name.port)?, scope.clone()),
    };
    let mut kept = None;
    for (index, (step, case)) in adapter::CASES.into_iter().enumerate() {
        let run = |step: Step, _: &dyn Port| {
            let mut loopback = take(kept.take())?;
            case(&mut loopback, step, arrives)?;
            kept = Some(loopback);
            Ok(())
        };
        if index == 0 { steps.require(step, run)? } else { steps.attempt(step, run)? }
    }
    steps.attempt("multicast", |step, _| match adapter::multicast(take(kept)?, step, arrives) {
        Err(Failure::Lost { .. }) if !system::loops_multicast_back(&name.device) => {
            step.note(
                "this driver does not loop it back, so ib0 and ipoibd on one port would not \
                       hear each other's; --peer tries it",
            );
            Ok(())
        }
        outcome => Ok(outcome?),
    })
}

/// Chooses where datagrams to the port itself go. An adapter is the same in every partition, so a
/// limited member uses another in which it is a full one.
fn scope(progress: Progress, port: PortInfo, keys: Keys, group: McMemberRecord) -> Scope {
    let is_full = |pkey: &PKey| pkey.is_valid() && pkey.is_full();
    let other = (0..).zip(&port.pkeys).find(|(_, pkey)| is_full(pkey));
    let mut pkey_index = keys.pkey_index;
    if !keys.pkey.is_full() {
        let (step, lack) = (progress.begin("loopback"), "a limited member cannot reach itself");
        if let Some((index, pkey)) = other {
            pkey_index = index;
            step.note(format!("{lack}, so datagrams to this port go through partition {pkey}"));
        } else {
            let cure = "to try receiving, give --peer the address of a full member";
            step.advise(Diagnosis::new(format!("{lack}, so the steps below only send"), cure));
        }
    }
    let qkey = QKey(fastrand::u32(0x4000_0000..0x8000_0000));
    Scope { port, pkey_index, qkey, group, patience: PATIENCE }
}

/// Takes some of `doctor`'s steps, of which `first` is the first.
fn as_doctor<T>(
    progress: Progress,
    first: &'static str,
    take: impl FnOnce(&mut Findings) -> T,
) -> T {
    progress.begin(first);
    let mut nowhere = io::sink();
    let mut findings = Findings::new(&mut nowhere, true);
    let outcome = take(&mut findings);
    for step in findings.steps() {
        if let Some((device, number)) = step.subject.device.clone().zip(step.subject.port) {
            progress.send(Message::Port { device, number });
        }
        progress.report(step.finding.clone());
    }
    outcome
}

/// Takes steps, and blames a failure on the port if that has changed meanwhile.
struct Steps<'a> {
    progress: Progress<'a>,
    port: Box<dyn Port>,
    was_active: bool,
    /// Whether the port has changed, so that no later step could succeed.
    is_lost: bool,
}

impl Steps<'_> {
    /// Takes a step that the later ones depend on.
    fn require<T>(
        &mut self,
        name: &'static str,
        action: impl FnOnce(Step, &dyn Port) -> Result<T, Diagnosis>,
    ) -> Result<T, Stopped> {
        let step = self.progress.begin(name);
        action(step, &*self.port).map_err(|fault| {
            let change = self.port_change();
            self.is_lost = change.is_some();
            let fault = change.unwrap_or(fault);
            step.fault(fault.clone());
            Stopped(fault)
        })
    }

    /// Takes a step that the later ones can do without.
    fn attempt(
        &mut self,
        name: &'static str,
        action: impl FnOnce(Step, &dyn Port) -> Result<(), Diagnosis>,
    ) -> Result<(), Stopped> {
        self.require(name, action).or_else(|stop| if self.is_lost { Err(stop) } else { Ok(()) })
    }

    fn port_change(&mut self) -> Option<Diagnosis> {
        let info = match self.port.info() {
            Ok(info) => self.was_active.then_some(info)?,
            Err(error) => return Some(error.into()),
        };
        diagnosis::port_active(&info).err().or_else(|| {
            let is_change = |event: Event| {
                use Event::{ClientReregister, GidChange, LidChange, PKeyChange, PortError};
                matches!(event, PortError | LidChange | GidChange | PKeyChange | ClientReregister)
            };
            let cause = "the link or the subnet manager has changed during the test";
            let has_changed = iter::from_fn(|| self.port.next_event()).any(is_change);
            has_changed.then(|| Diagnosis::new(cause, "run it again"))
        })
    }
}
