//! The IP addresses of interfaces (`linux/if_addr.h`).

use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::channel::Channel;
use crate::error::{Failure, empty_on};
use crate::message::{Attributes, IPV4, IPV6, Message, Request, family_of};
use crate::{Cidr, Error, Netlink, Result};

const IFA_TARGET_NETNSID: u16 = 10;
pub(crate) const IFA_PROTO: u16 = 11;
/// Marks the addresses that we add. The kernel keeps any value; this is InfiniBand's ARP type.
pub(crate) const IFAPROT_OURS: u8 = 32;

/// `struct ifaddrmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AddressHeader {
    pub family: u8,
    pub prefix_len: u8,
    pub flags: u8,
    pub scope: u8,
    pub index: u32,
}

impl AddressHeader {
    /// An old kernel ignores the index, and one without IPv6 answers with every other family.
    fn is_answered_by(self, message: Message<'_>) -> bool {
        let reply = message.split::<Self>();
        reply.is_some_and(|(reply, _)| (reply.family, reply.index) == (self.family, self.index))
    }
}

/// An address that an interface has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address and its prefix length.
    pub cidr: Cidr,
    /// Duplicate address detection has not passed it.
    pub tentative: bool,
    /// Another node has it.
    pub dad_failed: bool,
    /// It never expires, unlike one from SLAAC or a lease.
    pub permanent: bool,
    /// [`Netlink::add_address`] gave it, in this run or another. Linux before 5.18 does not record
    /// that, so there this is always false.
    pub ours: bool,
}

impl Netlink {
    /// The addresses of an interface; none if it is gone.
    pub fn addresses(&self, index: u32) -> Result<Vec<Address>> {
        let mut addresses = Vec::new();
        for family in [IPV4, IPV6] {
            let found = dump(&mut self.channel(), libc::RTM_GETADDR, family, index, Address::parse);
            addresses.extend(
                empty_on(&[libc::EOPNOTSUPP], found).map_err(Error::during(format_args!(
                    "list the addresses of interface {index}"
                )))?,
            );
        }
        Ok(addresses)
    }

    /// The addresses of an interface in the namespace with this id. Linux before 4.20 cannot tell.
    pub(crate) fn addresses_in(&self, namespace: i32, index: u32) -> Result<Option<Vec<Address>>> {
        let mut channel = self.channel();
        if !channel.is_strict() {
            return Ok(None);
        }
        let mut addresses = Vec::new();
        for family in [IPV4, IPV6] {
            let header = AddressHeader { family, index, ..Default::default() };
            let request = Request::new(libc::RTM_GETADDR, header);
            let found = channel.dump(request.with(IFA_TARGET_NETNSID, &namespace), |message| {
                header.is_answered_by(message).then(|| Address::parse(message))?
            });
            let found = empty_on(&[libc::ENODEV, libc::EOPNOTSUPP], found);
            addresses.extend(found.map_err(Error::during("list another namespace's addresses"))?);
        }
        Ok(Some(addresses))
    }

