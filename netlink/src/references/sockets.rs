//! The namespace's TCP and UDP sockets (sock_diag(7), `linux/inet_diag.h`).

use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink::SOCK_DIAG;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::channel::Channel;
use crate::error::empty_on;
use crate::message::{IPV4, IPV6, Message, Request};
use crate::{Error, Result};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_SOCKOPT: u16 = 22;
/// `mc_all` is the seventh bit field of `struct inet_diag_sockopt`.
const MULTICAST_ALL: u8 = if cfg!(target_endian = "little") { 1 << 6 } else { 1 << 1 };
const TCP: u8 = 6;
const UDP: u8 = 17;
const ESTABLISHED: u8 = 1;
/// A UDP socket that has no peer is in this state.
const CLOSED: u8 = 7;
const LISTENING: u8 = 10;

/// `struct inet_diag_sockid`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Identity {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    family: u8,
    protocol: u8,
    extensions_and_padding: u16,
    states: u32,
    identity: Identity,
}

/// `struct inet_diag_msg`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    _timer: [u8; 2],
    identity: Identity,
    _queues_and_owner: [u32; 5],
}

/// A socket that listens, or has a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpSocket {
    /// TCP, or else UDP.
    pub is_tcp: bool,
    /// Its own address and port.
    pub local: SocketAddr,
    /// Its peer's, if it is connected.
    pub peer: Option<SocketAddr>,
    /// The interface that it is bound to. A link-local IPv6 address binds a socket too.
    pub interface: Option<u32>,
    /// Whether it takes IPv4 with `IP_MULTICAST_ALL` off, which is the default of an IPv6 socket.
    /// Linux before 5.10 does not tell.
    pub takes_only_own_groups: bool,
}

impl IpSocket {
    /// Those of the calling thread's namespace.
    pub fn list() -> Result<Vec<Self>> {
        let failed = || Error::during("list the sockets");
        let mut channel =
            Channel::open(Some(SOCK_DIAG)).map_err(Error::during("open sock_diag"))?;
        let mut all = Vec::new();
        for (protocol, waiting) in [(TCP, LISTENING), (UDP, CLOSED)] {
            for family in [IPV4, IPV6] {
                let (states, identity) = (1 << ESTABLISHED | 1 << waiting, Identity::new_zeroed());
                let query = Query { family, protocol, extensions_and_padding: 0, states, identity };
                let request = Request::new(SOCK_DIAG_BY_FAMILY, query);
                let found = channel.dump(request, |message| Self::parse(message, protocol));
                // The kernel may lack the module for this protocol.
                all.extend(empty_on(&[libc::ENOENT], found).map_err(failed())?);
            }
        }
        Ok(all)
    }

    fn parse(message: Message<'_>, protocol: u8) -> Option<Self> {
        let (Answer { family, state, identity, .. }, attributes) = message.split()?;
        let [local, peer] = [0, 1].map(|end| {
            let whole @ [a, b, c, d, ..] = identity.addresses[end];
            let ip = if family == IPV4 { IpAddr::from([a, b, c, d]) } else { whole.into() };
            SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(identity.ports[end]))
        });
        let options = attributes.bytes(INET_DIAG_SOCKOPT).and_then(<[u8]>::first);
        Some(Self {
            is_tcp: protocol == TCP,
            local,
            peer: (state == ESTABLISHED).then_some(peer),
            interface: Some(identity.interface).filter(|&index| index != 0),
            takes_only_own_groups: options.is_some_and(|bits| bits & MULTICAST_ALL == 0)
                && attributes.get(INET_DIAG_SKV6ONLY) != Some(1_u8),
        })
    }
}
