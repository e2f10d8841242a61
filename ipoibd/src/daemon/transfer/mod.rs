//! What `takeover` and `handback` do to the host: they move a name, with all that the IP stack keeps
//! under it, between the kernel's interface and a TAP. The supervisor puts these parts in order.

pub mod doubts;
pub mod journal;
pub mod listeners;
pub mod objections;
pub mod swap;
pub mod witnesses;

use netlink::{Link, LinkKind, Netlink};

use crate::diagnosis::Diagnosis;

/// A VRF takes either kind of link as a port, and no other master does.
pub fn master_but_vrf(link: &Link, netlink: &Netlink) -> netlink::Result<Option<Link>> {
    let master = link.master.map(|index| netlink.link_by_index(index)).transpose()?.flatten();
    Ok(master.filter(|master| !matches!(master.kind, LinkKind::Vrf { .. })))
}

/// What is to be said of a move.
#[derive(Default)]
struct Remarks(Vec<Diagnosis>);

impl Remarks {
    /// Adds one if there are `items`, whose `cause` is made from a list of them.
    fn about(
        &mut self,
        items: impl IntoIterator<Item = impl ToString>,
        cause: impl FnOnce(String) -> String,
        cure: &str,
    ) {
        self.0.extend(some_of(items).map(|all| Diagnosis::new(cause(all), cure)));
    }

    fn when(&mut self, holds: bool, cause: String, cure: &str) {
        self.0.extend(holds.then(|| Diagnosis::new(cause, cure)));
    }
}

/// The first few, and how many more there are.
fn some_of(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    const MOST: usize = 8;
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(MOST).map(|item| item.to_string()).collect();
    let rest = match items.count() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    (!first.is_empty()).then(|| first.join(", ") + &rest)
}
