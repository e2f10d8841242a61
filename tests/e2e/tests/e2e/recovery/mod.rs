//! What happens to a fabric, one fault at a time, under traffic.

mod adapter;
mod manager;
mod partitions;
mod restart;

use std::net::IpAddr;

use fabric_soft::{SrqStatus, Subnet};
use serde_json::Value;
use wire::Qpn;

use crate::support::*;

/// Two hosts with all that must outlast a fault: TCP connections, a group, their identities,
/// and a guest of the first that speaks only when it is spoken to.
struct Scene {
    a: Host,
    b: Host,
    identities: [Identity; 2],
    qpns: [Option<Qpn>; 2],
    carrier_changes: [u64; 2],
    connections: [Connection; 2],
    listeners: [Listener; 2],
    guest: Option<(Namespace, Qpn)>,
}

#[derive(Debug, PartialEq)]
struct Identity {
    index: Value,
    mac: Value,
    addresses: Vec<IpAddr>,
}

impl Identity {
    fn of(host: &Host) -> Self {
        let mut tap = host.tap();
        let addresses = host.addresses("ipoib0");
        Self { index: tap["ifindex"].take(), mac: tap["address"].take(), addresses }
    }
}

fn carrier_changes(host: &Host) -> u64 {
    host.tap()["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
}

impl Scene {
    const GROUP: &str = "239.1.1.1";

    const GUEST_ADDRESSES: [&str; 2] = ["10.77.0.20", "fd77::20"];

    fn new() -> Self {
        Self::of(hosts(&Subnet::default()))
    }

    fn of(hosts: [Host; 2]) -> Self {
        let mut scene = Self::without_guest(hosts);
        let guest = Namespace::new();
        scene.a.ip(&format!("link add link ipoib0 name eth0 netns {} type macvlan", guest.path()));
        guest.ip("link set eth0 up");
        guest.ip(&format!("address add {}/16 dev eth0", Self::GUEST_ADDRESSES[0]));
        guest.ip(&format!("address add {}/64 dev eth0", Self::GUEST_ADDRESSES[1]));
        scene.await_traffic_to(&guest);
        scene.guest = Some((guest, scene.srq().qps[0].qpn));
        scene
    }

    fn without_guest([a, b]: [Host; 2]) -> Self {
        let both = [&a, &b];
        let scene = Self {
            identities: both.map(Identity::of),
            qpns: both.map(|host| host.status().qpn),
            carrier_changes: both.map(carrier_changes),
            connections: [b.ipv4, b.ipv6].map(|address| Connection::open(&a, &b, address)),
            listeners: both.map(|host| Listener::join(host, ip(Self::GROUP))),
            guest: None,
            a,
            b,
        };
        scene.assert_whole();
        scene
    }

    fn hosts(&self) -> [&Host; 2] {
        [&self.a, &self.b]
    }

    fn subnet(&self) -> &Subnet {
        &self.a.subnet
    }

    /// The receive queue of the first host's guests.
    fn srq(&self) -> SrqStatus {
        self.a.adapter.srq(self.a.status().qpn.unwrap()).expect("an SRQ")
    }

    #[track_caller]
    fn await_traffic_to(&self, guest: &Namespace) {
        for (from, to) in [self.b.ipv4, self.b.ipv6].into_iter().zip(Self::GUEST_ADDRESSES) {
            await_reachable((&self.b, from), (guest, ip(to)));
        }
    }

    /// Keeps the second kernel from mending a stale neighbour by itself.
    fn forbid_asking_again(&self) {
        for family in ["ipv4", "ipv6"] {
            self.b.sysctl(&format!("{family}/neigh/ipoib0/delay_first_probe_time"), "3600");
        }
    }

    /// All traffic flows again, and nothing about the hosts has changed but perhaps a QPN.
    #[track_caller]
    fn assert_recovered(&self) {
        self.hosts().into_iter().for_each(Host::await_up);
        await_traffic(&self.a, &self.b);
        self.connections.iter().for_each(|connection| connection.exchange(100_000));
        self.listeners[0].await_from(&self.b);
        self.listeners[1].await_from(&self.a);
        assert_eq!(self.hosts().map(Identity::of), self.identities);
        self.guest.iter().for_each(|(guest, _)| self.await_traffic_to(guest));
        for (host, guests) in [(&self.a, self.guest.iter().count()), (&self.b, 0)] {
            host.await_agreement();
            wait_for("one QP, and one for each guest", || host.adapter.live_qps() == 1 + guests);
        }
    }

    /// The same, with the QPNs too.
    #[track_caller]
    fn assert_whole(&self) {
        self.assert_recovered();
        assert_eq!(self.hosts().map(|host| host.status().qpn), self.qpns);
        self.guest.iter().for_each(|&(_, qpn)| assert_eq!(self.srq().qps[0].qpn, qpn));
    }

    /// The hosts never notice `fault`: they lose no unicast, and keep their carrier.
    #[track_caller]
    fn assert_seamless(&self, fault: impl FnOnce(&Pulse)) {
        let pulse = Pulse::start(&self.a, &self.b);
        fault(&pulse);
        self.assert_whole();
        pulse.assert_none_lost();
        assert_eq!(self.hosts().map(carrier_changes), self.carrier_changes);
    }

    /// `fault` strikes under traffic, some of which may be lost.
    #[track_caller]
    fn assert_survives(&self, fault: impl FnOnce()) {
        let _pulse = Pulse::start(&self.a, &self.b);
        fault();
        self.assert_whole();
    }
}
