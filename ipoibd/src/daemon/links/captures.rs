//! Connects running captures to their interfaces and ports, also to those that come later.

use datapath::Command;

use super::Interfaces;
use super::interface::Interface;
use super::port::Ports;
use crate::capture::CaptureSink;

pub struct Capture {
    /// The configured name of its interface, which a successor has too. `None` is for all.
    pub only: Option<String>,
    pub sink: CaptureSink,
}

impl Capture {
    fn covers(&self, interface: &Interface) -> bool {
        self.only.as_ref().is_none_or(|name| *name == interface.config().name)
    }
}

#[derive(Default)]
pub struct Captures(Vec<Capture>);

impl Captures {
    pub fn begin(&mut self, capture: Capture, interfaces: &Interfaces, ports: &mut Ports) {
        for interface in interfaces.values().filter(|interface| capture.covers(interface)) {
            observe(interface, &capture.sink);
        }
        self.0.push(capture);
        self.assign_to_ports(interfaces, ports);
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        let names = self.0.iter_mut().filter_map(|capture| capture.only.as_mut());
        names.filter(|name| *name == old).for_each(|name| *name = new.into());
    }

    pub fn extend_to(&self, interface: &Interface) {
        for capture in self.0.iter().filter(|capture| capture.covers(interface)) {
            observe(interface, &capture.sink);
        }
    }

    /// Forgets the captures that have ended, and gives each port those of its interfaces.
    pub fn assign_to_ports(&mut self, interfaces: &Interfaces, ports: &mut Ports) {
        self.0.retain(|capture| !capture.sink.is_closed());
        for (&guid, port) in ports {
            let on_port = || interfaces.values().filter(|i| i.port_guid() == Some(guid));
            // A port without interfaces is still leaving their groups, which is worth seeing.
            let is_wanted = |capture: &&Capture| {
                on_port().next().is_none() || on_port().any(|interface| capture.covers(interface))
            };
            let wanted = self.0.iter().filter(is_wanted);
            port.set_captures(wanted.map(|capture| capture.sink.clone()).collect());
        }
    }
}

fn observe(interface: &Interface, sink: &CaptureSink) {
    let (name, sink) = (interface.name().to_owned(), sink.clone());
    interface.send(Command::Observe(Box::new(move |datagram| {
        if let Some(datagram) = datagram {
            sink.datagram(&name, datagram);
        }
        !sink.is_closed()
    })));
}
