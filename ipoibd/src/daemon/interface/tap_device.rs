//! The TAP as the kernel has it: making it, and reading it with all that is above it.

use std::fs;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use datapath::{Tap, macs};
use netlink::{AddrGenMode, Cidr, Link, Netlink, News, Stack};
use wire::{Guid, Mac, Mtu, ipoib};

use super::adoption::{alias_start, open_tap_patiently};
use super::host_state::{Departure, HostState, is_link_local};
use super::observed::Ownership;
use crate::config::InterfaceConfig;
use crate::daemon::environment::Environment;

/// What every IPoIB link of today offers, for an interface that has not met its link yet.
const USUAL_MTU: u16 = 2044;

pub struct TapDevice {
    pub tap: Arc<Tap>,
    /// Whether an earlier run, or an earlier interface of this one, made it.
    pub is_adopted: bool,
    /// The last that the kernel said.
    stack: Stack,
    departure: Option<Departure>,
}

impl TapDevice {
    /// Creates or adopts the TAP, and sets it up without carrier.
    pub fn open(
        config: &InterfaceConfig,
        port: Option<Guid>,
        environment: &Environment,
    ) -> anyhow::Result<Self> {
        const GONE: &str = "the new interface has gone";
        let netlink = &environment.netlink;
        let (tap, is_adopted) = open_tap_patiently(config, port, netlink)?;
        let link = netlink.link_by_name(&tap.name()?)?.context(GONE)?;
        let index = link.index;
        if !is_adopted {
            let mac = port.map_or_else(|| placeholder(config), |guid| macs::own(guid, config.pkey));
            netlink.set_mac(index, mac)?;
            netlink.set_alias(index, &alias_start(&config.name))?;
        }
        if link.ipv6.is_some() {
            netlink.set_addr_gen_mode(index, AddrGenMode::None)?;
        }
        if !is_adopted {
            netlink.set_mtu(index, config.mtu.unwrap_or(USUAL_MTU).into())?;
        }
        netlink.promote_secondaries(index)?;
        netlink.set_gso_max_segs(index, datapath::MAX_SEGMENTS.try_into()?)?;
        netlink.set_up(index, true)?;
        let stack = environment.observer.stack(netlink, index)?.context(GONE)?;
        netlink.delete_neighbours(stack.top().index, macs::is_peer_kind)?;
        let device = Self { tap: Arc::new(tap), is_adopted, stack, departure: None };
        device.follow_gro();
        Ok(device)
    }

    /// The daemon merges in place of the kernel's GRO, and so obeys its settings.
    fn follow_gro(&self) {
        let longest = self.stack.base.gro_max_size.map_or(usize::MAX, |bytes| bytes as usize);
        self.tap.set_merge_limit(if self.tap.wants_gro().unwrap_or(true) { longest } else { 0 });
    }

    pub fn link(&self) -> &Link {
        &self.stack.base
    }

    pub fn state(&self) -> HostState {
        HostState { departure: self.departure, ..HostState::from(&self.stack) }
    }

    /// Which of the TAP's settings an earlier run gave, as far as the kernel can tell.
    pub fn find_ownership(
        &self,
        config: &InterfaceConfig,
        netlink: &Netlink,
    ) -> netlink::Result<Ownership> {
        let (link, addresses) = (self.link(), self.stack.addresses(self.link()));
        let ours = addresses.iter().filter(|address| address.ours).map(|address| address.cidr);
        let routes = if self.is_adopted { netlink.own_routes(link.index)? } else { Vec::new() };
        // An MTU that no link would give is taken to be an administrator's.
        let is_a_links = Mtu::from_bytes(link.mtu as usize + ipoib::HEADER_LEN).is_some();
        Ok(Ownership {
            inherited_addresses: ours.filter(|&cidr: &Cidr| !is_link_local(cidr)).collect(),
            routes: routes.into_iter().map(|route| (route, true)).collect(),
            mtu_limit: config.mtu.map(u32::from).or((!is_a_links).then_some(link.mtu)),
            isolation: self.is_adopted && self.state().is_isolated() && addresses.is_empty(),
            ..Ownership::default()
        })
    }

    /// Whether [`TapDevice::read`] may find something new.
    pub fn is_touched_by(&self, news: &News) -> bool {
        // An interface that comes back need not have the index that it left with.
        (self.departure.is_some() && news.links)
            || self.stack.links().any(|link| news.touches(link.index))
    }

    /// Reads the TAP and its masters again, and those devices above them that `news` touches.
    pub fn read(&mut self, news: &News, environment: &Environment) -> netlink::Result<()> {
        let Environment { netlink, observer, .. } = environment;
        let has_moved = news.moved.contains(&self.link().index);
        let has_left = has_moved || self.departure.is_some();
        let index = if has_left { self.find_again(netlink)? } else { Some(self.link().index) };
        let read = |index| observer.stack_again(netlink, index, &self.stack, news);
        match index.map(read).transpose()?.flatten() {
            Some(stack) => (self.stack, self.departure) = (stack, None),
            None if has_moved => self.departure = Some(Departure::Moved),
            None => self.departure = self.departure.or(Some(Departure::Deleted)),
        }
        self.follow_gro();
        Ok(())
    }

    fn find_again(&self, netlink: &Netlink) -> netlink::Result<Option<u32>> {
        let Ok(name) = self.tap.name() else { return Ok(None) };
        let link = netlink.link_by_name(&name)?;
        Ok(link.filter(|link| link.mac == self.link().mac).map(|link| link.index))
    }
}

/// The MAC for a TAP whose port is not known yet. It can be told from any other, also by the next
/// run, and from that of any other host.
pub fn placeholder(config: &InterfaceConfig) -> Mac {
    static MACHINE: LazyLock<Vec<u8>> =
        LazyLock::new(|| fs::read("/etc/machine-id").unwrap_or_default());
    let bytes = MACHINE.iter().chain(config.name.as_bytes());
    let seed = bytes.fold(0_u64, |seed, &byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
    macs::own(Guid(seed), config.pkey)
}
