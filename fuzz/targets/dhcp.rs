#![no_main]

use std::time::Instant;

use ipoibd_fuzz::{is_valid, raw_and_repaired, repaired};
use translate::dhcp::{self, ClientId, Identity, ToFabric, ToHost, Translator};
use wire::{Guid, Mac};

const HOST: Mac = Mac([2, 0, 0, 0, 0, 1]);
const GUEST: Mac = Mac([2, 0, 0, 0, 0, 2]);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let now = Instant::now();
    let (mut near, mut far) = (Translator::default(), Translator::default());
    near.set_identity(HOST, Identity::Fixed(ClientId::mellanox(Guid(1))));
    for packet in raw_and_repaired(input) {
        assert!(dhcp::client_of_request(&packet).is_none() || dhcp::is_request(&packet));
        let mut out = Vec::new();
        match near.to_host(now, &packet, &mut out) {
            Ok(ToHost::Unchanged) | Err(_) => assert_eq!(out, []),
            Ok(_) => assert!(is_valid(&out)),
        }
        for client in [HOST, GUEST] {
            exchange(now, &mut near, &mut far, client, &packet);
        }
    }
});

/// Carries a request to a server behind `far`, which echoes it as its reply.
fn exchange(now: Instant, near: &mut Translator, far: &mut Translator, client: Mac, packet: &[u8]) {
    let [mut sent, mut served, mut answered, mut delivered] = [const { Vec::new() }; 4];
    if near.to_fabric(now, packet, client, &mut sent) != Ok(ToFabric::Rewritten)
        || packet[bootp_start(packet)] != 1
    {
        return;
    }
    assert_eq!(far.to_host(now, &sent, &mut served), Ok(ToHost::Rewritten));
    let verdict = far.to_fabric(now, &echo(&served), HOST, &mut answered);
    assert!(matches!(verdict, Ok(ToFabric::Rewritten | ToFabric::Broadcast)));
    assert_eq!(near.to_host(now, &answered, &mut delivered), Ok(ToHost::ForClient(client)));

    assert!([&sent, &served, &answered, &delivered].into_iter().all(|packet| is_valid(packet)));
    let htype_to_chaddr = |packet: &[u8]| packet[bootp_start(packet)..][1..44].to_vec();
    assert_eq!(htype_to_chaddr(&delivered), htype_to_chaddr(packet));
}

fn bootp_start(packet: &[u8]) -> usize {
    usize::from(packet[0] & 0x0f) * 4 + 8
}

fn echo(request: &[u8]) -> Vec<u8> {
    let (mut reply, start) = (request.to_vec(), bootp_start(request));
    reply[start - 8..start - 4].rotate_left(2);
    reply[start] = 2;
    repaired(&reply)
}
