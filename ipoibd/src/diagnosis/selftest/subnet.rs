//! The steps that try each kind of request to the SA.

use std::fmt::Write;

use mcast_core::JoinRequest;
use wire::ipoib::Partition;
use wire::sa::{
    Attribute, ClassPortInfo, JoinState, McMemberRecord, Method, NodeRecord, PathRecord,
    PortInfoRecord, Selected, Status, member_mask, node_mask, path_mask, port_info_mask,
};
use wire::{Gid, Guid, Mgid, Mtu, PKey, QKey, Rate};

use super::memberships::{self, Joined, Leave, Memberships};
use super::progress::{Message, Progress, Step};
use super::sa::{Answer, Request, SaClient};
use crate::diagnosis::{self, Diagnosis};

const READ_THE_LOG: &str = "read the subnet manager's log";
/// The component of a NodeRecord that is its LID.
const NODE_LID: u64 = 1;

/// What the SA shows of a group.
pub enum Lookup {
    Found(McMemberRecord),
    Absent,
    Hidden,
}

/// One partition, as the SA shows it to the port.
pub struct Subnet<'a> {
    sa: SaClient,
    memberships: Memberships<'a>,
    progress: Progress<'a>,
    pkey: PKey,
    class: Option<ClassPortInfo>,
    /// The methods for member records that the SA has ignored.
    ignored: Vec<Method>,
}

impl<'a> Subnet<'a> {
    pub fn new(sa: SaClient, pkey: PKey, progress: Progress<'a>) -> Self {
        let memberships = Memberships::new(progress);
        Self { sa, memberships, progress, pkey, class: None, ignored: Vec::new() }
    }

    pub fn partition(&self) -> Partition {
        Partition::new(self.pkey)
    }

    pub fn manager(&mut self, step: Step) -> Result<(), Diagnosis> {
        self.describe_manager(None);
        let answer = self.sa.ask(Request::class_port_info(), SaClient::PATIENTLY)?;
        if answer == Answer::Silence {
            return Err(self.sa.silent());
        }
        self.class = answer.first().and_then(|bytes| ClassPortInfo::parse(bytes).ok());
        self.describe_manager(None);
        step.ok(format!("it answers at LID {}", self.sa.port().sm_lid));
        Ok(())
    }

    /// Reads the broadcast group without joining it. Gives `None` if the SA hides it.
    pub fn broadcast_group(&mut self, step: Step) -> Result<Option<McMemberRecord>, Diagnosis> {
        let group = match self.look_up(self.partition().broadcast())? {
            Lookup::Found(group) => group,
            Lookup::Absent => return Err(self.no_broadcast_group(Status::NO_RECORDS)),
            Lookup::Hidden => {
                let cause = "the SA does not show it to this port, so it was not tried";
                step.advise(Diagnosis::new(cause, "give --peer, which uses the group"));
                return Ok(None);
            }
        };
        diagnosis::group_fits(self.sa.port(), &group)?;
        let McMemberRecord { qkey, sl, mtu, rate, .. } = group;
        step.ok(format!("it has Q_Key {qkey}, MTU {}, SL {sl} and {}", mtu.value, rate.value));
        Ok(Some(group))
    }

    pub fn no_broadcast_group(&self, status: Status) -> Diagnosis {
        diagnosis::broadcast_refused(status, self.sa.port(), self.pkey, None)
    }

    /// The record that scratch groups are modelled on. Without the link's, it is one of no link,
    /// since the SA would compare an IPoIB group with the broadcast group.
    pub fn model(&self, link: Option<McMemberRecord>) -> McMemberRecord {
        match link {
            Some(link) => {
                let mgid = self.partition().group(wire::ipoib::ALL_NODES.into());
                McMemberRecord { mgid, ..link }
            }
            None => McMemberRecord {
                mgid: Mgid((0xff12_u128 << 112).to_be_bytes()),
                qkey: QKey(1),
                pkey: self.pkey.full(),
                mtu: Selected::exactly(self.sa.port().active_mtu.min(Mtu::B2048)),
                rate: Selected::exactly(Rate(2)),
                ..McMemberRecord::default()
            },
        }
    }

    /// Leaves the group at once, so that the steps never take more than one MLID.
    pub fn send_only_join(&mut self, step: Step, model: &McMemberRecord) -> Result<(), Diagnosis> {
        if !self.class.is_some_and(|class| class.offers_send_only_full()) {
            step.note("the SA does not offer it, so the daemon sends to groups as a full member");
            return Ok(());
        }
        // The proxy of a ConnectX-3 with SR-IOV, which ignores a Get, never passes this leave on.
        if self.ignored.contains(&Method::GET) {
            step.note("it was not tried, since with mlx4's proxy the group could not be left");
            return Ok(());
        }
        let joined =
            self.memberships.join_scratch(&mut self.sa, model, JoinState::SEND_ONLY_FULL)?;
        joined.map_err(join_refused)?;
        self.leave(step, "a send-only full member creates a scratch group, and leaves it")
    }

