//! A netlink socket, and sending on a packet socket. All of this crate's `unsafe` code is here.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::c_int;
use rustix::buffer::spare_capacity;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use wire::LinkAddr;

use crate::message::short;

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

/// `struct sockaddr_ll`, with room for an address of IPoIB's length.
#[repr(C)]
struct LinkDestination {
    family: u16,
    protocol: [u8; 2],
    index: u32,
    hardware_and_packet_type: [u8; 3],
    len: u8,
    address: [u8; LinkAddr::LEN],
}

/// Sends on a packet socket: through an interface, with an EtherType, to a link-layer address.
pub(crate) fn send_on_link(
    socket: &OwnedFd,
    (index, protocol, address): (u32, u16, &[u8; LinkAddr::LEN]),
    packet: &[u8],
) -> io::Result<()> {
    const SIZE: u32 = 32;
    const _: () = assert!(size_of::<LinkDestination>() == SIZE as usize);
    let to = LinkDestination {
        family: short(libc::AF_PACKET),
        protocol: protocol.to_be_bytes(),
        index,
        hardware_and_packet_type: [0; 3],
        len: 20,
        address: *address,
    };
    let (bytes, to) = (packet.as_ptr().cast(), (&raw const to).cast());
    // SAFETY: each pointer comes with the length of what it points to, and both outlive the call.
    let sent = unsafe { libc::sendto(socket.as_raw_fd(), bytes, packet.len(), 0, to, SIZE) };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
