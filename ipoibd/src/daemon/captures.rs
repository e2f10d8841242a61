//! Connects running captures to their interfaces and ports, also to those that come later.

use datapath::Command;
use wire::{Gid, LinkAddr};

use super::{Daemon, Interface, InterfaceId};
use crate::capture::{self, CaptureSink, Direction, Endpoint};

pub struct RunningCapture {
    /// The configured name of its interface, which a successor has too. `None` is for all.
    pub only: Option<String>,
    pub sink: CaptureSink,
}

impl RunningCapture {
    fn covers(&self, interface: &Interface) -> bool {
        self.only.as_ref().is_none_or(|name| *name == interface.config.name)
    }
}

impl Daemon {
    pub(super) fn begin_capture(&mut self, capture: RunningCapture) {
        for interface in self.interfaces.values().filter(|interface| capture.covers(interface)) {
            observe(interface, &capture.sink);
        }
        self.captures.push(capture);
        self.assign_captures_to_ports();
    }

    pub(super) fn capture_new_interface(&mut self, id: InterfaceId) {
        let Some(interface) = self.interfaces.get(&id) else { return };
        for capture in self.captures.iter().filter(|capture| capture.covers(interface)) {
            observe(interface, &capture.sink);
        }
        self.assign_captures_to_ports();
    }

    /// Forgets the captures that have ended, and gives each port those of its interfaces.
    pub(super) fn assign_captures_to_ports(&mut self) {
        self.captures.retain(|capture| !capture.sink.is_closed());
        for (&guid, port) in &mut self.ports {
            let on_port = || self.interfaces.values().filter(|i| i.port == Some(guid));
            // A port without interfaces is still leaving their groups, which is worth seeing.
            let is_wanted = |capture: &&RunningCapture| {
                on_port().next().is_none() || on_port().any(|interface| capture.covers(interface))
            };
            let wanted = self.captures.iter().filter(is_wanted);
            port.captures = wanted.map(|capture| capture.sink.clone()).collect();
        }
    }
}

fn observe(interface: &Interface, sink: &CaptureSink) {
    let (name, sink) = (interface.name().to_owned(), sink.clone());
    let endpoint = |LinkAddr { qpn, gid }| Endpoint {
        qpn: Some(qpn),
        gid: Some(gid).filter(|&gid| gid != Gid::default()),
    };
    interface.send(Command::Observe(Box::new(move |datagram| {
        if let Some(datagram) = datagram {
            sink.datagram(&capture::Datagram {
                interface: &name,
                direction: if datagram.outbound { Direction::Out } else { Direction::In },
                source: endpoint(datagram.source),
                destination: endpoint(datagram.destination),
                parts: &datagram.parts,
            });
        }
        !sink.is_closed()
    })));
}
