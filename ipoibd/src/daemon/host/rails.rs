//! Finds each interface's rails: the host's others in its partition, ours or the kernel's.
//!
//! Linux answers ARP for any of its addresses on every interface that hears the request, so peers
//! would learn whichever port answers first.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use datapath::Rails;
use netlink::{Ipv4Settings, KernelIpoib, News};

use crate::daemon::environment::Environment;
use crate::daemon::links::Interfaces;
use crate::daemon::links::interface::{HostState, Interface, Top};

#[derive(Default)]
pub struct RailSurvey {
    /// The kernel's interfaces that are up in this namespace.
    kernel: Vec<(KernelIpoib, HostState)>,
    /// The sysctls of `all`, once they have been needed since the last tick.
    all: Option<Ipv4Settings>,
}

impl RailSurvey {
    pub fn is_touched_by(&self, news: &News) -> bool {
        let mut devices = self.kernel.iter().flat_map(|(_, host)| &host.devices);
        news.kernel_ipoib || devices.any(|&device| news.touches(device))
    }

    /// What cannot be read now is read at the next tick.
    pub fn read(&mut self, Environment { netlink, observer, .. }: &Environment) {
        let state = |ib: &KernelIpoib| {
            let stack = observer.stack(netlink, ib.index).ok()??;
            Some((ib.clone(), HostState::from(&stack)))
        };
        self.kernel = observer.kernel_ipoib().filter(|ib| ib.up).filter_map(state).collect();
        self.all = None;
    }

    pub fn of_each(&mut self, interfaces: &Interfaces) -> Vec<Rails> {
        let mut tops = BTreeMap::<_, Vec<&Top>>::new();
        for interface in interfaces.values().filter(|own| own.host().departure.is_none()) {
            let pkey = interface.partition().map(|partition| partition.pkey());
            // An interface without a link leaves its addresses to the others.
            tops.entry(pkey).or_default().extend(interface.is_up().then(|| &interface.host().top));
        }
        for (ib, host) in self.kernel.iter().filter(|(_, host)| host.top.has_carrier) {
            tops.entry(Some(ib.pkey)).or_default().push(&host.top);
        }
        let rails_of = |interface: &Interface| {
            if interface.host().is_away() {
                return Rails::default();
            }
            let (own, pkey) = (&interface.host().top, interface.partition().map(|own| own.pkey()));
            let own_addresses = LazyCell::new(|| own.addresses.iter().collect::<BTreeSet<_>>());
            let others = tops.get(&pkey).into_iter().flatten().filter(|top| top.index != own.index);
            // A filter may keep a rail from answering some peers, which then need our answer.
            let answering = others.filter(|top| {
                top.ipv4.answers_every_peer(*self.all.get_or_insert_with(Ipv4Settings::of_all))
            });
            let addresses = answering.flat_map(|top| &top.addresses).filter_map(|ip| match ip {
                IpAddr::V4(v4) if !own_addresses.contains(ip) => Some(*v4),
                _ => None,
            });
            let addresses: BTreeSet<_> = addresses.collect();
            let kernel = self.kernel.iter().filter(|(ib, _)| Some(ib.pkey) == pkey);
            Rails { addresses, kernel: kernel.map(|(ib, _)| (ib.guid, ib.qpn)).collect() }
        };
        interfaces.values().map(rails_of).collect()
    }
}
