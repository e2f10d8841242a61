//! The only joins and leaves that `selftest` sends.
//!
//! The SA keeps one membership for each port and group, and a leave takes a join state from every
//! program on the port. So there are two kinds of join, and nobody else can hold either:
//!
//! - A scratch group has 80 random bits in its MGID.
//! - A group that `--peer` must send to is joined as a send-only non-member. Neither the kernel nor
//!   the daemon's interfaces use that state, and leaving it keeps the port's other states.

use std::time::Duration;

use mcast_core::JoinRequest;
use serde::{Deserialize, Serialize};
use wire::Mgid;
use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Method, Status, member_mask as mask};

use super::progress::{Message, Progress};
use super::sa::{Answer, Request, SaClient};
use crate::diagnosis::Diagnosis;

pub const IGNORED: &str = "the SA answers other requests but not a leave; a ConnectX-3's virtual \
                           function does so for a group that has been left, and elsewhere the \
                           membership may remain";

/// One join state of the port in one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    mgid: [u8; 16],
    state: u8,
}

/// How leaves have ended. The worst comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leave {
    Done,
    /// The join never arrived, or an earlier try has left the group.
    NotHeld,
    Ignored,
}

/// A group's record, or the status with which its join was refused.
pub type Joined = Result<McMemberRecord, Status>;

/// The memberships that the worker may have.
pub struct Memberships<'a> {
    progress: Progress<'a>,
    held: Vec<Membership>,
}

impl<'a> Memberships<'a> {
    pub fn new(progress: Progress<'a>) -> Self {
        Self { progress, held: Vec::new() }
    }

    /// Creates a group that has the attributes of `link`, as the daemon does.
    pub fn join_scratch(
        &mut self,
        sa: &mut SaClient,
        link: &McMemberRecord,
        join_state: JoinState,
    ) -> Result<Joined, Diagnosis> {
        let mut mgid = link.mgid;
        fastrand::fill(&mut mgid.0[6..]);
        // An IPv4 group has zeros here, and the daemon's next start removes what a crash has left.
        mgid.0[6] |= 0x80;
        let JoinRequest { record, mask, .. } = JoinRequest::listener(mgid, link);
        self.join(sa, McMemberRecord { join_state, ..record }, mask)
    }

    /// Joins a scratch group once more, in the form that the daemon has for the broadcast group.
    pub fn rejoin_scratch(
        &mut self,
        sa: &mut SaClient,
        group: &McMemberRecord,
    ) -> Result<Joined, Diagnosis> {
        let JoinRequest { record, mask, .. } = JoinRequest::broadcast(Partition::new(group.pkey));
        self.join(
            sa,
            McMemberRecord { mgid: group.mgid, join_state: JoinState::FULL, ..record },
            mask,
        )
    }

    /// Lets the port send to a group that others may hold. It cannot create the group.
    pub fn join_to_send(
        &mut self,
        sa: &mut SaClient,
        partition: Partition,
        mgid: Mgid,
    ) -> Result<Joined, Diagnosis> {
        let JoinRequest { record, mask, .. } = JoinRequest::broadcast(partition);
        let join_state = JoinState::SEND_ONLY_NON_MEMBER;
        self.join(sa, McMemberRecord { mgid, join_state, ..record }, mask)
    }

    fn join(
        &mut self,
        sa: &mut SaClient,
        record: McMemberRecord,
        mask: u64,
    ) -> Result<Joined, Diagnosis> {
        let membership = Membership { mgid: record.mgid.0, state: record.join_state.0 };
        let is_new = !self.held.contains(&membership);
        if is_new {
            self.progress.send(Message::Joining(membership));
            self.held.push(membership);
        }
        let record = McMemberRecord { port_gid: sa.port().gid, ..record };
        let status =
            match sa.ask(Request::member(Method::SET, mask, &record), SaClient::PATIENTLY)? {
                Answer::Silence => return Err(sa.silent().context("a join has no answer")),
                Answer::Refused(status) => status,
                answer => match answer.first().map(McMemberRecord::parse) {
                    Some(Ok(group)) if group.mgid == record.mgid && is_usable(&group) => {
                        return Ok(Ok(group));
                    }
                    Some(_) => {
                        let cause = "the SA has answered a join with a record that cannot be used";
                        return Err(Diagnosis::new(cause, "read the subnet manager's log"));
                    }
                    None => Status::NO_RECORDS,
                },
            };
        if is_new {
            self.held.pop();
            self.progress.send(Message::Left(membership));
        }
        Ok(Err(status))
    }

    /// A leave that is ignored stays with the supervisor, which tries it once more.
    pub fn leave_all(&mut self, sa: &mut SaClient) -> Result<Leave, Diagnosis> {
        let outcome = leave(sa, &self.held, SaClient::PATIENTLY)?;
        let left = self.held.drain(..).filter(|_| outcome != Leave::Ignored);
        left.for_each(|membership| self.progress.send(Message::Left(membership)));
        Ok(outcome)
    }
}

pub fn is_usable(group: &McMemberRecord) -> bool {
    group.mlid.is_multicast() && group.mtu.value.clamped().bytes().is_some()
}

/// Sends each leave even to a silent SA, since perhaps only its replies are lost.
pub fn leave(
    sa: &mut SaClient,
    memberships: &[Membership],
    patience: Duration,
) -> Result<Leave, Diagnosis> {
    let port_gid = sa.port().gid;
    let request = |&Membership { mgid, state }: &Membership| {
        let (mgid, join_state) = (Mgid(mgid), JoinState(state));
        let record = McMemberRecord { mgid, port_gid, join_state, ..McMemberRecord::default() };
        Request::member(Method::DELETE, mask::MEMBERSHIP, &record)
    };
    let patience = patience.min(SaClient::PATIENTLY) / 4;
    let answers = sa.ask_all(&memberships.iter().map(request).collect::<Vec<_>>(), patience * 3)?;
    let is_silent = answers.contains(&Answer::Silence)
        && sa.ask(Request::class_port_info(), patience)? == Answer::Silence;
    let remains = |cause: String| {
        let cure = "check the subnet manager with `sminfo`; a membership that is left behind does \
                    no harm, and goes when the manager restarts or the port goes down";
        Diagnosis::new(format!("{cause}, so a membership may be left behind"), cure)
    };
    answers.into_iter().try_fold(Leave::Done, |worst, answer| {
        Ok(worst.max(match answer {
            Answer::Records(records) if !records.is_empty() => Leave::Done,
            Answer::Records(_) | Answer::Refused(Status::INVALID_REQUEST) => Leave::NotHeld,
            Answer::Refused(status) => {
                return Err(remains(format!("the SA has refused a leave with {status}")));
            }
            Answer::Silence if is_silent => return Err(remains(sa.silent().cause)),
            Answer::Silence => Leave::Ignored,
        }))
    })
}
