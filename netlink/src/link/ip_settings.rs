//! An interface's IPv4 and IPv6 settings, which `IFLA_AF_SPEC` carries.

use std::net::Ipv6Addr;

use zerocopy::FromBytes;

use crate::message::Attributes;

pub(super) const IFLA_INET_CONF: u16 = 1;
pub(super) const DEVCONF_RP_FILTER: u16 = 8;
const DEVCONF_ARP_FILTER: u16 = 13;
pub(super) const DEVCONF_ARP_IGNORE: u16 = 19;
pub(super) const DEVCONF_PROMOTE_SECONDARIES: u16 = 20;
pub(super) const ARP_IGNORE_ALL: u32 = 8;

const IFLA_INET6_CONF: u16 = 2;
pub(super) const IFLA_INET6_TOKEN: u16 = 7;
pub(super) const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const DEVCONF_FORWARDING: usize = 0;
const DEVCONF_DISABLE_IPV6: usize = 26;

/// The sysctls that decide which ARP requests an interface answers (ip-sysctl.rst).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv4Settings {
    /// With 8 it answers none.
    pub arp_ignore: u32,
    /// Unless this is 0, it answers only peers that the host routes to through it.
    pub arp_filter: u32,
    /// With 1 it drops every packet from a peer that the host does not route to through it.
    pub rp_filter: u32,
}

impl Ipv4Settings {
    pub(super) fn parse(attributes: Attributes<'_>) -> Self {
        let array = attributes.bytes(IFLA_INET_CONF).unwrap_or_default();
        // The array starts with setting number 1.
        let setting = |number: u16| {
            let rest = array.get(usize::from(number - 1) * size_of::<u32>()..).unwrap_or_default();
            u32::read_from_prefix(rest).map_or(0, |(value, _)| value)
        };
        Self {
            arp_ignore: setting(DEVCONF_ARP_IGNORE),
            arp_filter: setting(DEVCONF_ARP_FILTER),
            rp_filter: setting(DEVCONF_RP_FILTER),
        }
    }

    /// The settings of `all`, in the calling thread's namespace. Netlink does not give them.
    pub fn of_all() -> Self {
        Self::of("all")
    }

    pub(super) fn of(entry: &str) -> Self {
        let read = |name| {
            let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{entry}/{name}"));
            text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
        };
        Self {
            arp_ignore: read("arp_ignore"),
            arp_filter: read("arp_filter"),
            rp_filter: read("rp_filter"),
        }
    }

    /// Whether they are those of [`set_isolated`](crate::Netlink::set_isolated).
    pub fn is_isolated(self) -> bool {
        self.arp_ignore == ARP_IGNORE_ALL && self.rp_filter != 0
    }

    /// Whether the interface answers any peer that asks for its address, whatever the routes are.
    /// Of an interface's setting and that of `all`, the kernel uses the larger.
    pub fn answers_every_peer(self, all: Self) -> bool {
        self.arp_ignore.max(all.arp_ignore) != ARP_IGNORE_ALL
            && self.arp_filter.max(all.arp_filter) == 0
            && self.rp_filter.max(all.rp_filter) != 1
    }
}

/// How an interface does IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv6Settings {
    /// The host is a router here.
    pub forwarding: bool,
    /// The interface identifier of SLAAC addresses, in the low 64 bits.
    pub token: Option<Ipv6Addr>,
    /// `None` for a mode that [`AddrGenMode`] does not name, such as stable privacy.
    pub addr_gen_mode: Option<AddrGenMode>,
}

/// How the kernel makes a link-local address when an interface comes up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddrGenMode {
    /// From the MAC.
    Eui64 = 0,
    /// It makes none.
    None = 1,
}

impl Ipv6Settings {
    pub(super) fn parse(attributes: Attributes<'_>) -> Option<Self> {
        let (sysctls, _) =
            <[i32; DEVCONF_DISABLE_IPV6 + 1]>::read_from_prefix(attributes.bytes(IFLA_INET6_CONF)?)
                .ok()?;
        let token = attributes.get::<[u8; 16]>(IFLA_INET6_TOKEN).map(Ipv6Addr::from);
        let mode = attributes.get::<u8>(IFLA_INET6_ADDR_GEN_MODE);
        (sysctls[DEVCONF_DISABLE_IPV6] == 0).then(|| Self {
            forwarding: sysctls[DEVCONF_FORWARDING] != 0,
            token: token.filter(|token| !token.is_unspecified()),
            addr_gen_mode: [AddrGenMode::Eui64, AddrGenMode::None]
                .into_iter()
                .find(|&known| mode == Some(known as u8)),
        })
    }
}
