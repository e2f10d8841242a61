//! A model of OpenSM's subnet administrator, with the quirks that a client must survive.

use std::collections::{BTreeMap, BTreeSet};

use wire::ipoib::Partition;
use wire::sa::{
    Attribute, ClassPortInfo, Header, JoinState, McMemberRecord, Message, Method, PathRecord,
    Selected, Status, member_mask as mask,
};
use wire::{Gid, Guid, Lid, Mgid, Mtu, PKey, QKey, Rate};

pub const SM_LID: Lid = Lid(1);
pub const LINK: Partition = Partition::new(PKey::DEFAULT);
const SA_CHOSEN_PREFIX: u128 = 0xff12_a01b << 96;

/// The GID of the `index`th port.
pub fn gid(index: u64) -> Gid {
    Gid::new(Gid::DEFAULT_PREFIX, Guid(0x0014_05a1_b2c3_0000 + index))
}

/// The port with that GID, in the default partition and in partition 1.
pub fn port(gid: Gid) -> mcast_core::Port {
    let pkeys = vec![PKey::DEFAULT, PKey(0x8001)];
    mcast_core::Port { gid, sm_lid: SM_LID, active_mtu: Mtu::B2048, pkeys }
}

/// The MGID of 239.0.0.0 plus `index`.
pub fn group(index: u32) -> Mgid {
    LINK.group(std::net::Ipv4Addr::from_bits(0xef00_0000 + index).into())
}

/// A broadcast group with OpenSM's default attributes.
pub fn link_record(link: Partition) -> McMemberRecord {
    McMemberRecord {
        mgid: link.broadcast(),
        qkey: QKey(0xb1b),
        mtu: Selected::exactly(Mtu::B2048),
        pkey: link.pkey(),
        rate: Selected::exactly(Rate(3)),
        ..McMemberRecord::default()
    }
}

pub struct Group {
    pub record: McMemberRecord,
    /// How many ports keep it alive. The partition file counts as one.
    pub sustainers: usize,
}

pub struct Sa {
    pub groups: BTreeMap<Mgid, Group>,
    pub members: BTreeMap<(Guid, Mgid), JoinState>,
    pub free_mlids: BTreeSet<u16>,
    pub offers_send_only_full: bool,
    last_chosen: u128,
}

impl Sa {
    /// An SA whose partition file has these broadcast groups, and whose 128 MLIDs start at `mlid`.
    pub fn new(links: &[McMemberRecord], mlid: u16) -> Self {
        let mut sa = Self {
            groups: BTreeMap::new(),
            members: BTreeMap::new(),
            free_mlids: (mlid..mlid + 128).collect(),
            offers_send_only_full: true,
            last_chosen: 0,
        };
        for link in links {
            sa.create(*link, 1).expect("an MLID is free");
        }
        sa
    }

    pub fn states_of(&self, port: Gid) -> BTreeMap<Mgid, JoinState> {
        let all = (port.guid(), Mgid::ZERO)..=(port.guid(), Mgid([0xff; 16]));
        self.members.range(all).map(|((_, mgid), state)| (*mgid, *state)).collect()
    }

    pub fn answer(&mut self, request: &[u8]) -> Vec<u8> {
        let Message { header, data, .. } = Message::parse(request).expect("a well-formed request");
        // The kernel puts its own number in the upper half.
        let tid = header.tid | 7 << 32;
        let reply = |status| Header { method: header.method.response(), status, tid, ..header };
        if header.attribute == Attribute::CLASS_PORT_INFO {
            let capabilities2 = u32::from(self.offers_send_only_full) << 12;
            let info = ClassPortInfo { capabilities2, ..ClassPortInfo::default() };
            return reply(Status::OK).with_record(&info.to_bytes()).to_vec();
        }
        if header.attribute == Attribute::PATH_RECORD {
            let asked = PathRecord::parse(data).expect("a path record");
            let dlid = Lid((asked.dgid.guid().0 & 0xffff) as u16);
            let status = if dlid.is_unicast() { Status::OK } else { Status::NO_RECORDS };
            let path = PathRecord { dlid, mtu: Selected::exactly(Mtu::B4096), ..asked };
            return reply(status).with_record(&path.to_bytes()).to_vec();
        }
        let asked = McMemberRecord::parse(data).expect("a member record");
        let result = match header.method {
            Method::SET => self.join(asked, header.mask),
            Method::DELETE => self.leave(asked),
            Method::GET => self.groups.get(&asked.mgid).map(|g| g.record).ok_or(Status::NO_RECORDS),
            _ if header.mask == mask::MGID => {
                let group = self.groups.get(&asked.mgid).map(|group| group.record.to_bytes());
                return reply(Status::OK).with_table(group.into_iter());
            }
            _ => {
                // An untrusted reader sees neither the port's GID nor its states.
                let mgids = self.states_of(asked.port_gid).into_keys();
                let records = mgids.map(|mgid| self.groups[&mgid].record.to_bytes());
                return reply(Status::OK).with_table(records);
            }
        };
        let (status, record) = result.map_or_else(|status| (status, asked), |r| (Status::OK, r));
        reply(status).with_record(&record.to_bytes()).to_vec()
    }

