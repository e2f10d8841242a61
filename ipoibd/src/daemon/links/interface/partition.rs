//! All that an interface holds in one partition of its port. None of it carries over to another.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use datapath::{Command, PacketThread};
use mcast_core::{AttachState, Event, JoinError, Loss, PortEvent};
use wire::sa::McMemberRecord;
use wire::{Mgid, ipoib};

use super::diff::PartitionStep;
use super::identity::{Identity, on_link};
use super::lock::PartitionLock;
use super::memberships::{Memberships, Priority};
use super::tap::HostState;
use crate::daemon::environment::Environment;
use crate::daemon::ids::InterfaceId;
use crate::daemon::links::port::{KernelUse, Port};
use crate::diagnosis::Diagnosis;

#[derive(Clone, Debug)]
pub struct PartitionState {
    pub partition: ipoib::Partition,
    /// The lock is lost with the adapter, and another daemon may take it before we do again.
    pub is_locked: bool,
    pub kernel: KernelUse,
    /// Whether the kernel's interface, in another namespace, has the address that the GUID gives.
    pub has_lost_link_local: bool,
    /// Whether the port has been told that the settings forbid any leave.
    pub is_shared: Option<bool>,
    pub holds_broadcast: bool,
    /// The broadcast group's record. It outlasts a lost membership, as the link does, unless the
    /// port went down or the SA refuses the group.
    pub broadcast: Option<McMemberRecord>,
    pub broadcast_error: Option<JoinError>,
    pub broadcast_attachment: Attachment,
    /// The IP groups that are listened to.
    pub groups: BTreeMap<IpAddr, Priority>,
    /// Whether an earlier run may have left memberships behind.
    pub has_stale_groups: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Absent,
    Changing,
    Attached,
}

impl PartitionState {
    pub fn new(partition: ipoib::Partition) -> Self {
        Self {
            partition,
            is_locked: true,
            kernel: KernelUse::None,
            has_lost_link_local: false,
            is_shared: None,
            holds_broadcast: false,
            broadcast: None,
            broadcast_error: None,
            broadcast_attachment: Attachment::Absent,
            groups: BTreeMap::new(),
            has_stale_groups: false,
        }
    }

    pub fn kernel_needs_guid(&self) -> bool {
        matches!(self.kernel, KernelUse::Beside(_)) || self.has_lost_link_local
    }
}

pub struct Partition {
    interface: InterfaceId,
    lock: Option<PartitionLock>,
    memberships: Memberships,
    state: PartitionState,
}

impl Partition {
    /// Fails if another interface, of this daemon or another, is in it on that port.
    pub fn enter(
        interface: InterfaceId,
        partition: ipoib::Partition,
        has_stale_groups: bool,
        port: &Port,
        environment: &Environment,
    ) -> Result<Self, Diagnosis> {
        Ok(Self {
            interface,
            lock: Some(lock(partition, port, environment)?),
            memberships: Memberships::new(interface, partition),
            state: PartitionState { has_stale_groups, ..PartitionState::new(partition) },
        })
    }

    pub fn leave(mut self, now: Instant, port: &mut Port) {
        self.memberships.release_all(now, port);
    }

    pub fn state(&self) -> &PartitionState {
        &self.state
    }

    pub fn memberships(&self) -> &Memberships {
        &self.memberships
    }

    pub fn memberships_mut(&mut self) -> &mut Memberships {
        &mut self.memberships
    }

    /// The lock is on one of the adapter's files, which comes back as a new one.
    pub fn handle_adapter_loss(&mut self) {
        self.lock = None;
        self.state.is_locked = false;
    }

    /// Takes from the port how the kernel uses the partition, and how far our QP is attached.
    pub fn observe(&mut self, port: &Port, host: &HostState) {
        let state = &mut self.state;
        state.kernel = port.kernel_use(state.partition.pkey());
        let link_local = on_link(Identity::Port(port.guid()).link_local());
        state.has_lost_link_local |= host.duplicates.contains(&link_local);
        state.has_lost_link_local &= state.kernel == KernelUse::Elsewhere;
        let attachment = port.sa().attachment(self.interface, state.partition.broadcast());
        state.broadcast_attachment = match attachment {
            Some(AttachState::Attached(_)) => Attachment::Attached,
            Some(AttachState::Failed(_)) | None => Attachment::Absent,
            Some(_) => Attachment::Changing,
        };
    }

    pub fn apply(
        &mut self,
        now: Instant,
        step: PartitionStep,
        port: &mut Port,
        thread: &PacketThread,
        environment: &Environment,
    ) -> Result<(), Diagnosis> {
        let Self { state, memberships, .. } = self;
        match step {
            PartitionStep::Lock => {
                self.lock = Some(lock(state.partition, port, environment)?);
                state.is_locked = true;
            }
            PartitionStep::SetShared(is_shared) => {
                port.set_shared(now, state.partition.pkey(), is_shared);
                state.is_shared = Some(is_shared);
            }
            PartitionStep::HoldBroadcast => {
                memberships.hold_broadcast(now, port);
                state.holds_broadcast = true;
            }
            PartitionStep::ReleaseGroups => {
                memberships.release_all(now, port);
                state.holds_broadcast = false;
                state.broadcast = None;
                state.broadcast_error = None;
                state.groups.clear();
            }
            PartitionStep::Listen(group, priority) => {
                memberships.add_listener(now, group, priority, port);
                if let Some(earlier) = state.groups.insert(group, priority) {
                    memberships.remove_listener(now, group, earlier, port, thread);
                }
            }
            PartitionStep::StopListening(group) => {
                if let Some(priority) = state.groups.remove(&group) {
                    memberships.remove_listener(now, group, priority, port, thread);
                }
            }
            PartitionStep::LeaveStaleGroups => {
                port.leave_stale_groups(now, state.partition.pkey());
                state.has_stale_groups = false;
            }
        }
        Ok(())
    }

    /// Takes the join engine's word on a group. Returns the error of an IP group's first refusal.
    pub fn handle_event(
        &mut self,
        now: Instant,
        mgid: Mgid,
        event: Event,
        port: &mut Port,
        thread: &PacketThread,
    ) -> Option<JoinError> {
        let first_refusal = self.memberships.handle_event(now, mgid, event, thread);
        let state = &mut self.state;
        if mgid != state.partition.broadcast() {
            return first_refusal;
        }
        match event {
            Event::Joined(record) => {
                state.broadcast = Some(record);
                state.broadcast_error = None;
                self.memberships.take_attributes(now, record, port);
                // The SA is answering, and may have given peers other LIDs.
                thread.send(Command::RefreshPaths);
            }
            Event::Failed(error) => {
                state.broadcast_error = Some(error);
                // Switches go on forwarding while the SA is away.
                state.broadcast.take_if(|_| error != JoinError::NoAnswer);
                if let JoinError::Refused(_) = error {
                    port.sa_mut().look_up_refused_broadcast(now, state.partition);
                }
            }
            Event::Lost(Loss::Port(PortEvent::PortError)) => state.broadcast = None,
            Event::Lost(_) => {}
        }
        None
    }
}

fn lock(
    partition: ipoib::Partition,
    port: &Port,
    environment: &Environment,
) -> Result<PartitionLock, Diagnosis> {
    PartitionLock::take(environment.lock_directory.as_deref(), port.name(), partition.pkey())
}
