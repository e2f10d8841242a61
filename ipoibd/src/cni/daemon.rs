//! What the plugin asks of the daemon.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::de::{DeserializeOwned, IgnoredAny};
use wire::{Guid, PKey};

use super::error::{Code, Error, Result};
use crate::config::{DeviceChoice, InterfaceTable};
use crate::control::client::{self, NoDaemon};
use crate::control::protocol::Request;
use crate::control::{self, Refusal};
use crate::diagnosis::Diagnosis;
use crate::report::{InterfaceStatus, Neighbour, Neighbours, Status};

/// Marks the interfaces that the plugin has added.
const OWNER: &str = "cni";
/// Runtimes give a plugin a minute or more.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(25);
/// A change waits behind all others, and so may take this long while the daemon answers questions.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(120);
const LIFE_SIGN_INTERVAL: Duration = Duration::from_secs(3);

pub fn is_ours(interface: &InterfaceStatus) -> bool {
    interface.owner.as_deref() == Some(OWNER)
}

/// The daemon, for one operation. No lock is held while it is asked, so operations that run
/// together also wait together.
pub struct Daemon<'a> {
    socket: &'a Path,
    /// Set once an answer has timed out. The operation does not wait for another.
    silence: OnceCell<Diagnosis>,
}

impl<'a> Daemon<'a> {
    pub fn at(socket: &'a Path) -> Self {
        Self { socket, silence: OnceCell::new() }
    }

    pub fn interfaces(&self) -> Result<Vec<InterfaceStatus>> {
        let status: Status = self.ask(&Request::Status {}).map_err(failure)?;
        Ok(status.interfaces)
    }

    pub fn neighbours(&self) -> Result<Vec<Neighbour>> {
        let all: Neighbours = self.ask(&Request::Neighbours {}).map_err(failure)?;
        Ok(all.neighbours)
    }

    pub fn add(&self, name: &str, guid: Guid, port: u8, pkey: PKey) -> Result<()> {
        self.change(addition(name, guid, port, pkey)).map_err(failure)
    }

    /// Returns once the daemon has finished any removal of the interface that it had begun. It makes
    /// one change at a time, and adding an interface again changes nothing.
    pub fn await_removals(&self, own: &InterfaceStatus) -> Result<()> {
        let (true, Some(guid), Some(port), Some(pkey)) =
            (is_ours(own), own.guid, own.port, own.pkey)
        else {
            return Ok(());
        };
        match self.change(addition(&own.name, guid, port, pkey)) {
            Err(why) if code_of(&why) != Some(control::Code::Conflict) => Err(failure(why)),
            _ => Ok(()),
        }
    }

    /// Returns whether the interface is gone. The daemon keeps it if the kernel shows a guest there.
    pub fn remove_unless_used(&self, name: &str) -> Result<bool> {
        match self.change(Request::Remove { name: name.into(), force: None }) {
            Err(why) if code_of(&why) == Some(control::Code::Conflict) => Ok(false),
            Err(why) if code_of(&why) != Some(control::Code::NotFound) => Err(failure(why)),
            _ => Ok(true),
        }
    }

    fn change(&self, request: Request) -> anyhow::Result<()> {
        self.check_answers()?;
        let (socket, (done, outcome)) = (self.socket.to_owned(), mpsc::channel());
        std::thread::spawn(move || {
            done.send(client::query(&socket, &request, CHANGE_TIMEOUT)).ok()
        });
        loop {
            match outcome.recv_timeout(LIFE_SIGN_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => self.ask::<IgnoredAny>(&Request::Status {})?,
                answer => return answer?.map(|IgnoredAny| ()),
            };
        }
    }

    fn check_answers(&self) -> anyhow::Result<()> {
        self.silence.get().map_or(Ok(()), |why| Err(why.clone().into()))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
        self.check_answers()?;
        let start = Instant::now();
        client::query(self.socket, request, ANSWER_TIMEOUT).inspect_err(|why| {
            // The kernel may end a socket's wait a little early.
            if start.elapsed() > ANSWER_TIMEOUT / 2 && code_of(why).is_none() {
                self.silence.get_or_init(|| Diagnosis::of(why));
            }
        })
    }
}

fn addition(name: &str, guid: Guid, port: u8, pkey: PKey) -> Request {
    let config = InterfaceTable {
        name: name.into(),
        device: Some(DeviceChoice::Guid(guid)),
        port: Some(port),
        pkey: Some(pkey.full()),
        guests_only: true,
        ..Default::default()
    };
    Request::Add { interface: config.into(), owner: Some(OWNER.into()) }
}

fn code_of(why: &anyhow::Error) -> Option<control::Code> {
    why.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

fn failure(why: anyhow::Error) -> Error {
    if why.is::<NoDaemon>() {
        let cure =
            "start it with `systemctl start ipoibd`, or name its socket with the key `socket`";
        return Code::TRY_AGAIN_LATER.error(why.to_string(), cure);
    }
    Code::TRY_AGAIN_LATER.diagnosed(Diagnosis::of(&why).or_cure("see the daemon's log"))
}
