//! What the plugin asks of the daemon.

use std::path::Path;
use std::time::{Duration, Instant};

use fabric::PortName;
use serde::de::{DeserializeOwned, IgnoredAny};
use wire::PKey;

use super::error::{Code, Result};
use super::placement::OWNER;
use crate::config::{DeviceChoice, InterfaceTable};
use crate::control::client::{self, NoDaemon};
use crate::control::protocol::Request;
use crate::diagnosis::Diagnosis;
use crate::report::{InterfaceStatus, LinkState, Status};

/// Runtimes give a plugin a minute or more.
const TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_POLL: Duration = Duration::from_millis(5);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Daemon<'a> {
    pub socket: &'a Path,
}

impl Daemon<'_> {
    pub fn interfaces(self) -> Result<Vec<InterfaceStatus>> {
        self.ask(&Request::Status {}).map(|status: Status| status.interfaces)
    }

    pub fn add(self, name: &str, port: &PortName, pkey: PKey) -> Result<()> {
        let config = InterfaceTable {
            name: name.into(),
            device: Some(DeviceChoice::Guid(port.guid)),
            port: Some(port.port),
            pkey: Some(pkey),
            guests_only: true,
            ..Default::default()
        };
        let request = Request::Add { interface: config.into(), owner: Some(OWNER.into()) };
        self.ask::<IgnoredAny>(&request).map(drop)
    }

    pub fn remove(self, name: &str, force: bool) -> Result<()> {
        self.ask::<IgnoredAny>(&Request::Remove { name: name.into(), force: Some(force) }).map(drop)
    }

    /// The interface, or why it carries no traffic.
    pub fn working_interface(self, name: &str) -> Result<InterfaceStatus> {
        working(self.interface(name)?)
    }

    /// Waits until the interface carries traffic.
    pub fn await_interface(self, name: &str) -> Result<InterfaceStatus> {
        let deadline = Instant::now() + TIMEOUT;
        let mut pause = FIRST_POLL;
        loop {
            let outcome = working(self.interface(name)?);
            if outcome.is_ok() || Instant::now() >= deadline {
                return outcome;
            }
            std::thread::sleep(pause);
            pause = SLOWEST_POLL.min(pause * 2);
        }
    }

    fn interface(self, name: &str) -> Result<InterfaceStatus> {
        self.interfaces()?.into_iter().find(|interface| interface.name == name).ok_or_else(|| {
            let cause = format!("the daemon no longer has the interface {name}");
            Code::TRY_AGAIN_LATER.error(cause, "create the pod again")
        })
    }

    fn ask<T: DeserializeOwned>(self, request: &Request) -> Result<T> {
        client::query(self.socket, request, TIMEOUT).map_err(|error| {
            if error.is::<NoDaemon>() {
                let cure = "start it with `systemctl start ipoibd`, or name its socket with the \
                            key `socket`";
                return Code::TRY_AGAIN_LATER.error(error.to_string(), cure);
            }
            Code::TRY_AGAIN_LATER.diagnosed(Diagnosis::of(&error).or_cure("see the daemon's log"))
        })
    }
}

fn working(interface: InterfaceStatus) -> Result<InterfaceStatus> {
    if interface.state == LinkState::Up {
        return Ok(interface);
    }
    Err(Code::TRY_AGAIN_LATER.error(interface.why_down(), "`ipoibd doctor` says more"))
}
