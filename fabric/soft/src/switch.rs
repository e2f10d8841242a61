//! The way of a packet from one port to the QPs of others.

use std::collections::BTreeMap;

use foldhash::HashMap;
use wire::{Lid, Mgid, Qpn};

use crate::hca::Hca;
use crate::qp::{Burst, datagram_len};
use crate::signal::Wakeups;
use crate::{Counter, Direction};

impl Burst<'_> {
    fn mgid(&self) -> Option<Mgid> {
        self.route?.dgid.as_multicast().filter(|_| self.qpn == Qpn::MULTICAST)
    }

    /// Drops as many as the port has been told to lose.
    fn without_injected_losses(self, hca: &Hca, direction: Direction) -> Self {
        let lost = hca.registers.drop_data[direction as usize].take(self.sends.len());
        hca.registers.counters.add(direction.injected(), lost);
        Self { sends: &self.sends[lost..], ..self }
    }

    fn count(&self, hca: &Hca, counter: Counter) {
        hca.registers.counters.add(counter, self.sends.len());
    }
}

/// The switch and its adapters. Its tables stay as they are while no subnet manager runs.
#[derive(Default)]
pub(crate) struct Switch {
    /// An adapter's index here is its port on the switch.
    pub hcas: Vec<Hca>,
    pub unicast: HashMap<Lid, usize>,
    /// For each MLID, the ports and how many of its groups each has joined.
    pub multicast: HashMap<Lid, BTreeMap<usize, usize>>,
}

impl Switch {
    pub fn add_to_tree(&mut self, mlid: Lid, port: usize) {
        *self.multicast.entry(mlid).or_default().entry(port).or_default() += 1;
    }

    pub fn remove_from_tree(&mut self, mlid: Lid, port: usize) {
        let Some(tree) = self.multicast.get_mut(&mlid) else { return };
        match tree.get_mut(&port) {
            Some(groups) if *groups > 1 => *groups -= 1,
            _ => drop(tree.remove(&port)),
        }
    }

    pub fn transmit(&self, from: usize, burst: Burst, wakeups: &mut Wakeups) {
        let hca = &self.hcas[from];
        if !hca.is_active() {
            return burst.count(hca, Counter::TxLinkDown);
        }
        burst.count(hca, Counter::TxPackets);
        let burst = burst.without_injected_losses(hca, Direction::Tx);
        if burst.dlid.is_multicast() {
            return self.replicate(from, burst, wakeups);
        }
        match self.unicast.get(&burst.dlid) {
            Some(&port) => receive(&self.hcas[port], burst, wakeups),
            None => burst.count(hca, Counter::TxNoRoute),
        }
    }

    fn replicate(&self, from: usize, burst: Burst, wakeups: &mut Wakeups) {
        let hca = &self.hcas[from];
        if burst.mgid().is_none() {
            return burst.count(hca, Counter::TxMcastMalformed);
        }
        // An adapter loops multicast back itself, whatever the switch's tables say.
        deliver_multicast(hca, burst, wakeups);
        // OpenSM builds no tree for a single port.
        let Some(tree) = self.multicast.get(&burst.dlid).filter(|tree| tree.len() > 1) else {
            return burst.count(hca, Counter::TxMcastNoRoute);
        };
        if !tree.contains_key(&from) {
            burst.count(hca, Counter::TxMcastUnjoined);
        }
        for &port in tree.keys().filter(|&&port| port != from) {
            receive(&self.hcas[port], burst, wakeups);
        }
    }
}

/// Takes packets from the cable.
pub(crate) fn receive(hca: &Hca, burst: Burst, wakeups: &mut Wakeups) {
    if !hca.is_active() {
        return burst.count(hca, Counter::RxLinkDown);
    }
    let mtu = hca.mtu();
    for (index, sends) in burst.sends.split(|send| datagram_len(send) > mtu).enumerate() {
        hca.registers.counters.add(Counter::RxOverMtu, usize::from(index > 0));
        let burst = Burst { sends, ..burst }.without_injected_losses(hca, Direction::Rx);
        if !burst.dlid.is_multicast() {
            deliver_unicast(hca, burst, wakeups);
        } else if !deliver_multicast(hca, burst, wakeups) {
            burst.count(hca, Counter::RxMcastNotAttached);
        }
    }
}

fn deliver_unicast(hca: &Hca, burst: Burst, wakeups: &mut Wakeups) {
    if burst.route.is_some_and(|route| !hca.has_gid(route.dgid)) {
        return burst.count(hca, Counter::RxWrongGid);
    }
    match hca.qps.get(&burst.qpn).or_else(|| hca.guest_qps.get(&burst.qpn)) {
        Some(qp) => qp.deliver(burst.qpn, &hca.info.pkeys, &hca.registers.counters, burst, wakeups),
        None => burst.count(hca, Counter::RxNoQp),
    }
}

/// Returns whether any QP is attached.
fn deliver_multicast(hca: &Hca, burst: Burst, wakeups: &mut Wakeups) -> bool {
    let attached = burst.mgid().and_then(|mgid| hca.attachments.get(&(mgid, burst.dlid)));
    for qp in attached.into_iter().flatten() {
        qp.deliver(qp.qpn, &hca.info.pkeys, &hca.registers.counters, burst, wakeups);
    }
    attached.is_some()
}
