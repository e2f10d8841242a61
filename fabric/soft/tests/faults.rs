//! The faults, options and views that the lab's conformance run does not cover.

use std::net::Ipv6Addr;
use std::time::Duration;

use fabric::raw::{CompletionStatus, QpState};
use fabric::{Error, Event, Fabric, LinkLayer, Port, PortState};
use fabric_conformance::{Endpoint, SaClient, is_ready};
use ib_fabric_soft::{
    ALL, Adapter, AdapterConfig, Announce, Counter, Datagram, Direction, Host, Membership,
    Partition, SaMode, Subnet, SubnetConfig,
};
use wire::sa::{JoinState, Mad, McMemberRecord, Message, Method, Status, member_mask};
use wire::{Gid, Lid, Mgid, Mtu, PKey, QKey, Qpn, ipoib};

const LINK: ipoib::Partition = ipoib::Partition::new(PKey::DEFAULT);
const FULL: JoinState = JoinState::FULL;

fn setup(config: SubnetConfig) -> (Subnet, Adapter, Adapter) {
    let subnet = Subnet::new(config);
    let [a, b] = [(); 2].map(|()| subnet.add_adapter(AdapterConfig::default()));
    (subnet, a, b)
}

fn open(adapter: &Adapter) -> Box<dyn Port> {
    adapter.host().open(&adapter.name().device, 1).unwrap()
}

fn endpoint(adapter: &Adapter) -> Endpoint {
    let mut endpoint = Endpoint::new(open(adapter));
    endpoint.start(PKey::DEFAULT);
    endpoint.listen(4);
    endpoint
}

fn client(adapter: &Adapter) -> SaClient {
    SaClient::new(open(adapter))
}

fn events(port: &mut Box<dyn Port>) -> Vec<Event> {
    std::iter::from_fn(|| port.next_event()).collect()
}

fn group(number: u8) -> Mgid {
    LINK.group([239, 0, 0, number].into())
}

fn table_query(sa: &SaClient) -> Mad {
    sa.member_mad(Method::GET_TABLE, member_mask::PORT_GID, McMemberRecord::default())
}

/// The status of the reply to one request, if there is a reply.
fn probe(sa: &mut SaClient) -> Option<Status> {
    sa.post(table_query(sa));
    let reply = sa.channel.receive().unwrap()?;
    Some(Message::parse(&reply.message).unwrap().header.status)
}

#[test]
fn restart_reuses_mlids_and_applies_new_attributes() {
    let (subnet, a, _) = setup(SubnetConfig::default());
    let mut sa = client(&a);
    let old = sa.join_broadcast(PKey::DEFAULT).unwrap();
    let other = sa.join(group(1), FULL).unwrap();
    let (qkey, mtu) = (QKey(0x8000_0001), Mtu::B4096);
    subnet.set_partitions(vec![Partition { qkey, mtu, sl: 3, ..Partition::ipoib(PKey::DEFAULT) }]);
    assert_eq!(sa.join_broadcast(PKey::DEFAULT), Ok(old));

    subnet.start_sm();
    assert!(a.memberships().is_empty());
    let new = sa.join_broadcast(PKey::DEFAULT).unwrap();
    assert_eq!((new.qkey, new.mtu.value, new.sl, new.mlid), (qkey, mtu, 3, other.mlid));
}

#[test]
fn moved_sm_is_announced_as_asked() {
    for (announce, expected) in [
        (Announce::Everything, &[Event::SmChange, Event::ClientReregister][..]),
        (Announce::ReregisterOnly, &[Event::ClientReregister]),
        (Announce::Nothing, &[]),
    ] {
        let (subnet, a, _) = setup(SubnetConfig::default());
        let (mut port, mut sa) = (open(&a), client(&a));
        let old = a.info().sa_address().unwrap();
        sa.join(group(1), FULL).unwrap();
        subnet.move_sm(Lid(99), announce);
        assert_eq!(events(&mut port), expected);
        assert_eq!(a.info().sm_lid, Lid(99));
        assert_eq!(a.memberships().contains_key(&group(1)), announce == Announce::Nothing);

        let request = table_query(&sa);
        sa.channel.send(&old, &request, Duration::from_secs(1)).unwrap();
        assert!(!is_ready(sa.channel.fd()));
        assert_eq!(probe(&mut sa), Some(Status::OK));
    }
}

