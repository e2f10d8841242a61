//! Garbage, floods and oversize packets.

use std::net::Ipv4Addr;

use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, EtherType, PacketBuilder};
use fabric_soft::{Counter, Datagram, Subnet};
use wire::{Gid, Guid, Lid, LinkAddr, PKey, Qpn};

use crate::support::*;

/// Puts datagrams from strangers on a host's cable, no faster than it takes them.
pub fn inject(host: &Host, payloads: impl IntoIterator<Item = (LinkAddr, Vec<u8>)>) {
    const BATCH: usize = 256;
    let qp = || host.adapter.qps()[0];
    let (qpn, qkey, buffers) = (qp().qpn, qp().qkey, qp().used.receive as usize);
    for (number, (sender, payload)) in payloads.into_iter().enumerate() {
        if number % BATCH == 0 {
            wait_for("receive buffers", || qp().empty_buffers > 2 * BATCH);
        }
        let datagram = Datagram {
            source_lid: Lid(1000 + u16::try_from(number % 40_000).unwrap()),
            source_gid: sender.gid,
            source_qpn: sender.qpn,
            qpn,
            pkey: PKey::DEFAULT,
            qkey,
            payload: &payload,
            ..Datagram::default()
        };
        host.adapter.inject(&datagram).unwrap();
    }
    wait_for("the last to be taken", || qp().empty_buffers >= buffers);
    assert_eq!(host.adapter.counter(Counter::RxNoBuffer), 0);
}

pub fn stranger(number: u32) -> LinkAddr {
    let guid = Guid(0x0277_0000_0000_0000 + u64::from(number));
    LinkAddr { qpn: Qpn(0x48 + number), gid: Gid::new(Gid::DEFAULT_PREFIX, guid) }
}

fn with_header(protocol: EtherType, packet: &[u8]) -> Vec<u8> {
    [&protocol.0.to_be_bytes(), &[0, 0], packet].concat()
}

/// A stranger asks for an address that nobody has, so that only the daemon takes note of it.
fn arp_request(number: u32) -> (LinkAddr, Vec<u8>) {
    let sender = stranger(number);
    let request = ArpPacket::new(
        ArpHardwareId::INFINIBAND,
        EtherType::IPV4,
        ArpOperation::REQUEST,
        &sender.to_bytes(),
        &Ipv4Addr::from_bits(0x0a80_0000 + number).octets(),
        &[0; LinkAddr::LEN],
        &[10, 77, 9, 9],
    );
    (sender, with_header(EtherType::ARP, &request.unwrap().to_bytes()))
}

/// A neighbour solicitation whose source link-layer option claims so many units of 8 bytes.
fn solicitation(option_units: u8) -> Vec<u8> {
    let address = |last| std::net::Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, last).octets();
    let body = [&address(9)[..], &[1, option_units, 0, 0], &stranger(0).to_bytes()].concat();
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv6(address(8), address(9), 255).icmpv6_raw(135, 0, [0; 4]);
    builder.write(&mut packet, &body).unwrap();
    with_header(EtherType::IPV6, &packet)
}

fn udp(ports: [u16; 2], body: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv4([10, 77, 9, 8], [10, 77, 9, 9], 1).udp(ports[0], ports[1]);
    builder.write(&mut packet, body).unwrap();
    with_header(EtherType::IPV4, &packet)
}

#[test]
fn each_bad_packet_is_counted_and_dropped() {
    let [a, b] = hosts(&Subnet::default());
    let pulse = Pulse::start(&a, &b);
    let cuts = |whole: Vec<u8>| (0..whole.len()).map(|len| whole[..len].to_vec()).collect();
    let cases: [(&str, &str, Vec<Vec<u8>>); 7] = [
        ("cut-off ARP", "rx_malformed", cuts(arp_request(0).1)),
        ("cut-off IPv4", "rx_malformed", cuts(udp([9, 9], b"payload"))),
        ("cut-off NDP", "rx_malformed", cuts(solicitation(3))),
        ("bad NDP options", "rx_malformed", vec![solicitation(0), solicitation(200)]),
        ("cut-off DHCP", "rx_malformed", vec![udp([67, 68], &[2, 32, 0, 0])]),
        ("LLDP", "rx_unsupported", vec![with_header(EtherType(0x88cc), &[0; 60])]),
        ("oversize", "rx_over_mtu", vec![udp([9, 9], &[0; 3000])]),
    ];
    for (name, counter, payloads) in cases {
        let expected = a.count(counter) + payloads.len() as u64;
        inject(&a, payloads.into_iter().map(|payload| (stranger(0), payload)));
        assert_eq!(a.count(counter), expected, "{name}");
    }
    pulse.assert_none_lost();
}

