//! Reads interfaces (rtnetlink(7), `linux/if_link.h`).

use std::net::Ipv6Addr;

use wire::{Guid, LinkAddr, Mac, PKey, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::empty_on;
use crate::message::{Attributes, IPV6, Message, Request};
use crate::{Error, Netlink, Result};

pub(crate) const IFLA_INET6_TOKEN: u16 = 7;
pub(crate) const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
pub(crate) const IFLA_BRPORT_MULTICAST_ROUTER: u16 = 25;
pub(crate) const MDB_RTR_TYPE_PERM: u8 = 2;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
const IFLA_INET6_CONF: u16 = 2;
const DEVCONF_FORWARDING: usize = 0;
const DEVCONF_DISABLE_IPV6: usize = 26;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const BOND_STATE_BACKUP: u8 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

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
    /// Its identity: unlike the name, this lasts.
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
    /// For a macvlan or an ipvlan, the index of the interface that it rides on, if that is in
    /// this namespace.
    pub parent: Option<u32>,
    /// A port of a bond (or, in a [`Stack`](crate::Stack), of a team) that is not the one in use.
    pub standby: bool,
    /// A bridge's port that gets all multicast, whatever the bridge has snooped.
    pub multicast_router: bool,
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
    /// A bond.
    Bond,
    /// Anything else.
    Other,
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

/// An interface of the kernel's own IPoIB driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelIpoib {
    /// Its index, as [`Changes`](crate::Changes) reports it.
    pub index: u32,
    /// Its name, such as `ib0`.
    pub name: String,
    /// Administratively up, and so a user of its port's memberships.
    pub up: bool,
    /// Its queue pair.
    pub qpn: Qpn,
    /// Its port.
    pub guid: Guid,
    /// Its partition, with the membership bit set.
    pub pkey: PKey,
}

impl Netlink {
    /// The interface with this index, if there is one.
    pub fn link_by_index(&self, index: u32) -> Result<Option<Link>> {
        if !is_index(index) {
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

    /// How many descriptors have a TAP of several queues open. Any other interface gives 0.
    pub fn open_tap_queues(&self, index: u32) -> Result<u32> {
        let count = |message: Message<'_>| {
            let info = message.split::<LinkHeader>()?.1.nested(libc::IFLA_LINKINFO);
            (LinkKind::named(info.text(libc::IFLA_INFO_KIND)) == LinkKind::Tun).then_some(())?;
            let data = info.nested(libc::IFLA_INFO_DATA);
            let queues = [IFLA_TUN_NUM_QUEUES, IFLA_TUN_NUM_DISABLED_QUEUES];
            queues.into_iter().map(|kind| data.get::<u32>(kind)).sum()
        };
        let count = empty_on(&[libc::ENODEV], self.channel().get(query(index), count));
        Ok(count.map_err(Error::during(format_args!("read interface {index}")))?.unwrap_or(0))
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
}

/// The kernel takes other numbers to mean "any interface", or refuses them.
pub(crate) fn is_index(index: u32) -> bool {
    index.cast_signed() > 0
}

pub(crate) fn query(index: u32) -> Request {
    Request::new(libc::RTM_GETLINK, LinkHeader::of(index))
        .with(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS)
}

impl Link {
    pub(crate) fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split::<LinkHeader>()?;
        let info = attributes.nested(libc::IFLA_LINKINFO);
        let master_kind = LinkKind::named(info.text(libc::IFLA_INFO_SLAVE_KIND));
        let as_slave = info.nested(libc::IFLA_INFO_SLAVE_DATA);
        let kind = info.text(libc::IFLA_INFO_KIND);
        let rides_here = matches!(kind.as_deref(), Some("macvlan" | "ipvlan"))
            && attributes.bytes(libc::IFLA_LINK_NETNSID).is_none();
        Some(Self {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            mac: attributes.get(libc::IFLA_ADDRESS).map(Mac).unwrap_or_default(),
            mtu: attributes.get(libc::IFLA_MTU)?,
            up: header.has_flag(libc::IFF_UP),
            carrier: header.has_flag(libc::IFF_LOWER_UP),
            alias: attributes.text(libc::IFLA_IFALIAS),
            kind: LinkKind::named(kind),
            master: attributes.get(libc::IFLA_MASTER),
            parent: attributes.get(libc::IFLA_LINK).filter(|_| rides_here),
            standby: master_kind == LinkKind::Bond
                && as_slave.get(IFLA_BOND_SLAVE_STATE) == Some(BOND_STATE_BACKUP),
            multicast_router: master_kind == LinkKind::Bridge
                && as_slave.get(IFLA_BRPORT_MULTICAST_ROUTER) == Some(MDB_RTR_TYPE_PERM),
            ipv6: Ipv6Settings::parse(attributes.nested(libc::IFLA_AF_SPEC).nested(IPV6.into())),
        })
    }
}

impl LinkKind {
    fn named(name: Option<String>) -> Self {
        match name.as_deref() {
            Some("tun") => Self::Tun,
            Some("bridge") => Self::Bridge,
            Some("bond") => Self::Bond,
            _ => Self::Other,
        }
    }
}

impl Ipv6Settings {
    fn parse(attributes: Attributes<'_>) -> Option<Self> {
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

impl KernelIpoib {
    pub(crate) fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split::<LinkHeader>()?;
        // A bond of IPoIB interfaces copies their type and address, but uses no port itself.
        let kind = attributes.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND);
        if header.hardware != libc::ARPHRD_INFINIBAND || kind.is_some_and(|kind| kind != "ipoib") {
            return None;
        }
        // Both are flags, a QPN and a GID (RFC 4391, 9.1.1). An MGID has its P_Key in bytes 4-5.
        let address: [u8; LinkAddr::LEN] = attributes.get(libc::IFLA_ADDRESS)?;
        let LinkAddr { qpn, gid } = LinkAddr::parse(&address).ok()?;
        let broadcast: [u8; 20] = attributes.get(libc::IFLA_BROADCAST)?;
        Some(Self {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            up: header.has_flag(libc::IFF_UP),
            qpn,
            guid: gid.guid(),
            pkey: PKey(u16::from_be_bytes([broadcast[8], broadcast[9]])).full(),
        })
    }
}
