//! The look-ups that each frame costs, by the number of known peers.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use divan::{Bencher, black_box};
use ipoib_datapath::Peers;
use wire::{Gid, Guid, Lid, LinkAddr, Mac, Qpn};

const QPN: Qpn = Qpn(0x48);
const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
const SIZES: [u16; 3] = [1, 1000, 10_000];

fn main() {
    divan::main();
}

fn table(size: u16) -> (Peers, Vec<Mac>) {
    let (mut peers, now) = (Peers::default(), Instant::now());
    let learn = |number: u16| {
        let gid = Gid::new(Gid::DEFAULT_PREFIX, Guid(number.into()));
        let mac = peers.learn(now, LinkAddr { qpn: QPN, gid }, None).expect("a free MAC").mac;
        peers.confirm(now, mac, (Lid(number), QPN));
        mac
    };
    let macs = (1..=size).map(learn).collect();
    (peers, macs)
}

#[divan::bench(args = SIZES)]
fn peer_by_mac(bencher: Bencher, size: u16) {
    let (peers, macs) = table(size);
    let mut macs = macs.into_iter().cycle();
    bencher.bench_local(|| macs.next().is_some_and(|mac| peers.get(black_box(mac)).is_some()));
}

#[divan::bench(args = SIZES)]
fn sender_by_lid(bencher: Bencher, size: u16) {
    let ((mut peers, _), now) = (table(size), Instant::now());
    let mut lids = (1..=size).map(Lid).cycle();
    bencher
        .bench_local(|| lids.next().and_then(|lid| peers.sender(now, black_box((lid, QPN)), IP)));
}
