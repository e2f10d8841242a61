//! Trials that come to nothing. They share no state, and so need no loom.

use wire::AddressVector;

use super::adapter::Adapter;
use crate::queue::trial::Trial;
use crate::raw::QpHints;
use crate::{Error, Port, Result};

fn run(adapter: &Adapter, datagram: [&[u8]; 2]) -> Result<Vec<Vec<u8>>> {
    let trial =
        Trial::new(1, |memory, sizes| adapter.create_qp(memory, sizes, QpHints::default()).ok())
            .unwrap();
    trial.run(&AddressVector::default(), 3, &[datagram])
}

#[test]
fn a_trial_that_gets_no_answer_ends_empty() {
    let adapter = Adapter::new();
    assert_eq!(run(&adapter, [b"head", b"tail"]).unwrap(), [[0; 0]; 0]);
    assert!(adapter.view().sends[0].needs_checksum);
    assert_eq!(adapter.view().pkey_index, 3);
    assert_eq!(adapter.transmit(1), [b"head"]);
}

#[test]
fn a_refused_or_oversized_datagram_ends_the_trial() {
    let adapter = Adapter::new();
    assert!(run(&adapter, [&[0; 400], &[0; 400]]).is_err());
    assert!(adapter.view().sends.is_empty());
    adapter.view().refuses_sends = true;
    assert!(matches!(run(&adapter, [b"head", b""]), Err(Error::QueueFull)));
}
