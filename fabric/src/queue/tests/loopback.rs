//! Loopback sends that fail. They share no state, and so need no loom.

use wire::AddressVector;

use super::adapter::Adapter;
use crate::queue::loopback::LoopbackQp;
use crate::raw::QpHints;
use crate::{Error, Port, Result};

fn run(adapter: &Adapter, datagram: [&[u8]; 2]) -> Result<Vec<Vec<u8>>> {
    let loopback = LoopbackQp::new(1, |memory, sizes| {
        adapter.create_qp(memory, sizes, QpHints::default()).ok()
    })
    .unwrap();
    loopback.run(&AddressVector::default(), 3, &[datagram])
}

#[test]
fn datagrams_that_never_arrive_give_an_empty_result() {
    let adapter = Adapter::new();
    assert_eq!(run(&adapter, [b"head", b"tail"]).unwrap(), [[0; 0]; 0]);
    assert!(adapter.view().sends[0].needs_checksum);
    assert_eq!(adapter.view().pkey_index, 3);
    assert_eq!(adapter.transmit(1), [b"head"]);
}

#[test]
fn a_refused_or_oversized_datagram_is_an_error() {
    let adapter = Adapter::new();
    assert!(run(&adapter, [&[0; 400], &[0; 400]]).is_err());
    assert!(adapter.view().sends.is_empty());
    adapter.view().refuses_sends = true;
    assert!(matches!(run(&adapter, [b"head", b""]), Err(Error::QueueFull)));
}
