//! What an interface says of itself, in `status` and in `groups`.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use mcast_core::{AttachState, JoinError};
use netlink::{Address, Cidr, Netlink};
use wire::Mgid;
use wire::sa::Status;

use super::Interface;
use super::desired::report_groups;
use super::memberships::Role;
use crate::daemon::links::port::{KernelUse, Port};
use crate::diagnosis::STEERING_CURE;
use crate::diagnosis::{self, Diagnosis};
use crate::plan::takeover::is_trial_name;
use crate::report::{AddressState, InterfaceAddress, InterfaceStatus, LinkState, Why};

pub const JOINING: &str = "joining the broadcast group";
const ARRIVING: &str = "the interface is on its way back from another network namespace";
const DELETED: &str =
    "the interface has been deleted: reload or restart the daemon to make it again";

/// An interface with its port, if it has one.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) of: &'a Interface,
    pub(super) port: Option<&'a Port>,
}

impl<'a> View<'a> {
    /// The first thing that keeps the interface from carrying traffic.
    pub fn reason(self) -> Option<String> {
        if self.of.is_up() {
            return None;
        }
        Some(match self.port {
            _ if !self.of.has_its_tap() => DELETED.into(),
            None => {
                let why =
                    self.of.port.as_ref().err().map(|own| own.why.to_string()).unwrap_or_default();
                format!("waiting for the device: {why}")
            }
            Some(_) if self.of.tap.state().is_arriving => ARRIVING.into(),
            Some(_) if !self.of.host().is_admin_up => format!(
                "the interface is administratively down: run `ip link set {} up`",
                self.of.name()
            ),
            Some(port) => self.fabric_reason(port),
        })
    }

    fn fabric_reason(self, port: &Port) -> String {
        let Some(info) = port.info() else { return port.why_closed() };
        let mut failures = self.of.retries.failures();
        if let Some((_, reason)) = failures.find(|(step, _)| step.is_needed_for_carrier()) {
            return reason.to_string();
        }
        let held = self.of.tenancy.held().map(|partition| partition.pkey());
        let pkey = match diagnosis::usable_pkey(info, held.or(self.of.config().pkey)) {
            Ok((_, pkey)) => pkey.full(),
            Err(why) => return why.to_string(),
        };
        if let Some(why) = self.why_giving_way() {
            return why.to_string();
        }
        let Some(broadcast) = self.of.partition().map(|partition| partition.broadcast()) else {
            return JOINING.into();
        };
        let refused = |status| {
            let group = port.sa().refused_broadcast(pkey);
            diagnosis::broadcast_refused(status, info, pkey, group).to_string()
        };
        let silence = port.sa().join_error(broadcast).filter(|&error| error == JoinError::NoAnswer);
        match silence.or(self.of.observed().partition.and_then(|own| own.broadcast_error)) {
            Some(JoinError::NoAnswer) => diagnosis::sa_silent(info).to_string(),
            Some(JoinError::NoSuchGroup) => refused(Status::INSUFFICIENT_COMPONENTS),
            Some(JoinError::Refused(status)) => refused(status),
            Some(JoinError::PortDown | JoinError::NotInPartition(_)) | None => {
                match port.sa().attachment(self.of.id, broadcast) {
                    Some(AttachState::Failed(why)) => {
                        format!("cannot attach to the broadcast group: {why}")
                    }
                    _ => JOINING.into(),
                }
            }
            Some(error) => format!("cannot join the broadcast group: {error}"),
        }
    }

    /// What was asked for and is not in force, though the link may work without it.
    fn problems(self) -> Vec<Diagnosis> {
        let failures = self.of.retries.failures().filter(|(step, _)| !step.is_needed_for_carrier());
        let mut problems: Vec<_> = failures.map(|(_, reason)| reason.to_owned()).collect();
        let host = self.of.host();
        if let Some(master) = &host.master
            && !(self.of.config().addresses.is_empty() && self.of.config().routes.is_empty())
        {
            problems.push(Diagnosis::new(
                format!(
                    "the interface is a port of {master}, so its addresses and routes are not used"
                ),
                format!("take them out of the settings, and give them to {master}"),
            ));
        }
        problems.extend(self.why_held().or(self.why_giving_way()));
        problems.extend(self.duplicates().map(|own| diagnosis::duplicate_address(own.address)));
        if self.of.tap.tap().readers() < self.of.config().workers {
            let (cause, cure) = match datapath::Tap::prepare_steering() {
                Ok(()) => {
                    ("was made with", format!("run `ip link delete {}` and reload", host.name))
                }
                Err(_) => ("can use only", STEERING_CURE.into()),
            };
            let cause = format!(
                "the interface {cause} one queue, so one worker does all the sending, while all \
                 {} receive",
                self.of.config().workers
            );
            problems.push(Diagnosis::new(cause, format!("to change that, {cure}")));
        }
        problems
    }

