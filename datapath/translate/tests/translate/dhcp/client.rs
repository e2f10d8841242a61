use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::support::seeded;

const HOST_ID: &str = "3d 14 ff000000000002000002c900 001405a1b2c30021";

fn guest(number: u16) -> Mac {
    let [high, low] = number.to_be_bytes();
    Mac([0x52, 0x54, 0, 1, high, low])
}

#[test]
fn identifiers_are_those_seen_in_the_field() {
    assert_eq!(ClientId::mellanox(GUID_2).as_bytes(), &hex(HOST_ID)[2..]);
    assert_eq!(ClientId::of_guid(GUID_2).to_string(), "20:00:14:05:a1:b2:c3:00:21");
    assert_eq!(ClientId::of_mac(MAC).as_bytes(), hex("ff 22334455 0003 0001 021122334455"));
    let accepts = |len| ClientId::new(&vec![1; len]).is_some();
    assert_eq!([1, 2, 255, 256].map(accepts), [false, true, true, false]);
}

#[test]
fn an_ethernet_client_becomes_the_captured_one_and_gets_dnsmasqs_offer() {
    let exchange = exchange();
    let id = ClientId::new(&hex("ff 00000001 0003 0020 001405a1b2c30021")).unwrap();
    let mut node = Node::with(Identity::Fixed(id));
    let (_, sent) = node.send(&Dhcp::discover(MAC, "").build(), MAC);
    assert_eq!(sent[20..], exchange[0][20..]);

    let (verdict, offer) = node.receive(&exchange[1]);
    assert_eq!(verdict, Ok(ToHost::ForClient(MAC)));
    let original = Dhcp::read(&exchange[1]);
    let restored = Dhcp { htype: 1, chaddr: MAC.0.to_vec(), broadcast: false, ..original };
    assert_eq!((Dhcp::read(&offer), &offer[44..48]), (restored, &LEASED[..]));
}

#[test]
fn the_hosts_identifier_replaces_any_other_and_replies_restore_it() {
    for own in ["", "3d 07 01021122334455", "3d 09 ff 00000001 0004 abcd"] {
        let mut node = Node::new();
        let request = Dhcp::discover(MAC, &["0c 01 68", own].concat());
        let sent = node.request(&request);
        assert_eq!(sent.options, hex(&[DISCOVER, "0c 01 68", HOST_ID].concat()));
        assert_eq!(node.reply(&sent.echo()), Some((MAC, request.echo())));
    }
}

#[test]
fn the_default_identifier_replaces_only_one_that_the_client_has_made_up() {
    let mut node = Node::with(Identity::Preferred(ClientId::mellanox(GUID_2)));
    let mut sent = |own: &str| node.request(&Dhcp::discover(MAC, own)).options[3..].to_vec();
    for made_up in [
        "",
        "3d 07 01 021122334455",
        "3d 06 021122334455",
        // dhcpcd's DUID-LLT, and systemd's DUID-EN.
        "3d 13 ff 22334455 0001 0001 2c1d0e0f 021122334455",
        "3d 13 ff 22334455 0002 0000ab11 0123456789abcdef",
    ] {
        assert_eq!(sent(made_up), hex(HOST_ID), "{made_up}");
    }
    for chosen in [
        "3d 05 00 6e6f6465",
        "3d 07 01 525400aabbcc",
        "3d 09 20 0002c90300a1b2c3",
        "3d 14 ff000000000002000002c900 0002c90300a1b2c3",
    ] {
        assert_eq!(sent(chosen), hex(chosen), "{chosen}");
    }
}

#[test]
fn other_clients_keep_an_identifier_that_is_more_than_their_mac() {
    for (mut node, mac) in [(Node::new(), GUEST), (Node::with(Identity::ClientsOwn), MAC)] {
        let mut sent = |own: &str| node.request(&Dhcp::discover(mac, own)).options[5..].to_vec();
        let derived = ClientId::of_mac(mac);
        assert_eq!(sent(""), derived.as_bytes());
        assert_eq!(sent("3d 00"), derived.as_bytes());
        assert_eq!(sent(&format!("3d 07 01 {mac}")), derived.as_bytes());
        assert_eq!(sent("3d 04 00 636e69"), b"\0cni");
    }
}

#[test]
fn a_renewal_asks_for_a_unicast_reply() {
    let mut node = Node::new();
    let discover = Dhcp::discover(MAC, "");
    let renewal = Dhcp { ciaddr: LEASED, destination: [10, 0, 0, 1], broadcast: true, ..discover };
    let sent = node.request(&renewal);
    assert_eq!((sent.broadcast, sent.destination), (false, renewal.destination));
    assert_eq!(node.reply(&sent.echo()), Some((MAC, renewal.echo())));
}

