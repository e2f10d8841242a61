//! The messages on the control socket: one JSON object a line, each way.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU64;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord};
use wire::{Lid, Mgid, Mtu, PKey, QKey, Rate};

use crate::config::{InterfaceTable, value};
use crate::diagnosis::Diagnosis;
use crate::report::{Groups, Neighbours, Reachability, Stats, Status, Target, plain};

/// Changes only when a client of the one before would be misled.
pub const VERSION: u64 = 1;

/// A client's own number for one of its memberships.
pub type MembershipId = u64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Status {},
    Groups {},
    Neighbours {},
    Stats {},
    Join(JoinSpec),
    Attach { id: MembershipId },
    Detach { id: MembershipId },
    Cancel { id: MembershipId },
    Lookup { interface: Option<String>, group: Option<GroupName> },
    Capture { interface: Option<String>, count: Option<NonZeroU64>, sa: Option<bool> },
    Diagnose { target: Target, interface: Option<String> },
    Reload { force: Option<bool> },
    Add { interface: Box<InterfaceTable>, owner: Option<String> },
    Remove { name: String, force: Option<bool> },
    Takeover { name: String, timeout: Option<f64>, force: Option<bool> },
    Handback { name: String },
}

impl Request {
    pub fn parse(line: &[u8]) -> Result<Self, Refusal> {
        let bad = |error: serde_json::Error| Refusal::new(Code::BadRequest, error.to_string());
        let mut fields: serde_json::Map<_, _> = serde_json::from_slice(line).map_err(bad)?;
        if fields.remove("version").is_none_or(|version| version != VERSION) {
            let message = format!("this daemon needs \"version\": {VERSION} in each request");
            return Err(Refusal::new(Code::Version, message));
        }
        serde_json::from_value(fields.into()).map_err(bad)
    }
}

/// The membership that a client wants. Attributes left out are the link's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JoinSpec {
    pub id: MembershipId,
    /// Gives the port, the partition and the QP. May be left out if there is only one.
    pub interface: Option<String>,
    pub group: GroupName,
    /// Exactly these states. `None` is a full member, or a sender if `send_only`.
    #[serde(default, with = "plain")]
    pub join_state: Option<JoinState>,
    /// Whichever send-only state the SA supports.
    #[serde(default)]
    pub send_only: bool,
    /// As the client wrote it: see [`JoinSpec::attaches`].
    pub attach: Option<bool>,
    /// Whether the join may create the group.
    #[serde(default)]
    pub create: bool,
    #[serde(default, with = "plain")]
    pub qkey: Option<QKey>,
    #[serde(default, with = "plain")]
    pub mtu: Option<Mtu>,
    pub sl: Option<u8>,
    #[serde(default, with = "plain", rename = "rate_mbps")]
    pub rate: Option<Rate>,
}

impl JoinSpec {
    pub fn check(&self) -> Result<(), Refusal> {
        let fault = if self.join_state.is_some_and(JoinState::is_empty) {
            "`join_state` is empty"
        } else if self.join_state.is_some() && self.send_only {
            "give `join_state` or `send_only`, not both"
        } else if self.sl.is_some_and(|sl| sl > 15) {
            "`sl` is above 15"
        } else if self.mtu == Some(Mtu(0)) || self.rate == Some(Rate(0)) {
            "`mtu` and `rate_mbps` cannot be 0"
        } else if self.group == GroupName::Mgid(Mgid::ZERO) && !self.create {
            "the MGID :: asks for a new group, so it needs `create`"
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::BadRequest, fault))
    }

    /// Whether to attach the interface's QP: by default, only for a member that receives.
    pub fn attaches(&self) -> bool {
        let receiving = JoinState::FULL | JoinState::NON_MEMBER;
        let receives = self.join_state.map_or(!self.send_only, |own| !(own & receiving).is_empty());
        self.attach.unwrap_or(receives)
    }
}

/// A group, as a client names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum GroupName {
    /// [`Mgid::ZERO`] asks the SA to choose.
    Mgid(Mgid),
    /// A multicast address, or 255.255.255.255 for the broadcast group.
    Ip(IpAddr),
}

impl GroupName {
    /// The group's MGID on the given link.
    pub fn mgid(self, link: Partition) -> Mgid {
        match self {
            Self::Mgid(mgid) => mgid,
            Self::Ip(group) => link.group(group),
        }
    }
}

impl FromStr for GroupName {
    type Err = Diagnosis;

    /// MGIDs and IPv6 groups look alike, so a prefix may say which is meant. Without one, an
    /// MGID is what has the transient flag alone and a signature, such as `ff12:401b:`.
    fn from_str(text: &str) -> Result<Self, Diagnosis> {
        let mgid = |text: &str| text.parse().ok().map(Self::Mgid);
        let ip = |text: &str| {
            let is_group = |ip: &IpAddr| ip.is_multicast() || *ip == Ipv4Addr::BROADCAST;
            text.parse().ok().filter(is_group).map(Self::Ip)
        };
        let name = match (text.split_once(':'), text.parse()) {
            (Some(("mgid", rest)), _) => mgid(rest),
            (Some(("ip", rest)), _) => ip(rest),
            (_, Ok(Mgid::ZERO)) => mgid(text),
            (_, Ok(Mgid([_, 0x10..=0x1f, high, low, ..]))) if [high, low] != [0, 0] => mgid(text),
            _ if text == "broadcast" => Some(Self::Ip(Ipv4Addr::BROADCAST.into())),
            _ => ip(text),
        };
        let cure = "give an IP group such as 239.1.2.3 or ff05::2, an MGID such as \
                    ff12:401b:ffff::1, or `broadcast`";
        name.ok_or_else(|| value::invalid(text, "a multicast group", cure))
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mgid(mgid) => mgid.fmt(f),
            Self::Ip(group) => group.fmt(f),
        }
    }
}

