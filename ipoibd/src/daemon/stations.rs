//! What a packet thread notices about the host and its guests: the list of guests, which the next
//! run needs, and rivals for the host's addresses.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use datapath::{Command, LocalAddresses, Report};
use tracing::warn;

use super::guest_records::GuestRecords;
use super::ids::InterfaceId;

use super::interface::Interface;
use super::port::KernelUse;
use super::state::Daemon;

const LAST_ANSWER_TIME: Duration = Duration::from_secs(1);

impl Daemon {
    pub(super) fn guest_records(&self) -> GuestRecords<'_> {
        GuestRecords { socket: &self.config.socket }
    }

    /// Tells a new interface of its predecessor's guests.
    pub(super) fn watch_stations(&self, interface: &Interface) {
        let name = &interface.config.name;
        match self.guest_records().load(name) {
            Ok(residents) => interface.send(Command::RestoreLocalAddresses(residents)),
            Err(why) => warn!(
                "{name}: cannot read the guests of the last run from {}: {why}; peers may need a \
                 minute to find them",
                self.guest_records().path(name).display()
            ),
        }
    }

    pub(super) fn handle_stations(&mut self, now: Instant, id: InterfaceId, report: Report) {
        let Some(interface) = self.interfaces.get(&id) else { return };
        let name = interface.name();
        match report {
            Report::AddressConflict { ip, rival } => {
                let (guid, qpn) = (rival.gid.guid(), rival.qpn);
                let cure = if self.ports.contains_key(&guid) {
                    "that port is in this host, so give the address to one interface only"
                } else {
                    "remove it from one of the two hosts"
                };
                warn!("{name}: our address {ip} is also claimed by port {guid} (QP {qpn}); {cure}");
            }
            Report::LocalAddresses(residents) => {
                let name = interface.config.name.clone();
                self.record_guests(now, &name, &residents);
            }
            Report::PortClaimsHeld => self.settle_port_claims(now, id),
            _ => {}
        }
    }

    /// The kernel reports that its interface is up before that can hear any claim.
    fn settle_port_claims(&mut self, now: Instant, id: InterfaceId) {
        self.read_host_events(now);
        if let Some(interface) = self.interfaces.get(&id) {
            let link = self.port_of(interface).zip(interface.partition());
            let kernel = link.map(|(port, partition)| port.kernel_use(partition.pkey()));
            let is_ours = !matches!(kernel, Some(KernelUse::Beside(_)));
            interface.send(Command::ResolvePortClaims { is_ours });
        }
    }

    /// Writes a stopping interface's last record, since its latest notice may not be out yet.
    pub(super) fn record_last_guests(&mut self, now: Instant, interface: &Interface) {
        let (reply, answer) = mpsc::channel();
        interface.send(Command::LocalAddresses(Box::new(move |known| drop(reply.send(known)))));
        // The stop waits for the packet thread in any case.
        if let Ok(residents) = answer.recv_timeout(LAST_ANSWER_TIME) {
            self.record_guests(now, &interface.config.name, &residents);
        }
    }

    pub(super) fn record_guests(&mut self, now: Instant, name: &str, residents: &LocalAddresses) {
        if let Err(why) = self.guest_records().store(name, residents)
            && self.log_limit.admits(now, name)
        {
            warn!(
                "{name}: cannot record the guests in {}: {why}; after a restart, peers may need a \
                 minute to find them",
                self.guest_records().path(name).display()
            );
        }
    }
}
