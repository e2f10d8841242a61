//! The one part of this crate that every packet pays for.

use divan::{Bencher, black_box};
use etherparse::PacketBuilder;
use ipoib_translate::ethernet::{IPV4, IPV6};
use ipoib_translate::ip::Summary;

fn main() {
    divan::main();
}

#[divan::bench(args = [4, 6])]
fn summary_of_udp(bencher: Bencher, version: u8) {
    let (ether_type, ip) = match version {
        4 => (IPV4, PacketBuilder::ipv4([1; 4], [2; 4], 64)),
        _ => (IPV6, PacketBuilder::ipv6([1; 16], [2; 16], 64)),
    };
    let mut packet = Vec::new();
    ip.udp(5001, 5001).write(&mut packet, &[0; 1000]).expect("the payload fits");
    bencher.bench(|| Summary::parse(black_box(ether_type), black_box(&packet)));
}