    fn duplicates(self) -> impl Iterator<Item = Cidr> + 'a {
        self.of
            .tap
            .state()
            .duplicates
            .known
            .intersection(&self.of.tap.state().ownership.addresses)
            .copied()
    }

    /// The configured addresses that duplicate address detection has not passed.
    fn tentative(self) -> impl Iterator<Item = Cidr> + 'a {
        self.of
            .config()
            .addresses
            .iter()
            .copied()
            .filter(move |own| self.of.host().tentative.contains(own))
    }

    /// Every address that is on the interface or above it, whoever gave it.
    pub fn addresses(self, netlink: &Netlink) -> Option<Vec<InterfaceAddress>> {
        // A duplicate is only tentative to the kernel while the daemon tries it again.
        let known_duplicates = &self.of.tap.state().duplicates.known;
        let describe = |(interface, Address { cidr, tentative, dad_failed, .. })| {
            let state = if dad_failed || tentative && known_duplicates.contains(&cidr) {
                AddressState::Duplicate
            } else if tentative {
                AddressState::Tentative
            } else {
                AddressState::Usable
            };
            InterfaceAddress { address: cidr, interface, state }
        };
        Some(self.of.tap.addresses(netlink)?.into_iter().map(describe).collect())
    }

    /// Whether the kernel is about to say if a configured address is free.
    pub fn is_checking_addresses(self) -> bool {
        self.of.is_up() && self.tentative().any(|own| !self.of.host().duplicates.contains(&own))
    }

    pub(super) fn why_held(self) -> Option<Diagnosis> {
        let home = self.of.tenancy.held()?.pkey();
        let instead = match self.of.config().pkey {
            Some(pkey) => format!("`pkey` is {pkey}"),
            None => "the port now has another at index 0".into(),
        };
        let cause = format!(
            "the interface stays in partition {home} for the sake of its guests, though {instead}"
        );
        let cure = format!(
            "set `pkey` to {home}, stop the guests, or take them along with `ipoibd reload --force`"
        );
        Some(Diagnosis::new(cause, cure))
    }

    fn why_giving_way(self) -> Option<Diagnosis> {
        let (rival, port) = self.of.siblings.rival.as_ref().zip(self.port)?;
        let cause = format!("{rival} already runs on {}, in that partition", port.name());
        Some(Diagnosis::new(cause, "remove one of the two, or give it another `pkey`"))
    }

    pub(super) fn why_spare(self) -> Option<Diagnosis> {
        let name = &self.of.host().bond.as_ref().filter(|_| self.of.siblings.is_spare)?.name;
        let cause = format!(
            "the interface is kept as a spare without carrier, since {name} would take each \
             multicast packet from every port"
        );
        Some(Diagnosis::new(cause, format!("set {name} to the mode active-backup")))
    }

    pub(super) fn identity_warning(self) -> Option<Diagnosis> {
        let warning = diagnosis::identity_changed(match self.of.observed().kernel() {
            KernelUse::Beside(name) => name,
            _ => "an interface of ib_ipoib in another namespace",
        });
        let is_meant = self.of.config().shared || is_trial_name(self.of.name());
        (self.of.observed().kernel_needs_guid() && !is_meant).then_some(warning)
    }

    fn ring_warning(self) -> Option<Diagnosis> {
        let (rings, config) = (self.of.path.state().rings?, self.of.config());
        let sizes = [
            ("rx_buffers", config.rx_buffers, rings.receive),
            ("tx_buffers", config.tx_buffers, rings.send),
        ];
        let fitted = sizes.into_iter().filter(|&(_, given, size)| given.is_some_and(|n| n > size));
        let fitted: Vec<_> = fitted.map(|(key, _, size)| format!("`{key}` is {size}")).collect();
        (!fitted.is_empty()).then(|| {
            let cause =
                format!("{}, which is all that the adapter's queues hold", fitted.join(" and "));
            Diagnosis::new(cause, "set no more")
        })
    }

    pub fn status(self) -> InterfaceStatus {
        let port = self.port;
        let (host, group) = (self.of.host(), self.of.observed().broadcast());
        let info = port.and_then(Port::info);
        let assigned = |lid: wire::Lid| Some(lid).filter(|lid| lid.is_unicast());
        let pkey = self.of.partition().map(|partition| partition.pkey()).or(self.of.config().pkey);
        let entry = info.zip(pkey).and_then(|(info, pkey)| info.find_pkey(pkey));
        InterfaceStatus {
            name: host.name.clone(),
            state: if self.of.is_up() { LinkState::Up } else { LinkState::Down },
            reason: self.reason(),
            problems: self.problems(),
            warnings: [self.identity_warning(), self.why_spare(), self.ring_warning()]
                .into_iter()
                .flatten()
                .collect(),
            tentative: self.tentative().map(|own| own.address).collect(),
            duplicates: self.duplicates().map(|own| own.address).collect(),
            ifindex: host.departure.is_none().then_some(host.index),
            moved: self.of.tap.moved(),
            device: port.map(|port| port.name().device.clone()),
            port: port.map(|port| port.name().port),
            guid: self.of.port_guid(),
            mac: Some(host.mac),
            qpn: self.of.path.state().qpn,
            gid: info.map(|info| info.gid),
            lid: info.and_then(|info| assigned(info.lid)),
            sm_lid: info.and_then(|info| assigned(info.sm_lid)),
            sm_reachable: port.and_then(|port| port.sa().engine().sa_reachable()),
            audit: port.map(|port| port.sa().engine().audit_method().to_string()),
            pkey,
            limited_member: entry.is_some_and(|(_, pkey)| pkey != pkey.full()),
            qkey: group.map(|group| group.qkey),
            mtu: Some(host.mtu),
            sl: group.map(|group| group.sl),
            rate: group.map(|group| group.rate.value),
            shared: self.of.config().shared || *self.of.observed().kernel() != KernelUse::None,
            offload: self.of.config().offload,
            checksum_offload: self.of.path.thread().checksum_offload().map(String::from).collect(),
            workers: Some(self.of.config().workers),
            tap_queues: Some(self.of.tap.tap().readers()),
            nice: Some(self.of.path.thread().nice()),
            rx_buffers: self.of.path.state().rings.map(|rings| rings.receive),
            tx_buffers: self.of.path.state().rings.map(|rings| rings.send),
            guests_only: self.of.config().guests_only,
            optional: self.of.config().optional,
            ..InterfaceStatus::default()
        }
    }

    /// Why the interface holds each of its groups.
    pub fn reasons_for_groups(self) -> impl Fn(Mgid) -> Vec<Why> + 'a {
        let listeners = &self.of.listeners;
        let host = self.by_mgid(listeners.host.iter().flatten().map(|&(_, group)| group));
        let guests = self.by_mgid(listeners.guests.iter().copied());
        let reports = self.by_mgid(report_groups(self.of.observed()));
        move |mgid| match self.of.partition.as_ref().and_then(|own| own.memberships().role(mgid)) {
            Some(Role::Broadcast) => vec![Why::Broadcast],
            Some(Role::Sender) => vec![Why::Sender],
            Some(Role::Listener) => {
                let groups = host.get(&mgid).map(|groups| groups.iter().copied().collect());
                let host = groups.map(|groups| Why::Host { groups });
                let kernel = reports.contains_key(&mgid).then_some(Why::Kernel);
                let is_guests = (host.is_none() && kernel.is_none()) || guests.contains_key(&mgid);
                host.into_iter().chain(is_guests.then_some(Why::Guest)).chain(kernel).collect()
            }
            None => Vec::new(),
        }
    }

    fn by_mgid(self, groups: impl Iterator<Item = IpAddr>) -> HashMap<Mgid, BTreeSet<IpAddr>> {
        let mut by_mgid = HashMap::<_, BTreeSet<_>>::new();
        if let Some(partition) = self.of.partition() {
            for group in groups {
                by_mgid.entry(partition.group(group)).or_default().insert(group);
            }
        }
        by_mgid
    }
}
