//! Which QP is attached to which group, counted apart from membership.

use std::collections::{BTreeMap, VecDeque};

use wire::{Lid, Mgid};

use crate::{AttachmentInfo, Output};

/// The caller's name for a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub u32);

/// Where one QP's attachment to one group stands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AttachState {
    /// The join has not given an MLID yet.
    #[default]
    Waiting,
    /// [`Output::Attach`] has no result yet.
    Attaching(Lid),
    /// The QP receives the group.
    Attached(Lid),
    /// The caller's reason. It is tried again when another attachment of the QP is freed, and by
    /// [`Engine::retry_attachments`](crate::Engine::retry_attachments).
    Failed(String),
}

#[derive(Debug, Default)]
struct Attachment {
    count: usize,
    /// The MLID to be attached with. It outlives a loss of the membership.
    mlid: Option<Lid>,
    state: AttachState,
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

#[derive(Debug, Default)]
struct Qp {
    groups: BTreeMap<Mgid, Attachment>,
    /// The failed groups, by their turn to try again.
    failed: VecDeque<Mgid>,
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

    pub fn set_mlid(&mut self, id: QpId, mgid: Mgid, mlid: Lid, outputs: &mut Outputs) {
        self.update(id, mgid, outputs, |attachment| attachment.mlid = Some(mlid));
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
        attachment.state = match result {
            Ok(()) => AttachState::Attached(mlid),
            // Room was made after this attempt, so the failure is out of date.
            Err(_) if attachment.freed_before != qp.freed => AttachState::Waiting,
            Err(reason) => {
                qp.failed.push_back(mgid);
                AttachState::Failed(reason)
            }
        };
        self.update(id, mgid, outputs, |_| {});
        if has_found_room {
            self.retry(id, outputs);
        }
    }

    /// Tries one failed attachment again, the link's own group first.
    pub fn retry(&mut self, id: QpId, outputs: &mut Outputs) {
        let Some(qp) = self.0.get_mut(&id) else { return };
        let position = qp.failed.iter().position(is_broadcast).unwrap_or(0);
        let Some(mgid) = qp.failed.remove(position) else { return };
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
        let mut mgids: Vec<_> = qp.groups.keys().copied().collect();
        // If the adapter has too little room, the link's own group must get it.
        mgids.sort_by_key(|mgid| !is_broadcast(mgid));
        for mgid in mgids {
            self.update(id, mgid, outputs, |attachment| {
                (attachment.state, attachment.retried) = (AttachState::Waiting, None);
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

fn is_broadcast(mgid: &Mgid) -> bool {
    crate::group::Key::Named(*mgid).is_broadcast()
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
            AttachState::Failed(_) if wanted.is_none() => self.failed.retain(|m| *m != mgid),
            _ => {}
        }
        if let (AttachState::Waiting, Some(mlid)) = (&attachment.state, wanted) {
            outputs.push_back(Output::Attach { qp, mgid, mlid });
            attachment.state = AttachState::Attaching(mlid);
            attachment.freed_before = self.freed;
        } else if attachment.count == 0 {
            self.groups.remove(&mgid);
            if detached {
                self.offer_room(qp, outputs);
            }
        }
    }

    fn offer_room(&mut self, qp: QpId, outputs: &mut Outputs) {
        self.freed += 1;
        if let Some(mgid) = self.failed.pop_front()
            && let Some(attachment) = self.groups.get_mut(&mgid)
        {
            attachment.state = AttachState::Waiting;
            self.reconcile(qp, mgid, outputs);
        }
    }
}
