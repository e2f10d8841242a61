//! The report of `groups`, and the record of one group.

use std::collections::BTreeMap;

use mcast_core::{AttachState, GroupInfo};

use super::no_port;
use crate::control::{Code, GroupName, GroupRecord, Refusal};
use crate::daemon::links::Links;
use crate::daemon::links::interface::Interface;
use crate::daemon::links::port::{Owner, Port};
use crate::report::{Group, GroupState, Groups, Holder, Why};

pub fn groups(links: &Links) -> Groups {
    let interfaces = links.interfaces();
    let reasons: BTreeMap<_, _> =
        interfaces.iter().map(|(id, own)| (id, own.view(None).reasons_for_groups())).collect();
    let holders = |owner| {
        let (id, whys) = match owner {
            Owner::Interface(id, mgid) => (id, reasons.get(&id)?(mgid)),
            Owner::Client(key) => links
                .clients()
                .get(key)
                .map(|held| (held.interface, vec![Why::Client { pid: held.pid }]))?,
        };
        let name = interfaces.get(&id)?.name();
        Some(whys.into_iter().map(move |why| Holder { interface: name.into(), why }))
    };
    let mut groups = Vec::new();
    for port in links.ports().values() {
        for info in port.sa().engine().groups() {
            let holders = port.sa().owners_of(&info).filter_map(holders).flatten().collect();
            groups.push(group(port, &info, holders));
        }
    }
    Groups { groups }
}

fn group(port: &Port, info: &GroupInfo, holders: Vec<Holder>) -> Group {
    let mut attachments = info.attachments.iter().map(|attachment| &attachment.state);
    let unattached = attachments.clone().find_map(|state| match state {
        AttachState::Failed(why) => Some(format!("not attached: {why}")),
        _ => None,
    });
    Group {
        device: port.name().device.clone(),
        port: port.name().port,
        mgid: info.mgid,
        mlid: info.record.map(|record| record.mlid),
        state: match info.state {
            mcast_core::GroupState::Joining | mcast_core::GroupState::Rejoining => {
                GroupState::Joining
            }
            mcast_core::GroupState::Joined => GroupState::Joined,
            mcast_core::GroupState::Failed => GroupState::Failed,
            mcast_core::GroupState::Leaving => GroupState::Leaving,
        },
        join_state: info.held,
        attached: attachments.any(|state| matches!(state, AttachState::Attached(_))),
        reason: info.error.map(|error| error.to_string()).or(unattached),
        holders,
    }
}

/// The record of a held group or, with no `group`, the one that a new group would get.
pub fn look_up(
    links: &Links,
    interface: &Interface,
    group: Option<GroupName>,
) -> Result<GroupRecord, Refusal> {
    let (port, partition) =
        links.port_of(interface).zip(interface.partition()).ok_or_else(no_port)?;
    let engine = port.sa().engine();
    let record = match group.map(|group| group.mgid(partition)) {
        Some(mgid) => engine.lookup(mgid).ok_or_else(|| {
            Refusal::new(Code::NotFound, format!("{} is not a member of {mgid}", port.name()))
        }),
        None => engine.default_record(partition.pkey()).ok_or_else(no_port),
    };
    record.map(GroupRecord::from)
}
