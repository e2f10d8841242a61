//! The jobs that workers give to QP control, and their results.

use fabric::{Address, Event, QpControl};
use offload::AdapterChecksums;
use wire::{Lid, Mac, Mgid, Qpn};

use crate::forwarder::AddressRequest;
use crate::{LinkConfig, Report};

/// Counts the queue pairs of an interface, so that nothing of one is used with the next.
pub type Epoch = u64;

/// From a worker to QP control.
pub enum Job {
    /// Destroys the present queue pair, once the workers have returned all its `rings`.
    Replace {
        replacement: Option<Box<QpControl>>,
        epoch: Epoch,
        rings: usize,
        /// The report to send once the old queue pair is destroyed, if it has failed.
        failure_report: Option<Report>,
    },
    ProveChecksums(LinkConfig),
    SetKeys(LinkConfig),
    MakeAddress(AddressRequest),
    NoteEvent(Event),
    Maintain(Maintenance),
    Attach(Mgid, Lid),
    Detach(Mgid, Lid),
    /// Makes a QP that only receives. It keeps its number until it is removed or the epoch ends.
    AddGuest(Mac),
    /// This has no result.
    RemoveGuest(Qpn),
}

/// What a worker has found that the QP needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Maintenance {
    DestroyAddresses,
    CheckGuests,
    Repair,
}

/// From QP control to the first worker.
pub enum JobResult {
    Destroyed(Report),
    ChecksumsProven(AdapterChecksums),
    KeysSet(LinkConfig, fabric::Result<()>),
    AddressMade(AddressRequest, Option<Address>),
    ErrorNoted,
    /// Whether the QP had to be repaired.
    Maintained(fabric::Result<bool>),
    Attached(Mgid, Lid, fabric::Result<()>),
    Detached(Mgid, Lid),
    /// The QP can receive with the link's present keys.
    GuestAdded(Mac, fabric::Result<Qpn>),
    GuestRepaired,
}