#[test]
fn garbled_packets_disturb_no_traffic_and_flood_no_log() {
    let [a, b] = hosts(&Subnet::default());
    let pulse = Pulse::start(&a, &b);
    let (mut random, lines) = (fastrand::Rng::with_seed(4391), a.log().lines().count());
    let dhcp = [&[2, 32, 0][..], &[0; 233], &[99, 130, 83, 99, 53, 1, 2, 255]].concat();
    let samples = [arp_request(0).1, solicitation(3), udp([67, 68], &dhcp), udp([68, 67], &dhcp)];
    let garble = |number: u32| {
        let mut payload = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..6) {
            let place = random.usize(..payload.len());
            payload[place] = random.u8(..);
        }
        (stranger(number % 7), payload)
    };
    inject(&a, (0..20_000).map(garble));
    assert!(a.count("rx_malformed") > 0);
    assert_eq!(a.log().lines().count(), lines);
    pulse.assert_none_lost();
}

#[test]
fn mads_that_answer_no_request_of_ours_change_nothing() {
    let [a, b] = hosts(&Subnet::default());
    let pulse = Pulse::start(&a, &b);
    a.await_agreement();
    let (status, sm) = (a.status(), a.adapter.info().sm_lid);
    let counted = || a.daemon().stats().unwrap().ports[0].sa.values().sum::<u64>();
    let before = counted();
    let mut record = a.subnet.group(broadcast(PKey::DEFAULT)).unwrap();
    record.qkey.0 += 1;
    for number in 0..100 {
        let header = wire::sa::Header {
            method: wire::sa::Method::SET.response(),
            status: wire::sa::Status::OK,
            tid: number,
            attribute: wire::sa::Attribute::MC_MEMBER_RECORD,
            mask: 0,
        };
        a.adapter.inject_mad(sm, &header.with_record(&record.to_bytes()));
        a.adapter.inject_mad(Lid(99), &header.with_record(&record.to_bytes()));
        a.adapter.inject_mad(sm, &noise(number, 3 * usize::try_from(number).unwrap()));
    }
    wait_for("each to be counted", || counted() >= before + 300);
    assert_eq!(a.status(), status);
    a.await_agreement();
    pulse.assert_none_lost();
}

#[test]
fn a_hundred_thousand_arp_senders_cost_little_memory_and_no_sa_request() {
    alone(|| {
        let (before, subnet) = (memory_kib("VmRSS"), Subnet::default());
        let no_audit = |host: &mut Host| host.config.audit_interval = Some(Default::default());
        let [a, busy, idle] = hosts_with(&subnet, no_audit);
        await_traffic(&a, &idle);
        let pulse = Pulse::start(&a, &busy);
        a.await_agreement();
        let queries = a.sa_count("path_requests");

        inject(&a, (0..100_000).map(arp_request));
        let growth = memory_kib("VmHWM") - before;
        // Each of the two real peers may have announced itself meanwhile, thrice for each address.
        assert!(a.sa_count("path_requests") - queries <= 6, "overhearing cost SA requests");
        println!("three daemons and the flood took {growth} KiB");
        assert!(growth < 64 * 1024);
        assert!(a.count("peers_evicted") > 0);
        pulse.assert_none_lost();
        await_traffic(&a, &idle);
    });
}

#[test]
fn a_mac_that_the_host_remembers_and_we_evicted_heals() {
    let [a, b] = hosts(&Subnet::default());
    await_traffic(&a, &b);
    let address = (b.status().gid, b.status().qpn);
    let peers = || a.daemon().neighbours().unwrap().neighbours.into_iter();
    let find = || peers().find(|peer| (peer.gid, peer.qpn) == address);
    let mac = find().unwrap().mac;
    // Nothing that the peer says of its own accord may do the healing.
    b.adapter.drop_data(fabric_soft::Direction::Tx, fabric_soft::ALL);
    inject(&a, (0..70_000).map(arp_request));
    assert_eq!(find(), None);
    // Three rounds, for each of three addresses.
    wait_for("the peer's last announcement", || b.count("announcements") >= 9);
    b.adapter.drop_data(fabric_soft::Direction::Tx, 0);

    for address in [b.ipv4, b.ipv6] {
        a.ip(&format!("neighbour replace {address} lladdr {mac} dev ipoib0 nud permanent"));
    }
    await_traffic(&a, &b);
}

#[test]
fn a_packet_over_the_links_mtu_gets_too_big_and_never_reaches_the_adapter() {
    let [a, b] = hosts(&Subnet::default());
    await_traffic(&a, &b);
    a.ip("link set ipoib0 mtu 9000");
    wait_for("the MTU to be clamped", || a.tap()["mtu"] == 2044);

    // A route's MTU overrides the interface's, and the daemon cannot clamp that.
    for (address, answer) in [(b.ipv4, "(mtu = 2044)"), (b.ipv6, "too big: mtu=2044")] {
        a.ip(&format!("route add {address} dev ipoib0 mtu 4000"));
        let (_, output) = a.run(&format!("ping -n -c 1 -w 20 -M do -s 3000 {address}"));
        assert!(output.contains(answer), "{output}");
        a.ping(&format!("-s 3000 {address}"));
    }
    assert_eq!(a.count("tx_over_mtu"), 2);
    assert_eq!(b.count("rx_over_mtu") + a.adapter.counter(Counter::TxOverMtu), 0);
}
