//! A port's dealings with its adapter: attributes, events, and the MADs to and from the SA.

use std::time::{Duration, Instant};

use datapath::PacketOptions;
use fabric::{Event, PortName, PortState, QueuePair};
use mcast_core::PortEvent;
use tracing::{debug, info, warn};
use wire::Lid;
use wire::sa::Mad;

use super::state::{Adapter, Port, span};
use super::tallies::{count, event_name};
use crate::capture::{Direction, SaMessage};
use crate::daemon::environment::Environment;
use crate::daemon::inbox::Input;
use crate::diagnosis::Diagnosis;

/// Reading a port's tables can cost its firmware a command for each entry.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

impl Port {
    /// Opens the adapter, which may have another name than it had before.
    pub fn open(
        &mut self,
        now: Instant,
        name: PortName,
        environment: &Environment,
    ) -> fabric::Result<()> {
        let adapter = open_adapter(now, &name, environment);
        self.open_error = adapter.as_ref().err().map(|why| Diagnosis::of_error(why).to_string());
        (self.adapter, self.span, self.name) = (Some(adapter?), span(&name), name);
        self.tell_engine(now);
        self.look_for_kernel(now, Some(&Default::default()), environment);
        Ok(())
    }

    /// Looks at what has no event of its own.
    pub fn tick(&mut self, now: Instant, environment: &Environment) {
        let present = self.adapter.as_ref().and_then(|adapter| adapter.handle.present_name());
        if let Some(device) = present.filter(|device| *device != self.name.device) {
            info!("{}: the adapter has been renamed {device}", self.name);
            self.name.device = device;
            (self.span, self.has_news) = (span(&self.name), true);
        }
        self.look_for_kernel(now, None, environment);
    }

    /// Notes that the device is not there to be opened. One that was caught half removed has left
    /// an error, which is no longer the reason.
    pub fn note_absence(&mut self) {
        self.open_error = None;
    }

    /// Why there is no [`Port::info`].
    pub fn why_closed(&self) -> String {
        let gone = || format!("the adapter {} is gone: waiting for it to return", self.name.device);
        self.open_error.clone().unwrap_or_else(gone)
    }

    pub fn create_queue_pair(&self, options: &PacketOptions) -> fabric::Result<QueuePair> {
        let adapter = self.adapter.as_ref().ok_or(fabric::Error::DeviceGone)?;
        options.create_queue_pair(&*adapter.handle)
    }

    /// Takes all that the adapter has for us. Returns its events, which interfaces need too.
    pub fn read(&mut self, now: Instant) -> Vec<Event> {
        let Some(adapter) = &mut self.adapter else { return Vec::new() };
        let mut events: Vec<_> = std::iter::from_fn(|| adapter.handle.next_event()).collect();
        events.iter().for_each(|&event| self.handle_event(now, event));
        let must_refresh = !events.is_empty() || self.is_stale(now);
        let is_gone = must_refresh && matches!(self.refresh(now), Err(fabric::Error::DeviceGone));
        if is_gone || events.contains(&Event::DeviceFatal) || self.read_replies(now).is_err() {
            warn!("{}: the adapter is gone; waiting for it", self.name);
            self.adapter = None;
            self.tell_engine(now);
            events.push(Event::DeviceFatal);
        }
        events
    }

    /// Whether [`Port::read`] is due although no event has come.
    pub fn is_stale(&self, now: Instant) -> bool {
        let due = self.adapter.as_ref().and_then(|adapter| adapter.next_refresh);
        due.is_some_and(|due| due <= now)
    }

    fn handle_event(&mut self, now: Instant, event: Event) {
        let name = event_name(event);
        count(&mut self.tallies.events, name);
        if self.log_limit.admits(now, &self.name.device) {
            info!("{}: event {name}", self.name);
        }
        let loss = match event {
            Event::PortError => PortEvent::PortError,
            Event::LidChange => PortEvent::LidChange,
            Event::SmChange => PortEvent::SmChange,
            Event::ClientReregister => PortEvent::Reregister,
            _ => return,
        };
        self.span.in_scope(|| self.engine.handle_event(now, loss));
    }

