//! The interface's TAP: opening it, reading it with all that is above it, and changing it.

mod host_state;
mod open;
mod state;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use datapath::{Tap, macs};
use netlink::{AddrGenMode, Cidr, Netlink, News, Stack};
use tracing::debug;
use wire::Guid;

pub use self::host_state::{Bond, Departure, HostState, Top, subnet};
pub use self::open::{USUAL_MTU, is_mtu_of_a_link};
pub use self::state::TapState;
use self::state::{Duplicates, Ownership};
use super::diff::TapStep;
use super::identity::{Identity, on_link, token};
use crate::config::InterfaceConfig;
use crate::daemon::environment::Environment;
use crate::daemon::links::taps::Existing;
use crate::diagnosis::Diagnosis;

pub struct TapDevice {
    tap: Arc<Tap>,
    is_adopted: bool,
    /// The last that the kernel said.
    stack: Stack,
    /// Whether the last attempt to read it failed.
    is_unread: bool,
    state: TapState,
}

impl TapDevice {
    /// Adopts `existing` or creates a TAP, and sets it up without carrier.
    pub fn open(
        config: &InterfaceConfig,
        port: Option<Guid>,
        existing: Option<&Existing>,
        Environment { netlink, observer, .. }: &Environment,
    ) -> Result<Self> {
        let (tap, index, is_adopted) = open::open(config, port, existing, netlink)?;
        let stack = observer.stack(netlink, index)?.context(open::GONE)?;
        netlink.delete_neighbours(stack.top().index, macs::is_peer_kind)?;
        let host = HostState::from(&stack);
        let mut ownership = Ownership::default();
        if is_adopted {
            ownership = find_ownership(&stack, &host, existing, netlink)?;
        }
        ownership.renew(config);
        let state = TapState {
            duplicates: Duplicates { known: host.duplicates.clone(), due: host.duplicates.clone() },
            host,
            ownership,
            lacks_carrier_control: !tap.has_carrier_control(),
            placeholder: open::placeholder(config),
            ..TapState::default()
        };
        let device = Self { tap: Arc::new(tap), is_adopted, stack, is_unread: false, state };
        device.follow_gro();
        Ok(device)
    }

    pub fn tap(&self) -> &Arc<Tap> {
        &self.tap
    }

    pub fn state(&self) -> &TapState {
        &self.state
    }

    /// Whether an earlier run, or an earlier interface of this one, made it.
    pub fn is_adopted(&self) -> bool {
        self.is_adopted
    }

    /// Whether it must be read at each tick, because no event would say that it has changed.
    pub fn needs_polling(&self) -> bool {
        self.is_unread || self.state.host.bond.as_ref().is_some_and(|bond| bond.is_team)
    }

    pub fn renew(&mut self, config: &InterfaceConfig) {
        self.state.ownership.renew(config);
        self.retry_duplicates();
    }

    /// An earlier run may have given the link-local address of either identity.
    pub fn claim_link_locals(&mut self, port: Guid, config: &InterfaceConfig) {
        let identities =
            [Identity::Port(port), Identity::BesideKernel(macs::own(port, config.pkey))];
        self.state.ownership.addresses.extend(identities.map(|own| on_link(own.link_local())));
    }

    /// Returns whether there is an address to try again.
    pub fn retry_duplicates(&mut self) -> bool {
        self.state.duplicates.due.clone_from(&self.state.host.duplicates);
        !self.state.duplicates.due.is_empty()
    }

    pub fn disown_absent(&mut self, addresses: &BTreeSet<Cidr>, mtu: Option<u16>) {
        self.state.disown_absent(addresses, mtu);
    }

    /// The daemon merges in place of the kernel's GRO, and so obeys its settings.
    fn follow_gro(&self) {
        let longest = self.stack.base.gro_max_size.map_or(usize::MAX, |bytes| bytes as usize);
        self.tap.set_merge_limit(if self.tap.wants_gro().unwrap_or(true) { longest } else { 0 });
    }

    /// Whether [`TapDevice::read`] may find something new.
    pub fn is_touched_by(&self, news: &News) -> bool {
        // An interface that comes back need not have the index that it left with.
        (self.state.host.departure.is_some() && news.links)
            || self.stack.links().any(|link| news.touches(link.index))
    }

