//! Brings an interface from whatever holds now to what should: partition, QP, groups, link, MTU
//! and carrier, in that order. With nothing to change, it makes no system call.

use std::time::Instant;

use datapath::{ClientId, Command, Link, macs};
use fabric::{Keys, PortState};
use mcast_core::AttachState;
use netlink::HostView;
use wire::LinkAddr;
use wire::ipoib::{self, Partition};

use super::{Fault, Interface, InterfaceId, Memberships, Sharing, Tenancy};
use crate::config::{DhcpClientId, InterfaceConfig};
use crate::daemon::host::Identity;
use crate::daemon::lock::PartitionLock;
use crate::daemon::{Environment, Port};
use crate::diagnosis::{self, Diagnosis};

/// The configured partition, or else the one at index 0. The table of a port that is not active
/// is only a default, so the `current` partition stands meanwhile.
pub fn wanted_partition(
    config: &InterfaceConfig,
    current: Option<Partition>,
    port: &Port,
) -> Option<Partition> {
    let at_index_0 = || {
        let info = port.info().filter(|info| info.state == PortState::Active)?;
        info.pkeys.first().copied().filter(|pkey| pkey.is_valid())
    };
    config.pkey.or_else(at_index_0).map(Partition::new).or(current)
}

impl Tenancy {
    pub fn begin(
        id: InterfaceId,
        partition: Partition,
        port: &Port,
        environment: &Environment,
    ) -> Result<Self, Diagnosis> {
        Ok(Self {
            partition,
            _lock: PartitionLock::take(
                environment.lock_directory.as_deref(),
                &port.name,
                partition.pkey(),
            )?,
            memberships: Memberships::new(id, partition),
            sharing: Sharing::new(port.guid(), partition.pkey()),
            broadcast: None,
            broadcast_error: None,
        })
    }
}

impl Interface {
    pub fn reconcile(
        &mut self,
        now: Instant,
        mut port: Option<&mut Port>,
        environment: &Environment,
    ) {
        if let Some(port) = port.as_deref_mut() {
            if self.fault.as_ref().is_none_or(|fault| fault.retry) {
                let outcome = self.acquire(now, port, environment);
                // A refused link stays the reason until the packet thread takes one.
                if outcome.is_err() || self.wanted_link(port).is_none() {
                    self.fault = outcome.err().map(|reason| Fault { reason, retry: false });
                }
            }
            self.follow_groups(now, port, environment);
        }
        let port = port.as_deref();
        self.follow_host(environment);
        self.follow_link(port);
        let outcome = self.host.apply_mtu(&environment.netlink);
        self.check(outcome);
        self.follow_carrier(port);
    }

    /// Takes the partition and the queue pair, if either is lacking.
    fn acquire(
        &mut self,
        now: Instant,
        port: &mut Port,
        environment: &Environment,
    ) -> Result<(), String> {
        let wanted = wanted_partition(&self.config, self.partition(), port);
        if let Some(partition) = wanted.filter(|&wanted| Some(wanted) != self.partition()) {
            self.leave_partition(now, port);
            let tenancy = Tenancy::begin(self.id, partition, port, environment);
            self.enter_partition(now, tenancy.map_err(|why| why.to_string())?, port, environment);
        }
        if self.forwarding.qpn.is_none() && port.info().is_some() {
            self.install(port.create_queue_pair().map_err(|error| error.to_string())?, port);
        }
        Ok(())
    }

    pub(super) fn enter_partition(
        &mut self,
        now: Instant,
        mut tenancy: Tenancy,
        port: &Port,
        environment: &Environment,
    ) {
        let netlink = &environment.netlink;
        let outcome = tenancy.sharing.look(now, &Default::default(), netlink);
        self.check(outcome.and_then(|()| {
            self.host.describe(&self.config.name, &port.name, tenancy.partition.pkey(), netlink)
        }));
        self.tenancy = Some(tenancy);
        self.link_version += 1;
        (self.host_changed, self.wanted_groups_changed) = (true, true);
    }

    pub fn leave_partition(&mut self, now: Instant, port: &mut Port) {
        if let Some(mut tenancy) = self.tenancy.take() {
            tenancy.memberships.release_all(now, port);
            self.link_version += 1;
            self.follow_link(Some(port));
            self.follow_carrier(Some(port));
        }
    }

    fn follow_groups(&mut self, now: Instant, port: &mut Port, environment: &Environment) {
        if self.host.is_up() && std::mem::take(&mut self.host_groups_are_stale) {
            let outcome = environment.netlink.groups(&self.host.view.indices()).map(|groups| {
                self.wanted_groups_changed |= groups != self.host_groups;
                self.host_groups = groups;
            });
            self.check(outcome);
        }
        let Some(tenancy) = &mut self.tenancy else { return };
        self.host_changed |= tenancy.sharing.apply(now, self.config.shared, &mut port.engine);
        if !self.host.is_up() {
            tenancy.memberships.release_all(now, port);
            (tenancy.broadcast, tenancy.broadcast_error) = (None, None);
            return;
        }
        tenancy.memberships.hold_broadcast(now, port);
        if tenancy.broadcast.is_some() && std::mem::take(&mut self.wanted_groups_changed) {
            // Nobody reports the groups of all nodes, which guests need even if the host does not.
            let guests = self.guest_groups.union(&self.siblings_groups);
            let has_guests = guests.clone().next().is_some();
            let all_nodes = super::memberships::ALL_NODES.iter().filter(|_| has_guests);
            let groups = self.host_groups.iter().chain(guests).chain(all_nodes);
            tenancy.memberships.listen_to(now, groups.copied(), port, &self.thread);
            if std::mem::take(&mut self.must_clean_up) {
                port.engine.adopt(now, tenancy.partition.pkey());
            }
        }
    }