    /// The IPv4 addresses of all other interfaces.
    pub fn ipv4_addresses_but(&self, index: u32) -> Result<Vec<IpAddr>> {
        let request =
            Request::new(libc::RTM_GETADDR, AddressHeader { family: IPV4, ..Default::default() });
        let parse = |message: Message<'_>| {
            let (header, attributes) = message.split::<AddressHeader>()?;
            attributes.ip(libc::IFA_LOCAL).filter(|_| header.index != index)
        };
        self.channel().dump(request, parse).map_err(Error::during("list the addresses"))
    }

    /// Gives an interface a permanent address. Does nothing, and so causes no event, if it has it.
    pub fn add_address(&self, index: u32, cidr: Cidr) -> Result<()> {
        let add = |flag| {
            let mut request = change(libc::RTM_NEWADDR, index, cidr)
                .with(IFA_PROTO, &IFAPROT_OURS)
                .flags(libc::NLM_F_CREATE | flag);
            if let Some(broadcast) = cidr.broadcast() {
                request = request.with(libc::IFA_BROADCAST, &broadcast.octets());
            }
            self.channel()
                .execute(request)
                .map_err(Error::during(format_args!("add {cidr} to interface {index}")))
        };
        // Listing the addresses before each of thousands would take quadratic time.
        match add(libc::NLM_F_EXCL) {
            Err(error) if error.errno() == Some(libc::EEXIST) => {}
            outcome => return outcome,
        }
        let present = self.addresses(index)?;
        if present.iter().any(|old| old.cidr == cidr && old.permanent) {
            return Ok(());
        }
        // IPv6 holds an address once, and would keep the old prefix length without complaint.
        let in_the_way = |old: &&Address| old.cidr.address == cidr.address && old.cidr != cidr;
        if let Some(old) = present.iter().find(in_the_way).filter(|_| cidr.address.is_ipv6()) {
            self.delete_address(index, old.cidr)?;
        }
        add(libc::NLM_F_REPLACE)
    }

    /// Removes an address, if the interface has it. Unless `promote_secondaries` is on, the first
    /// IPv4 address of a subnet takes the others with it: delete first, and add afterwards.
    pub fn delete_address(&self, index: u32, cidr: Cidr) -> Result<()> {
        // The last two mean that the interface, or the kernel, has no IPv6.
        let absent = [libc::EADDRNOTAVAIL, libc::ENXIO, libc::EOPNOTSUPP];
        empty_on(&absent, self.channel().execute(change(libc::RTM_DELADDR, index, cidr)))
            .map_err(Error::during(format_args!("remove {cidr} from interface {index}")))
    }
}

/// Dumps one interface's unicast or multicast addresses of one family.
pub(crate) fn dump<T>(
    channel: &mut Channel,
    kind: u16,
    family: u8,
    index: u32,
    parse: impl Fn(Message<'_>) -> Option<T>,
) -> std::result::Result<Vec<T>, Failure> {
    let header = AddressHeader { family, index, ..Default::default() };
    let parse_ours =
        |message: Message<'_>| header.is_answered_by(message).then(|| parse(message))?;
    empty_on(&[libc::ENODEV], channel.dump(Request::new(kind, header), parse_ours))
}

/// The kernel works out the scope of an IPv6 address itself.
pub(crate) fn scope_of(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(address) if address.is_link_local() => libc::RT_SCOPE_LINK,
        IpAddr::V4(address) if address.is_loopback() => libc::RT_SCOPE_HOST,
        _ => libc::RT_SCOPE_UNIVERSE,
    }
}

fn change(kind: u16, index: u32, Cidr { address, prefix_len }: Cidr) -> Request {
    let scope = scope_of(address);
    let header = AddressHeader { family: family_of(address), prefix_len, flags: 0, scope, index };
    Request::new(kind, header).with_ip(libc::IFA_LOCAL, address).with_ip(libc::IFA_ADDRESS, address)
}

impl Address {
    fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split()?;
        Self::from_parts(header, attributes)
    }

    pub(crate) fn from_parts(header: AddressHeader, attributes: Attributes<'_>) -> Option<Self> {
        // Where there are both, `IFA_ADDRESS` is the far end of a point-to-point link.
        let address = attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))?;
        let flags = attributes.get(libc::IFA_FLAGS).unwrap_or(u32::from(header.flags));
        let has = |flag| flags & flag != 0;
        Some(Self {
            cidr: Cidr { address, prefix_len: header.prefix_len },
            tentative: has(libc::IFA_F_TENTATIVE),
            dad_failed: has(libc::IFA_F_DADFAILED),
            permanent: has(libc::IFA_F_PERMANENT),
            ours: attributes.get(IFA_PROTO) == Some(IFAPROT_OURS),
        })
    }
}
