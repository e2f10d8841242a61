//! The rules that choose among routing tables (`linux/fib_rules.h`).

use std::fmt;

use crate::error::empty_on;
use crate::message::{IPV4, IPV6, Message, Request};
use crate::route::RouteHeader;
use crate::{Error, Netlink, Prefix, Result};

const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_TABLE: u16 = 15;
const FRA_OIFNAME: u16 = 17;

/// As much of a policy rule as tells whom it concerns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The lowest is tried first.
    pub priority: u32,
    /// The sources that it selects.
    pub from: Option<Prefix>,
    /// The destinations that it selects.
    pub to: Option<Prefix>,
    /// The firewall mark that it selects.
    pub fwmark: Option<u32>,
    /// The interface that a packet must come from.
    pub iif: Option<String>,
    /// The interface that a socket must be bound to.
    pub oif: Option<String>,
    /// The table that it leads to, unless it has another action.
    pub table: Option<u32>,
}

impl Netlink {
    /// The rules for IPv4 and IPv6; none if the kernel has no policy routing.
    pub fn rules(&self) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for family in [IPV4, IPV6] {
            // `struct fib_rule_hdr` is laid out as a route's header is.
            let header = RouteHeader { family, ..RouteHeader::default() };
            let request = Request::new(libc::RTM_GETRULE, header);
            let found = self.channel().dump(request, |message| Rule::parse(message, family));
            let found = empty_on(&[libc::EOPNOTSUPP, libc::EAFNOSUPPORT], found);
            rules.extend(found.map_err(Error::during("list the routing rules"))?);
        }
        Ok(rules)
    }
}

impl Rule {
    fn parse(message: Message<'_>, family: u8) -> Option<Self> {
        let (header, attributes) = message.split::<RouteHeader>()?;
        let prefix = |kind, len| attributes.ip(kind).map(|address| Prefix::of(address, len));
        (header.family == family).then(|| Self {
            priority: attributes.get(FRA_PRIORITY).unwrap_or(0),
            from: prefix(FRA_SRC, header.source_len),
            to: prefix(FRA_DST, header.destination_len),
            fwmark: attributes.get(FRA_FWMARK),
            iif: attributes.text(FRA_IIFNAME),
            oif: attributes.text(FRA_OIFNAME),
            table: attributes.get(FRA_TABLE).filter(|&table| table != 0),
        })
    }
}

/// Prints much as `ip rule` does.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = self.from.map_or("all".into(), |from| from.to_string());
        write!(f, "{}: from {from}", self.priority)?;
        self.to.iter().try_for_each(|to| write!(f, " to {to}"))?;
        self.fwmark.iter().try_for_each(|mark| write!(f, " fwmark {mark:#x}"))?;
        self.iif.iter().try_for_each(|name| write!(f, " iif {name}"))?;
        self.oif.iter().try_for_each(|name| write!(f, " oif {name}"))?;
        self.table.iter().try_for_each(|table| write!(f, " lookup {table}"))
    }
}
