//! Requests that Linux sent to OpenSM get OpenSM's replies.

use fabric::Fabric;
use fabric_conformance::SaClient;
use ib_fabric_soft::{AdapterConfig, Subnet};
use wire::sa::{Attribute, MAD_LEN, Mad, Message, Method, Status};
use wire::{Gid, Guid, Lid, Mtu, Rate};

const RECORD: usize = 56;
/// The LIDs and MTUs of the captured hosts.
const HOSTS: [(u16, Mtu); 3] = [(3, Mtu::B4096), (4, Mtu::B4096), (5, Mtu::B2048)];

struct Replay {
    clients: Vec<SaClient>,
    /// Each captured GID, and that of the adapter which stands in.
    gids: Vec<(Gid, Gid)>,
}

impl Replay {
    fn new() -> Self {
        let subnet = Subnet::default();
        let mut replay = Self { clients: Vec::new(), gids: Vec::new() };
        for (number, (lid, mtu)) in (1..).zip(HOSTS) {
            let rate = Rate::from_mbps(40_000).unwrap();
            let adapter = subnet.add_adapter(AdapterConfig { mtu, rate, ..Default::default() });
            adapter.set_lid(Lid(lid));
            let captured = Gid::new(Gid::DEFAULT_PREFIX, Guid(0x0014_05a1_b2c3_0001 + 16 * number));
            replay.gids.push((captured, adapter.info().gid));
            replay
                .clients
                .push(SaClient::new(adapter.host().open(&adapter.name().device, 1).unwrap()));
        }
        replay
    }

    fn translate(&self, captured: &[u8]) -> Mad {
        let mut mad = Mad::try_from(captured).unwrap();
        for at in (RECORD..=MAD_LEN - 16).step_by(8) {
            if let Some((_, ours)) = self.gids.iter().find(|(gid, _)| gid.0 == mad[at..at + 16]) {
                mad[at..at + 16].copy_from_slice(&ours.0);
            }
        }
        mad
    }

    /// Returns how many replies were compared.
    fn run(&mut self, capture: &str) -> usize {
        let mads: Vec<_> = vectors::capture(capture).into_iter().filter(|p| p.is_mad()).collect();
        let mut compared = 0;
        for request in &mads {
            let Some(host) = HOSTS.iter().position(|(lid, _)| *lid == request.slid) else {
                continue;
            };
            let same_tid =
                |reply: &&vectors::Packet| reply.payload[8..16] == request.payload[8..16];
            let reply = mads.iter().filter(|reply| reply.dlid == request.slid).find(same_tid);
            let Some(reply) = reply else { continue };
            let [request, expected] = [request, reply].map(|mad| self.translate(&mad.payload));
            let actual = self.clients[host].exchange(request);
            assert_eq!(comparable(&actual), comparable(&expected), "in {capture}");
            compared += 1;
        }
        compared
    }
}

/// A reply less its transaction ID, and less its MLID, which depends on what came before.
fn comparable(reply: &[u8]) -> (Method, Status, Attribute, u64, Vec<u8>) {
    let Message { header, data, .. } = Message::parse(reply).unwrap();
    let mut data = data.to_vec();
    match header.attribute {
        Attribute::MC_MEMBER_RECORD => data[36..38].fill(0),
        // The rest is for redirection and traps, which neither SA uses.
        Attribute::CLASS_PORT_INFO => data.truncate(8),
        _ => {}
    }
    (header.method, header.status, header.attribute, header.mask, data)
}

#[test]
fn replies_are_those_of_opensm() {
    let mut replay = Replay::new();
    for capture in [
        "class-port-info",
        "join-broadcast",
        "arp-path-icmp",
        "ipv4-multicast-join",
        "ipv4-multicast-send",
        "ipv4-multicast-leave",
        "join-refused-no-group",
        "path-not-found",
        "ipv6-dad-rs-ra",
    ] {
        assert_ne!(replay.run(capture), 0, "{capture} has no SA exchange");
    }
}
