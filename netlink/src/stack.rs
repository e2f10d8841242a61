//! An interface and every device that the host has stacked above it.

use std::collections::{BTreeSet, VecDeque};

use zerocopy::FromBytes;

use crate::error::empty_on;
use crate::link::{LinkHeader, is_index, query};
use crate::message::{IPV4, Message};
use crate::settings::{ARP_IGNORE_ALL, DEVCONF_ARP_IGNORE, DEVCONF_RP_FILTER, IFLA_INET_CONF};
use crate::topology::Topology;
use crate::{Address, Error, Link, Netlink, Result};

/// The kernel's `MAX_NEST_DEV`. It ends a walk that races with a rearrangement.
const MAX_MASTERS: usize = 8;
const IFLA_GRO_MAX_SIZE: u16 = 58;
const DEVCONF_ARP_FILTER: u16 = 13;
const IFLA_BOND_MODE: u16 = 1;
const BOND_MODE_ACTIVEBACKUP: u8 = 1;
const IFLA_BOND_FAIL_OVER_MAC: u16 = 13;
const BOND_FOM_ACTIVE: u8 = 1;

/// One device of a [`Stack`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// What all interfaces have.
    pub link: Link,
    /// What it does as a master.
    pub role: MasterRole,
    /// Its own addresses.
    pub addresses: Vec<Address>,
    /// Its own IPv4 settings, without those of `all`.
    pub ipv4: Ipv4Settings,
    /// The longest packet that may be merged from those that it receives, as Linux 5.17 tells.
    pub gro_max_size: Option<u32>,
}

/// The sysctls that decide which ARP requests an interface answers (ip-sysctl.rst).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ipv4Settings {
    /// With 8 it answers none.
    pub arp_ignore: u32,
    /// Unless this is 0, it answers only peers that the host routes to through it.
    pub arp_filter: u32,
    /// With 1 it takes no packet at all from other peers.
    pub rp_filter: u32,
}

impl Ipv4Settings {
    /// The settings of `all`, in the calling thread's namespace. Netlink does not give them.
    pub fn of_all() -> Self {
        let read = |name| {
            let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/all/{name}"));
            text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
        };
        let [arp_ignore, arp_filter, rp_filter] =
            ["arp_ignore", "arp_filter", "rp_filter"].map(read);
        Self { arp_ignore, arp_filter, rp_filter }
    }

    /// Whether they are those of [`Netlink::set_isolated`].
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

/// What a master does with its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MasterRole {
    /// A bond, which is one host on several ports.
    Bond {
        /// With `fail_over_mac=active`, it has the MAC of the port that is in use.
        takes_active_mac: bool,
        /// Whether its mode is `active-backup`.
        has_one_active_port: bool,
    },
    /// A team, which is a bond under the control of `teamd`.
    Team {
        /// Whether its runner is `activebackup`.
        has_one_active_port: bool,
    },
    /// A VRF, whose ports keep their own MACs and addresses.
    Vrf,
    /// A bridge, Open vSwitch, or any driver that we do not know.
    Switch,
}

/// An interface and what is above it, in this namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stack {
    /// The interface itself.
    pub base: Device,
    /// Its master, that one's master, and so on.
    pub masters: Vec<Device>,
    /// The macvlans and ipvlans on any of those, and all that is above them in turn.
    pub branches: Vec<Device>,
}

impl Stack {
    /// The interface, and then its masters.
    pub fn trunk(&self) -> impl Iterator<Item = &Device> + Clone {
        std::iter::once(&self.base).chain(&self.masters)
    }

    /// Every device.
    pub fn devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.trunk().chain(&self.branches)
    }

    /// The last master, or else the interface. It has the host's MAC and neighbours.
    pub fn top(&self) -> &Device {
        self.masters.last().unwrap_or(&self.base)
    }

    /// Reads the stack above `index`; `None` if that interface is gone. A branch that is in
    /// `unchanged` is not read again.
    pub(crate) fn read(
        netlink: &Netlink,
        topology: &Topology,
        index: u32,
        mut unchanged: impl FnMut(u32) -> Option<Device>,
    ) -> Result<Option<Self>> {
        let Some(base) = netlink.device(index)? else { return Ok(None) };
        let mut stack = Self { base, masters: Vec::new(), branches: Vec::new() };
        while stack.masters.len() < MAX_MASTERS
            && let Some(master) = stack.top().link.master
            && let Some(mut master) = netlink.device(master)?
            && master.role != MasterRole::Vrf
        {
            if let MasterRole::Team { has_one_active_port } = &mut master.role {
                let active = netlink.team_active_port(master.link.index)?;
                *has_one_active_port = active.is_some();
                let port = &mut stack.masters.last_mut().unwrap_or(&mut stack.base).link;
                port.standby = active.is_some_and(|active| active != port.index);
            }
            stack.masters.push(master);
        }

        let mut seen: BTreeSet<_> = stack.trunk().map(|device| device.link.index).collect();
        let mut next: VecDeque<_> = seen.iter().flat_map(|&at| topology.children(at)).collect();
        while let Some(index) = next.pop_front() {
            if !seen.insert(index) {
                continue;
            }
            let device = unchanged(index).map_or_else(|| netlink.device(index), |d| Ok(Some(d)))?;
            if let Some(device) = device.filter(|device| device.role != MasterRole::Vrf) {
                next.extend(topology.children(index).chain(device.link.master));
                stack.branches.push(device);
            }
        }
        Ok(Some(stack))
    }
}

impl Netlink {
    fn device(&self, index: u32) -> Result<Option<Device>> {
        if !is_index(index) {
            return Ok(None);
        }
        // Whatever has cost the interface these addresses then shows in the link, read after them.
        let addresses = self.addresses(index)?;
        let device = empty_on(&[libc::ENODEV], self.channel().get(query(index), Device::parse))
            .map_err(Error::during(format_args!("read interface {index}")))?;
        Ok(device.map(|device| Device { addresses, ..device }))
    }
}

impl Device {
    fn parse(message: Message<'_>) -> Option<Self> {
        let (_, attributes) = message.split::<LinkHeader>()?;
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let role = match info.text(libc::IFLA_INFO_KIND).as_deref() {
            Some("bond") => {
                let options = info.nested(libc::IFLA_INFO_DATA);
                MasterRole::Bond {
                    takes_active_mac: options.get(IFLA_BOND_FAIL_OVER_MAC) == Some(BOND_FOM_ACTIVE),
                    has_one_active_port: options.get(IFLA_BOND_MODE)
                        == Some(BOND_MODE_ACTIVEBACKUP),
                }
            }
            Some("team") => MasterRole::Team { has_one_active_port: true },
            Some("vrf") => MasterRole::Vrf,
            _ => MasterRole::Switch,
        };
        let ipv4 = attributes.nested(libc::IFLA_AF_SPEC).nested(IPV4.into()).bytes(IFLA_INET_CONF);
        // The array starts with setting number 1.
        let setting = |number: u16| {
            let rest = ipv4?.get(usize::from(number - 1) * size_of::<u32>()..)?;
            u32::read_from_prefix(rest).ok().map(|(value, _)| value)
        };
        let [arp_ignore, arp_filter, rp_filter] =
            [DEVCONF_ARP_IGNORE, DEVCONF_ARP_FILTER, DEVCONF_RP_FILTER]
                .map(|number| setting(number).unwrap_or(0));
        Some(Self {
            link: Link::parse(message)?,
            role,
            addresses: Vec::new(),
            ipv4: Ipv4Settings { arp_ignore, arp_filter, rp_filter },
            gro_max_size: attributes.get(IFLA_GRO_MAX_SIZE),
        })
    }
}
