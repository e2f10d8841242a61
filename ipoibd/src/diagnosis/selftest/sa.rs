//! Asks the SA, and shows just what it answers. The join engine would hide a lack by coping with it,
//! and sends no leave to an SA that seems silent.

use std::time::{Duration, Instant};

use fabric::{PortInfo, SaChannel};
use fabric_conformance::becomes_ready;
use wire::sa::{Attribute, Header, Mad, McMemberRecord, Message, Method, Status};

use crate::diagnosis::{self, Diagnosis};

/// The wait before the second try. Each later one is two fifths longer.
const FIRST_RETRY: Duration = Duration::from_millis(300);
/// Where a MAD has the half of its transaction ID that the kernel leaves alone.
const TID: std::ops::Range<usize> = 12..16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The records, of which there may be none.
    Records(Vec<Vec<u8>>),
    Refused(Status),
    Silence,
}

impl Answer {
    pub fn first(&self) -> Option<&[u8]> {
        match self {
            Self::Records(records) => records.first().map(Vec::as_slice),
            Self::Refused(_) | Self::Silence => None,
        }
    }

    fn read(asked: Header, reply: &Message) -> Self {
        let got = reply.header;
        match got.status {
            _ if got.attribute != asked.attribute => Self::Silence,
            // The kernel on the subnet manager's port answers so once the manager has gone.
            Status::BAD_ATTRIBUTE | Status::BUSY => Self::Silence,
            Status::NO_RECORDS => Self::Records(Vec::new()),
            Status::OK if got.method == Method::GET_TABLE.response() => {
                Self::Records(reply.table().map(<[u8]>::to_vec).collect())
            }
            Status::OK => Self::Records(vec![reply.data.to_vec()]),
            status => Self::Refused(status),
        }
    }
}

pub struct Request {
    header: Header,
    mad: Mad,
}

impl Request {
    pub fn get<const N: usize>(attribute: Attribute, mask: u64, record: &[u8; N]) -> Self {
        Self::new(Method::GET, attribute, mask, record)
    }

    pub fn member(method: Method, mask: u64, record: &McMemberRecord) -> Self {
        Self::new(method, Attribute::MC_MEMBER_RECORD, mask, &record.to_bytes())
    }

    /// Every SA answers this one.
    pub fn class_port_info() -> Self {
        Self::get(Attribute::CLASS_PORT_INFO, 0, &[])
    }

    fn new<const N: usize>(
        method: Method,
        attribute: Attribute,
        mask: u64,
        record: &[u8; N],
    ) -> Self {
        let header = Header { method, status: Status::OK, tid: 0, attribute, mask };
        Self { header, mad: header.with_record(record) }
    }
}

pub struct SaClient {
    channel: Box<dyn SaChannel>,
    port: PortInfo,
    next_tid: u32,
}

impl SaClient {
    /// How long to try a request that the daemon needs, and one that some managers ignore.
    pub const PATIENTLY: Duration = Duration::from_secs(6);
    pub const BRIEFLY: Duration = Duration::from_secs(2);

    pub fn new(channel: Box<dyn SaChannel>, port: PortInfo) -> Self {
        Self { channel, port, next_tid: 1 }
    }

    pub fn port(&self) -> &PortInfo {
        &self.port
    }

    pub fn silent(&self) -> Diagnosis {
        diagnosis::sa_silent(&self.port)
    }

    pub fn ask(&mut self, request: Request, patience: Duration) -> Result<Answer, Diagnosis> {
        Ok(self.ask_all(&[request], patience)?.pop().unwrap_or(Answer::Silence))
    }

    /// Repeats each request until it is answered, and takes the reply to any of its tries.
    pub fn ask_all(
        &mut self,
        requests: &[Request],
        patience: Duration,
    ) -> Result<Vec<Answer>, Diagnosis> {
        let address = self.port.sa_address().ok_or_else(|| self.silent())?;
        let mut answers = vec![Answer::Silence; requests.len()];
        let mut tries = Vec::new();
        let (mut next_try, mut pause) = (Instant::now(), FIRST_RETRY);
        let deadline = next_try + patience;
        loop {
            let now = Instant::now();
            if now >= next_try && (now < deadline || tries.is_empty()) {
                for index in (0..requests.len()).filter(|&n| answers[n] == Answer::Silence) {
                    let mut mad = requests[index].mad;
                    mad[TID].copy_from_slice(&self.next_tid.to_be_bytes());
                    self.channel.send(&address, &mad, deadline.saturating_duration_since(now))?;
                    tries.push((u64::from(self.next_tid), index));
                    self.next_tid += 1;
                }
                (next_try, pause) = (now + pause, pause * 7 / 5);
            }
            becomes_ready(self.channel.fd(), next_try.min(deadline).saturating_duration_since(now));
            while let Some(receipt) = self.channel.receive()? {
                if let Ok(reply) = Message::parse(&receipt.message)
                    && receipt.from == address.lid
                    && let Some(&(_, index)) =
                        tries.iter().find(|(tid, _)| *tid == reply.header.tid & 0xffff_ffff)
                    && answers[index] == Answer::Silence
                {
                    answers[index] = Answer::read(requests[index].header, &reply);
                }
            }
            if now >= deadline || !answers.contains(&Answer::Silence) {
                return Ok(answers);
            }
        }
    }
}
