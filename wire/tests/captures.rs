//! The codecs against what Linux and OpenSM sent. Expected values are tshark's reading.

use std::net::{IpAddr, Ipv6Addr};

use ipoib_wire::ipoib::{self, Partition};
use ipoib_wire::sa::{
    Attribute, ClassPortInfo, JoinState, McMemberRecord, Message, Method, PathRecord, Selected,
    Status, member_mask, path_mask,
};
use ipoib_wire::{Gid, Grh, Guid, Lid, LinkAddr, Mtu, PKey, QKey, Qpn, Rate};
use vectors::Packet;

const HOST1: &str = "fe80::14:5a1:b2c3:11";
const HOST2: &str = "fe80::14:5a1:b2c3:21";

fn every_packet() -> impl Iterator<Item = Packet> {
    vectors::names().into_iter().flat_map(|name| vectors::capture(&name))
}

fn mads(capture: &str) -> Vec<Vec<u8>> {
    vectors::capture(capture).into_iter().filter(Packet::is_mad).map(|p| p.payload).collect()
}

fn first_reply(capture: &str) -> Vec<u8> {
    let is_reply = |mad: &Vec<u8>| Message::parse(mad).unwrap().header.method.is_response();
    mads(capture).into_iter().find(is_reply).unwrap()
}

#[test]
fn every_join_leave_and_path_request_is_encoded_as_linux_did() {
    let mut checked = 0;
    for packet in every_packet().filter(Packet::is_mad) {
        let Ok(Message { header, data, .. }) = Message::parse(&packet.payload) else { continue };
        let again = match header.attribute {
            _ if header.method.is_response() => continue,
            Attribute::MC_MEMBER_RECORD => {
                header.with_record(&McMemberRecord::parse(data).unwrap().to_bytes())
            }
            Attribute::PATH_RECORD => {
                header.with_record(&PathRecord::parse(data).unwrap().to_bytes())
            }
            _ => continue,
        };
        assert_eq!(again[..], packet.payload);
        checked += 1;
    }
    assert!(checked > 20, "only {checked} requests");
}

#[test]
fn masks_and_methods_are_those_of_linux() {
    let cases = [
        ("join-broadcast", Method::SET, member_mask::JOIN_EXISTING),
        ("ipv4-multicast-join", Method::SET, member_mask::LINK_ATTRIBUTES),
        ("leave", Method::DELETE, member_mask::MEMBERSHIP),
        ("arp-path-icmp", Method::GET, path_mask::NEIGHBOUR),
    ];
    for (capture, method, mask) in cases {
        let request = Message::parse(&mads(capture)[0]).unwrap().header;
        assert_eq!((request.method, request.mask), (method, mask), "{capture}");
        assert_eq!(Message::parse(&first_reply(capture)).unwrap().header.method, method.response());
    }
}

#[test]
fn statuses() {
    let cases = [
        ("join-refused-mtu", Status::INVALID_REQUEST),
        ("join-refused-no-group", Status::INSUFFICIENT_COMPONENTS),
        ("path-not-found", Status::NO_RECORDS),
        ("sa-absent", Status::BAD_ATTRIBUTE),
    ];
    for (capture, status) in cases {
        assert_eq!(Message::parse(&first_reply(capture)).unwrap().header.status, status);
    }
}

#[test]
fn the_broadcast_groups_record() {
    let reply = first_reply("join-broadcast");
    let data = Message::parse(&reply).unwrap().data;
    let expected = McMemberRecord {
        mgid: "ff12:401b:ffff::ffff:ffff".parse().unwrap(),
        port_gid: HOST1.parse().unwrap(),
        qkey: QKey(0xb1b),
        mlid: Lid(0xc000),
        mtu: Selected::exactly(Mtu::from_bytes(2048).unwrap()),
        pkey: PKey::DEFAULT,
        rate: Selected::exactly(Rate::from_mbps(10_000).unwrap()),
        lifetime: Selected::exactly(0x12),
        scope: 2,
        join_state: JoinState::FULL,
        ..McMemberRecord::default()
    };
    assert_eq!(McMemberRecord::parse(data), Ok(expected));
    assert_eq!(expected.to_bytes(), data[..McMemberRecord::LEN]);
}

