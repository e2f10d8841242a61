//! One request and its replies.

use std::io;

use rustix::net::Protocol;

use crate::error::Failure;
use crate::message::{Message, Request};
use crate::socket::Socket;

/// How often a dump is tried while changes keep interrupting it.
const DUMP_ATTEMPTS: usize = 64;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Debug)]
pub(crate) struct Channel {
    socket: Socket,
    sequence: u32,
    is_strict: bool,
}

struct Replies<T> {
    items: Vec<T>,
    /// The list changed between two parts of the dump, so an item may be missing.
    interrupted: bool,
}

impl Channel {
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let socket = Socket::open(protocol)?;
        // These bring explanations in errors, and filtered dumps. An older kernel may lack them.
        let turn_on = |option| match socket.set_option(libc::SOL_NETLINK, option, 1) {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Ok(false),
            outcome => outcome.map(|()| true),
        };
        turn_on(libc::NETLINK_EXT_ACK)?;
        let is_strict = turn_on(libc::NETLINK_GET_STRICT_CHK)?;
        Ok(Self { socket, sequence: 0, is_strict })
    }

    /// Whether the kernel obeys or refuses each attribute of a dump. Before Linux 4.20 it ignores
    /// them.
    pub fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Makes a change.
    pub fn execute(&mut self, request: Request) -> Result<(), Failure> {
        self.get(request, |_| Some(())).map(drop)
    }

    /// Asks for one object.
    pub fn get<T>(
        &mut self,
        request: Request,
        parse: impl Fn(Message<'_>) -> Option<T>,
    ) -> Result<Option<T>, Failure> {
        Ok(self.exchange(&request.flags(libc::NLM_F_ACK), parse)?.items.pop())
    }

    /// Asks for a list, and keeps the entries that `parse` accepts.
    pub fn dump<T>(
        &mut self,
        request: Request,
        parse: impl Fn(Message<'_>) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let request = request.flags(libc::NLM_F_DUMP);
        for _ in 0..DUMP_ATTEMPTS {
            let replies = self.exchange(&request, &parse)?;
            if !replies.interrupted {
                return Ok(replies.items);
            }
        }
        Err(io::Error::new(io::ErrorKind::Interrupted, "the list keeps changing").into())
    }

    /// This never waits, because the kernel queues the first reply during the send, and each later
    /// one while the last is read.
    fn exchange<T>(
        &mut self,
        request: &Request,
        parse: impl Fn(Message<'_>) -> Option<T>,
    ) -> Result<Replies<T>, Failure> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        self.socket.send(&request.to_bytes(sequence))?;
        let mut replies = Replies { items: Vec::new(), interrupted: false };
        loop {
            let datagram = self.socket.receive()?;
            for message in Message::all(datagram).filter(|reply| reply.sequence == sequence) {
                replies.interrupted |= message.has_flag(libc::NLM_F_DUMP_INTR);
                match message.kind.into() {
                    libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                        return outcome(message).map(|()| replies);
                    }
                    _ => replies.items.extend(parse(message)),
                }
            }
        }
    }
}

fn outcome(last: Message<'_>) -> Result<(), Failure> {
    match last.status() {
        Some((..=0, _)) => Ok(()),
        Some((errno, extra)) => Err(Failure {
            cause: io::Error::from_raw_os_error(errno),
            explanation: extra.text(NLMSGERR_ATTR_MSG),
        }),
        None => Err(io::Error::from_raw_os_error(libc::EBADMSG).into()),
    }
}
