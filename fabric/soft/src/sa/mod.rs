//! The subnet administrator: MADs in, MADs out, with OpenSM's answers.

mod members;
mod paths;
mod ports;
mod query;

use wire::sa::{
    Attribute, ClassPortInfo, Header, Mad, McMemberRecord, Message, Method, NodeRecord, PathRecord,
    PortInfoRecord, Status,
};

use self::query::Query;
use crate::SaMode;
use crate::manager::Manager;
use crate::switch::Switch;

/// What OpenSM 3.3 reports.
const CAPABILITIES: ClassPortInfo =
    ClassPortInfo { capabilities: 0x2602, capabilities2: 0xb5e8, response_time: 0x10 };

impl Manager {
    /// The reply to a MAD that has reached the subnet manager's port, if there is one.
    pub fn answer(&mut self, switch: &mut Switch, from: usize, mad: &Mad) -> Option<Vec<u8>> {
        let request = Message::parse(mad).ok().filter(|mad| !mad.header.method.is_response())?;
        let outcome = match self.sa_mode {
            SaMode::Silent => return None,
            // With nobody listening, the kernel on that port refuses the request.
            _ if !self.running => Err(Status::BAD_ATTRIBUTE),
            SaMode::Busy => Err(Status::BUSY),
            SaMode::Answer => self.serve(switch, from, &request),
        };
        let reply = outcome.unwrap_or_else(|status| echo(mad, request.header.method, status));
        let hca = &switch.hcas[from];
        let mut quirks = self.quirks.iter().filter(|(port, _)| *port == from);
        quirks.try_fold(reply, |reply, (_, quirk)| quirk.apply(hca.info.gid, mad, reply))
    }

    fn serve(
        &mut self,
        switch: &mut Switch,
        requester: usize,
        request: &Message,
    ) -> Result<Vec<u8>, Status> {
        let Header { method, attribute, mask, .. } = request.header;
        let reply = Header { method: method.response(), status: Status::OK, ..request.header };
        let malformed = |_| Status::INVALID_REQUEST;
        match (attribute, method) {
            (Attribute::CLASS_PORT_INFO, Method::GET) => {
                Ok(reply.with_record(&self.class_port_info().to_bytes()).to_vec())
            }
            (Attribute::PATH_RECORD, Method::GET | Method::GET_TABLE) => {
                let record = PathRecord::parse(request.data).map_err(malformed)?;
                let path = self.path(switch, &Query { record, mask, requester })?;
                found(reply, path.iter().map(PathRecord::to_bytes))
            }
            (Attribute::NODE_RECORD, Method::GET | Method::GET_TABLE) => {
                let record = NodeRecord::parse(request.data).map_err(malformed)?;
                let nodes = ports::nodes(switch, &Query { record, mask, requester });
                found(reply, nodes.iter().map(NodeRecord::to_bytes))
            }
            (Attribute::PORT_INFO_RECORD, Method::GET | Method::GET_TABLE) => {
                let record = PortInfoRecord::parse(request.data).map_err(malformed)?;
                let ports = ports::ports(switch, &Query { record, mask, requester });
                found(reply, ports.iter().map(PortInfoRecord::to_bytes))
            }
            (Attribute::MC_MEMBER_RECORD, _) => {
                let record = McMemberRecord::parse(request.data).map_err(malformed)?;
                let query = Query { record, mask, requester };
                let records = match method {
                    Method::SET => vec![self.join(switch, &query)?],
                    Method::DELETE => vec![self.leave(switch, &query)?],
                    Method::GET | Method::GET_TABLE => self.list(switch, &query),
                    _ => return Err(Status::BAD_ATTRIBUTE),
                };
                found(reply, records.iter().map(McMemberRecord::to_bytes))
            }
            _ => Err(Status::BAD_ATTRIBUTE),
        }
    }

    fn class_port_info(&self) -> ClassPortInfo {
        let mut info = CAPABILITIES;
        if !self.config.send_only_full {
            info.capabilities2 &= !ClassPortInfo::SEND_ONLY_FULL_MEMBER;
        }
        info
    }
}

/// A table holds any number of records, and every other reply exactly one.
fn found<const N: usize>(
    reply: Header,
    mut records: impl Iterator<Item = [u8; N]>,
) -> Result<Vec<u8>, Status> {
    if reply.method == Method::GET_TABLE.response() {
        return Ok(reply.with_table(records));
    }
    match (records.next(), records.next()) {
        (Some(record), None) => Ok(reply.with_record(&record).to_vec()),
        (Some(_), Some(_)) => Err(Status::TOO_MANY_RECORDS),
        (None, _) => Err(Status::NO_RECORDS),
    }
}

/// An error reply is the request itself, with another method and a status.
fn echo(request: &Mad, method: Method, status: Status) -> Vec<u8> {
    let mut reply = request.to_vec();
    reply[3] = method.response().0;
    reply[4..6].copy_from_slice(&status.0.to_be_bytes());
    reply
}
