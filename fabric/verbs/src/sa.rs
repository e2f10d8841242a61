//! The channel to the SA, over libibumad.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use fabric::{Error, Result, SaAddress, SaChannel, SaReceipt};
use rustix::event::epoll;
use wire::sa::Mad;

use crate::errors::failed;
use crate::sysfs::Sysfs;
use crate::umad::{Agent, Received};

/// Twice the size of a table with a member record for each of the 16,383 MLIDs.
const LONGEST_REPLY: usize = 2 << 20;

pub struct Channel {
    agent: Agent,
    /// Stands for the agent's descriptor, so that the agent can be replaced. It is also readable
    /// once the device is gone, when the agent's own shows only an error.
    readiness: OwnedFd,
    sysfs: Sysfs,
    uverbs: String,
    port: u8,
}

impl Channel {
    /// Opens a port of the device that has this verbs file.
    pub fn open(sysfs: Sysfs, uverbs: String, port: u8) -> Result<Self> {
        let readiness = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::system("watch for the SA's replies", cause))?;
        let agent = watched_agent(&sysfs.device_of(&uverbs)?, port, &readiness)?;
        Ok(Self { agent, readiness, sysfs, uverbs, port })
    }
}

impl SaChannel for Channel {
    fn send(&mut self, to: &SaAddress, request: &Mad, timeout: Duration) -> Result<()> {
        self.agent.send(to, request, timeout).map_err(failed("send a request to the SA"))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }

    fn receive(&mut self) -> Result<Option<SaReceipt>> {
        let mut room = size_of::<Mad>();
        loop {
            match self.agent.receive(room).map_err(failed("receive from the SA"))? {
                Received::Reply(receipt) => return Ok(Some(receipt)),
                Received::Nothing => return Ok(None),
                Received::TimedOut => {}
                Received::TooLong(len) if len <= LONGEST_REPLY => room = len,
                // Short of reading it all, only closing the file removes a message. The other
                // requests in flight then go unanswered, and their owners repeat them.
                Received::TooLong(_) => {
                    let device = self.sysfs.device_of(&self.uverbs)?;
                    self.agent = watched_agent(&device, self.port, &self.readiness)?;
                }
            }
        }
    }
}

fn watched_agent(device: &str, port: u8, readiness: &OwnedFd) -> Result<Agent> {
    let device = CString::new(device).map_err(|_| Error::NoDevice(device.into()))?;
    let register = || -> io::Result<Agent> {
        let agent = Agent::register(&device, port)?;
        epoll::add(readiness, &agent, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(agent)
    };
    register().map_err(failed("register with the port's management QP"))
}