    pub fn join(
        &mut self,
        step: Step,
        model: &McMemberRecord,
    ) -> Result<McMemberRecord, Diagnosis> {
        let joined = self.memberships.join_scratch(&mut self.sa, model, JoinState::FULL)?;
        let group = joined.map_err(join_refused)?;
        if let Some(field) = JoinRequest::listener(group.mgid, model).mismatch(&group) {
            let cause = format!("the SA has given a new group another {field} than was asked for");
            return Err(Diagnosis::new(cause, READ_THE_LOG));
        }
        let again = self.memberships.rejoin_scratch(&mut self.sa, &group)?;
        let again = again.map_err(|status| join_refused(status).context("repeating it"))?;
        step.ok("a full member creates a scratch group, and may repeat its join");
        Ok(again)
    }

    pub fn own_path(&mut self, step: Step, tclass: u8) -> Result<(), Diagnosis> {
        match self.path(self.sa.port().gid, tclass)? {
            Some(PathRecord { mtu, .. }) if mtu.value > Mtu::B4096 => step.note(format!(
                "paths have the MTU {}, as on Omni-Path; the daemon uses the broadcast group's",
                mtu.value
            )),
            Some(PathRecord { sl, mtu, rate, .. }) => step.ok(format!(
                "the one to this port has SL {sl}, MTU {} and {}",
                mtu.value, rate.value
            )),
            // A limited member has none. The daemon needs none, but for a kernel interface beside it.
            None => step.note("the SA answers that the port has none to itself"),
        }
        Ok(())
    }

    pub fn path(&mut self, dgid: Gid, tclass: u8) -> Result<Option<PathRecord>, Diagnosis> {
        let (sgid, pkey) = (self.sa.port().gid, self.pkey.full());
        let record = PathRecord { sgid, dgid, pkey, tclass, path_count: 1, ..Default::default() };
        let request =
            Request::get(Attribute::PATH_RECORD, path_mask::NEIGHBOUR, &record.to_bytes());
        match self.sa.ask(request, SaClient::PATIENTLY)? {
            Answer::Silence => Err(self.sa.silent().context("a path query has no answer")),
            Answer::Refused(status) => {
                let cause = format!("the SA has refused a path query with {status}");
                Err(Diagnosis::new(cause, READ_THE_LOG))
            }
            answer => Ok(answer.first().and_then(|bytes| PathRecord::parse(bytes).ok())),
        }
    }

    /// Makes at once the requests that the daemon can do without, since each may be ignored.
    pub fn queries(&mut self, step: Step, group: Mgid, number: u8) -> Result<(), Diagnosis> {
        let port = self.sa.port();
        let member = McMemberRecord { port_gid: port.gid, ..McMemberRecord::default() };
        let node = NodeRecord::new(port.gid.guid(), Default::default(), 0, "").to_bytes();
        let attributes = PortInfoRecord::new(port.lid, number, 0, Mtu::default()).to_bytes();
        let manager = NodeRecord::new(Guid(0), port.sm_lid, 0, "").to_bytes();
        let by_lid = port_info_mask::LID | port_info_mask::PORT;
        let requests = [
            Request::member(Method::GET_TABLE, member_mask::PORT_GID, &member),
            self.membership_request(group),
            Request::get(Attribute::NODE_RECORD, node_mask::PORT_GUID, &node),
            Request::get(Attribute::PORT_INFO_RECORD, by_lid, &attributes),
            Request::get(Attribute::NODE_RECORD, NODE_LID, &manager),
        ];
        let answers = self.sa.ask_all(&requests, SaClient::BRIEFLY)?;
        self.describe_manager(answers[4].first());

        let kinds = ["memberships", "nodes", "ports"].into_iter().zip(&answers[1..]);
        let withheld: Vec<_> =
            kinds.filter(|(_, answer)| answer.first().is_none()).map(|(kind, _)| kind).collect();
        if withheld.is_empty() {
            step.ok("the SA shows the records of memberships, nodes and ports");
        } else {
            let withheld = withheld.join(" or ");
            step.note(format!("the SA shows no {withheld}, so `ipoibd diagnose` can say less"));
        }

        let step = self.progress.begin("member table");
        let is_ours = |bytes: &Vec<u8>| McMemberRecord::parse(bytes).is_ok_and(|r| r.mgid == group);
        let lack = match &answers[0] {
            Answer::Records(records) if records.iter().any(is_ours) => {
                step.ok("one request lists all the port's groups");
                return Ok(());
            }
            Answer::Records(_) => "it lacks a group that the port is in".into(),
            Answer::Refused(status) => format!("the SA refuses it with {status}"),
            Answer::Silence => "the SA does not answer the request".into(),
        };
        step.note(format!("{lack}, so the daemon checks its groups by joining them again"));
        Ok(())
    }

