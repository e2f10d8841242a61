//! An adapter's controls: its faults, and views of what programs have done with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fabric::memory::Region;
use fabric::raw::{AddressId, QpState, QueueSizes, SendRequest, Span};
use fabric::{Event, PortInfo, PortName, Result, SaReceipt};
use wire::sa::JoinState;
use wire::{AddressVector, Gid, Guid, Lid, Mgid, PKey, QKey, Qpn};

use crate::hca::Hca;
use crate::host::Device;
use crate::qp::Qp;
use crate::signal::Wakeups;
use crate::subnet::State;
use crate::switch::{self, Burst};
use crate::{Counter, Host, Subnet, dma};

/// As a count of packets to lose: every one, until the count is set to 0.
pub const ALL: u64 = u64::MAX;

/// Which way a packet crosses a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Out of it.
    Tx,
    /// Into it.
    Rx,
}

impl Direction {
    pub(crate) fn injected(self) -> Counter {
        match self {
            Self::Tx => Counter::TxInjected,
            Self::Rx => Counter::RxInjected,
        }
    }
}

/// A packet from a sender that need not exist.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagram<'a> {
    /// The sender's LID.
    pub source_lid: Lid,
    /// The sender's GID, which only a GRH carries.
    pub source_gid: Gid,
    /// The sender's QP.
    pub source_qpn: Qpn,
    /// A group's address, or for unicast any other: the default has no GRH.
    pub address: AddressVector,
    /// The destination QP, or [`Qpn::MULTICAST`].
    pub qpn: Qpn,
    /// The sender's partition and membership.
    pub pkey: PKey,
    /// The key that it carries.
    pub qkey: QKey,
    /// All that follows the transport headers.
    pub payload: &'a [u8],
}

/// A QP at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its state.
    pub state: QpState,
    /// The key that packets must carry.
    pub qkey: QKey,
    /// Its index in the port's P_Key table.
    pub pkey_index: u16,
    /// Queue entries that have been posted, and not yet freed by polling.
    pub used: QueueSizes,
    /// Receive buffers that wait for a packet.
    pub empty_buffers: usize,
    /// Completions in the CQ.
    pub unpolled: usize,
}

/// An adapter with one port. Clones are the same adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    subnet: Subnet,
    index: usize,
}

/// Identity.
impl Adapter {
    pub(crate) fn new(subnet: Subnet, index: usize) -> Self {
        Self { subnet, index }
    }

    /// A machine that has only this adapter.
    pub fn host(&self) -> Host {
        Host::new([self.clone()])
    }

    /// Its device name and GUIDs.
    pub fn name(&self) -> PortName {
        self.view(|hca| hca.name.clone())
    }

    /// Its port's GUID.
    pub fn guid(&self) -> Guid {
        self.view(|hca| hca.name.guid)
    }

    /// Its port's attributes.
    pub fn info(&self) -> PortInfo {
        self.view(|hca| hca.info.clone())
    }

    pub(crate) fn device(&self) -> Device {
        self.view(|hca| Device {
            subnet: self.subnet.clone(),
            index: self.index,
            presence: hca.presence.clone(),
            registers: hca.registers.clone(),
        })
    }

    fn view<T>(&self, view: impl FnOnce(&Hca) -> T) -> T {
        view(&self.subnet.read().switch.hcas[self.index])
    }

    fn change(&self, change: impl FnOnce(&mut Hca)) {
        self.subnet.change_and_sweep(|state| change(&mut state.switch.hcas[self.index]));
    }
}

/// Faults.
impl Adapter {
    /// Takes the link down. A running manager forgets the port's memberships.
    pub fn pull_cable(&self) {
        self.change(|hca| hca.set_cable(false));
    }

    /// Brings the link up. The port becomes active if or when a manager runs.
    pub fn plug_cable(&self) {
        self.change(|hca| hca.set_cable(true));
    }

    /// Removes the adapter. All that is open on it fails from now on.
    pub fn unplug(&self) {
        self.change(Hca::unplug);
    }

    /// Returns the adapter, reset. Its QPs will have new numbers.
    pub fn plug(&self) {
        self.change(Hca::plug);
    }

    /// Has the manager give the port another LID, which no other port should have.
    pub fn set_lid(&self, lid: Lid) {
        self.change(|hca| hca.assigned_lid = lid);
    }

    /// Has the manager write this P_Key table, or with `None` follow the partitions again.
    /// Only a port with the default partition's key reaches the SA.
    pub fn set_pkeys(&self, table: Option<Vec<PKey>>) {
        self.change(|hca| hca.pkey_override = table);
    }

    /// Changes [`crate::AdapterConfig::attachment_limit`]. Attachments that exist stay.
    pub fn set_attachment_limit(&self, limit: usize) {
        self.change(|hca| hca.config.attachment_limit = limit);
    }

    /// Raises an event, and changes nothing.
    pub fn raise(&self, event: Event) {
        self.view(|hca| hca.raise(event));
    }

    /// Deletes the port's membership at the SA, and tells nobody.
    pub fn delete_membership(&self, mgid: Mgid) {
        let State { switch, manager } = &mut *self.subnet.write();
        manager.groups.evict(switch, mgid, self.index);
    }

