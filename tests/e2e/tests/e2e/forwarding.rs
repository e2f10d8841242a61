//! Unicast and broadcast between hosts, with nothing going wrong.

use fabric_soft::{AdapterConfig, Counter, Membership, Partition, Subnet};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use wire::{Mtu, PKey, QKey};

use crate::support::*;

/// The smallest, the largest whole and a fragmented ping, each way and in both families.
fn ping_every_size(a: &Host, b: &Host, mtu: usize) {
    for (from, to) in [(a, b), (b, a)] {
        assert_eq!(from.tap()["mtu"], mtu);
        for (address, headers) in [(to.ipv4, 28), (to.ipv6, 48)] {
            from.ping(&format!("-s 0 {address}"));
            from.ping(&format!("-M do -s {} {address}", mtu - headers));
            from.ping(&format!("-s 30000 {address}"));
        }
    }
}

#[test]
fn ping_crosses_at_every_size() {
    let [a, b] = hosts(&Subnet::default());
    ping_every_size(&a, &b, 2044);
    // RFC 4391, 8: the port's GUID, with the universal bit set.
    assert_eq!(b.adapter.guid().0, 0x0250_f7ff_fe00_0011);
    a.ping("fe80::250:f7ff:fe00:11%ipoib0");
}

#[test]
fn the_broadcast_group_defines_the_link() {
    let link = Partition {
        mtu: Mtu::B4096,
        qkey: QKey(0x8001_0203),
        sl: 5,
        tclass: 9,
        ..Partition::ipoib(PKey::DEFAULT)
    };
    let subnet = subnet_with(vec![link.clone()]);
    let [a, b] = hosts(&subnet);
    ping_every_size(&a, &b, 4092);
    Connection::open(&a, &b, b.ipv6).exchange(1 << 20);
    assert_eq!((a.status().qkey, a.status().sl), (Some(link.qkey), Some(5)));
    for group in subnet.groups() {
        let attributes = (group.qkey, group.mtu.value, group.sl, group.tclass);
        assert_eq!(attributes, (link.qkey, link.mtu, 5, 9), "{}", group.mgid);
    }
}

/// Returns, for each host, how many super-packets it cut up and how many it made.
fn exchange_tcp(offload: [bool; 2]) -> [(u64, u64); 2] {
    let hosts: [Host; 2] = hosts_with(&Subnet::default(), |host| {
        host.settings().offload = offload[usize::from(host.ipv4 == ip("10.77.0.2"))];
    });
    let [a, b] = &hosts;
    for address in [b.ipv4, b.ipv6] {
        Connection::open(a, b, address).exchange((4 << 20) + 1);
    }
    hosts.map(|host| (host.count("tx_super_packets"), host.count("rx_super_packets")))
}

#[test]
fn tcp_is_exact_with_offloads() {
    for (cut, made) in exchange_tcp([true, true]) {
        assert!(cut > 0 && made > 0, "{cut} cut, {made} made");
    }
}

#[test]
fn tcp_is_exact_without_offloads() {
    assert_eq!(exchange_tcp([false, false]), [(0, 0); 2]);
}

/// The plain side's kernel checks every sum that the other side's daemon computes.
#[test]
fn tcp_is_exact_with_offloads_on_one_side() {
    let [(cut, _), plain] = exchange_tcp([true, false]);
    assert!(cut > 0);
    assert_eq!(plain, (0, 0));
}

#[test]
fn a_udp_super_packet_arrives_as_its_datagrams() {
    const SEGMENT: usize = 1400;
    let [a, b] = hosts(&Subnet::default());
    for (from, to) in [(a.ipv4, b.ipv4), (a.ipv6, b.ipv6)] {
        let (sender, receiver, bytes) = (a.udp(from), b.udp(to), noise(1, 20 * SEGMENT + 77));
        setsockopt(&sender, UdpGsoSegment, &i32::try_from(SEGMENT).unwrap()).unwrap();
        sender.send_to(&bytes, receiver.local_addr().unwrap()).unwrap();
        let mut buffer = [0; 2 * SEGMENT];
        for segment in bytes.chunks(SEGMENT) {
            wait_for("a segment", || receiver.peek(&mut buffer).is_ok());
            let len = receiver.recv(&mut buffer).unwrap();
            assert!(buffer[..len] == *segment, "{len} other bytes");
        }
    }
}

#[test]
fn broadcast_reaches_every_other_host() {
    let [a, b, c] = hosts(&Subnet::default());
    for address in ["255.255.255.255", "10.77.255.255"] {
        for host in [&b, &c] {
            Listener::bind(host, ip(address)).await_from(&a);
        }
    }
    wait_for("the sender to drop its own copy", || a.count("rx_own_multicast") > 0);
}

#[test]
fn adapters_that_need_a_grh_get_one() {
    let (subnet, adapter) = (Subnet::default(), AdapterConfig::default());
    let [a] = hosts(&subnet);
    let mut b = Host::with_adapter(&subnet, 2, AdapterConfig { grh_required: true, ..adapter });
    b.start();
    b.await_up();
    ping_every_size(&a, &b, 2044);
}

#[test]
fn partitions_do_not_hear_each_other() {
    let subnet = subnet_with(two_partitions());
    let [a, b] = hosts_with(&subnet, |host| host.settings().pkey = Some(STORAGE));
    let mut outsider = Host::new(&subnet, 3);
    outsider.start();
    outsider.await_up();
    let everyone = ip("255.255.255.255");
    let eavesdropper = Listener::bind(&outsider, everyone);
    eavesdropper.sender(&a).send(b"private").unwrap();

    Listener::bind(&b, everyone).await_from(&a);
    a.ping(&b.ipv4.to_string());
    a.ping(&b.ipv6.to_string());
    assert!(!outsider.run("ping -n -c 1 -W 0.3 10.77.0.1").0);
    assert_eq!(eavesdropper.drain(), 0);
    assert_eq!(outsider.daemon().neighbours().unwrap().neighbours, []);
    assert!(a.adapter.memberships().keys().all(|mgid| mgid.0[4..6] == [0x80, 0x01]));
}

#[test]
fn limited_members_reach_a_full_one_and_not_each_other() {
    let subnet = Subnet::default();
    let mut hosts = [1, 2, 3].map(|number| Host::new(&subnet, number));
    let mut partitions = two_partitions();
    partitions[1].everyone = Membership::Limited;
    partitions[1].members = vec![(hosts[0].adapter.guid(), Membership::Full)];
    subnet.set_partitions(partitions);
    for host in &mut hosts {
        host.settings().pkey = Some(STORAGE);
        host.start();
        host.await_up();
    }
    let [server, one, other] = &hosts;
    await_traffic(one, server);
    await_traffic(server, other);
    let refused = other.adapter.counter(Counter::RxBadPkey);
    assert!(!one.run("ping -n -c 1 -W 0.3 10.77.0.3").0);
    wait_for("the port to refuse", || other.adapter.counter(Counter::RxBadPkey) > refused);
}
