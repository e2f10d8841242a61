//! The host's ARP and neighbour discovery caches (`linux/neighbour.h`).

use std::net::IpAddr;

use wire::Mac;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::empty_on;
use crate::message::{BRIDGE, Message, Request, family_of};
use crate::{Error, Netlink, Result};

const ANY_INTERFACE: u32 = 0;

/// `struct ndmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct NeighbourHeader {
    pub family: u8,
    pub padding: [u8; 3],
    pub index: u32,
    pub state: u16,
    pub flags: u8,
    pub kind: u8,
}

/// A peer whose MAC the host knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    /// Its IP address.
    pub ip: IpAddr,
    /// Where the host sends its packets.
    pub mac: Mac,
    /// An administrator entered it, and the host will never ask again.
    pub permanent: bool,
}

impl Netlink {
    /// The resolved unicast neighbours of an interface.
    pub fn neighbours(&self, index: u32) -> Result<Vec<Neighbour>> {
        self.list_neighbours(index, |message| Neighbour::parse(message, index))
    }

    /// Makes the host resolve again the neighbours whose MAC is `stale`, except permanent ones, on
    /// one interface or on all. Returns how many there were.
    pub fn delete_neighbours(
        &self,
        index: Option<u32>,
        stale: impl Fn(Mac) -> bool,
    ) -> Result<usize> {
        let doomed = self.list_neighbours(index.unwrap_or(ANY_INTERFACE), |message| {
            let at =
                index.or(message.split::<NeighbourHeader>().map(|(header, _)| header.index))?;
            let Neighbour { ip, mac, permanent } = Neighbour::parse(message, at)?;
            (!permanent && stale(mac)).then_some((at, ip))
        })?;
        doomed.iter().try_for_each(|&(at, ip)| self.delete_neighbour(at, ip))?;
        Ok(doomed.len())
    }

    /// Ends the resolutions that are under way, so that the next packet asks at once and not at
    /// the next retry. The packets that waited for them are lost.
    pub fn abandon_resolutions(&self, index: u32) -> Result<()> {
        let unresolved = self.list_neighbours(index, |message| {
            let (header, attributes) = message.split::<NeighbourHeader>()?;
            let is_wanted = header.index == index && header.state == libc::NUD_INCOMPLETE;
            attributes.ip(libc::NDA_DST).filter(|_| is_wanted)
        })?;
        unresolved.into_iter().try_for_each(|ip| self.delete_neighbour(index, ip))
    }

    /// Has the host resolve a neighbour, as a packet to it would.
    pub fn resolve(&self, index: u32, ip: IpAddr) -> Result<()> {
        let flags = libc::NTF_USE;
        let header = NeighbourHeader { family: family_of(ip), index, flags, ..Default::default() };
        let request = Request::new(libc::RTM_NEWNEIGH, header).with_ip(libc::NDA_DST, ip);
        self.channel()
            .execute(request.flags(libc::NLM_F_CREATE))
            .map_err(Error::during(format_args!("resolve {ip} on interface {index}")))
    }

    /// The unicast MACs that an interface receives for besides its own. Each macvlan on it that
    /// is up has one here, in whichever namespace it is.
    pub fn secondary_macs(&self, index: u32) -> Result<Vec<Mac>> {
        let parse = |message: Message<'_>| {
            let (header, attributes) = message.split::<NeighbourHeader>()?;
            let mac = Mac(attributes.get(libc::NDA_LLADDR)?);
            let is_own = header.index == index && header.flags & libc::NTF_SELF != 0;
            (is_own && !mac.is_multicast()).then_some(mac)
        };
        let header = NeighbourHeader { family: BRIDGE, index, ..NeighbourHeader::default() };
        empty_on(
            &[libc::ENODEV],
            self.channel().dump(Request::new(libc::RTM_GETNEIGH, header), parse),
        )
        .map_err(Error::during(format_args!("list the secondary MACs of interface {index}")))
    }

    fn list_neighbours<T>(
        &self,
        index: u32,
        parse: impl Fn(Message<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let request = Request::new(libc::RTM_GETNEIGH, NeighbourHeader::default())
            .with(libc::NDA_IFINDEX, &index);
        self.channel()
            .dump(request, parse)
            .map_err(Error::during(format_args!("list the neighbours of interface {index}")))
    }

    fn delete_neighbour(&self, index: u32, ip: IpAddr) -> Result<()> {
        let header = NeighbourHeader { family: family_of(ip), index, ..Default::default() };
        let request = Request::new(libc::RTM_DELNEIGH, header).with_ip(libc::NDA_DST, ip);
        empty_on(&[libc::ENOENT], self.channel().execute(request))
            .map_err(Error::during(format_args!("delete neighbour {ip} of interface {index}")))
    }
}

impl Neighbour {
    fn parse(message: Message<'_>, index: u32) -> Option<Self> {
        let (header, attributes) = message.split::<NeighbourHeader>()?;
        let mac = Mac(attributes.get(libc::NDA_LLADDR)?);
        let ip = attributes.ip(libc::NDA_DST)?;
        let permanent = header.state & (libc::NUD_PERMANENT | libc::NUD_NOARP) != 0;
        (header.index == index && !mac.is_multicast()).then_some(Self { ip, mac, permanent })
    }
}