#[test]
fn sa_is_silent_busy_or_lossy() {
    let (subnet, a, _) = setup(SubnetConfig::default());
    let mut sa = client(&a);
    subnet.set_sa_mode(SaMode::Silent);
    assert_eq!(probe(&mut sa), None);
    subnet.set_sa_mode(SaMode::Busy);
    assert_eq!(probe(&mut sa), Some(Status::BUSY));
    subnet.set_sa_mode(SaMode::Answer);
    a.drop_sa(Direction::Tx, 2);
    assert_eq!([(); 3].map(|()| probe(&mut sa)), [None, None, Some(Status::OK)]);
    assert_eq!((a.sa_requests(), a.counter(Counter::TxInjected)), (5, 2));
}

#[test]
fn ports_wait_for_a_manager() {
    let (subnet, a, _) = setup(SubnetConfig::default());
    let mut port = open(&a);
    subnet.stop_sm();
    a.pull_cable();
    a.plug_cable();
    assert_eq!((a.info().state, events(&mut port)), (PortState::Init, vec![Event::PortError]));
    subnet.start_sm();
    assert_eq!(events(&mut port), [Event::ClientReregister, Event::PortActive]);
}

#[test]
fn deleted_membership_stops_multicast_in_silence() {
    let (_subnet, a, b) = setup(SubnetConfig::default());
    let (mut sender, mut receiver) = (endpoint(&a), endpoint(&b));
    client(&a).join(group(1), FULL).unwrap();
    let record = client(&b).join(group(1), FULL).unwrap();
    let to = (record.address_vector(), Qpn::MULTICAST);
    receiver.qp.attach(record.mgid, record.mlid).unwrap();
    sender.send(to, b"heard");
    assert_eq!(receiver.payload(), b"heard");

    b.delete_membership(group(1));
    sender.send(to, b"unheard");
    assert!(receiver.poll().is_none() && events(&mut receiver.port).is_empty());
    assert_eq!(b.attachments(), [(record.mgid, record.mlid, receiver.qp.qpn())]);
}

#[test]
fn lid_and_prefix_change() {
    let (subnet, a, b) = setup(SubnetConfig::default());
    let (mut sender, mut receiver) = (endpoint(&a), endpoint(&b));
    let old = receiver.address();
    b.set_lid(Lid(77));
    subnet.set_prefix(0xfec0 << 48);
    assert_eq!(events(&mut receiver.port), [Event::LidChange, Event::GidChange]);
    assert_eq!(b.info().gid, Gid::new(0xfec0 << 48, b.guid()));

    sender.send(old, b"stale");
    sender.send(receiver.address(), b"fresh");
    assert_eq!((receiver.payload(), a.counter(Counter::TxNoRoute)), (b"fresh".to_vec(), 1));
}

#[test]
fn qp_follows_its_index_when_the_table_is_reordered() {
    let (subnet, a, b) = setup(SubnetConfig::default());
    let (mut sender, mut receiver) = (endpoint(&a), endpoint(&b));
    b.set_pkeys(Some(vec![PKey(0x8005), PKey::DEFAULT]));
    assert_eq!(events(&mut receiver.port), [Event::PKeyChange]);
    sender.send(receiver.address(), b"to another partition");
    assert_eq!(b.counters(), [("rx_bad_pkey", 1)].into());

    b.set_pkeys(None);
    let members = vec![(b.guid(), Membership::Limited)];
    subnet.set_partitions(vec![Partition { members, ..Partition::ipoib(PKey(6)) }]);
    assert_eq!(b.info().pkeys[..3], [PKey(0x7fff), PKey(6), PKey(0)]);
    let mgids: Vec<_> = subnet.groups().iter().map(|group| group.mgid).collect();
    assert_eq!(mgids, [ipoib::Partition::new(PKey(6)).broadcast()]);
}

#[test]
fn mlids_run_out_unless_consolidated() {
    let solicited = |host| {
        LINK.group(ipoib::solicited_node(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host)).into())
    };
    for consolidate_solicited_node in [false, true] {
        let config =
            SubnetConfig { consolidate_solicited_node, mlid_limit: 2, ..Default::default() };
        let (_subnet, a, _) = setup(config);
        let mut sa = client(&a);
        let mlid = sa.join(solicited(1), FULL).unwrap().mlid;
        let second = sa.join(solicited(2), FULL).map(|record| record.mlid);
        assert_eq!(second, consolidate_solicited_node.then_some(mlid).ok_or(Status::NO_RESOURCES));

        sa.leave(solicited(1), FULL).unwrap();
        assert_eq!(sa.join(group(1), FULL).is_err(), consolidate_solicited_node);
    }
}

