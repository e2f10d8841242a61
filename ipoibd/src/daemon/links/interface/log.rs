//! An interface's lines in the log.

use std::fmt::Display;
use std::time::Instant;

use datapath::LinkConfig;
use fabric::PortName;
use tracing::{info, warn};

use super::tap::HostState;
use crate::daemon::log_limit::LogLimit;

#[derive(Default)]
pub struct Log {
    limit: LogLimit,
    /// Why the interface was down at the last tick.
    last_reason: Option<String>,
    logged_reason: Option<String>,
}

impl Log {
    pub fn warn(&mut self, now: Instant, name: &str, message: impl Display) {
        if self.limit.admits(now, name) {
            warn!("{name}: {message}");
        }
    }

    pub fn up(&mut self, now: Instant, host: &HostState, port: &PortName, link: LinkConfig) {
        self.logged_reason = None;
        let (HostState { name, mtu, .. }, LinkConfig { address, lid, keys, .. }) = (host, link);
        if self.limit.admits(now, name) {
            let (pkey, qkey) = (keys.pkey, keys.qkey);
            info!(
                "{name}: up on {port}: {address}, LID {lid}, P_Key {pkey}, Q_Key {qkey}, MTU {mtu}"
            );
        }
    }

    /// Logs a reason once, when it has held from one tick to the next. The steps on the way to a
    /// link are not worth a line.
    pub fn down(&mut self, now: Instant, name: &str, reason: Option<String>) {
        let has_lasted = std::mem::replace(&mut self.last_reason, reason.clone()) == reason;
        if let Some(reason) = reason.filter(|_| has_lasted)
            && self.logged_reason.as_ref() != Some(&reason)
        {
            self.warn(now, name, format_args!("down: {reason}"));
            self.logged_reason = Some(reason);
        }
    }
}
