//! Hands each call of the control socket to its owner. A client that has gone is no error.

use std::time::{Instant, SystemTime};

use tokio::sync::{mpsc, watch};

use super::links::interface::Interface;
use super::links::{Interfaces, Links};
use super::reports;
use super::supervisor::Progress;
use crate::control::{Call, Change, Code, MembershipId, Refusal};
use crate::diagnosis::Diagnosis;

pub struct Calls {
    incoming: mpsc::Receiver<Call>,
    changes: mpsc::UnboundedSender<Change>,
    progress: watch::Receiver<Progress>,
    started: SystemTime,
}

impl Calls {
    pub fn new(
        incoming: mpsc::Receiver<Call>,
        changes: mpsc::UnboundedSender<Change>,
        progress: watch::Receiver<Progress>,
    ) -> Self {
        Self { incoming, changes, progress, started: SystemTime::now() }
    }

    /// Gives none once the supervisor has begun to stop. Those that wait are told so at the end.
    pub async fn next(&mut self) -> Option<Call> {
        if self.changes.is_closed() { None } else { self.incoming.recv().await }
    }

    pub fn is_backlogged(&self) -> bool {
        !self.incoming.is_empty()
    }

    pub fn answer(&self, now: Instant, call: Call, links: &mut Links) {
        let progress = self.progress.borrow();
        let (clients, interfaces, ports) = links.clients_mut();
        match call {
            Call::Status(reply) => drop(reply.send(reports::status(links, &progress))),
            Call::Groups(reply) => drop(reply.send(reports::groups(links))),
            Call::Neighbours(reply) => reports::send(reports::neighbours(links), reply),
            Call::Stats(reply) => {
                reports::send(reports::stats(links, &progress, self.started), reply)
            }
            Call::Diagnose { target, interface, reply } => {
                let chosen = chosen(links.interfaces(), interface.as_deref());
                reports::send(reports::diagnose(links, target, chosen, interface.is_some()), reply);
            }
            Call::Lookup { interface, group, reply } => {
                let chosen = chosen(links.interfaces(), interface.as_deref());
                drop(reply.send(chosen.and_then(|own| reports::look_up(links, own, group))));
            }
            Call::Join { client, pid, spec, reply, events } => {
                let outcome = chosen(interfaces, spec.interface.as_deref()).and_then(|interface| {
                    let port = interface.port_in(ports).ok_or_else(reports::no_port)?;
                    clients.join(now, (client, spec.id), (pid, spec, events), interface, port)
                });
                drop(reply.send(outcome));
            }
            Call::SetAttached { client, id, attached, reply } => {
                drop(reply.send(clients.set_attached((client, id), attached, ports)))
            }
            Call::Cancel { client, id, reply } => {
                clients.release(now, client, id..=id, ports);
                drop(reply.send(Ok(())));
            }
            Call::Closed(client) => clients.release(now, client, 0..=MembershipId::MAX, ports),
            Call::Capture { interface, sink, reply } => {
                let only =
                    interface.as_deref().map(|name| chosen(interfaces, Some(name))).transpose();
                let only = only.map(|only| only.map(|own| own.config().name.clone()));
                drop(reply.send(only.map(|only| links.capture(only, sink))));
            }
            // The control socket limits how many changes may wait.
            Call::Change(change) => drop(self.changes.send(change)),
        }
    }
}

/// The interface with this name, or the only one.
fn chosen<'a>(interfaces: &'a Interfaces, name: Option<&str>) -> Result<&'a Interface, Refusal> {
    let mut fitting =
        interfaces.values().filter(|interface| name.is_none_or(|name| interface.name() == name));
    let names = || interfaces.values().map(Interface::name).collect::<Vec<_>>().join(", ");
    match (fitting.next(), fitting.next(), name) {
        (Some(interface), None, _) => Ok(interface),
        (None, _, None) => Err(Refusal::new(Code::NotFound, "the daemon has no interface")),
        (_, _, Some(name)) => {
            let cause = format!("there is no interface {name:?}");
            Err(Refusal::new(
                Code::NotFound,
                Diagnosis::new(cause, format!("the daemon has {}", names())),
            ))
        }
        (Some(_), _, None) => Err(Refusal::new(
            Code::BadRequest,
            format!("choose one of the interfaces with --interface: {}", names()),
        )),
    }
}
