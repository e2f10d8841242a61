//! The requests that read and change interfaces.
//!
//! The kernel may announce a setting even when its value stays the same. A caller that reacts to
//! events should therefore compare with the [`Link`] before it sets anything.

use std::fmt::Display;
use std::net::Ipv6Addr;

use wire::Mac;

use super::Ipv4Settings;
use super::ip_settings::{
    ARP_IGNORE_ALL, AddrGenMode, DEVCONF_ARP_IGNORE, DEVCONF_PROMOTE_SECONDARIES,
    DEVCONF_RP_FILTER, IFLA_INET_CONF, IFLA_INET6_ADDR_GEN_MODE, IFLA_INET6_TOKEN,
};
use super::ipoib::KernelIpoib;
use super::state::{IFLA_BRPORT_MULTICAST_ROUTER, Link, LinkHeader, MDB_RTR_TYPE_PERM};
use crate::error::empty_on;
use crate::message::{BRIDGE, IPV4, IPV6, Message, Request};
use crate::{Error, Netlink, Result};

/// `IFALIASZ`, less the terminator.
const MAX_ALIAS_LEN: usize = 255;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
const IFLA_MACVLAN_BC_QUEUE_LEN: u16 = 7;

impl Netlink {
    /// The interface with this index, if there is one.
    pub fn link_by_index(&self, index: u32) -> Result<Option<Link>> {
        // The kernel takes 0 to mean "any interface", and refuses what does not fit an `int`.
        if index.cast_signed() <= 0 {
            return Ok(None);
        }
        empty_on(&[libc::ENODEV], self.channel().get(query(index), Link::parse))
            .map_err(Error::during(format_args!("read interface {index}")))
    }

