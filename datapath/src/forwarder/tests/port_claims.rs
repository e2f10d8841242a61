//! An IPv6 address that is made from the port's GUID may have become the kernel's.

use std::net::Ipv6Addr;

use translate::{ethernet, ndp};
use wire::Mac;

use super::rig::*;
use crate::Report;

/// RFC 4391, 8, for the GUID 1.
const OF_THE_PORT: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x200, 0, 0, 1);

type Claim = fn(&mut Rig, Ipv6Addr);

fn advertise(rig: &mut Rig, address: Ipv6Addr) {
    let mut packet = Vec::new();
    ndp::advertisement(address, HOST_MAC, false, &mut packet);
    rig.host_sends([HOST_MAC, Mac([0x33, 0x33, 0, 0, 0, 1])], ethernet::IPV6, &packet);
}

fn probe(rig: &mut Rig, address: Ipv6Addr) {
    let mut packet = Vec::new();
    let group = ndp::solicitation(Ipv6Addr::UNSPECIFIED, address, HOST_MAC, &mut packet);
    rig.host_sends([HOST_MAC, Mac::of_group(group.into())], ethernet::IPV6, &packet);
    rig.advance(1000);
}

/// Answers as the control plane does, and returns how often it was asked.
fn answer(rig: &mut Rig, is_ours: bool) -> usize {
    let mut questions = 0;
    while rig.reports.drain(..).any(|report| matches!(report, Report::PortClaimsHeld)) {
        questions += 1;
        rig.forwarder.resolve_port_claims(is_ours);
        rig.run_until_idle();
    }
    questions
}

#[test]
fn a_claim_leaves_only_if_the_kernel_is_not_on_the_port() {
    for claim in [advertise as Claim, probe] {
        let mut rig = Rig::new();
        for (is_ours, sent) in [(true, 1), (false, 0), (true, 1)] {
            claim(&mut rig, OF_THE_PORT);
            assert_eq!(rig.to_fabric, []);
            assert!(answer(&mut rig, is_ours) > 0);
            assert_eq!(rig.to_fabric.drain(..).count(), sent);
        }
    }
}

#[test]
fn a_claim_to_another_address_needs_no_answer() {
    let address = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
    for claim in [advertise as Claim, probe] {
        let mut rig = Rig::new();
        claim(&mut rig, address);
        assert_eq!(rig.to_fabric.len(), 1);
        assert_eq!(answer(&mut rig, true), 0);
    }
}

#[test]
fn a_flood_of_claims_is_bounded_and_asks_once() {
    let mut rig = Rig::new();
    (0..300).for_each(|_| advertise(&mut rig, OF_THE_PORT));
    assert_eq!((rig.count("tx_backlog_full"), answer(&mut rig, false)), (44, 1));
}
