//! The host's side of an interface: the TAP, and what the kernel knows of it.

mod adoption;
mod ipv6;
mod mtu;

use std::sync::Arc;

use anyhow::Context;
use datapath::{Tap, macs};
use fabric::PortName;
use netlink::{AddrGenMode, Address, Changes, Cidr, HostView, Netlink};
use wire::{Guid, Mac, PKey};

use crate::config::InterfaceConfig;
pub use adoption::discard;
use adoption::{alias_start, open_tap_patiently};
pub use ipv6::Identity;
use ipv6::{has_link_local, is_link_local};
use mtu::MtuPolicy;

/// How an interface left this namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Deleted,
    Moved,
}

pub struct HostSide {
    pub tap: Arc<Tap>,
    /// The last that the kernel said.
    pub view: HostView,
    pub departure: Option<Departure>,
    pub adopted: bool,
    pub mtu: MtuPolicy,
    identity: Option<Identity>,
    /// Whether the kernel may have dropped the IPv6 addresses that are ours to give.
    needs_ipv6: bool,
    needs_link_local: bool,
    speed: u32,
}

impl HostSide {
    /// Creates or adopts the TAP, and sets it up without carrier.
    pub fn open(
        config: &InterfaceConfig,
        port: Option<Guid>,
        netlink: &Netlink,
    ) -> anyhow::Result<Self> {
        let (tap, adopted) = open_tap_patiently(config, port, netlink)?;
        let tap = Arc::new(tap);
        let index =
            netlink.link_by_name(&tap.name()?)?.context("the new interface has gone")?.index;
        if !adopted {
            // Until the port is known, any MAC of our kind will do.
            let guid = port.unwrap_or_else(|| Guid(fastrand::u64(..)));
            netlink.set_mac(index, macs::own(guid, config.pkey))?;
            netlink.set_alias(index, &alias_start(&config.name))?;
            netlink.set_mtu(index, MtuPolicy::initial(config.mtu))?;
        }
        netlink.promote_secondaries(index)?;
        netlink.set_gso_max_segs(index, datapath::MAX_SEGMENTS as u32)?;
        let view = netlink.host_view(index)?.context("the new interface has gone")?;
        if view.link.ipv6.is_some() {
            netlink.set_addr_gen_mode(index, AddrGenMode::None)?;
        }
        netlink.set_up(index, true)?;
        netlink.delete_neighbours(view.host_index(), macs::is_peer_kind)?;
        let mut host = Self {
            tap,
            mtu: MtuPolicy::new(config.mtu, view.link.mtu),
            view,
            departure: None,
            adopted,
            identity: None,
            needs_ipv6: true,
            needs_link_local: true,
            speed: 0,
        };
        host.withdraw_earlier_addresses(&config.addresses, netlink)?;
        // Without IPv6, as on a link of a small MTU, those addresses wait for `apply_ipv6`.
        let is_possible = |cidr: &Cidr| cidr.address.is_ipv4() || host.view.link.ipv6.is_some();
        let addresses = config.addresses.iter().copied();
        host.add_addresses(addresses.filter(|cidr| !adopted || is_possible(cidr)), netlink)?;
        host.refresh(&Changes::default(), netlink)?;
        Ok(host)
    }