#[test]
fn a_path_record() {
    let reply = first_reply("arp-path-icmp");
    let data = Message::parse(&reply).unwrap().data;
    let path = PathRecord::parse(data).unwrap();
    assert_eq!((path.dgid, path.sgid), (HOST1.parse().unwrap(), HOST2.parse().unwrap()));
    assert_eq!((path.dlid, path.slid, path.pkey), (Lid(3), Lid(4), PKey::DEFAULT));
    assert_eq!((path.mtu.value.bytes(), path.rate.value.mbps()), (Some(4096), Some(40_000)));
    assert_eq!(path.address_vector(0, false).global, None);
    assert_eq!(path.to_bytes(), data[..PathRecord::LEN]);
}

#[test]
fn opensms_capabilities() {
    let reply = first_reply("class-port-info");
    let data = Message::parse(&reply).unwrap().data;
    let info = ClassPortInfo::parse(data).unwrap();
    assert!(info.offers_send_only_full());
    assert_eq!(info.to_bytes()[..8], data[..8]);
}

#[test]
fn every_multicast_packet_went_to_the_mgid_of_its_ip_destination() {
    let mut checked = 0;
    for packet in every_packet().filter(|packet| Qpn(packet.dest_qpn) == Qpn::MULTICAST) {
        let grh = Grh::parse(&packet.grh.unwrap()).unwrap();
        assert_eq!(Some(grh.to_bytes()), packet.grh);
        let (ether_type, ip) = ipoib::split_header(&packet.payload).unwrap();
        assert_eq!(ipoib::header(ether_type), packet.payload[..ipoib::HEADER_LEN]);
        let destination: Option<IpAddr> = match ether_type {
            0x0800 => Some(<[u8; 4]>::try_from(&ip[16..20]).unwrap().into()),
            0x86dd => Some(<[u8; 16]>::try_from(&ip[24..40]).unwrap().into()),
            _ => None,
        };
        let link = Partition::new(PKey(packet.pkey));
        let group = destination.filter(IpAddr::is_multicast);
        let mgid = group.map_or(link.broadcast(), |group| link.group(group));
        assert_eq!((grh.route.dgid, Partition::of(mgid)), (mgid.into(), Some(link)));
        checked += 1;
    }
    assert!(checked > 10, "only {checked} packets");
}

#[test]
fn the_link_address_in_an_arp_request() {
    let packet = &vectors::capture("arp-path-icmp")[0];
    let sender = &ipoib::split_header(&packet.payload).unwrap().1[8..][..LinkAddr::LEN];
    let expected = LinkAddr { qpn: Qpn(packet.source_qpn), gid: HOST1.parse().unwrap() };
    assert_eq!(LinkAddr::parse(sender), Ok(expected));
    assert!(expected.is_unicast());
    // Linux sets the connected-mode flag, and we do not.
    assert_eq!((expected.to_bytes()[0], &expected.to_bytes()[1..]), (0, &sender[1..]));
}

#[test]
fn the_link_local_address_that_linux_probes_for() {
    let host: Gid = HOST2.parse().unwrap();
    let address = Ipv6Addr::from(Gid::new(host.prefix(), Guid(ipoib::interface_id(host.guid()))).0);
    let (destination, target) = (4 + 24..4 + 40, 4 + 48..4 + 64);
    let packets = vectors::capture("ipv6-dad-rs-ra");
    let is_probe = |p: &&Packet| p.payload.get(target.clone()) == Some(&address.octets());
    let probe = packets.iter().find(is_probe).unwrap();
    assert_eq!(probe.payload[destination], ipoib::solicited_node(address).octets());
}