    /// Reads the TAP and its masters again, and those devices above them that `news` touches.
    /// Returns whether anything differs.
    pub fn read(
        &mut self,
        news: &News,
        link_mtu: Option<u32>,
        Environment { netlink, observer, .. }: &Environment,
    ) -> netlink::Result<bool> {
        let old = &self.state.host;
        let has_moved = news.moved.contains(&old.index);
        let has_left = has_moved || old.departure.is_some();
        self.is_unread = true;
        let index = if has_left { self.find_again(netlink)? } else { Some(old.index) };
        let read = |index| observer.stack_again(netlink, index, &self.stack, news);
        let found = index.map(read).transpose()?.flatten();
        self.is_unread = false;
        let departure = match found {
            Some(stack) => {
                self.stack = stack;
                None
            }
            None if has_moved => Some(Departure::Moved),
            None => old.departure.or(Some(Departure::Deleted)),
        };
        self.follow_gro();
        let new = HostState { departure, ..HostState::from(&self.stack) };
        let (differs, had_carrier) = (new != *old, old.top.has_carrier);
        if has_moved {
            // It may have been away and have come back between two readings.
            self.state.host.departure = Some(Departure::Moved);
        }
        let was_down = news.overflowed || news.went_down.contains(&new.index);
        self.state.set_host(new, was_down, link_mtu);
        let TapState { host, ownership, .. } = &mut self.state;
        if !ownership.routes.is_empty() {
            // The kernel drops or alters routes when a link or an address changes, with no event.
            ownership.set_routes(netlink.own_routes(host.index).unwrap_or_default());
        }
        if host.top.has_carrier && !had_carrier {
            // What the host asked while there was no carrier was lost, and it would wait a second.
            netlink.abandon_resolutions(host.top.index).ok();
        }
        Ok(differs)
    }

    fn find_again(&self, netlink: &Netlink) -> netlink::Result<Option<u32>> {
        let Ok(name) = self.tap.name() else { return Ok(None) };
        let link = netlink.link_by_name(&name)?;
        Ok(link.filter(|link| link.mac == self.stack.base.mac).map(|link| link.index))
    }

    /// Takes one step, and records it only once it has succeeded.
    pub fn apply(&mut self, step: &TapStep, netlink: &Netlink) -> Result<()> {
        let index = self.state.host.index;
        let bond = self.state.host.bond.as_ref().map_or(index, |bond| bond.index);
        match *step {
            TapStep::SetMac(mac) => {
                if mac != self.state.host.mac {
                    netlink.set_mac(index, mac)?;
                }
                self.state.mac = Some(mac);
            }
            TapStep::SetBondMac(mac) => netlink.set_mac(bond, mac)?,
            TapStep::LowerBondMtu { ref name, from, to } => {
                let cause = || format!("{name} has MTU {from}, and the link carries only {to}");
                netlink.set_mtu(bond, to).with_context(cause)?;
                // The bond has set the TAP's too, and that is no administrator's limit.
                self.state.host.mtu = to;
            }
            TapStep::SetAlias(ref alias) => {
                netlink.set_alias(index, alias)?;
                self.state.alias = Some(alias.clone());
            }
            TapStep::SetIsolated(on) => {
                netlink.set_isolated(&self.stack.base, on)?;
                self.state.ownership.isolation = on;
                self.claim_generated_link_local();
            }
            TapStep::SetMtu(mtu) => {
                self.set_mtu(mtu, netlink)?;
                self.claim_generated_link_local();
            }
            TapStep::AddLinkLocal(address) => self.add_link_local(address, netlink)?,
            TapStep::AddAddress(cidr) => self.add_address(cidr, netlink)?,
            TapStep::AddAddressAgain(cidr) => {
                netlink.delete_address(index, cidr)?;
                self.state.duplicates.due.remove(&cidr);
                self.add_address(cidr, netlink)?;
            }
            TapStep::RemoveAddress(cidr) => {
                netlink.delete_address(index, cidr)?;
                self.state.ownership.addresses.remove(&cidr);
            }
            TapStep::AddRoute(route) => {
                netlink.add_route(index, route)?;
                self.state.ownership.routes.insert(route, true);
            }
            TapStep::RemoveRoute(route) => {
                netlink.delete_route(index, route)?;
                self.state.ownership.routes.remove(&route);
            }
            TapStep::SetMulticastRouter(port) => netlink.set_multicast_router(port)?,
            TapStep::SetSpeed(mbps) => {
                // It is only shown, so a kernel that refuses it loses nothing else.
                self.tap.set_speed(mbps).ok();
                self.state.mbps = Some(mbps);
            }
            TapStep::SetMuted(on) => {
                self.show_carrier(self.state.has_carrier && !on)?;
                self.state.is_muted = on;
            }
            TapStep::SetCarrier(on) => {
                self.show_carrier(on && !self.state.is_muted)?;
                self.state.has_carrier = on;
                self.state.carrier_changes += 1;
            }
            TapStep::SetHeldDown(on) => {
                netlink.set_up(index, !on)?;
                self.state.is_held_down = on;
            }
        }
        Ok(())
    }

