//! A netlink socket. All of this crate's `unsafe` code is here.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::c_int;
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Type};

use crate::message::short;

/// The kernel fills no more than this with each part of a dump, unless one message needs more.
const USUAL_DATAGRAM: usize = 32 * 1024;

#[expect(clippy::cast_possible_truncation, reason = "it is used on types of a few bytes")]
const fn len_of<T>() -> libc::socklen_t {
    size_of::<T>() as libc::socklen_t
}

#[derive(Debug)]
pub(crate) struct Socket {
    socket: socket2::Socket,
    buffer: Vec<u8>,
}

impl Socket {
    /// Opens a non-blocking socket in the calling thread's network namespace.
    pub fn open(protocol: c_int) -> io::Result<Self> {
        let socket = socket2::Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::RAW.nonblocking(),
            Some(Protocol::from(protocol)),
        )?;
        // Without a port of its own, a socket hears no notifications.
        socket.bind(&any_port())?;
        Ok(Self { socket, buffer: Vec::with_capacity(USUAL_DATAGRAM) })
    }

    pub fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let len = len_of::<c_int>();
        // SAFETY: the pointer and the length describe `value`, which outlives the call.
        let status = unsafe {
            libc::setsockopt(self.socket.as_raw_fd(), level, name, (&raw const value).cast(), len)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Sends to the kernel, which is the default destination.
    pub fn send(&self, datagram: &[u8]) -> io::Result<()> {
        self.socket.send(datagram).map(drop)
    }

    /// The next datagram from the kernel, whole. Those from other processes are discarded.
    pub fn receive(&mut self) -> io::Result<&[u8]> {
        loop {
            self.buffer.clear();
            let needed = self.socket.recv_with_flags(&mut [], libc::MSG_PEEK | libc::MSG_TRUNC)?;
            self.buffer.reserve(needed);
            let (len, sender) = self.socket.recv_from(self.buffer.spare_capacity_mut())?;
            if is_kernel(sender) {
                // SAFETY: `recv_from` wrote `len` bytes at the start of the empty buffer.
                unsafe { self.buffer.set_len(len) };
                return Ok(&self.buffer);
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn any_port() -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_nl` is a socket address type, and all zeros is a value of it. With its
    // family set, the storage holds a netlink address of the length given.
    unsafe {
        storage.view_as::<libc::sockaddr_nl>().nl_family = short(libc::AF_NETLINK);
        SockAddr::new(storage, len_of::<libc::sockaddr_nl>())
    }
}

fn is_kernel(sender: SockAddr) -> bool {
    let mut storage = sender.as_storage();
    // SAFETY: the sender of a netlink datagram is a `sockaddr_nl`.
    unsafe { storage.view_as::<libc::sockaddr_nl>() }.nl_pid == 0
}
