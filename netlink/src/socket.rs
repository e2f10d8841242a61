//! A netlink socket. All of this crate's `unsafe` code is here.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::c_int;
use rustix::buffer::spare_capacity;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The kernel fills no more than this with each part of a dump, unless one message needs more.
const USUAL_DATAGRAM: usize = 32 * 1024;
/// `NETLINK_ROUTE` is the family's default protocol.
pub(crate) const ROUTE: Option<Protocol> = None;

#[derive(Debug)]
pub(crate) struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
}

impl Socket {
    /// Opens a non-blocking socket in the calling thread's network namespace.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        // Without a port of its own, a socket hears no notifications. The kernel chooses one.
        net::bind(&fd, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self { fd, buffer: Vec::with_capacity(USUAL_DATAGRAM) })
    }

    pub fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let len = c_int::BITS / 8;
        // SAFETY: the pointer and the length describe `value`, which outlives the call.
        let status = unsafe {
            libc::setsockopt(self.fd.as_raw_fd(), level, name, (&raw const value).cast(), len)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Sends to the kernel, which is the default destination.
    pub fn send(&self, datagram: &[u8]) -> io::Result<()> {
        net::send(&self.fd, datagram, SendFlags::empty())?;
        Ok(())
    }

    /// The next datagram from the kernel, whole. Those from other processes are discarded.
    pub fn receive(&mut self) -> io::Result<&[u8]> {
        loop {
            self.buffer.clear();
            let (_, needed) = net::recv(&self.fd, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC)?;
            self.buffer.reserve(needed);
            let room = spare_capacity(&mut self.buffer);
            let (.., sender) = net::recvfrom(&self.fd, room, RecvFlags::empty())?;
            let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
            if sender.is_some_and(|sender| sender.pid() == 0) {
                return Ok(&self.buffer);
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