impl TryFrom<String> for GroupName {
    type Error = Diagnosis;

    fn try_from(text: String) -> Result<Self, Diagnosis> {
        text.parse()
    }
}

impl From<GroupName> for String {
    fn from(name: GroupName) -> Self {
        match name {
            GroupName::Mgid(mgid) => format!("mgid:{mgid}"),
            GroupName::Ip(group) => format!("ip:{group}"),
        }
    }
}

/// A line from the daemon. Each request gets one that is not an event, in order.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    Ok,
    Error(Refusal),
    Status(Status),
    Groups(Groups),
    Neighbours(Neighbours),
    Stats(Stats),
    Record(GroupRecord),
    Diagnosis(Reachability),
    Reloaded(Reloaded),
    Added(Added),
    Transferred(Transferred),
    Event {
        id: MembershipId,
        #[serde(flatten)]
        event: MembershipEvent,
    },
}

impl Message {
    /// The message's line on the socket.
    pub fn encode(&self) -> std::io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        Ok(line)
    }
}

/// What came of a reload.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reloaded {
    /// Each part of the files that is not in force, with its cause.
    pub failures: Vec<String>,
    /// What was done as asked, and may not have been meant.
    pub warnings: Vec<String>,
}

/// The interface that a request to add one has made, or has found made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Added {
    /// With its placeholders filled in.
    pub name: String,
}

/// What came of a takeover or a handback.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transferred {
    /// The one that was named, and the children that went with it.
    pub interfaces: Vec<String>,
    /// The neighbours whose answers have confirmed a takeover.
    pub answered: Vec<IpAddr>,
    /// What has not moved along, or may undo the move.
    pub warnings: Vec<String>,
}

/// News of one membership.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum MembershipEvent {
    /// Also after each loss, when the MLID may differ.
    Joined(GroupRecord),
    /// Unless `retrying`, no event follows.
    Failed { reason: String, retrying: bool },
    /// The daemon joins again by itself.
    Lost { reason: String },
    /// The membership stands, but the interface's QP does not receive.
    AttachFailed { reason: String },
}

/// All that a verbs program needs to attach its own QP to a group, and to send to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRecord {
    #[serde(with = "plain")]
    pub mgid: Mgid,
    #[serde(with = "plain")]
    pub mlid: Lid,
    #[serde(with = "plain")]
    pub qkey: QKey,
    #[serde(with = "plain")]
    pub pkey: PKey,
    #[serde(with = "plain")]
    pub mtu: Mtu,
    pub sl: u8,
    #[serde(with = "plain", rename = "rate_mbps")]
    pub rate: Rate,
    pub tclass: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    #[serde(with = "plain")]
    pub join_state: JoinState,
}

impl From<McMemberRecord> for GroupRecord {
    fn from(record: McMemberRecord) -> Self {
        Self {
            mgid: record.mgid,
            mlid: record.mlid,
            qkey: record.qkey,
            pkey: record.pkey,
            mtu: record.mtu.value,
            sl: record.sl,
            rate: record.rate.value,
            tclass: record.tclass,
            flow_label: record.flow_label,
            hop_limit: record.hop_limit,
            join_state: record.join_state,
        }
    }
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{diagnosis}")]
#[serde(from = "RefusalFields", into = "RefusalFields")]
pub struct Refusal {
    pub code: Code,
    pub diagnosis: Diagnosis,
}

impl Refusal {
    /// `why` is an error, a [`Diagnosis`], or the text of a cause that has no cure.
    pub fn new(code: Code, why: impl Into<Diagnosis>) -> Self {
        Self { code, diagnosis: why.into() }
    }

    pub fn stopping() -> Self {
        Self::new(Code::Unavailable, "the daemon is stopping")
    }
}

/// A refusal on the socket, where `message` is the whole text.
#[derive(Serialize, Deserialize)]
struct RefusalFields {
    code: Code,
    message: String,
    #[serde(flatten)]
    details: Option<Diagnosis>,
}

impl From<Refusal> for RefusalFields {
    fn from(Refusal { code, diagnosis }: Refusal) -> Self {
        Self { code, message: diagnosis.to_string(), details: Some(diagnosis) }
    }
}

impl From<RefusalFields> for Refusal {
    fn from(RefusalFields { code, message, details }: RefusalFields) -> Self {
        Self { code, diagnosis: details.unwrap_or_else(|| message.into()) }
    }
}

/// The kind of a refusal, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    BadRequest,
    Version,
    /// No such interface, membership or held group.
    NotFound,
    /// It cannot be done now, as while the link is down.
    Unavailable,
    Quota,
    Timeout,
    /// The client did not read its events.
    Overflow,
    /// Only root and the daemon's user may change the interfaces.
    Forbidden,
    /// The name is taken, or the interface has guests or comes from a file.
    Conflict,
    /// The change was tried, and could not be made.
    Failed,
}
