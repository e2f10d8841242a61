//! The interfaces of other network namespaces (`linux/net_namespace.h`).
//!
//! A namespace can be asked about only if ours has an id for it. The kernel assigns one when a
//! link is moved there, or has its peer or lower device there. This module assigns one to each
//! namespace that has a name.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::error::{Failure, empty_on};
use crate::link::{LinkHeader, query};
use crate::message::{Message, Request};
use crate::stack::MAX_MASTERS;
use crate::{Address, Error, KernelIpoib, Link, LinkKind, Netlink, Result};

/// Where `ip netns` and container runtimes keep their namespaces.
const NAMED_NAMESPACES: &str = "/run/netns";
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
const IFLA_TARGET_NETNSID: u16 = 46;
const ANY_ID: i32 = -1;

/// `struct rtgenmsg`, with its padding.
type NamespaceHeader = [u8; 4];

/// An interface of another namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignLink {
    /// The id that our namespace has for that one, as `ip netns list-id` shows it.
    pub namespace: i32,
    /// Its indices are that namespace's.
    pub link: Link,
}

impl Netlink {
    /// The first interface of another namespace that `is_wanted`.
    pub fn find_foreign_link(
        &self,
        is_wanted: impl Fn(&Link) -> bool,
    ) -> Result<Option<ForeignLink>> {
        let found = self.links_in(self.other_namespaces()?.1, |namespace, message| {
            Some(ForeignLink { namespace, link: Link::parse(message).filter(&is_wanted)? })
        })?;
        Ok(found.into_iter().next())
    }

    /// The interface with this name in the namespace with this id, if both exist.
    pub fn foreign_link(&self, namespace: i32, name: &str) -> Result<Option<ForeignLink>> {
        let request = query(0)
            .with(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())
            .with(IFLA_TARGET_NETNSID, &namespace);
        let link = self.channel().get(request, Link::parse);
        let link = empty_on(&[libc::ENODEV, libc::EINVAL, libc::EACCES], link);
        let link = link.map_err(Error::during(format_args!("read {name} in another namespace")))?;
        Ok(link.map(|link| ForeignLink { namespace, link }))
    }

    /// The addresses of an interface of another namespace, and then those of each bond or bridge
    /// above it, each with its link's name. Linux before 4.20 cannot tell.
    pub fn foreign_addresses(&self, base: &ForeignLink) -> Result<Option<Vec<(String, Address)>>> {
        let (mut all, mut link) = (Vec::new(), base.link.clone());
        for _ in 0..=MAX_MASTERS {
            let Some(addresses) = self.addresses_in(base.namespace, link.index)? else {
                return Ok(None);
            };
            all.extend(addresses.into_iter().map(|address| (link.name.clone(), address)));
            let Some(master) = link.master else { break };
            let request = query(master).with(IFLA_TARGET_NETNSID, &base.namespace);
            let master = empty_on(&[libc::ENODEV], self.channel().get(request, Link::parse));
            match master.map_err(Error::during("read a master in another namespace"))? {
                Some(master) if !matches!(master.kind, LinkKind::Vrf { .. }) => link = master,
                _ => break,
            }
        }
        Ok(Some(all))
    }

    /// Deletes an interface of another namespace. The kernel lets us make no other change there.
    pub fn delete_foreign_link(&self, ForeignLink { namespace, link }: &ForeignLink) -> Result<()> {
        let request = Request::new(libc::RTM_DELLINK, LinkHeader::of(link.index));
        self.channel()
            .execute(request.with(IFLA_TARGET_NETNSID, namespace))
            .map_err(Error::during(format_args!("delete {} in another namespace", link.name)))
    }

    /// What `ip netns` calls the namespace with this id, if it has a name.
    pub fn namespace_name(&self, id: i32) -> Option<String> {
        let mut named = named_namespaces();
        named.find(|(_, file)| self.id_of(file).is_ok_and(|own| own == id)).map(|(name, _)| name)
    }