    pub fn join(&mut self, asked: McMemberRecord, fields: u64) -> Result<McMemberRecord, Status> {
        let McMemberRecord { mut mgid, port_gid, join_state, .. } = asked;
        let unoffered =
            join_state.contains(JoinState::SEND_ONLY_FULL) && !self.offers_send_only_full;
        if unoffered || (fields & mask::MTU != 0 && asked.mtu == Selected::exactly(Mtu::B4096)) {
            return Err(Status::INVALID_REQUEST);
        }
        if !self.groups.contains_key(&mgid) {
            self.check_creation(&asked, fields)?;
            if mgid == Mgid::ZERO {
                self.last_chosen += 1;
                mgid = Mgid((SA_CHOSEN_PREFIX | self.last_chosen).to_be_bytes());
            }
            self.create(McMemberRecord { mgid, ..asked }, 0)?;
        }
        let group = self.groups.get_mut(&mgid).expect("it exists by now");
        if fields & mask::QKEY != 0 && asked.qkey != group.record.qkey {
            return Err(Status::INVALID_REQUEST);
        }
        let held = self.members.entry((port_gid.guid(), mgid)).or_default();
        group.sustainers += usize::from(join_state.sustains_group() && !held.sustains_group());
        *held = *held | join_state;
        Ok(McMemberRecord { port_gid, join_state: *held, ..group.record })
    }

    fn check_creation(&self, asked: &McMemberRecord, fields: u64) -> Result<(), Status> {
        if fields & mask::CREATE != mask::CREATE {
            return Err(Status::INSUFFICIENT_COMPONENTS);
        }
        let link = Partition::of(asked.mgid).map(Partition::broadcast).filter(|l| *l != asked.mgid);
        let suits_link = link.is_none_or(|link| {
            self.groups.get(&link).is_some_and(|link| link.record.qkey == asked.qkey)
        });
        let is_reserved = asked.mgid.0[..4] == SA_CHOSEN_PREFIX.to_be_bytes()[..4];
        let allowed = asked.join_state.sustains_group() && suits_link && !is_reserved;
        allowed.then_some(()).ok_or(Status::INVALID_REQUEST)
    }

    fn create(&mut self, asked: McMemberRecord, sustainers: usize) -> Result<(), Status> {
        let mlid = Lid(self.free_mlids.pop_first().ok_or(Status::NO_RESOURCES)?);
        let port_gid = Gid::default();
        let join_state = JoinState::NONE;
        let record = McMemberRecord { mlid, port_gid, join_state, ..asked };
        self.groups.insert(record.mgid, Group { record, sustainers });
        Ok(())
    }

    pub fn leave(&mut self, asked: McMemberRecord) -> Result<McMemberRecord, Status> {
        let key = (asked.port_gid.guid(), asked.mgid);
        let held = self.members.get(&key).copied().filter(|held| held.contains(asked.join_state));
        let held = held.ok_or(Status::INVALID_REQUEST)?;
        let group = self.groups.get_mut(&asked.mgid).expect("a member's group exists");
        let mut rest = held.without(asked.join_state);
        let is_alone = group.sustainers <= usize::from(held.sustains_group());
        group.sustainers -= usize::from(held.sustains_group() && !rest.sustains_group());
        // The quirk: if send-only full membership was to remain, the group is never freed.
        if is_alone && !rest.contains(JoinState::FULL) {
            rest = JoinState::NONE;
        }
        if rest.is_empty() {
            self.members.remove(&key);
        } else {
            self.members.insert(key, rest);
        }
        if group.sustainers == 0 {
            self.free_mlids.insert(group.record.mlid.0);
            self.groups.remove(&asked.mgid);
            self.members.retain(|(_, mgid), _| *mgid != asked.mgid);
        }
        Ok(McMemberRecord { join_state: rest, ..asked })
    }

    /// Deletes a port's membership, as another user of that port can.
    pub fn expel(&mut self, port_gid: Gid, mgid: Mgid) {
        if let Some(&join_state) = self.members.get(&(port_gid.guid(), mgid)) {
            let all = McMemberRecord { mgid, port_gid, join_state, ..McMemberRecord::default() };
            self.leave(all).expect("the states are held");
        }
    }
}
