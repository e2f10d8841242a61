//! The interface's TAP: opening it, reading it with all that is above it, and changing it.

mod host_state;
mod open;
mod state;
mod whereabouts;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use datapath::{Tap, macs};
use netlink::{AddrGenMode, Address, Cidr, Netlink, News, Stack};
use tracing::{debug, info};
use wire::{Guid, Mac};

pub use self::host_state::{Bond, Departure, HostState, Top, subnet};
pub use self::open::{USUAL_MTU, is_mtu_of_a_link};
pub use self::state::TapState;
use self::state::{Duplicates, Ownership};
use self::whereabouts::Whereabouts;
use super::diff::{AbsenceStep, TapStep};
use super::identity::{Identity, on_link, token};
use crate::config::InterfaceConfig;
use crate::daemon::environment::Environment;
use crate::daemon::links::absence::{self, Absence, Location};
use crate::daemon::links::taps::Existing;
use crate::diagnosis::Diagnosis;
use crate::report::Moved;
use crate::service::holder;

/// A runtime may move a TAP back under a temporary name, and then take its name from its alias. For
/// so long the daemon changes neither, unless the TAP has its name or is up.
const ARRIVAL: Duration = Duration::from_secs(2);

pub struct TapDevice {
    tap: Arc<Tap>,
    is_adopted: bool,
    /// The name in its settings.
    name: String,
    /// The last that the kernel said, unless the TAP is not in this namespace.
    stack: Option<Stack>,
    whereabouts: Whereabouts,
    arrived: Option<Instant>,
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
        environment: &Environment,
    ) -> Result<Self> {
        let Environment { netlink, observer, .. } = environment;
        let away = existing.filter(|own| own.is_away());
        let (tap, stack, host, is_adopted);
        if let Some(&Existing { index: stand_in, ref record, .. }) = away {
            tap = absence::borrow(stand_in, record, environment)?;
            host = HostState::away(stand_in, config.name.clone(), tap.mac()?, USUAL_MTU);
            (stack, is_adopted) = (None, true);
        } else {
            let index;
            (tap, index, is_adopted) = open::open(config, port, existing, netlink)?;
            let here = observer.stack(netlink, index)?.context(open::GONE)?;
            netlink.delete_neighbours(Some(here.top().index), macs::is_peer_kind)?;
            (host, stack) = (HostState::from(&here), Some(here));
        }
        let mut ownership = Ownership::default();
        if let Some(stack) = stack.as_ref().filter(|_| is_adopted) {
            ownership = find_ownership(stack, &host, existing, netlink)?;
        }
        ownership.renew(config);
        let state = TapState {
            duplicates: Duplicates { known: host.duplicates.clone(), due: host.duplicates.clone() },
            host,
            ownership,
            lacks_carrier_control: !tap.has_carrier_control(),
            placeholder: open::placeholder(config),
            absence: existing.filter(|_| is_adopted).and_then(|own| own.record.absence.clone()),
            held_as: away.map(|own| own.index),
            ..TapState::default()
        };
        let device = Self {
            tap: Arc::new(tap),
            is_adopted,
            name: config.name.clone(),
            stack,
            whereabouts: Whereabouts::default(),
            arrived: None,
            is_unread: false,
            state,
        };
        device.inform_packet_path();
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

    pub fn moved(&self) -> Option<Moved> {
        self.state.host.is_away().then(|| self.whereabouts.report())
    }

    /// The addresses of the TAP and of the host's links above it, each with its link's name. `None`
    /// if it is in a namespace that cannot be read.
    pub fn addresses(&self, netlink: &Netlink) -> Option<Vec<(String, Address)>> {
        if self.state.host.is_away() {
            return netlink.foreign_addresses(self.whereabouts.link()?).ok()?;
        }
        let Some(stack) = &self.stack else { return Some(Vec::new()) };
        let links = stack.trunk().chain(stack.ipvlans());
        let all = links.flat_map(|link| stack.addresses(link).iter().map(move |own| (link, own)));
        Some(all.map(|(link, &address)| (link.name.clone(), address)).collect())
    }

    /// Whether it must be read at each tick, because no event would say that it has changed.
    pub fn needs_polling(&self) -> bool {
        let TapState { host, is_arriving, .. } = &self.state;
        let is_in_team = host.bond.as_ref().is_some_and(|bond| bond.is_team);
        self.is_unread || is_in_team || host.is_away() || *is_arriving
    }

    /// Has the next reading look for a TAP whose namespace is not known.
    pub fn retry_search(&mut self) {
        self.whereabouts.allow_search();
    }

    pub fn set_name(&mut self, name: &str) {
        self.name = name.into();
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

    fn inform_packet_path(&self) {
        self.tap.set_index(self.stack.as_ref().map(|stack| stack.base.index));
        let Some(stack) = &self.stack else { return };
        // The daemon merges in place of the kernel's GRO, and so obeys its settings.
        let longest = stack.base.gro_max_size.map_or(usize::MAX, |bytes| bytes as usize);
        self.tap.set_merge_limit(if self.tap.wants_gro().unwrap_or(true) { longest } else { 0 });
    }

    /// Whether [`TapDevice::read`] may find something new.
    pub fn is_touched_by(&self, news: &News) -> bool {
        // An interface that comes back need not have the index that it left with.
        (self.state.host.departure.is_some() && news.links)
            || self.stack.iter().flat_map(Stack::links).any(|link| news.touches(link.index))
    }

    /// Reads the TAP and its masters again, and those devices above them that `news` touches.
    /// Returns whether anything differs.
    pub fn read(
        &mut self,
        now: Instant,
        news: &News,
        link_mtu: Option<u32>,
        environment: &Environment,
    ) -> netlink::Result<bool> {
        let netlink = &environment.netlink;
        let has_moved = news.moved.contains(&self.state.host.index);
        if has_moved {
            // It may have been away and have come back between two readings.
            self.note_leaving();
        }
        self.is_unread = true;
        let new = self.find(environment, news)?;
        self.is_unread = false;
        self.inform_packet_path();
        let old = &self.state.host;
        if old.is_away() && new.departure == Some(Departure::Deleted) {
            info!("{}: deleted in its network namespace, or with it", self.name);
            environment.absence_ended.notify_one();
        }
        let is_back = self.state.absence.is_some() && new.departure.is_none();
        self.arrived = is_back.then(|| self.arrived.unwrap_or(now));
        let is_arriving = self.arrived.is_some_and(|since| now - since < ARRIVAL)
            && !(new.is_admin_up || new.name == self.name);
        let differs = new != *old || is_arriving != self.state.is_arriving;
        let had_carrier = old.top.has_carrier;
        self.state.is_arriving = is_arriving;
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

    fn note_leaving(&mut self) {
        let TapState { host, ownership, absence, .. } = &mut self.state;
        let (name, mtu_limit) = (self.name.clone(), ownership.mtu_limit);
        absence.get_or_insert(Absence { name, mac: host.mac, mtu_limit });
        ownership.isolation = false;
        (self.stack, self.arrived) = (None, None);
    }

    /// Reads the TAP, wherever it is.
    fn find(&mut self, environment: &Environment, news: &News) -> netlink::Result<HostState> {
        let Environment { netlink, observer, .. } = environment;
        let (index, mut stack) = (self.state.host.index, None);
        if let Some(earlier) = &self.stack {
            // Another link may have its index, if the event of its leaving is unread or was lost.
            stack = observer.stack_again(netlink, index, earlier, news)?;
            stack.take_if(|stack| !self.tap.name().is_ok_and(|name| name == stack.base.name));
        }
        // A TAP that has just been found may be gone again before it is read.
        for _ in 0..2 {
            if let Some(stack) = stack {
                return Ok(HostState::from(&*self.stack.insert(stack)));
            }
            let likely = self.stack.is_some().then_some(index);
            stack = match absence::locate(&self.tap, likely, netlink)? {
                Location::Here(index) => observer.stack(netlink, index)?,
                Location::Elsewhere { name, mac } => return Ok(self.follow(name, mac, netlink)),
                Location::Deleted => {
                    self.stack = None;
                    let departure = Some(Departure::Deleted);
                    return Ok(HostState { departure, ..self.state.host.clone() });
                }
            };
        }
        Ok(self.state.host.clone())
    }

    fn follow(&mut self, name: String, mac: Mac, netlink: &Netlink) -> HostState {
        self.note_leaving();
        let old = &self.state.host;
        let stand_in = if old.is_away() { old.index } else { absence::new_stand_in() };
        let mtu = self.whereabouts.follow(name, mac, netlink).map_or(old.mtu, |link| link.mtu);
        if !old.is_away() {
            info!("{}: {}", self.name, self.whereabouts.report());
        }
        HostState::away(stand_in, self.name.clone(), mac, mtu)
    }

    pub fn apply_absence(
        &mut self,
        step: AbsenceStep,
        config: &InterfaceConfig,
        environment: &Environment,
    ) -> Result<()> {
        let socket = |stand_in| environment.records.holder_socket(stand_in);
        match step {
            AbsenceStep::Hold(stand_in) => {
                environment.holder.hold(&socket(stand_in), self.tap.descriptors()).map_err(
                    |why| {
                        let cause =
                            format!("the interface would not outlast a restart there: {why}");
                        Diagnosis::new(cause, "move it back, and restart the daemon")
                    },
                )?;
                self.state.held_as = Some(stand_in);
            }
            AbsenceStep::Release(stand_in) => {
                holder::release(&socket(stand_in));
                self.state.held_as = None;
            }
            AbsenceStep::Restore => {
                self.restore(config, &environment.netlink)?;
                info!("{}: back from another network namespace", self.state.host.name);
                environment.absence_ended.notify_one();
            }
        }
        Ok(())
    }

    /// Undoes what a stay in another namespace has done, and what was done to the TAP there.
    fn restore(&mut self, config: &InterfaceConfig, netlink: &Netlink) -> Result<()> {
        let state = &mut self.state;
        let (stack, left) = self.stack.as_ref().zip(state.absence.as_ref()).context(open::GONE)?;
        let link = &stack.base;
        if link.name == left.name && link.name != config.name {
            netlink.set_name(link, &config.name)?;
        }
        if link.mac != left.mac && !macs::is_own_kind(link.mac) && link.master.is_none() {
            netlink.set_mac(link.index, left.mac)?;
        }
        open::set_up(link.index, netlink)?;
        // The kernel has made this address if the TAP was set up with its carrier still on.
        state.ownership.addresses.insert(on_link(macs::link_local(link.mac)));
        state.ownership.mtu_limit = left.mtu_limit.filter(|&limit| limit == link.mtu);
        state.ownership.renew(config);
        (state.absence, state.mac, state.alias, state.mbps) = (None, None, None, None);
        Ok(())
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
                netlink.set_isolated(&self.stack.as_ref().context(open::GONE)?.base, on)?;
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
