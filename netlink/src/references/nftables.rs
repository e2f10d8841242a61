//! The firewall's chains that are tied to one interface (`linux/netfilter/nf_tables.h`).
//!
//! `iif` and `oif` are turned into an index when a rule is loaded. `iifname`, `oifname` and all of
//! iptables compare the name with each packet.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::net::netlink::NETFILTER;

use crate::channel::Channel;
use crate::error::Failure;
use crate::message::{Attributes, Message, Request};
use crate::{Error, Link, Result};

const NFTABLES: u16 = 10 << 8;
const GET_CHAIN: u16 = 4;
const GET_RULE: u16 = 7;
const GET_SET_ELEMENT: u16 = 13;
/// The first attribute of a chain, a rule and a list of elements.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const HOOK_DEVICE: u16 = 3;
const HOOK_DEVICES: u16 = 4;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const META_KEY: u16 = 2;
const META_IIF_AND_OIF: [u32; 2] = [4, 5];
const COMPARISON_DATA: u16 = 3;
const LOOKUP_SET: u16 = 1;
const LIST_SET: u16 = 2;
const LIST_ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const DATA_VALUE: u16 = 1;

/// `struct nfgenmsg`, which starts with the table's family.
type Header = [u8; 4];

/// What a rule compares an interface's index with.
enum Operand {
    Index(u32),
    Set(String),
}

/// Each chain, as its table and its name, that is hooked to the interface or has a rule with its index.
pub fn chains_tied_to(link: &Link) -> Result<BTreeSet<(String, String)>> {
    // A request would load the module.
    if !Path::new("/sys/module/nf_tables").exists() {
        return Ok(BTreeSet::new());
    }
    find(link).map_err(Error::during("list the rules of nftables"))
}

fn find(link: &Link) -> std::result::Result<BTreeSet<(String, String)>, Failure> {
    let mut channel = Channel::open(Some(NETFILTER))?;
    let list = |kind| Request::new(NFTABLES | kind, Header::default());
    let mut chains =
        BTreeSet::from_iter(channel.dump(list(GET_CHAIN), |chain| hooked(chain, link))?);
    for (header, chain, operands) in channel.dump(list(GET_RULE), parse_rule)? {
        for operand in operands {
            let indices = match operand {
                Operand::Index(index) => vec![index],
                Operand::Set(set) => elements(&mut channel, header, &chain.0, &set)?,
            };
            chains.extend(indices.contains(&link.index).then(|| chain.clone()));
        }
    }
    Ok(chains)
}

fn hooked(chain: Message<'_>, link: &Link) -> Option<(String, String)> {
    let (_, attributes) = chain.split::<Header>()?;
    let (hook, name) = (attributes.nested(CHAIN_HOOK), format!("{}\0", link.name));
    let mut devices =
        hook.nested(HOOK_DEVICES).all().map(|(_, name)| name).chain(hook.bytes(HOOK_DEVICE));
    devices.any(|device| device == name.as_bytes()).then_some(())?;
    attributes.text(TABLE).zip(attributes.text(CHAIN_NAME))
}

fn parse_rule(rule: Message<'_>) -> Option<(Header, (String, String), Vec<Operand>)> {
    let (header, attributes) = rule.split::<Header>()?;
    let expressions = || attributes.nested(RULE_EXPRESSIONS).items();
    let is_a = |expression: Attributes<'_>, name: &str| {
        expression.text(EXPRESSION_NAME).is_some_and(|own| own == name)
    };
    let operand = |(load, test): (Attributes<'_>, Attributes<'_>)| {
        let key = u32::from_be(load.nested(EXPRESSION_DATA).get(META_KEY)?);
        (is_a(load, "meta") && META_IIF_AND_OIF.contains(&key)).then_some(())?;
        let arguments = test.nested(EXPRESSION_DATA);
        if is_a(test, "lookup") {
            return arguments.text(LOOKUP_SET).map(Operand::Set);
        }
        arguments
            .nested(COMPARISON_DATA)
            .get(DATA_VALUE)
            .filter(|_| is_a(test, "cmp"))
            .map(Operand::Index)
    };
    let operands: Vec<_> = expressions().zip(expressions().skip(1)).filter_map(operand).collect();
    let chain = attributes.text(TABLE).zip(attributes.text(RULE_CHAIN))?;
    (!operands.is_empty()).then_some((header, chain, operands))
}

fn elements(
    channel: &mut Channel,
    [family, ..]: Header,
    table: &str,
    set: &str,
) -> std::result::Result<Vec<u32>, Failure> {
    let request = Request::new(NFTABLES | GET_SET_ELEMENT, [family, 0, 0, 0])
        .with(TABLE, format!("{table}\0").as_bytes())
        .with(LIST_SET, format!("{set}\0").as_bytes());
    let parts = channel.dump(request, |message| {
        let all = message.split::<Header>()?.1.nested(LIST_ELEMENTS).items();
        Some(
            all.filter_map(|own| own.nested(ELEMENT_KEY).get::<u32>(DATA_VALUE))
                .collect::<Vec<_>>(),
        )
    })?;
    Ok(parts.concat())
}
