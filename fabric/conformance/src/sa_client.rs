//! Blocking requests to the SA.

use std::time::Duration;

use fabric::{Port, PortInfo, SaChannel};
use wire::sa::{
    Attribute, ClassPortInfo, Header, JoinState, Mad, McMemberRecord, Message, Method, PathRecord,
    Selected, Status, member_mask as mask,
};
use wire::{Gid, Mgid, Mtu, PKey, Rate, ipoib};

use crate::rig::{open, wait_for};
use crate::{Endpoint, Rig, Side, becomes_ready};

const TIMEOUT: Duration = Duration::from_secs(2);

/// One port's client of the SA.
pub struct SaClient {
    port: Box<dyn Port>,
    /// The channel itself.
    pub channel: Box<dyn SaChannel>,
    tid: u32,
}

impl SaClient {
    /// Opens a channel on `port`.
    pub fn new(port: Box<dyn Port>) -> Self {
        Self { channel: port.open_sa().expect("an SA channel"), port, tid: 0 }
    }

    pub(crate) fn open(rig: &dyn Rig, side: Side) -> Self {
        Self::new(open(rig, side))
    }

    pub(crate) fn info(&self) -> PortInfo {
        self.port.info().expect("the port's attributes")
    }

    pub(crate) fn gid(&self) -> Gid {
        self.info().gid
    }

    fn mad<const N: usize>(
        method: Method,
        attribute: Attribute,
        mask: u64,
        record: &[u8; N],
    ) -> Mad {
        Header { method, status: Status::OK, tid: 0, attribute, mask }.with_record(record)
    }

    /// Sends a request once, with a new transaction ID.
    pub fn post(&mut self, mut request: Mad) {
        self.tid += 1;
        request[12..16].copy_from_slice(&self.tid.to_be_bytes());
        let to = self.info().sa_address().expect("an active port");
        self.channel.send(&to, &request, TIMEOUT).expect("the request is sent");
    }

    /// Repeats a request until it is answered: a starting OpenSM ignores some.
    pub fn exchange(&mut self, request: Mad) -> Vec<u8> {
        let receipt = wait_for("the SA's reply", || {
            self.post(request);
            becomes_ready(self.channel.fd(), TIMEOUT);
            self.channel.receive().expect("a working channel")
        });
        let [asked, answered] = [&request[..], &receipt.message].map(|mad| parse(mad).header);
        assert_eq!(receipt.from, self.info().sm_lid);
        assert_eq!(answered.tid & 0xffff_ffff, self.tid.into());
        assert_ne!(answered.tid >> 32, 0, "the upper half of a TID is the kernel's");
        assert_eq!(answered.method, asked.method.response());
        assert_eq!(answered.attribute, asked.attribute);
        receipt.message
    }

    fn ask(&mut self, request: Mad) -> Result<Vec<u8>, Status> {
        let reply = self.exchange(request);
        let Message { header, data, .. } = parse(&reply);
        if header.status == Status::OK { Ok(data.to_vec()) } else { Err(header.status) }
    }

    /// What the SA can do.
    pub fn class_port_info(&mut self) -> ClassPortInfo {
        let reply = self.ask(Self::mad(Method::GET, Attribute::CLASS_PORT_INFO, 0, &[]));
        ClassPortInfo::parse(&reply.expect("the SA's capabilities")).expect("a whole record")
    }

    /// An MCMemberRecord request for this port.
    pub fn member_mad(&self, method: Method, mask: u64, record: McMemberRecord) -> Mad {
        let record = McMemberRecord { port_gid: self.gid(), ..record };
        Self::mad(method, Attribute::MC_MEMBER_RECORD, mask, &record.to_bytes())
    }

    pub(crate) fn member(
        &mut self,
        method: Method,
        mask: u64,
        record: McMemberRecord,
    ) -> Result<McMemberRecord, Status> {
        let data = self.ask(self.member_mad(method, mask, record))?;
        Ok(McMemberRecord::parse(&data).expect("a whole record"))
    }

    /// Joins a partition's broadcast group as Linux does.
    pub fn join_broadcast(&mut self, pkey: PKey) -> Result<McMemberRecord, Status> {
        let mgid = ipoib::Partition::new(pkey).broadcast();
        self.member(Method::SET, mask::JOIN_EXISTING, McMemberRecord { pkey, ..bare(mgid) })
    }

    /// Joins or creates a group with the attributes of OpenSM's default link, as Linux does.
    pub fn join(&mut self, mgid: Mgid, join_state: JoinState) -> Result<McMemberRecord, Status> {
        let record = McMemberRecord { join_state, ..link_group(mgid) };
        self.member(Method::SET, mask::LINK_ATTRIBUTES, record)
    }

    /// Gives up some states, and returns those that remain.
    pub fn leave(&mut self, mgid: Mgid, join_state: JoinState) -> Result<JoinState, Status> {
        let record = McMemberRecord { join_state, ..bare(mgid) };
        Ok(self.member(Method::DELETE, mask::MEMBERSHIP, record)?.join_state)
    }

    pub(crate) fn find(&mut self, mgid: Mgid, mask: u64) -> Result<McMemberRecord, Status> {
        self.member(Method::GET, mask, bare(mgid))
    }

    pub(crate) fn membership(&mut self, mgid: Mgid) -> Result<McMemberRecord, Status> {
        self.find(mgid, mask::MGID | mask::PORT_GID)
    }

    pub(crate) fn table(&mut self) -> Vec<McMemberRecord> {
        let request = self.member_mad(Method::GET_TABLE, mask::PORT_GID, McMemberRecord::default());
        let reply = self.exchange(request);
        let reply = parse(&reply);
        assert_eq!(reply.header.status, Status::OK);
        reply.table().map(|bytes| McMemberRecord::parse(bytes).expect("a whole record")).collect()
    }

    pub(crate) fn path(&mut self, mask: u64, record: PathRecord) -> Result<PathRecord, Status> {
        let record = PathRecord { sgid: self.gid(), path_count: 1, ..record }.to_bytes();
        let data = self.ask(Self::mad(Method::GET, Attribute::PATH_RECORD, mask, &record))?;
        Ok(PathRecord::parse(&data).expect("a whole record"))
    }
}

fn bare(mgid: Mgid) -> McMemberRecord {
    McMemberRecord { mgid, join_state: JoinState::FULL, ..McMemberRecord::default() }
}

fn parse(mad: &[u8]) -> Message<'_> {
    Message::parse(mad).expect("an SA MAD")
}

/// A full join with the attributes that OpenSM gives the default link.
pub(crate) fn link_group(mgid: Mgid) -> McMemberRecord {
    McMemberRecord {
        mgid,
        qkey: Endpoint::QKEY,
        pkey: PKey::DEFAULT,
        mtu: Selected::exactly(Mtu::B2048),
        rate: Selected::exactly(Rate(3)),
        join_state: JoinState::FULL,
        ..McMemberRecord::default()
    }
}