    /// Takes off what an earlier run's settings gave and these do not. Settings without any
    /// address leave them all to someone else.
    fn withdraw_earlier_addresses(
        &self,
        wanted: &[Cidr],
        netlink: &Netlink,
    ) -> netlink::Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let is_outdated = |address: &&Address| {
            address.ours && !is_link_local(address.cidr) && !wanted.contains(&address.cidr)
        };
        for address in self.view.addresses.iter().filter(is_outdated) {
            netlink.delete_address(address.index, address.cidr)?;
        }
        Ok(())
    }

    pub fn index(&self) -> u32 {
        self.view.link.index
    }

    pub fn is_up(&self) -> bool {
        self.departure.is_none() && self.view.link.up
    }

    /// Reads the interface again.
    pub fn refresh(&mut self, changes: &Changes, netlink: &Netlink) -> netlink::Result<()> {
        let has_left = self.departure.is_some() || changes.moved.contains(&self.index());
        let index = if has_left { self.find_again(netlink)? } else { Some(self.index()) };
        let Some(view) = index.map(|index| netlink.host_view(index)).transpose()?.flatten() else {
            if changes.moved.contains(&self.index()) {
                self.departure = Some(Departure::Moved);
            }
            self.departure.get_or_insert(Departure::Deleted);
            return Ok(());
        };
        let old = &self.view.link;
        self.needs_ipv6 |= changes.went_down.contains(&view.link.index)
            || changes.overflowed
            || self.departure.is_some()
            || (old.up, old.ipv6.is_some(), old.master)
                != (view.link.up, view.link.ipv6.is_some(), view.link.master);
        // Switching IPv6 off and on again may fall between two looks.
        self.needs_link_local |= has_link_local(&self.view) && !has_link_local(&view);
        let has_new_carrier = view.host().carrier && !self.view.host().carrier;
        self.mtu.observe(view.link.mtu);
        (self.view, self.departure) = (view, None);
        if has_new_carrier {
            // What the host asked while there was no carrier was lost, and it would wait a second.
            netlink.abandon_resolutions(self.view.host_index())?;
        }
        // A snooping bridge cannot see the listeners on the fabric.
        match self.view.bridge_port() {
            Some(port) if !port.multicast_router => netlink.set_multicast_router(port.index),
            _ => Ok(()),
        }
    }

    /// The index of an interface that has come back, which need not be the one that it left with.
    fn find_again(&self, netlink: &Netlink) -> netlink::Result<Option<u32>> {
        let Ok(name) = self.tap.name() else { return Ok(None) };
        let link = netlink.link_by_name(&name)?;
        Ok(link.filter(|link| link.mac == self.view.link.mac).map(|link| link.index))
    }

    /// Gives the interface its port's MAC, unless an administrator or a bond has chosen another.
    pub fn take_mac(&mut self, mac: Mac, netlink: &Netlink) -> netlink::Result<()> {
        let link = &self.view.link;
        if link.mac != mac && macs::is_own_kind(link.mac) && self.view.bond().is_none() {
            netlink.set_mac(link.index, mac)?;
            self.view.link.mac = mac;
        }
        Ok(())
    }

    pub fn describe(
        &self,
        name: &str,
        port: &PortName,
        pkey: PKey,
        netlink: &Netlink,
    ) -> netlink::Result<()> {
        let alias = format!("{} on {port}, partition {pkey}", alias_start(name));
        netlink.set_alias(self.index(), &alias)
    }

    pub fn set_speed(&mut self, mbps: u32) {
        if mbps != 0 && std::mem::replace(&mut self.speed, mbps) != mbps {
            // It is only shown, so a kernel that refuses it loses nothing else.
            let _ = self.tap.set_speed(mbps);
        }
    }

    /// Sets the MTU that the link, the settings and the administrator allow.
    pub fn apply_mtu(&mut self, netlink: &Netlink) -> netlink::Result<()> {
        if self.departure.is_none() && self.mtu.wanted() != self.view.link.mtu {
            // The administrator may have acted since we last looked.
            self.refresh(&Changes::default(), netlink)?;
            self.view.link.mtu = self.mtu.commit();
            netlink.set_mtu(self.index(), self.view.link.mtu)?;
        }
        Ok(())
    }

    /// A bond's or a bridge's port has no addresses: they belong on the master.
    pub fn add_addresses(
        &self,
        mut addresses: impl Iterator<Item = Cidr>,
        netlink: &Netlink,
    ) -> netlink::Result<()> {
        if !self.view.masters.is_empty() {
            return Ok(());
        }
        addresses.try_for_each(|address| netlink.add_address(self.index(), address))
    }
}
