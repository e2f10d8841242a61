//! Which QP is attached to which group, counted apart from membership.

use std::collections::{BTreeMap, VecDeque};

use wire::{Lid, Mgid};

use crate::key::Priority;
use crate::{AttachState, AttachmentInfo, Output, QpId};

const DISPLACED: &str = "the adapter has too little room, and an essential group took this place";

#[derive(Debug, Default)]
struct Attachment {
    count: usize,
    /// The MLID to be attached with. It outlives a loss of the membership.
    mlid: Option<Lid>,
    priority: Priority,
    state: AttachState,
    /// Its place in [`Qp::failed`].
    turn: Option<RetryOrder>,
    /// The group that was detached to make room for it, until it is attached.
    displaced: Option<Mgid>,
    /// [`Qp::freed`] when the attachment was last asked for.
    freed_before: u64,
    /// The failure that stands while a retry is under way.
    retried: Option<AttachState>,
}

impl Attachment {
    fn shown_state(&self) -> &AttachState {
        self.retried.as_ref().unwrap_or(&self.state)
    }
}

type RetryOrder = (Priority, u64);

#[derive(Debug, Default)]
struct Qp {
    groups: BTreeMap<Mgid, Attachment>,
    /// The groups that failed to attach, in the order in which to retry them.
    failed: BTreeMap<RetryOrder, Mgid>,
    failures: u64,
    freed: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Attachments(BTreeMap<QpId, Qp>);

type Outputs = VecDeque<Output>;

impl Attachments {
    pub fn add(&mut self, id: QpId, mgid: Mgid) {
        self.0.entry(id).or_default().groups.entry(mgid).or_default().count += 1;
    }

    pub fn remove(&mut self, id: QpId, mgid: Mgid, outputs: &mut Outputs) {
        self.update(id, mgid, outputs, |attachment| attachment.count -= 1);
    }

    pub fn set_group(
        &mut self,
        id: QpId,
        mgid: Mgid,
        mlid: Lid,
        priority: Priority,
        outputs: &mut Outputs,
    ) {
        self.update(id, mgid, outputs, |attachment| {
            attachment.mlid = Some(mlid);
            attachment.priority = priority;
        });
    }

    pub fn finish(
        &mut self,
        id: QpId,
        (mgid, mlid): (Mgid, Lid),
        result: Result<(), String>,
        outputs: &mut Outputs,
    ) {
        let Some(qp) = self.0.get_mut(&id) else { return };
        let Some(attachment) = qp.groups.get_mut(&mgid) else { return };
        if attachment.state != AttachState::Attaching(mlid) {
            return;
        }
        let has_found_room = attachment.retried.take().is_some() && result.is_ok();
        match result {
            Ok(()) => {
                attachment.state = AttachState::Attached(mlid);
                attachment.displaced = None;
            }
            // Room was made after this attempt, so the failure is out of date.
            Err(_) if attachment.freed_before != qp.freed => {
                attachment.state = AttachState::Waiting
            }
            Err(reason) => qp.attach_failed(id, mgid, reason, outputs),
        }
        self.update(id, mgid, outputs, |_| {});
        if has_found_room {
            self.retry(id, outputs);
        }
    }

    /// Tries one failed attachment again, essential groups first.
    pub fn retry(&mut self, id: QpId, outputs: &mut Outputs) {
        let Some((_, mgid)) = self.0.get_mut(&id).and_then(|qp| qp.failed.pop_first()) else {
            return;
        };
        self.update(id, mgid, outputs, |attachment| {
            attachment.retried = Some(std::mem::take(&mut attachment.state));
        });
    }

    /// Attaches everything again to a QP that has nothing attached.
    pub fn reset(&mut self, id: QpId, outputs: &mut Outputs) {
        outputs.retain(|output| {
            !matches!(output, Output::Attach { qp, .. } | Output::Detach { qp, .. } if *qp == id)
        });
        let Some(qp) = self.0.get_mut(&id) else { return };
        qp.failed.clear();
        let mut mgids: Vec<_> = qp.groups.iter().map(|(mgid, a)| (a.priority, *mgid)).collect();
        mgids.sort_unstable();
        for (_, mgid) in mgids {
            self.update(id, mgid, outputs, |attachment| {
                attachment.state = AttachState::Waiting;
                attachment.retried = None;
                attachment.displaced = None;
            });
        }
    }

    pub fn state(&self, id: QpId, mgid: Mgid) -> Option<&AttachState> {
        Some(self.0.get(&id)?.groups.get(&mgid)?.shown_state())
    }