    /// The kernel's own IPoIB interfaces in other namespaces, each with the id of its namespace.
    pub fn foreign_kernel_ipoib(&self) -> Result<Vec<(i32, KernelIpoib)>> {
        self.kernel_ipoib_in(self.other_namespaces()?.1)
    }

    /// The kernel's own IPoIB interfaces in the namespaces with these ids.
    pub fn kernel_ipoib_in(
        &self,
        ids: impl IntoIterator<Item = i32>,
    ) -> Result<Vec<(i32, KernelIpoib)>> {
        self.links_in(ids, |id, message| Some((id, KernelIpoib::parse(message)?)))
    }

    /// The links of other namespaces, up or down, whose lower device is in ours, such as a
    /// container's macvlan or ipvlan. Each has that device as its `parent`.
    pub fn foreign_children(&self) -> Result<Vec<Link>> {
        let (own_id, ids) = self.other_namespaces()?;
        self.links_in(ids, |_, message| {
            let (_, attributes) = message.split::<LinkHeader>()?;
            // A veth names its peer in the same way, though that is no lower device.
            let kind = attributes.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND)?;
            (kind != "veth" && attributes.get(libc::IFLA_LINK_NETNSID) == Some(own_id))
                .then_some(())?;
            Some(Link { parent: attributes.get(libc::IFLA_LINK), ..Link::parse(message)? })
        })
    }

    /// The id by which messages name our own namespace, and the ids of the others.
    fn other_namespaces(&self) -> Result<(i32, Vec<i32>)> {
        named_namespaces().for_each(|(_, file)| self.assign_id(&file));
        self.assign_id(self.namespace());

        let failed = || Error::during("list the other namespaces");
        let own_id = self.id_of(self.namespace()).map_err(failed())?;
        let ids = self.channel().dump(request(libc::RTM_GETNSID), parse_id).map_err(failed())?;
        Ok((own_id, ids.into_iter().filter(|&id| id != own_id).collect()))
    }

    fn links_in<T>(
        &self,
        ids: impl IntoIterator<Item = i32>,
        parse: impl Fn(i32, Message<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for id in ids {
            let request = query(0).with(IFLA_TARGET_NETNSID, &id);
            let links = self.channel().dump(request, |message| parse(id, message));
            // The namespace has gone, or belongs to a user namespace in which we have no rights.
            let links = empty_on(&[libc::EINVAL, libc::EACCES], links);
            found.extend(links.map_err(Error::during("list the interfaces of another namespace"))?);
        }
        Ok(found)
    }

    fn id_of(&self, namespace: &File) -> std::result::Result<i32, Failure> {
        let request = request(libc::RTM_GETNSID).with(NETNSA_FD, &namespace.as_raw_fd());
        Ok(self.channel().get(request, parse_id)?.unwrap_or(ANY_ID))
    }

    /// Gives a namespace an id, so that its links are listed from now on even if it has no name.
    pub fn assign_id(&self, namespace: &File) {
        let request = request(libc::RTM_NEWNSID).with(NETNSA_FD, &namespace.as_raw_fd());
        // This fails if the namespace has an id already, or if the file is not a namespace.
        let _ = self.channel().execute(request.with(NETNSA_NSID, &ANY_ID));
    }
}

fn named_namespaces() -> impl Iterator<Item = (String, File)> {
    let open = |path| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok();
    let entries = fs::read_dir(NAMED_NAMESPACES).into_iter().flatten().flatten();
    entries
        .filter_map(move |own| Some((own.file_name().to_string_lossy().into(), open(own.path())?)))
}

fn parse_id(message: Message<'_>) -> Option<i32> {
    message.split::<NamespaceHeader>()?.1.get(NETNSA_NSID)
}

fn request(kind: u16) -> Request {
    Request::new(kind, NamespaceHeader::default())
}
