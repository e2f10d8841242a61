//! An address with all its attributes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::address::{AddressHeader, IFA_PROTO, IFAPROT_OURS, dump, scope_of};
use crate::error::empty_on;
use crate::message::{Attributes, IPV4, IPV6, Request};
use crate::{Address, Cidr, Error, Netlink, Result};

const IFA_RT_PRIORITY: u16 = 9;
const FOREVER: u32 = u32::MAX;
/// The flags that a request can set. The others are the kernel's own findings.
const OPTIONS: u32 = libc::IFA_F_NODAD
    | libc::IFA_F_HOMEADDRESS
    | libc::IFA_F_MANAGETEMPADDR
    | libc::IFA_F_NOPREFIXROUTE
    | libc::IFA_F_MCAUTOJOIN;

/// The body of an `RTM_NEWADDR` message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedAddress(Vec<u8>);

pub(super) fn list(netlink: &Netlink, index: u32) -> Result<Vec<SavedAddress>> {
    let mut all = Vec::new();
    for family in [IPV4, IPV6] {
        let found = dump(&mut netlink.channel(), libc::RTM_GETADDR, family, index, |message| {
            Some(SavedAddress(message.body().into()))
        });
        let found = empty_on(&[libc::EOPNOTSUPP], found);
        all.extend(found.map_err(Error::during(format_args!("list the addresses of {index}")))?);
    }
    Ok(all)
}

impl SavedAddress {
    fn parts(&self) -> (AddressHeader, Attributes<'_>) {
        Attributes::after(&self.0).unwrap_or_default()
    }

    /// What [`Netlink::addresses`] says of it.
    pub fn summary(&self) -> Option<Address> {
        let (header, attributes) = self.parts();
        Address::from_parts(header, attributes)
    }

    /// What it has that [`Netlink::add_address`] would not give it, as `ip address` calls that.
    pub fn extras(&self) -> Vec<&'static str> {
        let (header, attributes) = self.parts();
        let cidr = self.summary().map(|own| own.cidr);
        let has = |flag| self.flags() & flag != 0;
        let broadcast = attributes.ip(libc::IFA_BROADCAST);
        let all = [
            ("peer", self.has_peer()),
            ("label", attributes.text(libc::IFA_LABEL).is_some_and(|label| label.contains(':'))),
            ("metric", attributes.get::<u32>(IFA_RT_PRIORITY).is_some_and(|metric| metric != 0)),
            ("broadcast", broadcast.is_some() && broadcast != cidr.and_then(usual_broadcast)),
            (
                "scope",
                self.is_ipv4() && cidr.is_some_and(|own| scope_of(own.address) != header.scope),
            ),
            ("home", has(libc::IFA_F_HOMEADDRESS)),
            ("mngtmpaddr", has(libc::IFA_F_MANAGETEMPADDR)),
            ("noprefixroute", has(libc::IFA_F_NOPREFIXROUTE)),
            ("autojoin", has(libc::IFA_F_MCAUTOJOIN)),
            ("preferred_lft 0", has(libc::IFA_F_DEPRECATED)),
        ];
        all.into_iter().filter_map(|(name, is_there)| is_there.then_some(name)).collect()
    }

    /// Whether it is one end of a point-to-point link. Its prefix length is then the other end's.
    pub fn has_peer(&self) -> bool {
        self.parts().1.ip(libc::IFA_ADDRESS) != self.summary().map(|own| own.cidr.address)
    }

    pub(super) fn is_ipv4(&self) -> bool {
        self.parts().0.family == IPV4
    }

    pub(super) fn labelled(&self) -> (Option<Cidr>, Option<String>) {
        (self.summary().map(|own| own.cidr), self.parts().1.text(libc::IFA_LABEL))
    }

    fn flags(&self) -> u32 {
        let (header, attributes) = self.parts();
        attributes.get(libc::IFA_FLAGS).unwrap_or(header.flags.into())
    }

    pub(super) fn disown(&mut self) {
        let (header, attributes) = self.parts();
        if attributes.get(IFA_PROTO) == Some(IFAPROT_OURS) {
            self.0 = Request::new(0, header).with_all(attributes, &[IFA_PROTO]).into_body();
        }
    }

    /// Does nothing if its lifetime has ended within `age` seconds.
    pub(super) fn add(&self, netlink: &Netlink, index: u32, age: u32) -> Result<()> {
        let (header, attributes) = self.parts();
        let lifetimes = attributes.get::<[u32; 4]>(libc::IFA_CACHEINFO).unwrap_or([FOREVER; 4]);
        let lifetimes =
            lifetimes.map(|left| if left == FOREVER { left } else { left.saturating_sub(age) });
        let [preferred, valid, ..] = lifetimes;
        if valid == 0 {
            return Ok(());
        }
        let add = |flags: u32| {
            let request =
                Request::new(libc::RTM_NEWADDR, AddressHeader { index, flags: 0, ..header })
                    .with_all(attributes, &[libc::IFA_CACHEINFO, libc::IFA_FLAGS])
                    .with(libc::IFA_CACHEINFO, &[preferred, valid, 0, 0])
                    .with(libc::IFA_FLAGS, &flags)
                    .flags(libc::NLM_F_CREATE | libc::NLM_F_REPLACE);
            netlink.channel().execute(request).map_err(Error::during(format_args!("add {self}")))
        };
        // An address that has been added with this flag is not tested once the flag has gone.
        if !self.is_ipv4() && self.flags() & libc::IFA_F_TENTATIVE == 0 {
            add(self.flags() & OPTIONS | libc::IFA_F_NODAD)?;
        }
        add(self.flags() & OPTIONS)
    }

    pub(super) fn delete(&self, netlink: &Netlink) -> Result<()> {
        let (header, attributes) = self.parts();
        let request = Request::new(libc::RTM_DELADDR, header).with_all(attributes, &[]);
        empty_on(&[libc::EADDRNOTAVAIL], netlink.channel().execute(request))
            .map_err(Error::during(format_args!("remove {self}")))
    }
}

fn usual_broadcast(cidr: Cidr) -> Option<std::net::IpAddr> {
    cidr.broadcast().map(Into::into)
}

impl fmt::Display for SavedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary().map_or(Ok(()), |own| own.cidr.fmt(f))
    }
}