    /// Reads the port's attributes again. After a failure they stay stale, for the next tick.
    pub(super) fn refresh(&mut self, now: Instant) -> fabric::Result<()> {
        let Some(adapter) = &mut self.adapter else { return Ok(()) };
        adapter.next_refresh = Some(now);
        adapter.info = adapter.handle.info()?;
        // No event marks the steps on the way to the active state.
        let is_active = adapter.info.state == PortState::Active;
        adapter.next_refresh = (!is_active).then(|| now + REFRESH_INTERVAL);
        self.tell_engine(now);
        Ok(())
    }

    fn tell_engine(&mut self, now: Instant) {
        let active = self.info().filter(|info| info.sa_address().is_some());
        let port = active.map(|info| mcast_core::Port {
            gid: info.gid,
            sm_lid: info.sm_lid,
            active_mtu: info.active_mtu,
            pkeys: info.pkeys.clone(),
        });
        self.span.in_scope(|| self.engine.set_port(now, port));
    }

    /// Fails only if the adapter is gone.
    fn read_replies(&mut self, now: Instant) -> fabric::Result<()> {
        while let Some(adapter) = &mut self.adapter {
            let receipt = match adapter.sa.receive() {
                Ok(Some(receipt)) => receipt,
                Ok(None) => break,
                Err(fabric::Error::DeviceGone) => return Err(fabric::Error::DeviceGone),
                Err(error) => {
                    // Replies may wait behind this one, and no new edge will announce them.
                    adapter.next_refresh = Some(now);
                    self.tallies.mad_receive_errors += 1;
                    debug!(parent: &self.span, %error, "cannot read a MAD");
                    break;
                }
            };
            let lid = adapter.info.lid;
            self.capture(Direction::In, receipt.from, lid, &receipt.message);
            let answered = self.engine.stats().latency.count;
            self.span.in_scope(|| self.engine.handle_mad(now, receipt.from, &receipt.message));
            if self.engine.stats().latency.count > answered {
                (self.last_reply, self.last_sm_lid) = (now, Some(receipt.from));
            }
        }
        Ok(())
    }

    /// A request that could not be sent times out, and is then sent again.
    pub(super) fn send_mad(&mut self, mad: &Mad, timeout: Duration) {
        let Some(adapter) = &mut self.adapter else { return };
        let Some(sa) = adapter.info.sa_address() else { return };
        let lid = adapter.info.lid;
        match adapter.sa.send(&sa, mad, timeout) {
            Ok(()) => self.capture(Direction::Out, lid, sa.lid, mad),
            Err(error) => {
                self.tallies.mad_send_errors += 1;
                debug!(parent: &self.span, %error, "cannot send a MAD");
            }
        }
    }

    fn capture(&self, direction: Direction, source: Lid, destination: Lid, bytes: &[u8]) {
        for sink in &self.captures {
            sink.mad(&SaMessage { port: &self.name, direction, source, destination, bytes });
        }
    }
}

fn open_adapter(
    now: Instant,
    name: &PortName,
    environment: &Environment,
) -> fabric::Result<Adapter> {
    let handle = environment.fabric.open(&name.device, name.port)?;
    let sa = handle.open_sa()?;
    let guid = name.guid;
    let watch = |fd| {
        let watch = environment.inbox.watch(fd, move || Input::PortReadable(guid));
        watch.map_err(|cause| fabric::Error::system("watch the port", cause))
    };
    Ok(Adapter {
        _watches: [watch(handle.event_fd())?, watch(sa.fd())?],
        info: handle.info()?,
        next_refresh: Some(now + REFRESH_INTERVAL),
        handle,
        sa,
    })
}
