use super::*;
use crate::PathOutcome;
use crate::clock::at;
use crate::forwarder::tests::any_handle;

fn address(port: u64, qpn: u32) -> LinkAddr {
    LinkAddr { qpn: Qpn(qpn), gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(port)) }
}

fn ip(last: u8) -> IpAddr {
    [10, 0, 0, last].into()
}

fn vector() -> AddressVector {
    AddressVector { dlid: Lid(4), ..Default::default() }
}

fn learn(peers: &mut Peers, time: u64, address: LinkAddr, last: u8) -> Mac {
    let mac = peers.learn(at(time), address, Some(ip(last))).unwrap().mac;
    peers.confirm(at(time), mac, (Lid(4), address.qpn));
    mac
}

fn resolve(peers: &mut Peers, time: u64, mac: Mac) {
    let path = &mut peers.destination(at(time), mac).unwrap().path;
    path.start_query();
    path.end_query(at(time), PathOutcome::Found(vector()));
    path.route.request_handle(at(time));
    path.route.set_handle(at(time), vector(), Some(any_handle()));
}

fn listed(peers: &Peers, time: u64) -> Vec<Vec<IpAddr>> {
    peers.list(at(time)).map(|entry| entry.ips).collect()
}

#[test]
fn a_flood_of_senders_does_not_evict_a_peer_in_use() {
    let mut peers = Peers::default();
    let in_use = learn(&mut peers, 0, address(1, 1), 1);
    for number in (2_u32..).take(limits::PEERS + 99) {
        peers.destination(at(0), in_use).unwrap();
        let ip = IpAddr::V4(number.into());
        let mac = peers.learn(at(0), address(number.into(), number), Some(ip)).unwrap().mac;
        peers.confirm(at(0), mac, (Lid(4), Qpn(number)));
    }
    assert_eq!((peers.mac_of(address(1, 1)), peers.evicted()), (Some(in_use), 100));
    let Peers { by_mac, by_source, by_ip, newest_by_port, .. } = &peers;
    let sizes = [by_mac.len(), by_source.len(), by_ip.len(), newest_by_port.len()];
    assert_eq!(sizes, [limits::PEERS; 4]);
}

#[test]
fn a_peer_whose_mac_is_taken_gets_the_next() {
    let mut peers = Peers::default();
    let first = learn(&mut peers, 0, address(1, 2), 1);
    peers.get_mut(first).unwrap().address = address(2, 2);
    let second = learn(&mut peers, 0, address(1, 2), 1);
    assert_ne!(second, first);
    assert_eq!(peers.mac_of(address(1, 2)), Some(second));
}

#[test]
fn a_ports_older_qp_gives_up_its_idle_handle_and_keeps_its_path() {
    let mut peers = Peers::default();
    let older = learn(&mut peers, 0, address(1, 2), 1);
    resolve(&mut peers, 0, older);
    learn(&mut peers, 0, address(1, 3), 2);
    while let Some(due) = peers.next_deadline() {
        peers.handle_timeout(due);
    }
    let path = &mut peers.get_mut(older).unwrap().path;
    assert!(path.route.handle().is_none() && !path.needs_query(at(9000)));
    assert_eq!(path.route.request_handle(at(9000)), Some(vector()));
}

#[test]
fn a_ports_newer_qp_starts_with_the_older_ones_path_if_it_has_that_lid() {
    for (lid, inherited) in [(4, Some(vector())), (5, None)] {
        let mut peers = Peers::default();
        let older = learn(&mut peers, 0, address(1, 2), 1);
        resolve(&mut peers, 0, older);
        let newer = peers.learn(at(0), address(1, 3), None).unwrap().mac;
        peers.confirm(at(0), newer, (Lid(lid), Qpn(3)));
        let path = &peers.get(newer).unwrap().path;
        assert_eq!((path.route.vector(), path.needs_query(at(0))), (inherited, true));
    }
}

#[test]
fn a_ports_older_qp_that_is_heard_keeps_its_handle_and_its_row() {
    let mut peers = Peers::default();
    let older = learn(&mut peers, 0, address(1, 2), 1);
    resolve(&mut peers, 0, older);
    learn(&mut peers, 0, address(1, 3), 2);
    assert_eq!(peers.sender(at(1000), (Lid(4), Qpn(2)), ip(1)), Some(older));
    peers.handle_timeout(at(5000));
    assert!(peers.get(older).unwrap().path.route.handle().is_some());
    assert_eq!(peers.next_deadline(), None);
    let silences = peers.list(at(100_000)).map(|entry| entry.silence.as_secs());
    assert_eq!(silences.collect::<Vec<_>>(), [99, 100]);
}

#[test]
fn the_guests_of_another_node_are_told_apart_and_replace_nobody() {
    let (mut peers, source) = (Peers::default(), (Lid(4), Qpn(2)));
    let host = learn(&mut peers, 0, address(1, 2), 1);
    resolve(&mut peers, 0, host);
    let guests = [3, 4].map(|number| {
        let mac = peers.learn(at(0), address(1, number.into()), Some(ip(number))).unwrap().mac;
        peers.confirm(at(0), mac, source);
        assert_eq!(peers.get(mac).unwrap().path.route.vector(), Some(vector()));
        mac
    });
    assert_eq!(listed(&peers, 100_000), [[ip(1)], [ip(3)], [ip(4)]]);
    let senders = [1, 3, 4, 99].map(|last| peers.sender(at(0), source, ip(last)));
    assert_eq!(senders, [host, guests[0], guests[1], host].map(Some));
    assert_eq!(peers.sender(at(0), (Lid(5), Qpn(2)), ip(3)), None);
}

#[test]
fn an_earlier_qpns_row_goes_with_its_address_or_else_after_a_minute() {
    let mut peers = Peers::default();
    learn(&mut peers, 0, address(1, 2), 1);
    learn(&mut peers, 0, address(1, 3), 1);
    assert_eq!(listed(&peers, 0), [[ip(1)]]);
    learn(&mut peers, 0, address(1, 4), 2);
    assert_eq!(listed(&peers, 59_999), [[ip(1)], [ip(2)]]);
    assert_eq!(listed(&peers, 60_000), [[ip(2)]]);
}

#[test]
fn a_row_has_the_last_four_claims_that_no_other_peer_has_taken_over() {
    let mut peers = Peers::default();
    for last in [1, 2, 3, 2, 4, 5] {
        learn(&mut peers, 0, address(1, 2), last);
    }
    learn(&mut peers, 0, address(2, 2), 4);
    assert_eq!(listed(&peers, 0), [vec![ip(5), ip(2), ip(3)], vec![ip(4)]]);
    assert_eq!(peers.by_ip.len(), 4);
}

#[test]
fn only_a_new_lid_casts_doubt_on_a_path() {
    let mut peers = Peers::default();
    let mac = learn(&mut peers, 0, address(1, 2), 1);
    for (time, heard, need) in [(0, 4, false), (1000, 5, true), (2000, 5, false)] {
        resolve(&mut peers, time, mac);
        peers.confirm(at(time), mac, (Lid(heard), Qpn(2)));
        assert_eq!(peers.get(mac).unwrap().path.needs_query(at(time + 500)), need, "LID {heard}");
    }
}
