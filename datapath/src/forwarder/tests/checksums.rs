//! Packets whose checksums are left to the adapter, and that then take a detour.

use etherparse::{Ipv4Header, Ipv4Slice};
use offload::checksum::Sum;
use offload::{AdapterChecksums, Probe, VnetHeader};
use translate::ethernet;
use wire::{AddressVector, Mac};

use super::rig::*;
use crate::PathOutcome;
use crate::clock::at;
use crate::packets::frame_head;

fn offloading_rig() -> Rig {
    Rig { adapter: AdapterChecksums::proven_by(&Probe::all(), |_| true), ..Rig::new() }
}

/// Sends UDP that may be fragmented, and returns it with its checksum unfinished and finished.
fn send_unfinished(rig: &mut Rig, destination: Mac, payload: &[u8]) -> [Vec<u8>; 2] {
    let mut finished = udp([HOST_IP, PEER_IP], [1, 2], payload);
    let mut ip =
        Ipv4Header { dont_fragment: false, ..Ipv4Header::from_slice(&finished).unwrap().0 };
    ip.header_checksum = ip.calc_header_checksum();
    finished[..20].copy_from_slice(&ip.to_bytes());

    let pseudo_header = [&finished[12..20], &[0, 17], &finished[24..26]].concat();
    let mut unfinished = finished.clone();
    unfinished[26..28].copy_from_slice(&(!Sum::of(&pseudo_header).checksum()).to_be_bytes());
    let offloads = VnetHeader { flags: 1, csum_start: 34, csum_offset: 6, ..Default::default() };
    let header = ethernet::Header { destination, source: HOST_MAC, ether_type: ethernet::IPV4 };
    rig.route([&frame_head(offloads, header), &unfinished[..]].concat(), false);
    rig.run_until_idle();
    [unfinished, finished]
}

#[test]
fn a_frame_that_waits_is_judged_when_it_leaves() {
    for is_still_proven in [true, false] {
        let mut rig = Rig { sa_answers: false, ..offloading_rig() };
        let peer = rig.learn_peer(PEER, PEER_IP);
        let [unfinished, finished] = send_unfinished(&mut rig, peer, &[7; 1000]);
        assert!(rig.to_fabric.is_empty());
        if !is_still_proven {
            rig.adapter = AdapterChecksums::default();
        }
        rig.forwarder.handle_path(at(rig.time), PEER, PathOutcome::Found(AddressVector::default()));
        rig.run_until_idle();
        assert_eq!(rig.to_fabric, [(PEER, if is_still_proven { unfinished } else { finished })]);
    }
}

#[test]
fn a_packet_is_summed_before_it_is_fragmented() {
    let mut rig = offloading_rig();
    let peer = rig.learn_peer(PEER, PEER_IP);
    let [_, finished] = send_unfinished(&mut rig, peer, &[7; 5000]);
    let fragments = rig.to_fabric.iter().map(|(_, own)| Ipv4Slice::from_slice(own).unwrap());
    let payloads: Vec<_> = fragments.map(|own| own.payload().payload).collect();
    assert_eq!((payloads.len(), &payloads.concat()[..]), (3, &finished[20..]));
}
