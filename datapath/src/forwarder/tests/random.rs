//! Whatever happens in whichever order, the forwarder's tables empty and its timers end.

use std::collections::HashSet;
use std::net::IpAddr;

use translate::ethernet;
use wire::{AddressVector, Mac, Mgid};

use super::rig::*;
use crate::clock::at;
use crate::{Host, PathOutcome, Report};

fn step(rig: &mut Rig, random: &mut fastrand::Rng, peer_macs: &mut Vec<Mac>) {
    let (now, ip, other) = (at(rig.time), [10, 0, 0, random.u8(..8)], [10, 0, 0, random.u8(..8)]);
    let peer = address(random.u64(2..5), random.u32(2..5));
    let station = *random.choice(&[HOST_MAC, GUEST_MAC, guest(1)]).unwrap();
    let to = *random.choice(&*peer_macs).unwrap();
    rig.run_until_idle();
    match random.u8(..15) {
        0 => rig.advance(1 << random.u8(..17)),
        1 if random.u8(..8) == 0 => {
            rig.forwarder.lose_queue_pair();
            rig.guest_qps.clear();
        }
        1 => rig.forwarder.start_link(now, link()),
        2 => {
            let (is_standby, addresses) = (random.u8(..4) == 0, vec![IpAddr::from(ip)]);
            rig.forwarder
                .set_host(now, Host { mac: HOST_MAC, addresses, is_standby, ..Host::default() });
        }
        3 => {
            let delivery = rig.peer_sends(peer, true, ethernet::ARP, &arp_request(peer, ip, other));
            peer_macs.extend(delivery.map(|(header, _)| header.source));
        }
        4 => drop(rig.peer_sends(peer, false, ethernet::ARP, &arp_reply(peer, ip, OWN, other))),
        5 => rig.host_sends([station, to], ethernet::ARP, &arp_request(station, ip, other)),
        6 => rig.host_sends([station, to], ethernet::IPV4, &udp([ip, other], [1, 2], b"")),
        7 => {
            let group = [239, 0, 0, ip[3]];
            rig.host_sends(
                [station, Mac::of_group(group.into())],
                ethernet::IPV4,
                &udp([ip, group], [1, 2], b""),
            );
        }
        8 => {
            let found = PathOutcome::Found(AddressVector::default());
            let outcome = random.choice([found, PathOutcome::Refused, PathOutcome::Unanswered]);
            rig.forwarder.handle_path(now, peer, outcome.unwrap());
        }
        9 => rig.restore_guests(vec![(ip.into(), GUEST_MAC)]),
        10 => rig.probe(ip, Box::new(drop)),
        11 => rig.answering = vec![(ip.into(), station)],
        12 => rig.most_qps = random.usize(..3),
        13 => drop(rig.receiver(address(1, random.u32(0x100..0x110)), ip)),
        _ => rig.forwarder.refresh_paths(),
    }
}

#[test]
fn after_random_events_every_group_is_given_up_once_and_every_timer_ends() {
    for seed in 0..20 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        rig.sa_answers = false;
        let mut peer_macs = vec![Mac::BROADCAST, HOST_MAC, GUEST_MAC, Mac([0xb6, 1, 2, 3, 4, 5])];
        (0..2000).for_each(|_| step(&mut rig, &mut random, &mut peer_macs));
        rig.forwarder.start_link(at(rig.time), link());
        // The control plane answers every path query in the end.
        for peer in (2..5).flat_map(|port| (2..5).map(move |qpn| address(port, qpn))) {
            rig.forwarder.handle_path(at(rig.time), peer, PathOutcome::Unanswered);
        }
        rig.answering.clear();
        rig.advance(600_000);

        let mut needed = HashSet::<Mgid>::new();
        for report in &rig.reports {
            match *report {
                Report::NeedGroup(mgid) => assert!(needed.insert(mgid), "seed {seed}"),
                Report::GroupIdle(mgid) => assert!(needed.remove(&mgid), "seed {seed}"),
                _ => {}
            }
        }
        assert_eq!((needed.len(), rig.forwarder.next_deadline()), (0, None), "seed {seed}");
        assert_eq!(rig.guest_qps.len(), 0, "seed {seed}");
        let tables = rig.forwarder.stats().tables;
        assert!(
            tables.iter().all(|&(name, len)| name == "peers" || len == 0),
            "seed {seed}: {tables:?}"
        );
    }
}