    /// Loses the next `count` SA requests or replies. See [`ALL`].
    pub fn drop_sa(&self, direction: Direction, count: u64) {
        self.view(|hca| hca.registers.drop_sa[direction as usize].set(count));
    }

    /// Loses the next `count` datagrams. See [`ALL`].
    pub fn drop_data(&self, direction: Direction, count: u64) {
        self.view(|hca| hca.registers.drop_data[direction as usize].set(count));
    }

    /// Fails the next `count` sends, each of which leaves its QP in [`QpState::SendError`].
    pub fn fail_sends(&self, count: u64) {
        self.view(|hca| hca.registers.fail_sends.set(count));
    }

    /// Puts every QP that is in use in the error state, with [`Event::QpFatal`].
    pub fn fail_qps(&self) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| hca.qps.values().for_each(|qp| qp.fail(&mut wakeups)));
    }

    /// Overruns every CQ: [`Event::CqError`], [`Event::QpFatal`], and no more completions.
    pub fn fail_cqs(&self) {
        let mut wakeups = Wakeups::default();
        self.view(|hca| {
            hca.registers.counters.add(Counter::CqOverrun, hca.qps.len());
            hca.qps.values().for_each(|qp| qp.fail_cq(&mut wakeups));
        });
    }

    /// Leaves sends in their queues, unread and without completions.
    pub fn hold_sends(&self) {
        self.view(|hca| hca.registers.hold_sends.store(true, SeqCst));
    }

    /// Carries out the held sends. Reading their bytes and addresses only now exposes early reuse.
    pub fn release_sends(&self) {
        let device = self.device();
        device.registers.hold_sends.store(false, SeqCst);
        let qps: Vec<Arc<Qp>> = self.view(|hca| hca.qps.values().cloned().collect());
        let mut wakeups = Wakeups::default();
        qps.iter().for_each(|qp| qp.send_waiting(&device, &mut wakeups));
    }

    /// Puts a packet on the cable to this port, which checks it as it does any other.
    pub fn inject(&self, datagram: &Datagram) -> Result<()> {
        let Datagram { address, qpn, pkey, qkey, payload, .. } = *datagram;
        let memory = Region::new(payload.len().max(1))?;
        dma::write(&memory, 0, payload);
        let parts = [Span { offset: 0, len: payload.len() as u32 }, Span::default()];
        let send = SendRequest { id: 0, parts, address: AddressId(0), qpn, qkey, signalled: false };
        let burst = Burst {
            slid: datagram.source_lid,
            sgid: datagram.source_gid,
            source_qpn: datagram.source_qpn,
            dlid: address.dlid,
            route: address.global,
            qpn,
            pkey,
            qkey,
            memory: &memory,
            sends: &[send],
        };
        let mut wakeups = Wakeups::default();
        self.view(|hca| switch::receive(hca, burst, &mut wakeups));
        Ok(())
    }

    /// Hands any bytes to every open SA channel, as a reply from the port `from`.
    pub fn inject_mad(&self, from: Lid, message: &[u8]) {
        let receipt = SaReceipt { from, message: message.to_vec() };
        self.view(|hca| hca.sa_channels.iter().for_each(|channel| channel.push(receipt.clone())));
    }
}

/// Observation.
impl Adapter {
    /// The groups that the SA lists the port in.
    pub fn memberships(&self) -> BTreeMap<Mgid, JoinState> {
        self.subnet.read().manager.groups.memberships(self.index)
    }

    /// How many SA requests it has been asked to send, whatever became of them.
    pub fn sa_requests(&self) -> u64 {
        self.view(|hca| hca.sa_requests)
    }

    /// Every attachment of every QP, in order.
    pub fn attachments(&self) -> Vec<(Mgid, Lid, Qpn)> {
        let mut attachments = Vec::new();
        self.view(|hca| {
            for (&(mgid, mlid), qps) in &hca.attachments {
                attachments.extend(qps.iter().map(|qp| (mgid, mlid, qp.qpn)));
            }
        });
        attachments.sort_unstable();
        attachments
    }

    /// Its QPs, oldest first.
    pub fn qps(&self) -> Vec<QpStatus> {
        let mut qps: Vec<_> = self.view(|hca| hca.qps.values().map(|qp| qp.status()).collect());
        qps.sort_unstable_by_key(|qp| qp.qpn);
        qps
    }

    /// How many QPs have not been dropped, counting those from before a removal.
    pub fn live_qps(&self) -> usize {
        self.view(|hca| hca.registers.live_qps.load(SeqCst))
    }

    /// How many address handles those QPs have.
    pub fn live_addresses(&self) -> usize {
        self.view(|hca| hca.registers.live_addresses.load(SeqCst))
    }

    /// One counter.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.view(|hca| hca.registers.counters.get(counter))
    }

    /// The counters that are not zero, by name.
    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        let all = Counter::EACH.iter().map(|&counter| (counter.name(), self.counter(counter)));
        all.filter(|&(_, count)| count > 0).collect()
    }
}