    /// Gives the host its IPv6 addresses, and the packet thread its picture of the host.
    fn follow_host(&mut self, environment: &Environment) {
        let Some(guid) = self.port.filter(|_| std::mem::take(&mut self.host_changed)) else {
            return;
        };
        let identity = if self.tenancy.as_ref().is_some_and(|tenancy| tenancy.sharing.ever_shared())
        {
            Identity::BesideKernel(guid, macs::own(guid, self.config.pkey))
        } else {
            Identity::Port(guid)
        };
        let outcome = self.host.apply_ipv6(identity, &self.config.addresses, &environment.netlink);
        self.check(outcome);

        let view = &self.host.view;
        let usable =
            view.addresses.iter().filter(|address| !address.tentative && !address.dad_failed);
        let host = datapath::Host {
            mac: view.host_mac(),
            // `ip address add ... autojoin` makes a group one of the interface's addresses.
            addresses: usable
                .map(|address| address.cidr.address)
                .filter(|ip| !ip.is_multicast())
                .collect(),
            is_router: view.host().ipv6.is_some_and(|ipv6| ipv6.forwarding),
            is_bridged: view.is_bridged(),
            is_standby: view.is_standby(),
            dhcp_identity: dhcp_identity(&self.config.dhcp_client_id, identity, view),
        };
        if self.forwarding.host.as_ref() != Some(&host) {
            self.send(Command::SetHost(host.clone()));
            self.forwarding.host = Some(host);
        }
    }

    fn wanted_link(&self, port: &Port) -> Option<Link> {
        let (tenancy, info) = (self.tenancy.as_ref()?, port.info()?);
        let group = tenancy.broadcast.as_ref()?;
        let (pkey_index, pkey) =
            diagnosis::usable_pkey(info, Some(tenancy.partition.pkey())).ok()?;
        Some(Link {
            address: LinkAddr { qpn: self.forwarding.qpn?, gid: info.gid },
            lid: info.lid,
            partition: tenancy.partition,
            keys: Keys { pkey, pkey_index, qkey: group.qkey },
            mtu: group.mtu.value.min(info.active_mtu).bytes()? - ipoib::HEADER_LEN,
        })
    }

    fn follow_link(&mut self, port: Option<&Port>) {
        let may_try = self.fault.as_ref().is_none_or(|fault| fault.retry);
        let link = port.filter(|_| may_try).and_then(|port| self.wanted_link(port));
        if link != self.forwarding.link {
            self.forwarding.link = link;
            self.forwarding.link_confirmed &= link.is_some();
            self.send(Command::SetLink(link));
        }
        if let (Some(link), Some(info)) = (link, port.and_then(Port::info)) {
            self.host.mtu.set_link(link.mtu);
            self.host.set_speed(info.mbps);
        }
    }

    fn follow_carrier(&mut self, port: Option<&Port>) {
        let carrier = self.forwarding.link_confirmed
            && match port.and_then(|port| self.broadcast_attachment(port)) {
                Some(AttachState::Attached(_)) => true,
                Some(AttachState::Failed(_)) | None => false,
                // A move to a new MLID is no reason to drop the carrier.
                Some(_) => self.carrier,
            };
        if carrier != self.carrier {
            self.carrier = carrier;
            // This fails only for a deleted interface, which the monitor reports.
            let _ = self.host.tap.set_carrier(carrier);
            self.log_carrier(port);
        }
    }

    pub(super) fn broadcast_attachment<'a>(&self, port: &'a Port) -> Option<&'a AttachState> {
        port.engine.attachment(self.id.into(), self.partition()?.broadcast())
    }
}

fn dhcp_identity(
    configured: &DhcpClientId,
    identity: Identity,
    view: &HostView,
) -> datapath::Identity {
    let id = match (configured, identity) {
        (DhcpClientId::Client, _) => None,
        (DhcpClientId::Literal(bytes), _) => ClientId::new(bytes),
        // A bond must be one client, whichever port it speaks through.
        _ if view.bond().is_some() => Some(ClientId::of_mac(view.host_mac())),
        (_, Identity::BesideKernel(_, mac)) => Some(ClientId::of_mac(mac)),
        (DhcpClientId::Default, Identity::Port(guid)) => Some(ClientId::mellanox(guid)),
        (DhcpClientId::Guid, Identity::Port(guid)) => Some(ClientId::of_guid(guid)),
    };
    id.map_or(datapath::Identity::ClientsOwn, datapath::Identity::Fixed)
}
