//! Reading the SA's records.

use wire::sa::{
    Attribute, Header, McMemberRecord, Method, NodeRecord, PathRecord, PortInfoRecord, Status,
};
use wire::sa::{member_mask, node_mask, path_mask, port_info_mask};
use wire::{Gid, Guid, Lid, Mgid, Mtu, PKey};

/// One query. An engine never gives the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueryId(pub(crate) u64);

/// The bytes of each record that a query found. There are none if the SA has no such record.
pub type Records = Vec<Vec<u8>>;

/// A request that changes nothing at the SA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub(crate) method: Method,
    pub(crate) attribute: Attribute,
    pub(crate) mask: u64,
    pub(crate) record: Box<[u8; Header::MAX_RECORD_LEN]>,
    /// Whether to ask again with a GetTable if the SA ignores the Get.
    pub(crate) or_table: bool,
}

impl Query {
    /// A Get of the one record whose fields in `mask` are those of `record`.
    pub fn get<const N: usize>(attribute: Attribute, mask: u64, record: &[u8; N]) -> Self {
        const { assert!(N <= Header::MAX_RECORD_LEN) };
        let mut padded = Box::new([0; Header::MAX_RECORD_LEN]);
        padded[..N].copy_from_slice(record);
        Self { method: Method::GET, attribute, mask, record: padded, or_table: false }
    }

    /// A GetTable of every record whose fields in `mask` are those of `record`.
    pub fn table<const N: usize>(attribute: Attribute, mask: u64, record: &[u8; N]) -> Self {
        Self { method: Method::GET_TABLE, ..Self::get(attribute, mask, record) }
    }

    /// This Get, and a GetTable in its place if the SA ignores it. Of MCMemberRecord, a
    /// ConnectX-3's virtual function allows only the GetTable, and some managers only the Get.
    #[must_use]
    pub fn or_table(self) -> Self {
        Self { or_table: self.method == Method::GET, ..self }
    }

    /// The [`McMemberRecord`] of a group, whether or not the port is a member.
    pub fn group(mgid: Mgid) -> Self {
        let record = McMemberRecord { mgid, ..McMemberRecord::default() };
        Self::get(Attribute::MC_MEMBER_RECORD, member_mask::MGID, &record.to_bytes()).or_table()
    }

    /// The [`McMemberRecord`] of a group, if the port `port_gid` is a member.
    pub fn membership(mgid: Mgid, port_gid: Gid) -> Self {
        let record = McMemberRecord { mgid, port_gid, ..McMemberRecord::default() };
        let mask = member_mask::MGID | member_mask::PORT_GID;
        Self::get(Attribute::MC_MEMBER_RECORD, mask, &record.to_bytes()).or_table()
    }

    /// The SA's ClassPortInfo, which any SA gives to any port.
    pub fn class_port_info() -> Self {
        Self::get(Attribute::CLASS_PORT_INFO, 0, &[])
    }

    /// A [`PathRecord`] between two ports in a partition.
    pub fn path(sgid: Gid, dgid: Gid, pkey: PKey) -> Self {
        let pkey = pkey.full();
        let record = PathRecord { sgid, dgid, pkey, path_count: 1, ..PathRecord::default() };
        Self::get(Attribute::PATH_RECORD, path_mask::NEIGHBOUR, &record.to_bytes())
    }

    /// The [`PortInfoRecord`] of the port that has this LID and this number on its node.
    pub fn port_info(lid: Lid, port: u8) -> Self {
        let record = PortInfoRecord::new(lid, port, 0, Mtu::default());
        let mask = port_info_mask::LID | port_info_mask::PORT;
        Self::get(Attribute::PORT_INFO_RECORD, mask, &record.to_bytes())
    }

    /// The [`NodeRecord`] of a port. OpenSM shows none of a port that ours cannot talk to in any
    /// partition.
    pub fn node(port_guid: Guid) -> Self {
        let record = NodeRecord::new(port_guid, Lid::default(), 0, "");
        Self::get(Attribute::NODE_RECORD, node_mask::PORT_GUID, &record.to_bytes())
    }
}

/// Why a query has no result. Each prints as "cause; cure".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QueryError {
    /// The port is not active.
    #[error("{}", crate::output::PORT_DOWN)]
    PortDown,
    /// No reply came in time.
    #[error("{}", crate::output::NO_ANSWER)]
    NoAnswer,
    /// The SA answers other requests, but not this one.
    #[error("the subnet administrator ignores this query; see the subnet manager's trust settings")]
    Ignored,
    /// The SA refused.
    #[error("the subnet administrator refused the query: {0}; see the subnet manager's log")]
    Refused(Status),
    /// [`crate::Engine::MAX_QUERIES`] are pending already.
    #[error("too many queries are pending; try again later")]
    TooMany,
}
