//! The subnet administrator: MADs in, MADs out, with OpenSM's answers.

mod groups;
mod members;
mod paths;

use wire::Gid;
use wire::sa::{
    Attribute, ClassPortInfo, Header, Mad, McMemberRecord, Message, Method, PathRecord, Status,
};

pub(crate) use self::groups::Groups;
use crate::SaMode;
use crate::manager::Manager;
use crate::switch::Switch;

/// About a second, as a power of two of 4.096 microseconds.
pub(crate) const PACKET_LIFETIME: u8 = 18;

/// What OpenSM 3.3 reports.
const CAPABILITIES: ClassPortInfo =
    ClassPortInfo { capabilities: 0x2602, capabilities2: 0xb5e8, response_time: 0x10 };

/// One request's record, the fields of it that count, and the switch port that it came from.
struct Query<T> {
    record: T,
    mask: u64,
    requester: usize,
}

impl<T> Query<T> {
    fn names(&self, fields: u64) -> bool {
        self.mask & fields == fields
    }
}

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
        Some(outcome.unwrap_or_else(|status| echo(mad, request.header.method, status)))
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

fn port_with_gid(switch: &Switch, gid: Gid) -> Option<usize> {
    switch.hcas.iter().position(|hca| hca.is_active() && hca.has_gid(gid))
}
