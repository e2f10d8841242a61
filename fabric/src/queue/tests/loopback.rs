//! Loopback sends that fail.

use wire::AddressVector;

use super::adapter::Adapter;
use super::{OTHER_PARTITION, model};
use crate::Port;
use crate::queue::loopback::send_to_self;
use crate::raw::QpHints;

fn run(adapter: &Adapter, datagram: [&[u8]; 2]) -> Option<Vec<Vec<u8>>> {
    let create = |memory, sizes| adapter.create_qp(memory, sizes, QpHints::default()).ok();
    send_to_self(create, &AddressVector::default(), OTHER_PARTITION, &[datagram])
}

#[test]
fn datagrams_that_never_arrive_give_an_empty_result() {
    model(|| {
        let adapter = Adapter::new();
        assert_eq!(run(&adapter, [b"head", b"tail"]), Some(Vec::new()));
        assert!(adapter.view().sends[0].needs_checksum);
        assert_eq!(adapter.view().pkey_index, OTHER_PARTITION.pkey_index);
        assert_eq!(adapter.transmit(1), [b"head"]);
    });
}

#[test]
fn a_refused_or_oversized_datagram_gives_no_result() {
    model(|| {
        let adapter = Adapter::new();
        assert_eq!(run(&adapter, [&[0; 400], &[0; 400]]), None);
        assert!(adapter.view().sends.is_empty());
        adapter.view().refuses_sends = true;
        assert_eq!(run(&adapter, [b"head", b""]), None);
    });
}
