//! The cases. Each one's name says what it shows.

#![allow(missing_docs)]

pub mod multicast;
pub mod own_port;
pub mod ports;
pub mod queues;
pub mod sa;
pub mod srq;
pub mod states;
pub mod unicast;

use std::net::Ipv4Addr;

use wire::{Mgid, PKey, ipoib};

use crate::{Endpoint, Rig, Side};

fn pair(rig: &dyn Rig) -> (Endpoint, Endpoint) {
    (Endpoint::ready(rig, Side::A), Endpoint::ready(rig, Side::B))
}

/// Shows that the next datagram that `to` gets is a new one from `from`.
#[track_caller]
fn assert_reaches(from: &mut Endpoint, to: &mut Endpoint) {
    to.listen(1);
    from.send(to.address(), b"reached");
    assert_eq!(to.payload(), b"reached");
}

/// The group of 239.9.0.`number`. Cases use different ones, as the SA outlives them.
fn group(number: u8) -> Mgid {
    ipoib::Partition::new(PKey::DEFAULT).group(Ipv4Addr::new(239, 9, 0, number).into())
}
