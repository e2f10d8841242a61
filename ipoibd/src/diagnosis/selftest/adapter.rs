//! The steps that run the conformance suite's cases for one port, and put them into words.

use fabric_conformance::{Failure, Loopback, Multicast, Outcome};
use rustix::io::Errno;

use super::progress::{REPORT_IT, Step};
use crate::diagnosis::Diagnosis;

/// A step's name, and its case. The case is told whether the port reaches itself.
type Case = (&'static str, fn(&mut Loopback, Step, bool) -> Outcome);

/// If the first of these fails, so would all the others.
pub const CASES: [Case; 8] = [
    ("unicast", |loopback, step, arrives| {
        loopback.port_reaches_itself()?;
        delivered(step, arrives, "a datagram to this port");
        Ok(())
    }),
    ("inline sends", |loopback, step, arrives| {
        match loopback.inline_sends_arrive()? {
            0 => step.note("the adapter has none, so it reads short datagrams from memory too"),
            limit => delivered(step, arrives, &format!("an inline datagram of {limit} bytes")),
        }
        Ok(())
    }),
    ("chained sends", |loopback, step, arrives| {
        let count = loopback.chains_keep_their_order()?;
        delivered(step, arrives, &format!("a chain of {count} datagrams with one completion"));
        Ok(())
    }),
    ("full MTU", |loopback, step, arrives| {
        let mtu = loopback.full_mtu_arrives()?;
        delivered(step, arrives, &format!("a datagram of {mtu} bytes"));
        Ok(())
    }),
    ("CQ events", |loopback, step, _| {
        loopback.arming_notifies()?;
        step.ok("each arming of the CQ raises one");
        Ok(())
    }),
    ("SRQ", |loopback, step, arrives| {
        loopback.srq_serves_its_qp()?;
        delivered(step, arrives, "a datagram to a QP with a shared receive queue");
        Ok(())
    }),
    ("async events", |loopback, step, _| {
        if loopback.last_wqe_is_reported()? {
            step.ok("a failed QP reports its last work request");
        } else {
            step.note("a failed QP raises none, so the daemon waits 250 ms to remove a guest's");
        }
        Ok(())
    }),
    ("QP repair", |loopback, step, _| {
        loopback.failed_qp_is_repaired()?;
        step.ok("a QP works again after a failed send and after the error state");
        Ok(())
    }),
];

pub fn multicast(loopback: Loopback, step: Step, arrives: bool) -> Outcome {
    let Multicast { attach_time, returns_to_sender } = loopback.multicast_loops_back()?;
    let attach = format!("an attachment takes {} ms", attach_time.as_millis());
    let own_copy = if returns_to_sender { "the daemon drops" } else { "the adapter blocks" };
    if arrives {
        step.ok(format!("it loops back to the port; {own_copy} the sender's own copy; {attach}"));
    } else {
        delivered(step, arrives, &format!("{attach}, and a datagram to the group"));
    }
    Ok(())
}

pub fn delivered(step: Step, arrives: bool, what: &str) {
    if arrives {
        step.ok(format!("{what} arrives whole"));
    } else {
        step.note(format!("{what} is sent; its arrival was not tried"));
    }
}

impl From<Failure> for Diagnosis {
    fn from(failure: Failure) -> Self {
        let hint = match failure {
            Failure::Refused(error) => return refusal(error),
            Failure::NeverCompleted => "the send queue is stalled; check the link with `ibstat`",
            Failure::Lost { .. } => "look for the port's drops with `perfquery`",
            Failure::Completed(_) | Failure::Wrong(_) => return failure.to_string().into(),
        };
        Self::new(failure.to_string(), format!("{hint}; then {REPORT_IT}"))
    }
}

/// The usual cures speak of the daemon's settings, which do not apply here.
pub fn refusal(error: fabric::Error) -> Diagnosis {
    const IN_USE: &str = "the adapter has no QPs or other resources left; `rdma resource show qp` \
                          lists those who use them";
    let errno = error.io_error().and_then(Errno::from_io_error);
    let cure = match error {
        fabric::Error::QueueTooLong { .. } => {
            "the daemon needs 256 sends; raise the limit in the driver's module parameters"
        }
        fabric::Error::AttachmentsExhausted => {
            "have other programs on the adapter leave some groups"
        }
        _ if matches!(errno, Some(Errno::NOMEM | Errno::AGAIN)) => IN_USE,
        _ => return error.into(),
    };
    Diagnosis::new(error.to_string(), cure)
}