#[test]
fn old_sa_refuses_send_only_full() {
    let (_subnet, a, _) = setup(SubnetConfig { send_only_full: false, ..Default::default() });
    let mut sa = client(&a);
    assert!(!sa.class_port_info().offers_send_only_full());
    assert_eq!(sa.join(group(1), JoinState::SEND_ONLY_FULL), Err(Status::INVALID_REQUEST));
}

#[test]
fn attachments_run_out_and_a_drop_frees_everything() {
    let (_subnet, a, _) = setup(SubnetConfig::default());
    let mut endpoint = endpoint(&a);
    a.set_attachment_limit(1);
    endpoint.qp.attach(group(1), Lid(0xc001)).unwrap();
    assert!(matches!(endpoint.qp.attach(group(2), Lid(0xc002)), Err(Error::AttachmentsExhausted)));
    endpoint.request(endpoint.address(), b"makes an address handle");
    assert_eq!((a.live_qps(), a.live_addresses(), a.qps()[0].empty_buffers), (1, 1, 4));

    drop(endpoint);
    assert_eq!((a.live_qps(), a.live_addresses(), a.attachments().len()), (0, 0, 0));
}

#[test]
fn sends_fail_or_vanish_on_request() {
    let (_subnet, a, b) = setup(SubnetConfig::default());
    let (mut sender, mut receiver) = (endpoint(&a), endpoint(&b));
    b.drop_data(Direction::Rx, 1);
    sender.send(receiver.address(), b"lost");
    sender.send(receiver.address(), b"found");
    assert_eq!(receiver.payload(), b"found");
    a.drop_data(Direction::Tx, ALL);
    sender.send(receiver.address(), b"lost");
    assert!(receiver.poll().is_none());

    a.fail_sends(1);
    let request = sender.request(receiver.address(), b"fails");
    assert_eq!(sender.complete(request), CompletionStatus::Other(2));
    assert_eq!(a.qps()[0].state, QpState::SendError);
}

#[test]
fn failed_cq_completes_nothing_more() {
    let (_subnet, a, _) = setup(SubnetConfig::default());
    let mut endpoint = endpoint(&a);
    let qpn = endpoint.qp.qpn();
    a.fail_cqs();
    assert_eq!(events(&mut endpoint.port), [Event::CqError(qpn), Event::QpFatal(qpn)]);
    endpoint.start(PKey::DEFAULT);
    let request = endpoint.request(endpoint.address(), b"unreported");
    endpoint.post(&[request]).unwrap();
    assert!(endpoint.poll().is_none());
}

#[test]
fn injected_packets_and_mads_arrive() {
    let (_subnet, a, _) = setup(SubnetConfig::default());
    let (mut endpoint, mut sa) = (endpoint(&a), client(&a));
    let datagram = Datagram {
        source_lid: Lid(500),
        qpn: endpoint.qp.qpn(),
        pkey: PKey::DEFAULT,
        qkey: Endpoint::QKEY,
        payload: b"stranger",
        ..Datagram::default()
    };
    a.inject(&Datagram { qkey: QKey(1), ..datagram }).unwrap();
    a.inject(&datagram).unwrap();
    let (completion, buffer) = endpoint.receive();
    assert_eq!((completion.source_lid, &buffer[40..]), (Lid(500), &b"stranger"[..]));
    assert_eq!(a.counter(Counter::RxBadQkey), 1);

    a.inject_mad(Lid(9), b"junk");
    let receipt = sa.channel.receive().unwrap().unwrap();
    assert_eq!((receipt.from, receipt.message), (Lid(9), b"junk".to_vec()));
}

#[test]
fn host_shows_roce_and_grh_only_ports() {
    let subnet = Subnet::default();
    let roce =
        subnet.add_adapter(AdapterConfig { link_layer: LinkLayer::Ethernet, ..Default::default() });
    let function = subnet.add_adapter(AdapterConfig { grh_required: true, ..Default::default() });
    let ports = Host::new([roce.clone(), function.clone()]).ports().unwrap();
    let seen: Vec<_> = ports.iter().map(|port| (port.device.as_str(), port.link_layer)).collect();
    assert_eq!(seen, [("soft0", LinkLayer::Ethernet), ("soft1", LinkLayer::InfiniBand)]);
    assert!(open(&roce).open_sa().is_err() && roce.info().sa_address().is_none());

    let mut endpoint = endpoint(&function);
    let (without_grh, _) = endpoint.address();
    assert!(endpoint.qp.create_address(&without_grh).is_err());
    assert_eq!(probe(&mut client(&function)), Some(Status::OK));
}