    pub fn list(&self, mgid: Mgid) -> Vec<AttachmentInfo> {
        let info = |(id, qp): (&QpId, &Qp)| {
            let attachment = qp.groups.get(&mgid)?;
            let state = attachment.shown_state().clone();
            Some(AttachmentInfo { qp: *id, count: attachment.count, state })
        };
        self.0.iter().filter_map(info).collect()
    }

    fn update(
        &mut self,
        id: QpId,
        mgid: Mgid,
        outputs: &mut Outputs,
        change: impl FnOnce(&mut Attachment),
    ) {
        let Some(qp) = self.0.get_mut(&id) else { return };
        if let Some(attachment) = qp.groups.get_mut(&mgid) {
            change(attachment);
            qp.reconcile(id, mgid, outputs);
        }
        if qp.groups.is_empty() {
            self.0.remove(&id);
        }
    }
}

impl Qp {
    fn reconcile(&mut self, qp: QpId, mgid: Mgid, outputs: &mut Outputs) {
        let Some(attachment) = self.groups.get_mut(&mgid) else { return };
        let wanted = attachment.mlid.filter(|_| attachment.count > 0);
        let mut detached = false;
        match attachment.state {
            AttachState::Attaching(_) => return,
            // The old MLID goes first. An adapter at its limit needs the room, and one that
            // ignores MLIDs would take a later detach to mean the new attachment.
            AttachState::Attached(mlid) if wanted != Some(mlid) => {
                outputs.push_back(Output::Detach { qp, mgid, mlid });
                attachment.state = AttachState::Waiting;
                detached = true;
            }
            AttachState::Failed(_) if wanted.is_none() => {
                attachment.turn.take().and_then(|turn| self.failed.remove(&turn));
            }
            _ => {}
        }
        if let (AttachState::Waiting, Some(mlid)) = (&attachment.state, wanted) {
            outputs.push_back(Output::Attach { qp, mgid, mlid });
            attachment.state = AttachState::Attaching(mlid);
            attachment.freed_before = self.freed;
        } else if attachment.count == 0 {
            self.groups.remove(&mgid);
            if detached {
                self.retry_after_detach(qp, outputs);
            }
        }
    }

    /// Detaches one ordinary group in favour of an essential one. If that does not help, the
    /// adapter's limit was not the cause, and the ordinary group is attached again.
    fn attach_failed(&mut self, qp: QpId, mgid: Mgid, reason: String, outputs: &mut Outputs) {
        let Some(&Attachment { priority, displaced, count, .. }) = self.groups.get(&mgid) else {
            return;
        };
        let may_displace = priority != Priority::Ordinary && count > 0 && displaced.is_none();
        if let Some((victim, mlid)) = may_displace.then(|| self.last_ordinary()).flatten() {
            outputs.push_back(Output::Detach { qp, mgid: victim, mlid });
            self.fail(victim, DISPLACED.into());
            if let Some(attachment) = self.groups.get_mut(&mgid) {
                attachment.state = AttachState::Waiting;
                attachment.displaced = Some(victim);
            }
        } else {
            self.fail(mgid, reason);
            displaced.into_iter().for_each(|victim| self.try_again(qp, victim, outputs));
        }
    }

    fn last_ordinary(&self) -> Option<(Mgid, Lid)> {
        self.groups.iter().rev().find_map(|(mgid, attachment)| match attachment.state {
            AttachState::Attached(mlid) if attachment.priority == Priority::Ordinary => {
                Some((*mgid, mlid))
            }
            _ => None,
        })
    }

    fn fail(&mut self, mgid: Mgid, reason: String) {
        let Some(attachment) = self.groups.get_mut(&mgid) else { return };
        self.failures += 1;
        let turn = (attachment.priority, self.failures);
        attachment.state = AttachState::Failed(reason);
        attachment.turn = Some(turn);
        self.failed.insert(turn, mgid);
    }

    fn retry_after_detach(&mut self, qp: QpId, outputs: &mut Outputs) {
        self.freed += 1;
        if let Some((_, &mgid)) = self.failed.first_key_value() {
            self.try_again(qp, mgid, outputs);
        }
    }

    fn try_again(&mut self, qp: QpId, mgid: Mgid, outputs: &mut Outputs) {
        if let Some(attachment) = self.groups.get_mut(&mgid)
            && attachment.turn.take().and_then(|turn| self.failed.remove(&turn)).is_some()
        {
            attachment.state = AttachState::Waiting;
            self.reconcile(qp, mgid, outputs);
        }
    }
}
