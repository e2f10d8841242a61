//! The forwarder's outputs and counters. Its tables have no other effect on the outside.

use std::collections::VecDeque;
use std::time::Instant;

use wire::{AddressVector, Mac, Mgid, Qpn};

use super::daemon_station::DaemonStation;
use super::local::copies::Copies;
use crate::{Counters, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Peer(Mac),
    Group(Mgid),
}

/// Asks for the address handle of a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRequest {
    pub destination: Destination,
    pub vector: AddressVector,
    pub qpn: Qpn,
}

#[derive(Debug)]
pub enum Output {
    /// Pass this to the control plane.
    Report(Report),
    /// Write this frame, which starts with its virtio-net header, to the TAP.
    ToHost(Vec<u8>),
    /// Make an address handle, and give the outcome to `Forwarder::handle_address`.
    MakeAddress(AddressRequest),
    /// Make a QP for this guest, and give the outcome to `Forwarder::handle_guest_qp`.
    AddGuest(Mac),
    /// Destroy a guest's QP.
    RemoveGuest(Qpn),
}

#[derive(Default)]
pub struct Outbox {
    pub outputs: VecDeque<Output>,
    pub counters: Counters,
    pub daemon: DaemonStation,
    pub copies: Copies,
}

impl Outbox {
    pub fn report(&mut self, report: Report) {
        self.outputs.push_back(Output::Report(report));
    }

    pub fn write_to_host(&mut self, frame: Vec<u8>) {
        self.outputs.push_back(Output::ToHost(frame));
    }

    /// Writes `frame` to the TAP once for each of `receivers`.
    pub fn copy_to(&mut self, now: Instant, frame: Vec<u8>, receivers: Vec<Mac>) {
        let outcome = self.copies.push(now, frame, receivers);
        self.counters.count(outcome);
    }
}
