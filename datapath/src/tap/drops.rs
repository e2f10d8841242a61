//! Raises the kernel's drop counters of a TAP, which `/proc/net/dev` and `ip -s link` show.
//!
//! No request sets them. So each call here hands the kernel something that it must discard and
//! count. That happens before a packet socket, a qdisc or the IP stack sees it, and is not logged.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;

use libc::c_int;
use offload::VnetHeader;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use translate::ethernet;

use super::{Offloads, Tap, check};
use crate::macs;
use crate::packets::{PACKET_START, frame_head};

const IP_HEADER_LEN: u16 = 20;
const UDP_HEADER_LEN: u16 = 8;
/// The smallest payload of a fragment.
const FRAGMENT_LEN: u16 = 8;
const UDP_LEN: u16 = UDP_HEADER_LEN + 2 * FRAGMENT_LEN;
const FRAME_LEN: usize = PACKET_START + (IP_HEADER_LEN + UDP_LEN) as usize;

/// Makes drops on one TAP. Dropping it may sleep, as closing a packet socket does.
#[derive(Debug)]
pub struct KernelDrops {
    socket: Option<OwnedFd>,
}

impl KernelDrops {
    /// Call it in the TAP's network namespace. It may wait for the kernel to load `af_packet`.
    pub fn open() -> Self {
        Self { socket: open_socket().ok() }
    }

    /// Raises `rx_dropped`, with a frame that the driver cannot copy (`tun_get_user`).
    pub fn count_rx(&self, tap: &Tap) {
        let Some(unreadable) = unreadable_page() else { return };
        let header = VnetHeader::default().to_bytes();
        let header_len = if tap.offloads == Offloads::Off { 0 } else { header.len() };
        let parts = [
            libc::iovec { iov_base: header.as_ptr().cast_mut().cast(), iov_len: header_len },
            libc::iovec {
                iov_base: ptr::without_provenance_mut(unreadable),
                iov_len: ethernet::Header::LEN,
            },
        ];
        // SAFETY: the call only reads. It answers EFAULT for the second part, as it is meant to.
        unsafe { libc::writev(tap.raw(), parts.as_ptr(), 2) };
    }

    /// Raises `tx_dropped`, with a frame that bypasses the qdisc and yet needs to be cut up
    /// (`dev_direct_xmit`). Returns false if the TAP is down or in another namespace, or if the
    /// process may have no packet socket.
    pub fn count_tx(&self, tap: &Tap) -> bool {
        self.socket.as_ref().zip(tap.index()).is_some_and(|(socket, index)| {
            send(socket, index, &unsendable_frame())
                .is_err_and(|error| error.raw_os_error() == Some(libc::ENOBUFS))
        })
    }
}

/// The address of a page that stays mapped, so that nothing readable ever takes its place.
fn unreadable_page() -> Option<usize> {
    static PAGE: OnceLock<Option<usize>> = OnceLock::new();
    *PAGE.get_or_init(|| {
        // SAFETY: the kernel chooses the address, so no memory that is in use is replaced.
        let page =
            unsafe { mmap_anonymous(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE) };
        page.ok().map(<*mut _>::addr)
    })
}

/// A packet socket that has no protocol receives nothing.
fn open_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    for option in [libc::PACKET_QDISC_BYPASS, libc::PACKET_VNET_HDR] {
        let (on, len): (c_int, _) = (1, c_int::BITS / 8);
        // SAFETY: the pointer and the length describe `on`, which outlives the call.
        check(unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                option,
                (&raw const on).cast(),
                len,
            )
        })?;
    }
    Ok(socket)
}

fn send(socket: &OwnedFd, index: c_int, frame: &[u8]) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: AddressFamily::PACKET.as_raw(),
        sll_protocol: ethernet::IPV4.to_be(),
        sll_ifindex: index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let address_len = size_of_val(&address).try_into().map_err(io::Error::other)?;
    let (fd, to) = (socket.as_raw_fd(), (&raw const address).cast());
    // SAFETY: each pointer and its length describe a value that outlives the call.
    let sent = unsafe { libc::sendto(fd, frame.as_ptr().cast(), frame.len(), 0, to, address_len) };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A UDP datagram that asks to be cut into IP fragments, which no TAP has done since Linux 4.14.
/// If a kernel did pass the fragments on, their source would keep them from the fabric.
fn unsendable_frame() -> [u8; FRAME_LEN] {
    const GSO_UDP_FRAGMENTS: u8 = 3;
    const UDP_START: u16 = 14 + IP_HEADER_LEN;
    const UDP_CHECKSUM_OFFSET: u16 = 6;
    const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
    const UDP: u8 = 17;

    let offloads = VnetHeader {
        flags: VnetHeader::NEEDS_CSUM,
        gso_type: GSO_UDP_FRAGMENTS,
        hdr_len: UDP_START + UDP_HEADER_LEN,
        gso_size: FRAGMENT_LEN,
        csum_start: UDP_START,
        csum_offset: UDP_CHECKSUM_OFFSET,
    };
    let mac = macs::UNKNOWN_SENDER;
    let header = ethernet::Header { destination: mac, source: mac, ether_type: ethernet::IPV4 };
    let mut frame = [0; FRAME_LEN];
    let (head, packet) = frame.split_at_mut(PACKET_START);
    head.copy_from_slice(&frame_head(offloads, header));

    // RFC 791, 3.1, and RFC 768.
    let (ip, udp) = packet.split_at_mut(IP_HEADER_LEN.into());
    (ip[0], ip[9]) = (IPV4_WITHOUT_OPTIONS, UDP);
    ip[2..4].copy_from_slice(&(IP_HEADER_LEN + UDP_LEN).to_be_bytes());
    udp[4..6].copy_from_slice(&UDP_LEN.to_be_bytes());
    frame
}
