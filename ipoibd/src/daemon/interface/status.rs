//! What an interface says of itself, in `status`, in `groups` and in the log.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Instant;

use mcast_core::{AttachState, JoinError};
use tracing::info;
use wire::Mgid;
use wire::sa::Status;

use super::Interface;
use super::memberships::Role;
use crate::daemon::Port;
use crate::daemon::host::Departure;
use crate::diagnosis;
use crate::report::{InterfaceStatus, LinkState, Why};

impl Interface {
    pub fn is_up(&self) -> bool {
        self.carrier
    }

    /// The first thing that keeps the interface from carrying traffic.
    fn reason(&self, port: Option<&Port>) -> Option<String> {
        if self.carrier {
            return None;
        }
        Some(match (self.host.departure, port) {
            (Some(Departure::Deleted), _) => "the interface has been deleted: reload or restart the daemon to make it again".into(),
            (Some(Departure::Moved), _) => "the interface has been moved to another network namespace: move it back, or run the daemon there".into(),
            (None, None) => format!("waiting for the device: {}", self.awaited_device),
            (None, Some(_)) if !self.host.is_up() => format!("the interface is administratively down: run `ip link set {} up`", self.name()),
            (None, Some(port)) => self.fabric_reason(port),
        })
    }

    fn fabric_reason(&self, port: &Port) -> String {
        let Some(info) = port.info() else {
            let gone =
                || format!("the adapter {} is gone: waiting for it to return", port.name.device);
            return port.open_error.clone().unwrap_or_else(gone);
        };
        if let Some(fault) = &self.fault {
            return fault.reason.clone();
        }
        let pkey = match diagnosis::usable_pkey(info, self.config.pkey) {
            Ok((_, pkey)) => pkey.full(),
            Err(why) => return why.to_string(),
        };
        let refused = |status| {
            diagnosis::broadcast_refused(status, info, pkey, port.inquired(pkey)).to_string()
        };
        // The engine has this when no event has: it tells a lost handle nothing of a silent SA.
        let group = self.partition().and_then(|partition| port.engine.group(partition.broadcast()));
        let silence = group.and_then(|group| group.error).filter(|&e| e == JoinError::NoAnswer);
        let error = silence.or(self.tenancy.as_ref().and_then(|tenancy| tenancy.broadcast_error));
        match (error, self.broadcast_attachment(port)) {
            (Some(JoinError::NoAnswer), _) => diagnosis::sa_silent(info).to_string(),
            (Some(JoinError::NoSuchGroup), _) => refused(Status::INSUFFICIENT_COMPONENTS),
            (Some(JoinError::Refused(status)), _) => refused(status),
            (
                Some(JoinError::PortDown | JoinError::NotInPartition(_)) | None,
                Some(AttachState::Failed(why)),
            ) => format!("cannot attach to the broadcast group: {why}"),
            (Some(JoinError::PortDown | JoinError::NotInPartition(_)) | None, _) => JOINING.into(),
            (Some(error), _) => format!("cannot join the broadcast group: {error}"),
        }
    }

    pub fn status(&self, port: Option<&Port>) -> InterfaceStatus {
        let info = port.and_then(Port::info);
        let assigned = |lid: wire::Lid| Some(lid).filter(|lid| lid.is_unicast());
        let group = self.tenancy.as_ref().and_then(|tenancy| tenancy.broadcast.as_ref());
        let link = &self.host.view.link;
        InterfaceStatus {
            name: link.name.clone(),
            state: if self.carrier { LinkState::Up } else { LinkState::Down },
            reason: self.reason(port),
            ifindex: self.host.departure.is_none().then_some(link.index),
            device: port.map(|port| port.name.device.clone()),
            port: port.map(|port| port.name.port),
            guid: self.port,
            mac: Some(link.mac),
            qpn: self.forwarding.qpn,
            gid: info.map(|info| info.gid),
            lid: info.and_then(|info| assigned(info.lid)),
            sm_lid: info.and_then(|info| assigned(info.sm_lid)),
            pkey: self.partition().map(|partition| partition.pkey()).or(self.config.pkey),
            qkey: group.map(|group| group.qkey),
            mtu: Some(link.mtu),
            sl: group.map(|group| group.sl),
            rate: group.map(|group| group.rate.value),
            shared: self.tenancy.as_ref().is_some_and(|tenancy| tenancy.sharing.is_shared()),
            offload: self.config.offload,
        }
    }

    /// Why the interface holds each of its groups.
    pub fn reasons_for_groups(&self) -> impl Fn(Mgid) -> Vec<Why> + '_ {
        let by_mgid = |groups: &std::collections::BTreeSet<IpAddr>| {
            let mut map = HashMap::<_, Vec<_>>::new();
            for (&group, partition) in
                groups.iter().filter_map(|group| Some((group, self.partition()?)))
            {
                map.entry(partition.group(group)).or_default().push(group);
            }
            map
        };
        let (host, guests) = (by_mgid(&self.host_groups), by_mgid(&self.guest_groups));
        move |mgid| match self.tenancy.as_ref().and_then(|tenancy| tenancy.memberships.role(mgid)) {
            Some(Role::Broadcast) => vec![Why::Broadcast],
            Some(Role::Sender) => vec![Why::Sender],
            Some(Role::Listener) => {
                let host = host.get(&mgid).map(|groups| Why::Host { groups: groups.clone() });
                let guest = (host.is_none() || guests.contains_key(&mgid)).then_some(Why::Guest);
                host.into_iter().chain(guest).collect()
            }
            None => Vec::new(),
        }
    }

    /// The interface that has the host's neighbours.
    pub fn host_index(&self) -> u32 {
        self.host.view.host_index()
    }

    pub(super) fn log_carrier(&mut self, port: Option<&Port>) {
        let (Some(link), Some(port), true) = (self.forwarding.link, port, self.carrier) else {
            return;
        };
        self.logged_reason = None;
        let name = &self.host.view.link.name;
        if self.log_limit.admits(Instant::now(), name) {
            let (address, keys) = (link.address, link.keys);
            info!(
                "{name}: up on {}: {address}, LID {}, P_Key {}, Q_Key {}, MTU {}",
                port.name, link.lid, keys.pkey, keys.qkey, self.host.view.link.mtu
            );
        }
    }

    /// Logs a reason once, when it has held from one tick to the next: not the steps on the way.
    pub(super) fn log_lasting_reason(&mut self, port: Option<&Port>) {
        let reason = self.reason(port);
        let has_lasted = std::mem::replace(&mut self.last_reason, reason.clone()) == reason;
        if let Some(reason) = reason.filter(|reason| has_lasted && reason != JOINING)
            && self.logged_reason.as_ref() != Some(&reason)
        {
            self.warn(format_args!("down: {reason}"));
            self.logged_reason = Some(reason);
        }
    }
}

const JOINING: &str = "joining the broadcast group";
