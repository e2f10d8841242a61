//! All that is known to hold of an interface. Each part is a plain value that one owner changes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use datapath::Rails;
use netlink::News;
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;

use super::packet_path::ThreadState;
use super::partition::PartitionState;
use super::tap::{HostState, TapState};
use super::tenancy::Tenancy;
use crate::daemon::links::port::KernelUse;

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub tap: &'a TapState,
    pub thread: &'a ThreadState,
    pub partition: Option<&'a PartitionState>,
    pub listeners: &'a Listeners,
    pub siblings: &'a Siblings,
    pub tenancy: Tenancy,
}

/// Who listens to which IP groups.
#[derive(Clone, Debug, Default)]
pub struct Listeners {
    /// Each device of the stack with each of its groups. `None` until they have been listed.
    pub host: Option<BTreeSet<(u32, IpAddr)>>,
    pub guests: BTreeSet<IpAddr>,
}

impl Listeners {
    /// Takes the host's own from a listing of all devices' groups. Returns whether they differ.
    pub fn take_listing(&mut self, host: &HostState, listing: &BTreeSet<(u32, IpAddr)>) -> bool {
        let least = IpAddr::from([0; 4]);
        let of = |device| listing.range((device, least)..).take_while(move |of| of.0 == device);
        let groups = Some(host.present_devices().flat_map(of).copied().collect());
        std::mem::replace(&mut self.host, groups) != self.host
    }

    /// Takes the host's joins and leaves from `news`. Returns whether there were any.
    pub fn take_news(&mut self, host: &HostState, news: &News) -> bool {
        let Some(groups) = &mut self.host else { return false };
        let mut differs = false;
        for &(device, group, is_join) in &news.memberships {
            if host.devices.contains(&device) {
                let entry = (device, group);
                differs |= if is_join { groups.insert(entry) } else { groups.remove(&entry) };
            }
        }
        differs
    }
}

/// What follows for an interface from the state of the host's others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Siblings {
    pub rails: Rails,
    /// Whether another port is to carry the traffic of a bond that would use them all.
    pub is_spare: bool,
    /// The groups of the guests that the other ports of its bond have seen.
    pub guest_groups: BTreeSet<IpAddr>,
    /// The interface that it gives way to, because both want one port and partition.
    pub rival: Option<String>,
}

impl<'a> Observed<'a> {
    pub fn host(self) -> &'a HostState {
        &self.tap.host
    }

    /// The partition that the interface is in.
    pub fn entered(self) -> Option<Partition> {
        self.partition.map(|state| state.partition)
    }

    pub fn kernel(self) -> &'a KernelUse {
        self.partition.map_or(&KernelUse::None, |state| &state.kernel)
    }

    /// Whether the kernel's interface needs the identifiers that the port's GUID gives.
    pub fn kernel_needs_guid(self) -> bool {
        self.partition.is_some_and(PartitionState::kernel_needs_guid)
    }

    pub fn broadcast(self) -> Option<&'a McMemberRecord> {
        self.partition?.broadcast.as_ref()
    }

    /// Whether the packet thread has been told that a bond is using another port.
    pub fn is_standby(self) -> bool {
        self.thread.host.as_ref().is_some_and(|host| host.is_standby)
    }
}
