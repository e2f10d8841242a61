//! What a port has only while its adapter is there: its attributes, and the channel to the SA.

use std::time::{Duration, Instant};

use fabric::{PortInfo, PortName, PortState, SaChannel, SaReceipt};
use wire::Lid;
use wire::sa::Mad;

use crate::daemon::environment::Environment;
use crate::daemon::inbox::{Input, Watch};

/// Reading a port's tables can cost its firmware a command for each entry.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Adapter {
    handle: Box<dyn fabric::Port>,
    sa: Box<dyn SaChannel>,
    info: PortInfo,
    /// When to read `info` again, with no event.
    next_refresh: Option<Instant>,
    _watches: [Watch; 2],
}

impl Adapter {
    pub fn open(now: Instant, name: &PortName, environment: &Environment) -> fabric::Result<Self> {
        let handle = environment.fabric.open(&name.device, name.port)?;
        let sa = handle.open_sa()?;
        let guid = name.guid;
        let watch = |fd| {
            let watch = environment.inbox.watch(fd, move || Input::PortReadable(guid));
            watch.map_err(|cause| fabric::Error::system("watch the port", cause))
        };
        Ok(Self {
            _watches: [watch(handle.event_fd())?, watch(sa.fd())?],
            info: handle.info()?,
            next_refresh: Some(now + REFRESH_INTERVAL),
            handle,
            sa,
        })
    }

    pub fn handle(&self) -> &dyn fabric::Port {
        &*self.handle
    }

    pub fn handle_mut(&mut self) -> &mut dyn fabric::Port {
        &mut *self.handle
    }

    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        self.next_refresh.is_some_and(|due| due <= now)
    }

    /// Reads the port's attributes again. After a failure they stay stale, for the next tick.
    pub fn refresh(&mut self, now: Instant) -> fabric::Result<()> {
        self.next_refresh = Some(now);
        self.info = self.handle.info()?;
        // No event marks the steps on the way to the active state.
        self.next_refresh = (self.info.state != PortState::Active).then(|| now + REFRESH_INTERVAL);
        Ok(())
    }

    /// Returns the LIDs of the port and of the SA, or `None` if the port knows of no SA.
    pub fn send(&mut self, mad: &Mad, timeout: Duration) -> Option<fabric::Result<(Lid, Lid)>> {
        let sa = self.info.sa_address()?;
        Some(self.sa.send(&sa, mad, timeout).map(|()| (self.info.lid, sa.lid)))
    }

    pub fn receive(&mut self, now: Instant) -> fabric::Result<Option<SaReceipt>> {
        // Replies may wait behind one that cannot be read, and no new edge will announce them.
        self.sa.receive().inspect_err(|_| self.next_refresh = Some(now))
    }
}
