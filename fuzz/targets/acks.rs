#![no_main]

use etherparse::{PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice};
use libfuzzer_sys::arbitrary::{self, Arbitrary};

/// An acknowledgement of one flow, perhaps damaged. Random bytes would never be alike.
#[derive(Arbitrary, Debug)]
struct Ack {
    is_v6: bool,
    number: u32,
    timestamps: Option<(u32, u32)>,
    damage: Option<(u8, u8)>,
    cut: Option<u8>,
    repair: bool,
}

libfuzzer_sys::fuzz_target!(|acks: [Ack; 2]| {
    let [earlier, later] = acks.map(|ack| ack.build());
    if offload::supersedes(&later, &earlier) {
        assert_eq!(ipoibd_fuzz::repaired(&later), later);
        let [(old_flow, old), (new_flow, new)] = [earlier, later].map(|ack| read_bare(&ack));
        assert_eq!(old_flow, new_flow);
        assert!((1..1 << 31).contains(&new.wrapping_sub(old)));
    }
});

impl Ack {
    fn build(&self) -> Vec<u8> {
        let ip = match self.is_v6 {
            true => PacketBuilder::ipv6([1; 16], [2; 16], 64),
            false => PacketBuilder::ipv4([1; 4], [2; 4], 64),
        };
        let options = self.timestamps.map_or(vec![], |(value, echo)| {
            use TcpOptionElement::{Noop, Timestamp};
            vec![Noop, Noop, Timestamp(value, echo)]
        });
        let tcp = ip.tcp(1, 2, 7, 1000).ack(self.number).options(&options).expect("they fit");
        let mut packet = Vec::new();
        tcp.write(&mut packet, &[]).expect("there is no payload");
        if let Some((at, value)) = self.damage {
            let at = usize::from(at) % packet.len();
            packet[at] = value;
        }
        packet.truncate(self.cut.map_or(usize::MAX, usize::from));
        if self.repair { ipoibd_fuzz::repaired(&packet) } else { packet }
    }
}

/// The ports and sequence number, and the acknowledgement number.
fn read_bare(packet: &[u8]) -> ((u16, u16, u32), u32) {
    let Ok(Some(TransportSlice::Tcp(tcp))) = SlicedPacket::from_ip(packet).map(|ip| ip.transport)
    else {
        panic!("it is not TCP")
    };
    assert!(tcp.ack() && tcp.payload().is_empty());
    assert!(!(tcp.syn() || tcp.fin() || tcp.rst() || tcp.ece() || tcp.cwr() || tcp.urg()));
    (
        (tcp.source_port(), tcp.destination_port(), tcp.sequence_number()),
        tcp.acknowledgment_number(),
    )
}
