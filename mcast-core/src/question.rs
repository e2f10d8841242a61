//! The requests that the engine makes, and what counts as a reply to each.

use wire::sa::{
    Attribute, ClassPortInfo, Header, JoinState, Mad, McMemberRecord, Message, Method, PathRecord,
    Status, member_mask, path_mask,
};
use wire::{Gid, Mgid};

use crate::JoinRequest;

/// A request, less its transaction ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Question {
    Join { record: McMemberRecord, mask: u64 },
    Leave(McMemberRecord),
    Path(PathRecord),
    Capabilities,
    GroupsOf(Gid),
}

/// A reply that fits its request.
#[derive(Debug)]
pub(crate) enum Answer {
    Member(McMemberRecord),
    Path(PathRecord),
    Capabilities(ClassPortInfo),
    Groups(Vec<McMemberRecord>),
    Refused(Status),
    /// Says no more than silence does.
    Busy,
}

impl Question {
    pub fn join(request: &JoinRequest, port_gid: Gid, join_state: JoinState) -> Self {
        let mut record =
            McMemberRecord { port_gid, join_state, proxy_join: false, ..request.record };
        if request.names(member_mask::PKEY) {
            record.pkey = record.pkey.full();
        }
        Self::Join { record, mask: request.mask | member_mask::MEMBERSHIP }
    }

    pub fn leave(mgid: Mgid, port_gid: Gid, join_state: JoinState) -> Self {
        Self::Leave(McMemberRecord { mgid, port_gid, join_state, ..McMemberRecord::default() })
    }

    fn header(&self, tid: u32) -> Header {
        const MEMBER: Attribute = Attribute::MC_MEMBER_RECORD;
        let (method, attribute, mask) = match *self {
            Self::Join { mask, .. } => (Method::SET, MEMBER, mask),
            Self::Leave(_) => (Method::DELETE, MEMBER, member_mask::MEMBERSHIP),
            Self::Path(_) => (Method::GET, Attribute::PATH_RECORD, path_mask::NEIGHBOUR),
            Self::Capabilities => (Method::GET, Attribute::CLASS_PORT_INFO, 0),
            Self::GroupsOf(_) => (Method::GET_TABLE, MEMBER, member_mask::PORT_GID),
        };
        Header { method, status: Status::OK, tid: tid.into(), attribute, mask }
    }

    pub fn to_mad(self, tid: u32) -> Mad {
        let header = self.header(tid);
        match self {
            Self::Join { record, .. } | Self::Leave(record) => {
                header.with_record(&record.to_bytes())
            }
            Self::Path(record) => header.with_record(&record.to_bytes()),
            Self::Capabilities => header.with_record(&[]),
            Self::GroupsOf(port_gid) => {
                header.with_record(&McMemberRecord { port_gid, ..Default::default() }.to_bytes())
            }
        }
    }

    /// What `reply` says, unless it is about something else or impossible.
    pub fn read(&self, reply: &Message<'_>) -> Option<Answer> {
        let (asked, got) = (self.header(0), reply.header);
        if got.attribute != asked.attribute {
            return None;
        }
        // A kernel with no SA behind it answers with a GetResp, whatever the method was.
        if got.status == Status::BAD_ATTRIBUTE || got.status.0 & Status::BUSY.0 != 0 {
            return Some(Answer::Busy);
        }
        if got.method != asked.method.response() {
            return None;
        }
        match (self, got.status) {
            (_, Status::OK) => self.read_success(reply),
            (Self::GroupsOf(_), Status::NO_RECORDS) => Some(Answer::Groups(Vec::new())),
            (_, status) => self.may_be_echoed_in(reply.data).then_some(Answer::Refused(status)),
        }
    }

    fn read_success(&self, reply: &Message<'_>) -> Option<Answer> {
        match self {
            Self::Join { record: asked, .. } => {
                let got = McMemberRecord::parse(reply.data).ok().filter(is_usable)?;
                (asked.mgid == got.mgid || asked.mgid == Mgid::ZERO).then_some(Answer::Member(got))
            }
            Self::Leave(asked) => {
                let got = McMemberRecord::parse(reply.data).ok()?;
                (asked.mgid == got.mgid).then_some(Answer::Member(got))
            }
            Self::Path(asked) => {
                let got = PathRecord::parse(reply.data).ok()?;
                let usable = got.dlid.is_unicast() && got.mtu.value.bytes().is_some();
                (usable && asked.dgid == got.dgid).then_some(Answer::Path(got))
            }
            Self::Capabilities => ClassPortInfo::parse(reply.data).ok().map(Answer::Capabilities),
            Self::GroupsOf(_) => {
                let records = reply.table().map(|bytes| McMemberRecord::parse(bytes).ok());
                records.collect::<Option<_>>().map(Answer::Groups)
            }
        }
    }

    /// A refusal echoes the request's record, or carries none.
    fn may_be_echoed_in(&self, data: &[u8]) -> bool {
        let (asked, echoed) = match self {
            Self::Join { record, .. } | Self::Leave(record) => {
                (record.mgid.into(), McMemberRecord::parse(data).map(|echo| echo.mgid.into()))
            }
            Self::Path(record) => (record.dgid, PathRecord::parse(data).map(|echo| echo.dgid)),
            Self::Capabilities | Self::GroupsOf(_) => return true,
        };
        asked == Gid::default() || [asked, Gid::default()].contains(&echoed.unwrap_or_default())
    }
}

/// Whether packets could be sent to such a group.
pub(crate) fn is_usable(group: &McMemberRecord) -> bool {
    Gid::from(group.mgid).as_multicast().is_some()
        && group.mlid.is_multicast()
        && group.mtu.value.bytes().is_some()
}
