//! Takes one step, and records it only once it has succeeded.

use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::time::Instant;

use anyhow::Context;
use datapath::{Command, LinkConfig};
use fabric::QueuePair;
use netlink::{AddrGenMode, Cidr, Netlink};
use tracing::debug;
use wire::ipoib::Partition;

use super::diff::Step;
use super::identity::{on_link, token};
use super::memberships::Memberships;
use super::observed::PartitionState;
use super::state::Interface;
use crate::daemon::environment::Environment;
use crate::daemon::lock::PartitionLock;
use crate::daemon::port::Port;
use crate::diagnosis::Diagnosis;

type Outcome = anyhow::Result<()>;

impl Interface {
    pub(super) fn apply(
        &mut self,
        now: Instant,
        step: &Step,
        port: Option<&mut Port>,
        environment: &Environment,
    ) -> Outcome {
        let (netlink, index) = (&environment.netlink, self.observed.host.index);
        match step {
            Step::SetMac(mac) => {
                if *mac != self.observed.host.mac {
                    netlink.set_mac(index, *mac)?;
                }
                self.observed.tap.mac = Some(*mac);
            }
            Step::SetBondMac(mac) => netlink.set_mac(self.bond().unwrap_or(index), *mac)?,
            Step::LowerBondMtu(mtu) => self.lower_bond_mtu(now, *mtu, netlink)?,
            Step::SetAlias(alias) => {
                netlink.set_alias(index, alias)?;
                self.observed.tap.alias = Some(alias.clone());
            }
            Step::SetIsolated(on) => {
                netlink.set_isolated(self.device.link(), *on)?;
                self.observed.ownership.isolation = *on;
            }
            Step::SetMtu(mtu) => self.set_mtu(*mtu, netlink)?,
            Step::AddLinkLocal(address) => self.add_link_local(*address, netlink)?,
            Step::AddAddress(cidr) => self.add_address(*cidr, netlink)?,
            Step::RetryAddress(cidr) => {
                netlink.delete_address(index, *cidr)?;
                self.observed.duplicates.due.remove(cidr);
                self.add_address(*cidr, netlink)?;
            }
            Step::RemoveAddress(cidr) => {
                netlink.delete_address(index, *cidr)?;
                self.observed.ownership.addresses.remove(cidr);
                self.observed.ownership.inherited_addresses.remove(cidr);
            }
            Step::AddRoute(route) => {
                netlink.add_route(index, *route)?;
                self.observed.ownership.routes.insert(*route, true);
            }
            Step::RemoveRoute(route) => {
                netlink.delete_route(index, *route)?;
                self.observed.ownership.routes.remove(route);
            }
            Step::SetMulticastRouter(port) => netlink.set_multicast_router(*port)?,
            Step::SetGuestsOnly(on) => {
                self.send(Command::SetGuestsOnly(*on));
                self.observed.thread.is_guests_only = *on;
            }
            Step::SetHost(host) => {
                self.send(Command::SetHost(host.clone()));
                self.observed.thread.host = Some(host.clone());
            }
            Step::SetLink(link) => self.set_link(*link),
            Step::SetSpeed(mbps) => {
                // It is only shown, so a kernel that refuses it loses nothing else.
                let _ = self.device.tap.set_speed(*mbps);
                self.observed.tap.mbps = Some(*mbps);
            }
            Step::SetCarrier(on) => self.set_carrier(now, *on, port.as_deref())?,
            Step::SetMuted(on) => self.set_muted(now, *on)?,
            Step::SetHeldDown(on) => {
                netlink.set_up(index, !on)?;
                self.observed.tap.is_held_down = *on;
            }
            _ => {
                let port = port.ok_or(fabric::Error::DeviceGone)?;
                self.apply_to_port(now, step, port, environment)?;
            }
        }
        Ok(())
    }

    fn apply_to_port(
        &mut self,
        now: Instant,
        step: &Step,
        port: &mut Port,
        environment: &Environment,
    ) -> Outcome {
        match *step {
            Step::LeavePartition => self.leave_partition(now, port),
            Step::LockPartition(partition) => {
                let directory = environment.lock_directory.as_deref();
                self.lock = Some(PartitionLock::take(directory, port.name(), partition.pkey())?);
                self.observed.lock = Some(partition);
            }
            Step::EnterPartition(partition) => self.enter_partition(partition),
            Step::CreateQueuePair => {
                self.install(port.create_queue_pair(&self.config.packet_options())?, port)
            }
            _ => self.apply_to_groups(now, step, port),
        }
        Ok(())
    }

    fn apply_to_groups(&mut self, now: Instant, step: &Step, port: &mut Port) {
        let (Some(state), Some(memberships)) =
            (&mut self.observed.partition, &mut self.memberships)
        else {
            return;
        };
        match *step {
            Step::SetShared(is_shared) => {
                port.set_shared(now, state.partition.pkey(), is_shared);
                state.is_shared = Some(is_shared);
            }
            Step::HoldBroadcast => {
                memberships.hold_broadcast(now, port);
                state.holds_broadcast = true;
            }
            Step::ReleaseGroups => {
                memberships.release_all(now, port);
                (state.holds_broadcast, state.broadcast) = (false, None);
                state.groups.clear();
                self.history.broadcast_error = None;
            }
            Step::Listen(group, priority) => {
                memberships.add_listener(now, group, priority, port);
                if let Some(earlier) = state.groups.insert(group, priority) {
                    memberships.remove_listener(now, group, earlier, port, &self.thread);
                }
            }
            Step::StopListening(group) => {
                if let Some(priority) = state.groups.remove(&group) {
                    memberships.remove_listener(now, group, priority, port, &self.thread);
                }
            }
            Step::LeaveStaleGroups => {
                port.leave_stale_groups(now, state.partition.pkey());
                self.observed.has_stale_groups = false;
            }
            _ => {}
        }
    }

