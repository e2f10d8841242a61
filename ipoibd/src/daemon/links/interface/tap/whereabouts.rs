//! Follows a TAP through other network namespaces, which send the daemon no events.

use netlink::{ForeignLink, Link, LinkKind, Netlink};
use wire::Mac;

use crate::report::Moved;

#[derive(Default)]
pub struct Whereabouts {
    /// The TAP's name in its namespace.
    name: String,
    /// `None` if that namespace is not among those that can be listed.
    found: Option<ForeignLink>,
    namespace_name: Option<String>,
    /// Whether every namespace has been searched in vain, and is not to be searched again yet.
    has_searched: bool,
}

impl Whereabouts {
    /// Reads the TAP that has this name and MAC by its descriptor's word.
    pub fn follow(&mut self, name: String, mac: Mac, netlink: &Netlink) -> Option<&Link> {
        let is_ours =
            |link: &Link| link.kind == LinkKind::Tun && link.name == name && link.mac == mac;
        let last = self.found.take().map(|found| found.namespace);
        self.found = last
            .and_then(|namespace| netlink.foreign_link(namespace, &name).ok().flatten())
            .filter(|found| is_ours(&found.link));
        if self.found.is_none() && (!self.has_searched || name != self.name) {
            self.found = netlink.find_foreign_link(is_ours).ok().flatten();
            self.namespace_name =
                self.found.as_ref().and_then(|found| netlink.namespace_name(found.namespace));
        }
        (self.name, self.has_searched) = (name, self.found.is_none());
        self.found.as_ref().map(|found| &found.link)
    }

    pub fn link(&self) -> Option<&ForeignLink> {
        self.found.as_ref()
    }

    pub fn allow_search(&mut self) {
        self.has_searched = false;
    }

    pub fn report(&self) -> Moved {
        Moved {
            name: self.name.clone(),
            netnsid: self.found.as_ref().map(|found| found.namespace),
            netns: self.found.as_ref().and(self.namespace_name.clone()),
        }
    }
}