#[test]
fn a_thousand_clients_may_draw_one_transaction_id() {
    let mut node = Node::new();
    let first = node.request(&Dhcp::discover(guest(0), ""));
    // The host draws the very number that the first guest has on the fabric.
    let mut requests = vec![Dhcp { xid: first.xid, ..Dhcp::discover(MAC, "") }];
    requests.extend((0..1000).map(|number| Dhcp::discover(guest(number), "")));
    let sent: Vec<_> = requests.iter().map(|request| node.request(request)).collect();
    for (request, sent) in requests.iter().zip(sent) {
        assert_eq!(node.request(request), sent, "a retransmission is the same transaction");
        let without_id = Dhcp { options: hex(DISCOVER), ..sent.echo() };
        let (mac, reply) = node.reply(&without_id).unwrap();
        assert_eq!((&mac.0[..], reply), (&request.chaddr[..], request.echo()));
    }
}

#[test]
fn guests_of_two_hosts_do_not_take_each_others_replies() {
    let (mut here, mut there) = (Node::new(), Node::new());
    here.request(&Dhcp::discover(guest(1), ""));
    let theirs = there.request(&Dhcp::discover(guest(2), ""));
    assert_eq!(here.reply(&Dhcp { options: hex(DISCOVER), ..theirs.echo() }), None);
}

#[test]
fn replies_to_others_are_left_alone() {
    let mut node = Node::new();
    let reply = node.request(&Dhcp::discover(MAC, "")).echo();
    assert_eq!(node.reply(&Dhcp { xid: 1, ..reply.clone() }), None);
    assert_eq!(node.reply(&Dhcp { options: hex("3d 02 ff01"), ..reply.clone() }), None);
    assert_eq!(node.reply(&Dhcp { chaddr: vec![1; 8], ..reply }), None);
}

#[test]
fn requests_are_forgotten_with_age_and_in_a_flood() {
    let mut node = Node::new();
    let reply = node.request(&Dhcp::discover(MAC, "")).echo();
    node.now += Duration::from_secs(119);
    assert!(node.reply(&reply).is_some());
    node.now += Duration::from_secs(1);
    assert_eq!(node.reply(&reply), None);

    node.request(&Dhcp::discover(MAC, ""));
    for number in 0..4096 {
        assert!(number > 2048 || node.reply(&reply).is_some());
        node.request(&Dhcp::discover(guest(number), ""));
    }
    assert_eq!(node.reply(&reply), None);
}

#[test]
fn a_split_or_overflowed_identifier_is_joined_and_a_relays_option_stays_last() {
    let mut request = Dhcp::discover(GUEST, "34 01 01  3d 02 ff01  52 02 0100");
    request.file[..8].copy_from_slice(&hex("3d 02 0203  0c 01 68  ff"));
    let sent = Node::new().request(&request);
    assert_eq!(sent.options[3..], hex("34 01 01  3d 04 ff010203  52 02 0100"));
    assert_eq!(sent.file[..8], hex("00 00 0000  0c 01 68  ff"));

    let sent = Node::new().request(&Dhcp::discover(MAC, "52 02 0100"));
    assert_eq!(sent.options[3..], hex(&[HOST_ID, "52 02 0100"].concat()));
}

#[test]
fn a_checksum_may_be_absent_and_plain_bootp_passes() {
    let mut packet = Dhcp::discover(MAC, "").build();
    packet[26..28].fill(0);
    assert_sound(&Node::new().send(&packet, MAC).1);
    packet[28 + 236..].fill(0);
    assert_eq!(Node::new().send(&packet, MAC), (Ok(ToFabric::Unchanged), vec![]));
}

#[test]
fn refuses_options_that_overrun() {
    let send = |options: &str| Node::new().send(&Dhcp::discover(MAC, options).build(), MAC);
    assert_eq!(send("0c 09 68"), (Err(Malformed::Truncated), vec![]));
    let long_id = format!("3d c8 {}", "ab".repeat(200)).repeat(2);
    assert_eq!(send(&long_id), (Err(Malformed::Invalid), vec![]));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn corruption_never_gains_a_valid_checksum(at in 0..328_usize, flip in 1..=255_u8) {
        let mut node = Node::new();
        node.request(&Dhcp::discover(MAC, ""));
        let mut offer = exchange().remove(1);
        offer[at] ^= flip;
        let (verdict, out) = node.receive(&offer);
        prop_assert!(verdict.is_err() && out.is_empty());
    }
}
