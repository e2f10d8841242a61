//! An interface as an `RTM_NEWLINK` message describes it.

use wire::Mac;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ip_settings::{Ipv4Settings, Ipv6Settings};
use crate::message::{Attributes, IPV4, IPV6, Message};

const IFLA_GRO_MAX_SIZE: u16 = 58;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
pub(super) const IFLA_BRPORT_MULTICAST_ROUTER: u16 = 25;
pub(super) const MDB_RTR_TYPE_PERM: u8 = 2;
const IFLA_BOND_MODE: u16 = 1;
const BOND_MODE_ACTIVEBACKUP: u8 = 1;
const IFLA_BOND_FAIL_OVER_MAC: u16 = 13;
const BOND_FOM_ACTIVE: u8 = 1;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const BOND_STATE_BACKUP: u8 = 1;
const IFLA_VRF_TABLE: u16 = 1;

/// `struct ifinfomsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LinkHeader {
    pub family: u8,
    pub padding: u8,
    pub hardware: u16,
    pub index: u32,
    pub flags: u32,
    /// The flags that are to change, or that just did.
    pub change: u32,
}

impl LinkHeader {
    pub fn of(index: u32) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn has_flag(self, flag: libc::c_int) -> bool {
        self.flags & flag.cast_unsigned() != 0
    }

    /// Whether the message describes the whole interface, and not one protocol's view of it.
    pub fn is_whole(self) -> bool {
        i32::from(self.family) == libc::AF_UNSPEC
    }
}

/// A network interface at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// Its index, which a rename does not change.
    pub index: u32,
    /// Its present name.
    pub name: String,
    /// All zeros if it has no Ethernet address.
    pub mac: Mac,
    /// The largest IP packet.
    pub mtu: u32,
    /// Administratively up.
    pub up: bool,
    /// Up, and the driver reports a link.
    pub carrier: bool,
    /// Its description, if it has one.
    pub alias: Option<String>,
    /// Its driver.
    pub kind: LinkKind,
    /// The index of the interface that it is enslaved to.
    pub master: Option<u32>,
    /// Its group, which a firewall can match as `devgroup`.
    pub group: u32,
    /// For a macvlan or an ipvlan, the index of its lower device, if that is in this namespace.
    pub parent: Option<u32>,
    /// Whether it is a backup port of a bond or, in a [`Stack`](crate::Stack), of a team.
    pub standby: bool,
    /// Whether it is a bridge's port that gets all multicast, whatever the bridge has snooped.
    pub multicast_router: bool,
    /// How many descriptors have a TAP of several queues open. Any other interface has 0.
    pub open_queues: u32,
    /// Whether it is a TAP that outlives its descriptors.
    pub is_persistent: bool,
    /// Whether a program has set it promiscuous for good, as a switch in userspace does with its
    /// ports. A capture does not count.
    pub is_promiscuous: bool,
    /// The longest packet that GRO may make on it. Linux before 5.17 does not report this.
    pub gro_max_size: Option<u32>,
    /// Its own IPv4 settings, without those of `all`.
    pub ipv4: Ipv4Settings,
    /// `None` if IPv6 is off, on this interface or in the kernel.
    pub ipv6: Option<Ipv6Settings>,
}

/// The drivers that matter to a TAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// A TUN or a TAP.
    Tun,
    /// A Linux bridge.
    Bridge,
    /// A bond, which is one host on several ports.
    Bond {
        /// With `fail_over_mac=active`, it has the MAC of the port that is in use.
        takes_active_mac: bool,
        /// Whether its mode is `active-backup`.
        has_one_active_port: bool,
    },
    /// A team, which is a bond under the control of `teamd`.
    Team {
        /// Whether its runner is `activebackup`. Only a [`Stack`](crate::Stack) asks the team.
        has_one_active_port: bool,
    },
    /// A VRF, whose ports keep their own MACs and addresses.
    Vrf {
        /// The routing table of its ports.
        table: u32,
    },
    /// Anything else.
    Other,
}

impl LinkKind {
    fn parse(driver: Option<&str>, options: Attributes<'_>) -> Self {
        match driver {
            Some("tun") => Self::Tun,
            Some("bridge") => Self::Bridge,
            Some("bond") => Self::Bond {
                takes_active_mac: options.get(IFLA_BOND_FAIL_OVER_MAC) == Some(BOND_FOM_ACTIVE),
                has_one_active_port: options.get(IFLA_BOND_MODE) == Some(BOND_MODE_ACTIVEBACKUP),
            },
            Some("team") => Self::Team { has_one_active_port: true },
            Some("vrf") => Self::Vrf {
                table: options.get(IFLA_VRF_TABLE).unwrap_or(libc::RT_TABLE_MAIN.into()),
            },
            _ => Self::Other,
        }
    }

    /// Whether a master of this kind forwards among its ports, as any does but a bond, a team or a VRF.
    pub fn is_switch(self) -> bool {
        !matches!(self, Self::Bond { .. } | Self::Team { .. } | Self::Vrf { .. })
    }
}

impl Link {
    pub(crate) fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split::<LinkHeader>()?;
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let driver = info.text(libc::IFLA_INFO_KIND);
        let options = info.nested(libc::IFLA_INFO_DATA);
        let kind = LinkKind::parse(driver.as_deref(), options);
        let master_driver = info.text(libc::IFLA_INFO_SLAVE_KIND);
        let as_port = info.nested(libc::IFLA_INFO_SLAVE_DATA);
        let has_parent_here = matches!(driver.as_deref(), Some("macvlan" | "ipvlan"))
            && attributes.bytes(libc::IFLA_LINK_NETNSID).is_none();
        let queues =
            |count| options.get::<u32>(count).filter(|_| kind == LinkKind::Tun).unwrap_or(0);
        let families = attributes.nested(libc::IFLA_AF_SPEC);
        Some(Self {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            mac: attributes.get(libc::IFLA_ADDRESS).map(Mac).unwrap_or_default(),
            mtu: attributes.get(libc::IFLA_MTU)?,
            up: header.has_flag(libc::IFF_UP),
            carrier: header.has_flag(libc::IFF_LOWER_UP),
            alias: attributes.text(libc::IFLA_IFALIAS),
            kind,
            master: attributes.get(libc::IFLA_MASTER),
            group: attributes.get(libc::IFLA_GROUP).unwrap_or(0),
            parent: attributes.get(libc::IFLA_LINK).filter(|_| has_parent_here),
            standby: master_driver.as_deref() == Some("bond")
                && as_port.get(IFLA_BOND_SLAVE_STATE) == Some(BOND_STATE_BACKUP),
            multicast_router: master_driver.as_deref() == Some("bridge")
                && as_port.get(IFLA_BRPORT_MULTICAST_ROUTER) == Some(MDB_RTR_TYPE_PERM),
            open_queues: queues(IFLA_TUN_NUM_QUEUES) + queues(IFLA_TUN_NUM_DISABLED_QUEUES),
            is_persistent: kind == LinkKind::Tun && options.get(IFLA_TUN_PERSIST) == Some(1_u8),
            is_promiscuous: header.has_flag(libc::IFF_PROMISC),
            gro_max_size: attributes.get(IFLA_GRO_MAX_SIZE),
            ipv4: Ipv4Settings::parse(families.nested(IPV4.into())),
            ipv6: Ipv6Settings::parse(families.nested(IPV6.into())),
        })
    }
}