    fn enter_partition(&mut self, partition: Partition) {
        self.observed.partition = Some(PartitionState::new(partition));
        self.memberships = Some(Memberships::new(self.id, partition));
        self.observed.tenancy.home = Some(partition);
    }

    /// Gives up the partition's groups and its lock.
    pub fn leave_partition(&mut self, now: Instant, port: &mut Port) {
        if let Some(mut memberships) = self.memberships.take() {
            memberships.release_all(now, port);
        }
        (self.observed.partition, self.observed.lock, self.lock) = (None, None, None);
        self.history.broadcast_error = None;
        self.schedule(now);
    }

    pub(super) fn install(&mut self, queue_pair: QueuePair, port: &mut Port) {
        self.observed.thread.forget_queue_pair();
        self.observed.thread.qpn = Some(queue_pair.control.qpn());
        self.observed.thread.rings = Some(queue_pair.sizes);
        self.send(Command::SetQueuePair(Some(Box::new(queue_pair))));
        self.attaches.void = self.attaches.pending;
        port.reset_attachments(self.id);
    }

    fn lower_bond_mtu(&mut self, now: Instant, mtu: u32, netlink: &Netlink) -> Outcome {
        let Some(bond) = self.observed.host.bond.clone() else { return Ok(()) };
        let (name, old) = (bond.name, bond.mtu);
        let cause = format!("{name} has MTU {old}, and the link carries only {mtu}");
        netlink.set_mtu(bond.index, mtu).context(cause)?;
        // The bond has set the TAP's too, and that is no administrator's limit.
        self.observed.host.mtu = mtu;
        self.warn(now, format_args!("lowered the MTU of {name} from {old} to the link's {mtu}"));
        Ok(())
    }

    fn set_mtu(&mut self, mtu: u32, netlink: &Netlink) -> Outcome {
        let host = &mut self.observed.host;
        // An administrator may have acted since the last reading, which is then taken again.
        if netlink.link_by_index(host.index)?.is_some_and(|link| link.mtu != host.mtu) {
            return Ok(());
        }
        match (netlink.set_mtu(host.index, mtu), &host.bond) {
            (Err(error), Some(team)) if team.is_team => {
                let cure = format!(
                    "a team sets the MTU of its ports: run `ip link set {} mtu {mtu}`",
                    team.name
                );
                anyhow::bail!(Diagnosis::new(error.to_string(), cure))
            }
            (outcome, _) => outcome?,
        }
        host.mtu = mtu;
        Ok(())
    }

    /// A TAP would derive its link-local and SLAAC addresses from its MAC, and ib0 does not.
    fn add_link_local(&mut self, address: Ipv6Addr, netlink: &Netlink) -> Outcome {
        let (index, ipv6) = (self.observed.host.index, self.observed.host.ipv6);
        if ipv6.and_then(|ipv6| ipv6.addr_gen_mode) != Some(AddrGenMode::None) {
            netlink.set_addr_gen_mode(index, AddrGenMode::None)?;
        }
        // The kernel refuses a token where it does no SLAAC, and there none is needed.
        if ipv6.and_then(|ipv6| ipv6.token) != Some(token(address))
            && let Err(error) = netlink.set_ipv6_token(index, Some(token(address)))
        {
            debug!(interface = self.name(), %error, "no SLAAC token");
        }
        self.add_address(on_link(address), netlink)
    }

    fn add_address(&mut self, cidr: Cidr, netlink: &Netlink) -> Outcome {
        let host = &self.observed.host;
        // The sysctl may have changed since the last reading.
        let lacks_ipv6 =
            || matches!(netlink.link_by_index(host.index), Ok(Some(link)) if link.ipv6.is_none());
        match netlink.add_address(host.index, cidr) {
            Err(_) if cidr.address.is_ipv6() && lacks_ipv6() => {
                let cause = format!("cannot add {cidr}, because IPv6 is disabled on the interface");
                let cure = format!(
                    "set the sysctl net.ipv6.conf.{}.disable_ipv6 to 0, and keep the MTU at 1280 or more",
                    host.name.replace('.', "/")
                );
                anyhow::bail!(Diagnosis::new(cause, cure))
            }
            outcome => outcome?,
        }
        self.observed.ownership.addresses.insert(cidr);
        Ok(())
    }

    fn set_link(&mut self, link: Option<LinkConfig>) {
        self.send(Command::SetLink(link));
        let thread = &mut self.observed.thread;
        thread.link = link;
        thread.is_link_confirmed &= link.is_some();
        thread.link_mtu = link.and_then(|link| link.mtu.try_into().ok()).or(thread.link_mtu);
    }

    fn show_carrier(&self, on: bool) -> Outcome {
        match self.device.tap.set_carrier(on) {
            // Before Linux 5.0 a TAP always has carrier, and a deleted one has none to turn off.
            Err(error) if on && error.kind() != ErrorKind::Unsupported => {
                anyhow::bail!("cannot turn the carrier on: {error}")
            }
            _ => Ok(()),
        }
    }

    fn set_muted(&mut self, now: Instant, on: bool) -> Outcome {
        self.show_carrier(self.observed.tap.has_carrier && !on)?;
        self.observed.tap.is_muted = on;
        if let Some(why) = self.why_spare() {
            self.warn(now, why);
        }
        Ok(())
    }

    fn set_carrier(&mut self, now: Instant, on: bool, port: Option<&Port>) -> Outcome {
        self.show_carrier(on && !self.observed.tap.is_muted)?;
        self.observed.tap.has_carrier = on;
        self.history.carrier_changes += 1;
        if let Some(port) = port.filter(|_| on) {
            self.log_up(now, port);
        }
        Ok(())
    }
}