    pub fn leave(&mut self, step: Step, success: &str) -> Result<(), Diagnosis> {
        match self.memberships.leave_all(&mut self.sa)? {
            Leave::Done | Leave::NotHeld => step.ok(success),
            Leave::Ignored => step.note(memberships::IGNORED),
        }
        Ok(())
    }

    /// A ConnectX-3's virtual function allows only the GetTable, and some managers only the Get.
    pub fn look_up(&mut self, mgid: Mgid) -> Result<Lookup, Diagnosis> {
        let record = McMemberRecord { mgid, ..McMemberRecord::default() };
        for method in [Method::GET, Method::GET_TABLE] {
            let request = Request::member(method, member_mask::MGID, &record);
            let answer = self.ask_unless_ignored(method, request)?;
            match answer.first().map(McMemberRecord::parse) {
                Some(Ok(group)) if memberships::is_usable(&group) => {
                    return Ok(Lookup::Found(group));
                }
                None if matches!(answer, Answer::Records(_)) => return Ok(Lookup::Absent),
                _ => {}
            }
        }
        // A silent SA must not pass for one that only hides its groups.
        match self.sa.ask(Request::class_port_info(), SaClient::BRIEFLY)? {
            Answer::Silence => Err(self.sa.silent()),
            _ => Ok(Lookup::Hidden),
        }
    }

    /// Whether the SA says that the port is in the group.
    pub fn is_member(&mut self, mgid: Mgid) -> Result<bool, Diagnosis> {
        Ok(self.ask_unless_ignored(Method::GET, self.membership_request(mgid))?.first().is_some())
    }

    pub fn join_to_send(&mut self, mgid: Mgid) -> Result<Joined, Diagnosis> {
        let partition = self.partition();
        self.memberships.join_to_send(&mut self.sa, partition, mgid)
    }

    fn membership_request(&self, mgid: Mgid) -> Request {
        let record = McMemberRecord { mgid, port_gid: self.sa.port().gid, ..Default::default() };
        Request::member(Method::GET, member_mask::MGID | member_mask::PORT_GID, &record)
    }

    fn ask_unless_ignored(
        &mut self,
        method: Method,
        request: Request,
    ) -> Result<Answer, Diagnosis> {
        if self.ignored.contains(&method) {
            return Ok(Answer::Silence);
        }
        let answer = self.sa.ask(request, SaClient::BRIEFLY)?;
        self.ignored.extend((answer == Answer::Silence).then_some(method));
        Ok(answer)
    }

    /// No record names the manager's software, but its capabilities and its `node` tell the usual
    /// ones apart. The node's description is left out, since it holds a host name.
    fn describe_manager(&self, node: Option<&[u8]>) {
        let mut text = format!("LID {}", self.sa.port().sm_lid);
        if let Some(node) = node.and_then(<[u8]>::first_chunk::<{ NodeRecord::LEN }>) {
            // These are NodeType, DeviceID and VendorID (IBA 14.2.5.3).
            let kind = if node[6] == 2 { "a switch" } else { "an adapter" };
            let device = u16::from_be_bytes([node[34], node[35]]);
            let vendor = u32::from_be_bytes([0, node[41], node[42], node[43]]);
            write!(text, ", on {kind} (vendor {vendor:#08x}, device {device:#06x})").ok();
        }
        if let Some(ClassPortInfo { capabilities, capabilities2, .. }) = self.class {
            write!(text, ", with the SA capabilities {capabilities:#x} and {capabilities2:#x}")
                .ok();
        }
        self.progress.send(Message::Manager(text));
    }
}

fn join_refused(status: Status) -> Diagnosis {
    let cure = match status {
        Status::NO_RESOURCES => {
            "the fabric has no multicast LID left; end some groups, or set OpenSM's \
             consolidate_ipv6_snm_req"
        }
        _ => {
            "let this port create groups in its partition; the subnet manager's log has the reason"
        }
    };
    Diagnosis::new(format!("the SA has refused a scratch group with {status}"), cure)
}