    /// The interface with this name, if there is one.
    pub fn link_by_name(&self, name: &str) -> Result<Option<Link>> {
        if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Ok(None);
        }
        let request = query(0).with(libc::IFLA_IFNAME, format!("{name}\0").as_bytes());
        // The kernel takes `eth0:1` for `eth0`, and alternative names too.
        let parse = |message: Message<'_>| Link::parse(message).filter(|link| link.name == name);
        empty_on(&[libc::ENODEV], self.channel().get(request, parse))
            .map_err(Error::during(format_args!("read interface {name:?}")))
    }

    /// Every interface.
    pub fn links(&self) -> Result<Vec<Link>> {
        self.channel().dump(query(0), Link::parse).map_err(Error::during("list the interfaces"))
    }

    /// The kernel's own IPoIB interfaces in this namespace.
    pub fn kernel_ipoib(&self) -> Result<Vec<KernelIpoib>> {
        self.channel()
            .dump(query(0), KernelIpoib::parse)
            .map_err(Error::during("list the kernel's IPoIB interfaces"))
    }

    /// The interface with this index, if it is one of the kernel's IPoIB.
    pub fn kernel_ipoib_by_index(&self, index: u32) -> Result<Option<KernelIpoib>> {
        empty_on(&[libc::ENODEV], self.channel().get(query(index), KernelIpoib::parse))
            .map_err(Error::during(format_args!("read interface {index}")))
    }

    /// Sets the interface administratively up or down.
    pub fn set_up(&self, index: u32, up: bool) -> Result<()> {
        let change = libc::IFF_UP as u32;
        let (flags, state) = if up { (change, "up") } else { (0, "down") };
        let header = LinkHeader { flags, change, ..LinkHeader::of(index) };
        self.set(index, format_args!("the state {state}"), Request::new(libc::RTM_SETLINK, header))
    }

    /// Renames the interface. Before Linux 6.2 it must be down for that, and so is set down for a
    /// moment, which costs it its IPv6 addresses and its routes.
    pub fn set_name(&self, link: &Link, name: &str) -> Result<()> {
        let rename = || {
            let request =
                change(link.index).with(libc::IFLA_IFNAME, format!("{name}\0").as_bytes());
            self.set(link.index, format_args!("the name {name}"), request)
        };
        match rename() {
            Err(error) if link.up && error.errno() == Some(libc::EBUSY) => {
                self.set_up(link.index, false)?;
                rename().and(self.set_up(link.index, true))
            }
            outcome => outcome,
        }
    }

    /// Sets the MTU. Below 1280, the kernel takes IPv6 off the interface and forgets its settings.
    pub fn set_mtu(&self, index: u32, mtu: u32) -> Result<()> {
        self.set(index, format_args!("MTU {mtu}"), change(index).with(libc::IFLA_MTU, &mtu))
    }

    /// Makes it a port of `master`, or of nothing. A VRF sets a port that is up down for a moment.
    pub fn set_master(&self, index: u32, master: Option<u32>) -> Result<()> {
        self.set(index, "the master", change(index).with(libc::IFLA_MASTER, &master.unwrap_or(0)))
    }

    /// Sets its [group](Link::group).
    pub fn set_group(&self, index: u32, group: u32) -> Result<()> {
        self.set(index, format_args!("group {group}"), change(index).with(libc::IFLA_GROUP, &group))
    }

    /// Sets the Ethernet address.
    pub fn set_mac(&self, index: u32, mac: Mac) -> Result<()> {
        self.set(index, format_args!("MAC {mac}"), change(index).with(libc::IFLA_ADDRESS, &mac.0))
    }

    /// Sets the description, cut to the 255 bytes that fit. An empty one removes it.
    pub fn set_alias(&self, index: u32, alias: &str) -> Result<()> {
        let fits = (0..=MAX_ALIAS_LEN).rev().find_map(|len| alias.get(..len)).unwrap_or_default();
        self.set(index, "the alias", change(index).with(libc::IFLA_IFALIAS, fits.as_bytes()))
    }

    /// Limits how many segments the host puts into one frame.
    pub fn set_gso_max_segs(&self, index: u32, segments: u32) -> Result<()> {
        let request = change(index).with(libc::IFLA_GSO_MAX_SEGS, &segments);
        self.set(index, format_args!("gso_max_segs {segments}"), request)
    }

    /// Sets how many broadcasts may wait for a macvlan. Linux before 5.11 ignores this.
    pub fn set_broadcast_queue(&self, macvlan: u32, frames: u32) -> Result<()> {
        let request = Request::new(libc::RTM_NEWLINK, LinkHeader::of(macvlan));
        let request = request.nested(libc::IFLA_LINKINFO, |info| {
            info.with(libc::IFLA_INFO_KIND, b"macvlan\0")
                .nested(libc::IFLA_INFO_DATA, |data| data.with(IFLA_MACVLAN_BC_QUEUE_LEN, &frames))
        });
        self.set(macvlan, format_args!("bcqueuelen {frames}"), request)
    }

    /// Chooses how the next link-local address is made. Needs [`Link::ipv6`].
    pub fn set_addr_gen_mode(&self, index: u32, mode: AddrGenMode) -> Result<()> {
        let request = change_ipv6(index, IFLA_INET6_ADDR_GEN_MODE, &[mode as u8]);
        self.set(index, "the IPv6 address generation mode", request)
    }

    /// Makes the deletion of a subnet's first IPv4 address spare the others.
    pub fn promote_secondaries(&self, index: u32) -> Result<()> {
        let request = change_ipv4(index, &[(DEVCONF_PROMOTE_SECONDARIES, 1)]);
        self.set(index, "promote_secondaries", request)
    }

    /// Makes the host's own stack ignore an interface that has no address, or gives it the
    /// settings of a new interface again. The macvlans on it are not affected.
    ///
    /// The host then answers no ARP, has no IPv6, and filters by reverse path, which without an
    /// address admits only broadcasts and multicasts from 0.0.0.0. Netlink cannot switch IPv6
    /// off, so this must be called in the interface's namespace.
    pub fn set_isolated(&self, link: &Link, on: bool) -> Result<()> {
        let Ipv4Settings { arp_ignore, rp_filter, .. } = Ipv4Settings::of("default");
        let (ignore, filter) = if on { (ARP_IGNORE_ALL, 1) } else { (arp_ignore, rp_filter) };
        let defaults_to_off = || {
            std::fs::read("/proc/sys/net/ipv6/conf/default/disable_ipv6")
                .is_ok_and(|text| text != b"0\n")
        };
        let is_ipv6_off = on || defaults_to_off();
        let settings = [(DEVCONF_ARP_IGNORE, ignore), (DEVCONF_RP_FILTER, filter)];
        self.set(link.index, "arp_ignore and rp_filter", change_ipv4(link.index, &settings))?;
        if link.ipv6.is_none() == is_ipv6_off {
            return Ok(());
        }
        let path = format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", link.name);
        let written = std::fs::write(&path, if is_ipv6_off { "1" } else { "0" });
        // The file is absent where there is no IPv6 to switch on.
        empty_on(if is_ipv6_off { &[] } else { &[libc::ENOENT] }, written.map_err(Into::into))
            .map_err(Error::during(format_args!("write {path}")))
    }

    /// Makes SLAAC use the low 64 bits of `token`, or with `None` the generation mode again.
    ///
    /// This expires the SLAAC addresses that exist. The kernel refuses it on an interface that
    /// takes no router advertisements, as when it forwards or a network manager does SLAAC.
    pub fn set_ipv6_token(&self, index: u32, token: Option<Ipv6Addr>) -> Result<()> {
        let token = token.unwrap_or(Ipv6Addr::UNSPECIFIED);
        let request = change_ipv6(index, IFLA_INET6_TOKEN, &token.octets());
        self.set(index, format_args!("IPv6 token {token}"), request)
    }

    /// Makes a bridge send all multicast to this port of it, without waiting to snoop a listener.
    /// Does nothing, and so causes no event, if that is set already.
    pub fn set_multicast_router(&self, port: u32) -> Result<()> {
        if self.link_by_index(port)?.is_some_and(|link| link.multicast_router) {
            return Ok(());
        }
        let header = LinkHeader { family: BRIDGE, ..LinkHeader::of(port) };
        let request = Request::new(libc::RTM_SETLINK, header).nested(libc::IFLA_PROTINFO, |port| {
            port.with(IFLA_BRPORT_MULTICAST_ROUTER, &MDB_RTR_TYPE_PERM)
        });
        self.set(port, "the bridge's multicast_router", request)
    }

    fn set(&self, index: u32, what: impl Display, request: Request) -> Result<()> {
        self.channel()
            .execute(request)
            .map_err(Error::during(format_args!("set {what} on interface {index}")))
    }
}

pub(crate) fn query(index: u32) -> Request {
    Request::new(libc::RTM_GETLINK, LinkHeader::of(index))
        .with(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS)
}

fn change(index: u32) -> Request {
    Request::new(libc::RTM_SETLINK, LinkHeader::of(index))
}

fn change_ipv4(index: u32, settings: &[(u16, u32)]) -> Request {
    let fill =
        |conf| settings.iter().fold(conf, |conf: Request, (key, value)| conf.with(*key, value));
    change(index).nested(libc::IFLA_AF_SPEC, |families| {
        families.nested(IPV4.into(), |ipv4| ipv4.nested(IFLA_INET_CONF, fill))
    })
}

fn change_ipv6(index: u32, setting: u16, value: &[u8]) -> Request {
    change(index).nested(libc::IFLA_AF_SPEC, |families| {
        families.nested(IPV6.into(), |ipv6| ipv6.with(setting, value))
    })
}
