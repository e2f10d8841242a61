//! An interface's packet threads and queue pair, as the control plane sees them.

use std::sync::Arc;
use std::time::Duration;

use datapath::{Command, Host, LinkConfig, PacketThread, SpawnError, Tap};
use fabric::QueuePair;
use fabric::raw::QueueSizes;
use tokio::sync::oneshot;
use wire::{Lid, Mgid, Qpn};

use super::diff::ThreadStep;
use crate::config::InterfaceConfig;
use crate::daemon::ids::InterfaceId;
use crate::daemon::inbox::{Inbox, Input};

const STUCK_AFTER: Duration = Duration::from_secs(10);

/// What the packet threads have been given.
#[derive(Clone, Debug, Default)]
pub struct ThreadState {
    pub qpn: Option<Qpn>,
    /// The sizes of the last queue pair.
    pub rings: Option<QueueSizes>,
    pub link: Option<LinkConfig>,
    /// Whether the QP has taken the keys of this link, or of one that led to it with no break.
    pub is_link_confirmed: bool,
    /// The MTU of the last link, which holds while there is none.
    pub link_mtu: Option<u32>,
    pub host: Option<Host>,
    pub is_guests_only: bool,
}

impl ThreadState {
    /// The threads lose their link with their queue pair.
    pub fn forget_queue_pair(&mut self) {
        self.qpn = None;
        self.link = None;
        self.is_link_confirmed = false;
    }
}

pub struct PacketPath {
    thread: PacketThread,
    state: ThreadState,
    /// The attachments that have been asked for and not yet reported.
    pending_attaches: usize,
    /// How many of those were asked of a QP that has since been replaced.
    outdated_attaches: usize,
    heartbeat: u64,
    /// How long the heartbeat has stood still.
    silence: Duration,
}

impl PacketPath {
    pub fn spawn(
        id: InterfaceId,
        config: &InterfaceConfig,
        tap: &Arc<Tap>,
        inbox: &Inbox,
    ) -> Result<Self, SpawnError> {
        let inbox = inbox.clone();
        let report = move |report| inbox.send(Input::Packets(id, report));
        Ok(Self {
            thread: PacketThread::spawn(Arc::clone(tap), &config.packet_options(), report)?,
            state: ThreadState::default(),
            pending_attaches: 0,
            outdated_attaches: 0,
            heartbeat: 0,
            silence: Duration::ZERO,
        })
    }

    pub fn thread(&self) -> &PacketThread {
        &self.thread
    }

    pub fn state(&self) -> &ThreadState {
        &self.state
    }

    pub fn apply(&mut self, step: &ThreadStep) {
        let state = &mut self.state;
        self.thread.send(match *step {
            ThreadStep::SetGuestsOnly(on) => {
                state.is_guests_only = on;
                Command::SetGuestsOnly(on)
            }
            ThreadStep::SetHost(ref host) => {
                state.host = Some(host.clone());
                Command::SetHost(host.clone())
            }
            ThreadStep::SetLink(link) => {
                state.link = link;
                state.is_link_confirmed &= link.is_some();
                state.link_mtu = link.and_then(|link| link.mtu.try_into().ok()).or(state.link_mtu);
                Command::SetLink(link)
            }
        });
    }

    /// Takes the threads' word on whether the QP has the keys of the last link that it was sent.
    pub fn confirm_link(&mut self, is_set: bool) {
        self.state.is_link_confirmed = is_set;
        self.state.link.take_if(|_| !is_set);
    }

    pub fn install(&mut self, queue_pair: QueuePair) {
        self.state.forget_queue_pair();
        self.state.qpn = Some(queue_pair.control.qpn());
        self.state.rings = Some(queue_pair.sizes);
        self.outdated_attaches = self.pending_attaches;
        self.thread.send(Command::SetQueuePair(Some(Box::new(queue_pair))));
    }

    pub fn drop_queue_pair(&mut self) {
        self.state.forget_queue_pair();
        self.thread.send(Command::SetQueuePair(None));
    }

    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) {
        self.pending_attaches += 1;
        self.thread.send(Command::Attach(mgid, mlid));
    }

    /// Takes the next report of an attachment, and returns whether it is about the present QP.
    pub fn finish_attach(&mut self) -> bool {
        let is_current = self.outdated_attaches == 0;
        self.pending_attaches = self.pending_attaches.saturating_sub(1);
        self.outdated_attaches = self.outdated_attaches.saturating_sub(1);
        is_current
    }

    /// Returns whether a thread is stuck. Ticks are counted and not timed, so that a suspended
    /// process is not taken for a stuck one.
    pub fn check_heartbeat(&mut self, interval: Duration) -> bool {
        let heartbeat = self.thread.heartbeat();
        let stood_still = std::mem::replace(&mut self.heartbeat, heartbeat) == heartbeat;
        self.silence = if stood_still { self.silence + interval } else { Duration::ZERO };
        self.silence >= STUCK_AFTER
    }

    /// Frees the TAP at once. The result is ready when the queue pair has been destroyed too.
    pub fn stop(self) -> oneshot::Receiver<()> {
        let (report, ended) = oneshot::channel();
        self.thread.stop(move || _ = report.send(()));
        ended
    }
}
