use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::support::seeded;

impl Node {
    /// A remote client's request, as a local server sees it.
    fn serve(&mut self, request: &Dhcp) -> Dhcp {
        let (verdict, out) = self.receive(&request.build());
        assert_eq!(verdict, Ok(ToHost::Rewritten));
        Dhcp::read(&out)
    }

    fn answer(&mut self, reply: &Dhcp) -> (ToFabric, Dhcp) {
        let (verdict, out) = self.send(&reply.build(), MAC);
        (verdict.unwrap(), Dhcp::read(&out))
    }
}

fn remote_discover() -> Dhcp {
    Dhcp::read(&exchange()[0])
}

#[test]
fn a_remote_client_gets_a_stable_chaddr_and_keeps_its_identifier() {
    let mut node = Node::new();
    let served = node.serve(&remote_discover());
    // Leases hold this value, so it must never change.
    let chaddr = hex("3a1bc1bd16b9");
    assert_eq!(served, Dhcp { htype: 1, chaddr: chaddr.clone(), ..remote_discover() });
    assert_eq!(Node::new().serve(&Dhcp::read(&exchange()[2])).chaddr, chaddr);
    assert!(node.translator.is_invented(node.now, Mac(chaddr[..].try_into().unwrap())));
    assert!(!node.translator.is_invented(node.now, MAC));
}

#[test]
fn an_offer_unicast_to_the_invented_chaddr_leaves_as_dnsmasq_on_ipoib_sends_it() {
    let mut node = Node::new();
    let chaddr = node.serve(&remote_discover()).chaddr;
    let expected = Dhcp::read(&exchange()[1]);
    let offer = Dhcp { htype: 1, chaddr, destination: LEASED, ..expected.clone() };
    assert_eq!(node.answer(&offer), (ToFabric::Broadcast, expected));
}

#[test]
fn the_server_is_told_to_broadcast_to_a_client_that_forgot_to_ask() {
    let mut node = Node::new();
    let request = Dhcp { broadcast: false, ..remote_discover() };
    let served = node.serve(&request);
    assert!(served.broadcast);
    assert_eq!(node.answer(&served.echo()), (ToFabric::Broadcast, request.echo()));
}

#[test]
fn a_renewal_is_answered_by_unicast_and_refused_by_broadcast() {
    let mut node = Node::new();
    let renewal = Dhcp { ciaddr: LEASED, broadcast: false, ..remote_discover() };
    let served = node.serve(&renewal);
    assert!(!served.broadcast);
    for (destination, verdict) in [(LEASED, ToFabric::Rewritten), (BROADCAST, ToFabric::Broadcast)]
    {
        let answered = node.answer(&Dhcp { destination, ..served.echo() });
        assert_eq!(answered, (verdict, Dhcp { destination, ..renewal.echo() }));
    }
}

#[test]
fn a_client_with_its_guid_in_chaddr_keeps_it_with_or_without_an_identifier() {
    for options in [DISCOVER, "35 01 01 3d 09 20 001405a1b2c30021"] {
        let (mut node, chaddr) = (Node::new(), GUID_2.0.to_be_bytes().to_vec());
        let request = Dhcp { chaddr, options: hex(options), ..remote_discover() };
        assert_eq!(node.receive(&request.build()), (Ok(ToHost::Unchanged), vec![]));
        assert_eq!(node.answer(&request.echo()), (ToFabric::Broadcast, request.echo()));

        let without_flag = Dhcp { broadcast: false, ..request.clone() };
        assert_eq!(node.serve(&without_flag), request);
        assert_eq!(node.answer(&request.echo()), (ToFabric::Broadcast, without_flag.echo()));

        let renewal = Dhcp { ciaddr: LEASED, destination: LEASED, ..without_flag };
        assert_eq!(node.receive(&renewal.build()), (Ok(ToHost::Unchanged), vec![]));
        assert_eq!(node.send(&renewal.echo().build(), MAC), (Ok(ToFabric::Unchanged), vec![]));
    }
}

#[test]
fn a_relayed_request_and_one_in_the_fabrics_own_form_are_left_alone() {
    let relayed = |request: Dhcp| {
        let mut packet = request.build();
        // This sets `giaddr`, and says that there is no UDP checksum.
        packet[28 + 24] = 10;
        packet[26..28].fill(0);
        packet
    };
    let mut node = Node::new();
    assert_eq!(node.receive(&relayed(remote_discover())), (Ok(ToHost::Unchanged), vec![]));
    for request in [relayed(Dhcp::discover(GUEST, "")), remote_discover().build()] {
        assert_eq!(node.send(&request, MAC), (Ok(ToFabric::Unchanged), vec![]));
    }
}

#[test]
fn what_needs_no_chaddr_or_cannot_have_one_is_left_alone() {
    let mut node = Node::new();
    let local = Dhcp::discover(GUEST, "");
    for request in [&local, &Dhcp { options: hex(DISCOVER), ..remote_discover() }] {
        assert_eq!(node.receive(&request.build()), (Ok(ToHost::Unchanged), vec![]));
    }
    // A bridge floods a local server's reply to a local guest.
    node.request(&local);
    assert_eq!(node.send(&local.echo().build(), MAC), (Ok(ToFabric::Unchanged), vec![]));
}

proptest! {
    #![proptest_config(seeded())]

    /// One translator serves both ends, as when a client and a server are both local.
    #[test]
    fn a_reply_comes_back_as_the_client_expects(
        mac in prop_oneof![Just(MAC), any::<[u8; 6]>().prop_map(Mac)],
        id in proptest::option::of(vec(any::<u8>(), 2..=255)),
        xid: u32,
        broadcast: bool,
        ciaddr in prop_oneof![Just([0; 4]), Just(LEASED)],
    ) {
        let mut request = Dhcp { xid, broadcast, ciaddr, ..Dhcp::discover(mac, "") };
        request.options.extend(id.into_iter().flat_map(|id| [vec![61, id.len().try_into().unwrap()], id].concat()));
        let mut node = Node::new();
        let sent = node.request(&request);
        prop_assert_eq!((sent.htype, sent.chaddr.len(), sent.broadcast), (32, 0, ciaddr == [0; 4]));
        let served = node.serve(&sent);
        prop_assert_eq!(served.chaddr[0] & 0x03, 0x02);
        let (_, answered) = node.answer(&served.echo());
        prop_assert_eq!(node.reply(&answered), Some((mac, request.echo())));
    }
}
