//! Answers the control socket. A client that has gone before its answer is no error.

use std::ops::RangeInclusive;
use std::time::Instant;

use super::captures::Capture;
use super::change_queue::Pending;
use super::clients::Membership;
use super::ids::MembershipKey;
use super::interface::Interface;
use super::state::Daemon;
use crate::capture::CaptureSink;
use crate::control::{Call, ClientId, Code, GroupName, GroupRecord, MembershipId, Refusal};
use crate::diagnosis::Diagnosis;

impl Daemon {
    pub(super) fn answer(&mut self, call: Call) {
        let now = Instant::now();
        match call {
            Call::Status(reply) => {
                // `ipoibd wait` must not overlook an adapter that has come since the last poll.
                self.planning.poll_ports(now, &self.environment);
                self.follow_plan(now);
                drop(reply.send(self.status()));
            }
            Call::Groups(reply) => drop(reply.send(self.groups())),
            Call::Neighbours(reply) => self.send_neighbours(self.with_node_descriptions(reply)),
            Call::Stats(reply) => self.send_stats(reply),
            Call::Join { client, id, pid, spec, reply, events } => {
                let outcome =
                    chosen(&self.interfaces, spec.interface.as_deref()).and_then(|interface| {
                        let port = interface.port_in(&mut self.ports).ok_or_else(no_port)?;
                        let membership =
                            Membership::new(interface.id, port.guid(), pid, spec, events);
                        self.clients.add(now, (client, id), membership, interface, port)
                    });
                drop(reply.send(outcome));
            }
            Call::Attach { client, id, reply } => {
                drop(reply.send(self.set_attached((client, id), true)))
            }
            Call::Detach { client, id, reply } => {
                drop(reply.send(self.set_attached((client, id), false)))
            }
            Call::Cancel { client, id, reply } => {
                self.release(now, client, id..=id);
                drop(reply.send(Ok(())));
            }
            Call::Change(change) => self.changes.waiting.push_back(Pending::Asked(change)),
            Call::Closed(client) => self.release(now, client, 0..=MembershipId::MAX),
            Call::Diagnose { target, interface, reply } => {
                let chosen = chosen(&self.interfaces, interface.as_deref());
                self.diagnose(target, chosen, interface.is_some(), reply);
            }
            Call::Lookup { interface, group, reply } => {
                drop(reply.send(self.look_up(interface.as_deref(), group)))
            }
            Call::Capture { interface, sink, reply } => {
                drop(reply.send(self.capture(interface.as_deref(), sink)))
            }
        }
    }

    fn set_attached(&mut self, key: MembershipKey, attached: bool) -> Result<(), Refusal> {
        let ended = || {
            Refusal::new(
                Code::NotFound,
                Diagnosis::new("the membership has ended", "see its last event"),
            )
        };
        let membership = self.clients.get_mut(key).ok_or_else(ended)?;
        membership.set_attached(attached, self.ports.get_mut(&membership.port).ok_or_else(ended)?);
        Ok(())
    }

    fn release(&mut self, now: Instant, client: ClientId, ids: RangeInclusive<MembershipId>) {
        for mut membership in self.clients.take(client, ids) {
            if let Some(port) = self.ports.get_mut(&membership.port) {
                membership.release(now, port);
            }
        }
    }

    fn look_up(
        &self,
        interface: Option<&str>,
        group: Option<GroupName>,
    ) -> Result<GroupRecord, Refusal> {
        let interface = chosen(&self.interfaces, interface)?;
        let (port, partition) =
            self.port_of(interface).zip(interface.partition()).ok_or_else(no_port)?;
        let record = match group.map(|group| group.mgid(partition)) {
            Some(mgid) => port.record(mgid).ok_or_else(|| {
                Refusal::new(Code::NotFound, format!("{} is not a member of {mgid}", port.name()))
            }),
            None => port.default_record(partition.pkey()).ok_or_else(no_port),
        };
        record.map(GroupRecord::from)
    }

    fn capture(&mut self, name: Option<&str>, sink: CaptureSink) -> Result<(), Refusal> {
        let only = name.map(|_| chosen(&self.interfaces, name)).transpose()?;
        let only = only.map(|interface| interface.config.name.clone());
        self.captures.begin(Capture { only, sink }, &self.interfaces, &mut self.ports);
        Ok(())
    }
}

/// The interface with this name, or the only one.
fn chosen<'a, K>(
    interfaces: &'a std::collections::BTreeMap<K, Interface>,
    name: Option<&str>,
) -> Result<&'a Interface, Refusal> {
    let mut fitting =
        interfaces.values().filter(|interface| name.is_none_or(|name| interface.name() == name));
    let names = || interfaces.values().map(Interface::name).collect::<Vec<_>>().join(", ");
    match (fitting.next(), fitting.next(), name) {
        (Some(interface), None, _) => Ok(interface),
        (None, _, None) => Err(Refusal::new(Code::NotFound, "the daemon has no interface")),
        (_, _, Some(name)) => Err(Refusal::new(
            Code::NotFound,
            Diagnosis::new(
                format!("there is no interface {name:?}"),
                format!("the daemon has {}", names()),
            ),
        )),
        (Some(_), _, None) => Err(Refusal::new(
            Code::BadRequest,
            format!("choose one of the interfaces with --interface: {}", names()),
        )),
    }
}

fn no_port() -> Refusal {
    Refusal::new(
        Code::Unavailable,
        Diagnosis::new("the interface has no active port", "`ipoibd status` says why"),
    )
}
