//! Hears that links, addresses or groups have changed.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use crate::link::LinkHeader;
use crate::message::Message;
use crate::socket::Socket;
use crate::{Error, Result};

const RTNLGRP_IPV4_MCADDR: u32 = 37;
const RTNLGRP_IPV6_MCADDR: u32 = 38;
pub(crate) const RTM_NEWMULTICAST: u16 = 56;
pub(crate) const RTM_DELMULTICAST: u16 = 57;
/// Room for several thousand events. The kernel allocates it only as they queue.
const RECEIVE_BUFFER: libc::c_int = 4 << 20;

/// What has happened since the last [`Monitor::drain`], anywhere in the namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Some [`Link`](crate::Link) may differ. With its masters, so may its addresses and groups.
    pub links: bool,
    /// An address came, went or changed.
    pub addresses: bool,
    /// A group was joined or left.
    pub groups: bool,
    /// Events were lost. The flags above are all set, and the sets below may be incomplete.
    pub overflowed: bool,
    /// Interfaces that were set down, even if they are up again by now.
    pub went_down: BTreeSet<u32>,
    /// Interfaces that were deleted.
    pub deleted: BTreeSet<u32>,
    /// Interfaces that were moved to another namespace.
    pub moved: BTreeSet<u32>,
}

/// A non-blocking socket that is readable when something has changed.
#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    has_group_events: bool,
}

impl Monitor {
    /// Starts to listen in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Self::subscribe().map_err(Error::during("subscribe to netlink events"))
    }

    fn subscribe() -> io::Result<Self> {
        let socket = Socket::open(libc::NETLINK_ROUTE)?;
        // Only CAP_NET_ADMIN over the whole host may exceed `rmem_max`.
        let reserve = |option| socket.set_option(libc::SOL_SOCKET, option, RECEIVE_BUFFER);
        reserve(libc::SO_RCVBUFFORCE).or_else(|_| reserve(libc::SO_RCVBUF))?;

        let join = |group: u32| {
            socket.set_option(libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP, group.cast_signed())
        };
        join(libc::RTNLGRP_LINK)?;
        join(libc::RTNLGRP_IPV4_IFADDR)?;
        join(libc::RTNLGRP_IPV6_IFADDR)?;
        // The only announcement that IPv6 is back, where the kernel makes no address.
        join(libc::RTNLGRP_IPV6_IFINFO)?;
        // The only announcements that forwarding or reverse-path filtering was switched.
        join(libc::RTNLGRP_IPV4_NETCONF)?;
        join(libc::RTNLGRP_IPV6_NETCONF)?;
        // These numbers came with their events, and a kernel refuses those that it does not have.
        let has_group_events = match join(RTNLGRP_IPV4_MCADDR).and(join(RTNLGRP_IPV6_MCADDR)) {
            Ok(()) => true,
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => false,
            Err(error) => return Err(error),
        };
        Ok(Self { socket, has_group_events })
    }

    /// Whether this kernel announces joins and leaves. If not, poll [`groups`].
    ///
    /// [`groups`]: crate::Netlink::groups
    pub fn has_group_events(&self) -> bool {
        self.has_group_events
    }

    /// Reads until nothing is left, as an edge-triggered poll requires.
    pub fn drain(&mut self) -> Result<Changes> {
        self.read(usize::MAX, |_| {}).map(|(changes, _)| changes)
    }

    /// Shows `each` the events of up to `limit` datagrams. Also returns whether it stopped there.
    pub(crate) fn read(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Message<'_>),
    ) -> Result<(Changes, bool)> {
        let mut changes = Changes::default();
        for _ in 0..limit {
            match self.socket.receive() {
                Ok(datagram) => Message::all(datagram).for_each(|event| {
                    changes.note(event);
                    each(event);
                }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok((changes, false));
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changes.note_loss(),
                Err(error) => return Err(Error::during("read netlink events")(error)),
            }
        }
        Ok((changes, true))
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Changes {
    /// Whether anything changed.
    pub fn any(&self) -> bool {
        self.links || self.addresses || self.groups
    }

    fn note(&mut self, event: Message<'_>) {
        match event.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.note_link(event),
            libc::RTM_NEWNETCONF => self.links = true,
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.addresses = true,
            RTM_NEWMULTICAST | RTM_DELMULTICAST => self.groups = true,
            _ => {}
        }
    }

    fn note_link(&mut self, event: Message<'_>) {
        self.links = true;
        let Some((header, attributes)) = event.split::<LinkHeader>() else { return };
        // A bridge reports its ports in its own family: "deleted" there means only "released".
        if !header.is_whole() {
            return;
        }
        if event.kind == libc::RTM_DELLINK {
            let moved = attributes.bytes(libc::IFLA_NEW_IFINDEX).is_some();
            if moved { &mut self.moved } else { &mut self.deleted }.insert(header.index);
            return;
        }
        // A new interface is down as well, but is announced with every flag as changed.
        let toggled = header.change & libc::IFF_UP as u32 != 0 && header.change != u32::MAX;
        if toggled && !header.has_flag(libc::IFF_UP) {
            self.went_down.insert(header.index);
        }
    }

    fn note_loss(&mut self) {
        (self.links, self.addresses, self.groups, self.overflowed) = (true, true, true, true);
    }
}
