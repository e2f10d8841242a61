//! The requests that the engine makes, and what counts as a reply to each.

use wire::sa::{
    Attribute, ClassPortInfo, Header, JoinState, Mad, McMemberRecord, Message, Method, PathRecord,
    Status, member_mask, path_mask,
};
use wire::{Gid, Mgid, Mtu};

use crate::{JoinRequest, Query, Records};

/// An Omni-Path manager may name a port by this vendor prefix and its LID, in place of its GUID.
const OMNI_PATH_OUI: u64 = 0x00_066a;

/// A request, less its transaction ID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SaRequest {
    Join { record: McMemberRecord, mask: u64 },
    Leave(McMemberRecord),
    Path(PathRecord),
    Capabilities,
    GroupsOf(Gid),
    Query(Query),
}

/// A reply that fits its request.
#[derive(Debug)]
pub(crate) enum SaReply {
    Member(McMemberRecord),
    Path(PathRecord),
    Capabilities(ClassPortInfo),
    Groups(Vec<McMemberRecord>),
    Records(Records),
    Refused(Status),
    /// The SA is busy or absent, which is treated as no reply.
    Busy,
}

impl SaRequest {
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

    /// Whether every SA answers such a request. Managers and adapters that work well are known
    /// to drop each of the others, so that their silence says nothing about the SA.
    pub fn is_always_answered(&self) -> bool {
        matches!(self, Self::Join { .. } | Self::Path(_) | Self::Capabilities)
    }

    /// The group or port that it is about, for the log.
    pub fn subject(&self) -> Option<Gid> {
        match self {
            Self::Join { record, .. } | Self::Leave(record) => Some(record.mgid.into()),
            Self::Path(record) => Some(record.dgid),
            Self::GroupsOf(port) => Some(*port),
            Self::Capabilities | Self::Query(_) => None,
        }
    }

    pub fn header(&self, tid: u32) -> Header {
        const MEMBER: Attribute = Attribute::MC_MEMBER_RECORD;
        let (method, attribute, mask) = match self {
            Self::Join { mask, .. } => (Method::SET, MEMBER, *mask),
            Self::Leave(_) => (Method::DELETE, MEMBER, member_mask::MEMBERSHIP),
            Self::Path(_) => (Method::GET, Attribute::PATH_RECORD, path_mask::NEIGHBOUR),
            Self::Capabilities => (Method::GET, Attribute::CLASS_PORT_INFO, 0),
            Self::GroupsOf(_) => (Method::GET_TABLE, MEMBER, member_mask::PORT_GID),
            Self::Query(query) => (query.method, query.attribute, query.mask),
        };
        Header { method, status: Status::OK, tid: tid.into(), attribute, mask }
    }

    pub fn to_mad(&self, tid: u32) -> Mad {
        let header = self.header(tid);
        match self {
            Self::Join { record, .. } | Self::Leave(record) => {
                header.with_record(&record.to_bytes())
            }
            Self::Path(record) => header.with_record(&record.to_bytes()),
            Self::Capabilities => header.with_record(&[]),
            &Self::GroupsOf(port_gid) => {
                header.with_record(&McMemberRecord { port_gid, ..Default::default() }.to_bytes())
            }
            Self::Query(query) => header.with_record(&query.record),
        }
    }

    /// What `reply` says, unless it is about something else or impossible.
    pub fn read(&self, reply: &Message<'_>) -> Option<SaReply> {
        let asked = self.header(0);
        let got = reply.header;
        if got.attribute != asked.attribute {
            return None;
        }
        // A kernel with no SA behind it answers with a GetResp, whatever the method was.
        if got.status == Status::BAD_ATTRIBUTE || got.status.0 & Status::BUSY.0 != 0 {
            return Some(SaReply::Busy);
        }
        if !can_answer(asked.method, &got) {
            return None;
        }
        match (self, got.status) {
            (_, Status::OK) => self.read_success(reply),
            (Self::GroupsOf(_), Status::NO_RECORDS) => Some(SaReply::Groups(Vec::new())),
            (Self::Query(_), Status::NO_RECORDS) => Some(SaReply::Records(Vec::new())),
            (_, status) => self.may_be_echoed_in(reply.data).then_some(SaReply::Refused(status)),
        }
    }

    fn read_success(&self, reply: &Message<'_>) -> Option<SaReply> {
        match self {
            Self::Join { record: asked, .. } => {
                let got = McMemberRecord::parse(reply.data).ok().filter(is_usable)?;
                (asked.mgid == got.mgid || asked.mgid == Mgid::ZERO).then_some(SaReply::Member(got))
            }
            Self::Leave(asked) => {
                let got = McMemberRecord::parse(reply.data).ok()?;
                (asked.mgid == got.mgid).then_some(SaReply::Member(got))
            }
            Self::Path(asked) => {
                let got = PathRecord::parse(reply.data).ok()?;
                let usable = got.dlid.is_unicast() && got.mtu.value != Mtu(0);
                let guid = got.dgid.guid();
                let is_the_port = guid == asked.dgid.guid() || guid.0 >> 40 == OMNI_PATH_OUI;
                (usable && is_the_port).then_some(SaReply::Path(got))
            }
            Self::Capabilities => ClassPortInfo::parse(reply.data).ok().map(SaReply::Capabilities),
            Self::GroupsOf(_) => {
                let records = reply.table().map(|bytes| McMemberRecord::parse(bytes).ok());
                records.collect::<Option<_>>().map(SaReply::Groups)
            }
            Self::Query(_) if reply.header.method == Method::GET_TABLE.response() => {
                Some(SaReply::Records(reply.table().map(<[u8]>::to_vec).collect()))
            }
            Self::Query(_) => Some(SaReply::Records(vec![reply.data.to_vec()])),
        }
    }

    /// A refusal echoes the request's record, or carries none.
    fn may_be_echoed_in(&self, data: &[u8]) -> bool {
        let (asked, echoed) = match self {
            Self::Join { record, .. } | Self::Leave(record) => {
                (record.mgid.into(), McMemberRecord::parse(data).map(|echo| echo.mgid.into()))
            }
            Self::Path(record) => (record.dgid, PathRecord::parse(data).map(|echo| echo.dgid)),
            Self::Capabilities | Self::GroupsOf(_) | Self::Query(_) => return true,
        };
        asked == Gid::default() || [asked, Gid::default()].contains(&echoed.unwrap_or_default())
    }
}

/// Whether a reply's method suits the request's. Linux's own client does not look at it, so
/// others have been free to vary: mlx4's proxy answers a Delete with a GetResp.
fn can_answer(asked: Method, reply: &Header) -> bool {
    const GET_RESP: Method = Method::GET.response();
    const GET_TABLE_RESP: Method = Method::GET_TABLE.response();
    match (asked, reply.method) {
        // One record must not pass for a whole table.
        (Method::GET_TABLE, GET_RESP) => reply.status != Status::OK,
        (_, GET_RESP) | (Method::GET, GET_TABLE_RESP) => true,
        (asked, got) => got.0 & 0x7f == asked.0,
    }
}

/// Whether packets could be sent to such a group. An MTU code that we do not know is a large one.
pub(crate) fn is_usable(group: &McMemberRecord) -> bool {
    Gid::from(group.mgid).as_multicast().is_some()
        && group.mlid.is_multicast()
        && group.mtu.value != Mtu(0)
}
