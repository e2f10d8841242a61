//! All that the control plane owns. The modules beside this one each add a job to it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use fabric::Fabric;
use tokio::sync::mpsc;

use super::captures::Captures;
use super::change_queue::ChangeQueue;
use super::clients::Clients;
use super::environment::Environment;
use super::group_poll::GroupPoll;
use super::host_watch::HostWatch;
use super::ids::InterfaceId;
use super::inbox::{Inbox, Input};
use super::interface::Interface;
use super::log_limit::LogLimit;
use super::planning::Planning;
use super::port::{Port, Ports};
use super::rails::RailSurvey;
use super::rollout::Rollout;
use crate::config::Config;

pub struct Daemon {
    pub environment: Environment,
    pub config: Config,
    pub inputs: mpsc::UnboundedReceiver<Input>,
    pub ports: Ports,
    pub interfaces: BTreeMap<InterfaceId, Interface>,
    pub planning: Planning,
    pub rollout: Rollout,
    pub changes: ChangeQueue,
    pub next_interface: InterfaceId,
    pub clients: Clients,
    pub captures: Captures,
    pub group_poll: GroupPoll,
    pub host_watch: HostWatch,
    pub rails: RailSurvey,
    /// Whether the kernel failed to give its events or the groups, the last time that we asked.
    pub host_events_failed: bool,
    pub log_limit: LogLimit,
    pub started: SystemTime,
    pub stopping_since: Option<Instant>,
}

impl Daemon {
    /// A daemon with no interface yet, in the calling thread's network namespace.
    pub fn new(
        fabric: Arc<dyn Fabric>,
        lock_directory: Option<PathBuf>,
        config: Config,
        has_socket: bool,
    ) -> anyhow::Result<Self> {
        let (inbox, inputs) = Inbox::new();
        let environment = Environment::open(fabric, lock_directory, inbox)?;
        let mut rails = RailSurvey::default();
        rails.read(&environment);
        Ok(Self {
            rails,
            host_watch: HostWatch::new(&environment)?,
            group_poll: GroupPoll::new(Instant::now(), environment.observer.has_group_events()),
            planning: Planning::new(
                Instant::now(),
                has_socket.then_some(&config.socket),
                &environment,
            ),
            environment,
            config,
            inputs,
            ports: Ports::new(),
            interfaces: BTreeMap::new(),
            rollout: Rollout::default(),
            changes: ChangeQueue::default(),
            next_interface: InterfaceId(0),
            clients: Clients::default(),
            captures: Captures::default(),
            host_events_failed: false,
            log_limit: LogLimit::default(),
            started: SystemTime::now(),
            stopping_since: None,
        })
    }

    pub fn port_of(&self, interface: &Interface) -> Option<&Port> {
        self.ports.get(&interface.port_guid()?)
    }
}