    /// When a step of ours brings IPv6 back, the kernel may make an address from the MAC.
    fn claim_generated_link_local(&mut self) {
        let TapState { host, ownership, .. } = &mut self.state;
        ownership
            .addresses
            .extend(host.ipv6.is_none().then(|| on_link(macs::link_local(host.mac))));
    }

    fn set_mtu(&mut self, mtu: u32, netlink: &Netlink) -> Result<()> {
        let host = &mut self.state.host;
        // An administrator may have acted since the last reading, which is then taken again.
        if netlink.link_by_index(host.index)?.is_some_and(|link| link.mtu != host.mtu) {
            return Ok(());
        }
        match (netlink.set_mtu(host.index, mtu), &host.bond) {
            (Err(error), Some(Bond { is_team: true, name, .. })) => {
                let cure =
                    format!("a team sets the MTU of its ports: run `ip link set {name} mtu {mtu}`");
                bail!(Diagnosis::new(error.to_string(), cure))
            }
            (outcome, _) => outcome?,
        }
        host.mtu = mtu;
        Ok(())
    }

    /// A TAP would derive its link-local and SLAAC addresses from its MAC, and ib0 does not.
    fn add_link_local(&mut self, address: Ipv6Addr, netlink: &Netlink) -> Result<()> {
        let HostState { index, ipv6, ref name, .. } = self.state.host;
        if ipv6.and_then(|ipv6| ipv6.addr_gen_mode) != Some(AddrGenMode::None) {
            netlink.set_addr_gen_mode(index, AddrGenMode::None)?;
        }
        // The kernel refuses a token where it does no SLAAC, and there none is needed.
        if ipv6.and_then(|ipv6| ipv6.token) != Some(token(address))
            && let Err(error) = netlink.set_ipv6_token(index, Some(token(address)))
        {
            debug!(interface = name, %error, "no SLAAC token");
        }
        self.add_address(on_link(address), netlink)
    }

    fn add_address(&mut self, cidr: Cidr, netlink: &Netlink) -> Result<()> {
        let host = &self.state.host;
        // The sysctl may have changed since the last reading.
        let lacks_ipv6 =
            || matches!(netlink.link_by_index(host.index), Ok(Some(link)) if link.ipv6.is_none());
        match netlink.add_address(host.index, cidr) {
            Err(_) if cidr.address.is_ipv6() && lacks_ipv6() => {
                let cause = format!("cannot add {cidr}, because IPv6 is disabled on the interface");
                let sysctl = format!("net.ipv6.conf.{}.disable_ipv6", host.name.replace('.', "/"));
                let cure =
                    format!("set the sysctl {sysctl} to 0, and keep the MTU at 1280 or more");
                bail!(Diagnosis::new(cause, cure))
            }
            outcome => outcome?,
        }
        self.state.ownership.addresses.insert(cidr);
        Ok(())
    }

    fn show_carrier(&self, on: bool) -> Result<()> {
        match self.tap.set_carrier(on) {
            // Before Linux 5.0 a TAP always has carrier, and a deleted one has none to turn off.
            Err(error) if on && error.kind() != ErrorKind::Unsupported => {
                Err(error).context("cannot turn the carrier on")
            }
            _ => Ok(()),
        }
    }
}

/// What was given to an adopted TAP: all that its record names, and all that the kernel has marked
/// as ours. Before Linux 5.18 the kernel marks no address.
fn find_ownership(
    stack: &Stack,
    host: &HostState,
    existing: Option<&Existing>,
    netlink: &Netlink,
) -> netlink::Result<Ownership> {
    let addresses = stack.addresses(&stack.base);
    let marked = addresses.iter().filter(|address| address.ours).map(|address| address.cidr);
    let record = existing.map(|existing| &existing.record);
    let recorded = record.into_iter().flat_map(|record| &record.addresses).copied();
    let was_for_guests = record.is_some_and(|record| record.settings.guests_only);
    Ok(Ownership {
        addresses: marked.chain(recorded).collect(),
        routes: netlink.own_routes(host.index)?.into_iter().map(|route| (route, true)).collect(),
        mtu_limit: Some(host.mtu).filter(|&mtu| !is_mtu_of_a_link(mtu)),
        mtus: record.map(|record| record.mtus.clone()).unwrap_or_default(),
        isolation: host.is_isolated() && (was_for_guests || addresses.is_empty()),
        ..Ownership::default()
    })
}
