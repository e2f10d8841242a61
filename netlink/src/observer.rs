//! Follows a namespace by its events, at a cost that does not grow with its number of interfaces.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use crate::message::Message;
use crate::socket::{ROUTE, Socket};
use crate::topology::Topology;
use crate::{Error, KernelIpoib, Netlink, News, Result, Stack};

const RTNLGRP_IPV4_MCADDR: u32 = 37;
const RTNLGRP_IPV6_MCADDR: u32 = 38;
/// This holds several thousand events. The kernel allocates it only as they queue.
const RECEIVE_BUFFER: libc::c_int = 4 << 20;
/// The datagrams of one [`Observer::read`].
const BATCH: usize = 4096;

/// Says which interfaces have changed, and remembers how they are stacked. Its non-blocking
/// socket is readable when there is news.
#[derive(Debug)]
pub struct Observer {
    socket: Socket,
    has_group_events: bool,
    topology: Topology,
    /// Whether events were lost, and no dump has made up for them yet.
    is_behind: bool,
}

impl Observer {
    /// Starts to listen in the calling thread's network namespace, which must be `netlink`'s.
    pub fn open(netlink: &Netlink) -> Result<Self> {
        let (socket, has_group_events) =
            subscribe().map_err(Error::during("subscribe to netlink events"))?;
        Ok(Self { socket, has_group_events, topology: Topology::dump(netlink)?, is_behind: false })
    }

    /// Whether this kernel announces joins and leaves. If not, poll [`Netlink::memberships`].
    pub fn has_group_events(&self) -> bool {
        self.has_group_events
    }

    /// Takes a batch of events. Call it again after an error, or if the news is partial.
    pub fn read(&mut self, netlink: &Netlink) -> Result<News> {
        let mut news = News { overflowed: self.is_behind, ..News::default() };
        // An error below loses the events that have been read so far.
        self.is_behind = true;
        self.receive(BATCH, &mut news)?;
        if news.overflowed {
            // The events that are still queued are older than the lost ones.
            self.receive(usize::MAX, &mut news)?;
            self.topology = Topology::dump(netlink)?;
            news.memberships.clear();
            news.links = true;
            news.kernel_ipoib = true;
        }
        self.is_behind = false;
        Ok(news)
    }

    /// Adds the events of up to `limit` datagrams to `news`.
    fn receive(&mut self, limit: usize, news: &mut News) -> Result<()> {
        news.is_partial = false;
        for _ in 0..limit {
            match self.socket.receive() {
                Ok(datagram) => {
                    Message::all(datagram).for_each(|event| news.note(event, &mut self.topology));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => news.overflowed = true,
                Err(error) => return Err(Error::during("read netlink events")(error)),
            }
        }
        news.is_partial = true;
        Ok(())
    }

    /// The interface and what is above it; `None` if it is gone.
    pub fn stack(&self, netlink: &Netlink, index: u32) -> Result<Option<Stack>> {
        Stack::read(netlink, &self.topology, index, None)
    }

    /// As [`Observer::stack`], but of the `earlier` stack's branches, which may be thousands, it
    /// reads only those that `news` touches.
    pub fn stack_again(
        &self,
        netlink: &Netlink,
        index: u32,
        earlier: &Stack,
        news: &News,
    ) -> Result<Option<Stack>> {
        Stack::read(netlink, &self.topology, index, Some((earlier, news)))
    }

    /// The kernel's own IPoIB interfaces in this namespace.
    pub fn kernel_ipoib(&self) -> impl Iterator<Item = &KernelIpoib> {
        self.topology.kernel_ipoib.values()
    }
}

impl AsFd for Observer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives the socket, and whether the kernel announces joins and leaves on it.
fn subscribe() -> io::Result<(Socket, bool)> {
    let socket = Socket::open(ROUTE)?;
    // Only CAP_NET_ADMIN over the whole host may exceed `rmem_max`.
    let reserve = |option| socket.set_option(libc::SOL_SOCKET, option, RECEIVE_BUFFER);
    reserve(libc::SO_RCVBUFFORCE).or_else(|_| reserve(libc::SO_RCVBUF))?;

    let join = |group: u32| {
        socket.set_option(libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP, group.cast_signed())
    };
    join(libc::RTNLGRP_LINK)?;
    join(libc::RTNLGRP_IPV4_IFADDR)?;
    join(libc::RTNLGRP_IPV6_IFADDR)?;
    // Only this group announces that IPv6 is back on, if the kernel makes no address then.
    join(libc::RTNLGRP_IPV6_IFINFO)?;
    // Only these announce that forwarding or reverse-path filtering was switched.
    join(libc::RTNLGRP_IPV4_NETCONF)?;
    join(libc::RTNLGRP_IPV6_NETCONF)?;
    // Linux before 6.14 lacks these groups, and refuses to join them.
    let has_group_events = match join(RTNLGRP_IPV4_MCADDR).and(join(RTNLGRP_IPV6_MCADDR)) {
        Ok(()) => true,
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => false,
        Err(error) => return Err(error),
    };
    Ok((socket, has_group_events))
}
