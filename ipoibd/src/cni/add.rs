//! ADD (CNI specification, section 2).
//!
//! Other operations add and remove the plugin's interfaces meanwhile, and no lock keeps them out.
//! The daemon removes none that has a macvlan. So an ADD makes its macvlan, waits for any removal
//! that began before that, and starts again if its interface has gone.

use std::time::{Duration, Instant};

use fabric_verbs::Verbs;
use netlink::Netlink;
use serde_json::Value;
use wire::PKey;

use super::daemon::Daemon;
use super::error::{Code, Error, Result, log_failure};
use super::link_settings::LinkSettings;
use super::macvlan::Macvlan;
use super::parent::{Parent, working};
use super::placement::{Place, Placement};
use super::pod::Pod;
use super::records::Records;
use super::release::remove_idle_interfaces;
use super::request::{Attachment, Network, Object};
use super::result;
use crate::report::{InterfaceStatus, LinkState};

const MOST_ATTEMPTS: usize = 5;
/// How long an interface may take to come up.
const LINK_PATIENCE: Duration = Duration::from_secs(30);
const FIRST_POLL: Duration = Duration::from_millis(5);
const SLOWEST_POLL: Duration = Duration::from_millis(250);

pub fn add(network: &Network) -> Result<Object> {
    let attachment = Attachment::from_environment()?;
    let (placement, settings) = (Placement::parse(network)?, LinkSettings::parse(network)?);
    let pod = Pod::from_environment()?;
    // This comes first, because undoing a failed ADD deletes whichever link has the name.
    pod.check_name_is_free(&attachment.ifname)?;
    let addition = Addition {
        network,
        attachment,
        placement,
        settings,
        pod,
        macvlan: Macvlan::find(network)?,
        daemon: Daemon::at(&network.socket),
        records: Records::beside(&network.socket),
        host: Netlink::open()?,
    };
    let added = addition.run()?;
    Ok(match network.fields.get("prevResult") {
        Some(Value::Object(previous)) => result::chain(previous, added),
        _ => added,
    })
}

enum Failure {
    /// Another operation may have added or removed the interface, so the next attempt can succeed.
    Raced(Error),
    Final(Error),
}

struct Addition<'a> {
    network: &'a Network,
    attachment: Attachment,
    placement: Placement,
    settings: LinkSettings,
    pod: Pod,
    macvlan: Macvlan<'a>,
    daemon: Daemon<'a>,
    records: Records,
    host: Netlink,
}

impl Addition<'_> {
    fn run(&self) -> Result<Object> {
        self.pod.show_to(&self.host);
        let mut attempts = 1;
        let why = loop {
            match self.attempt() {
                Ok(added) => return Ok(added),
                Err(Failure::Raced(_)) if attempts < MOST_ATTEMPTS => attempts += 1,
                Err(Failure::Raced(why) | Failure::Final(why)) => break why,
            }
        };
        self.records.remove(|record| record.is_of(self.network, &self.attachment));
        remove_idle_interfaces(&self.daemon, &self.records, Duration::ZERO);
        Err(why)
    }

    fn attempt(&self) -> std::result::Result<Object, Failure> {
        let parent = self.claim_parent()?;
        let interface = self.await_interface(&parent);
        let interface = interface
            .map_err(|why| self.classify(why, |own| parent.interfaces.contains(&own.name)))?;
        let is_the_same = |own: &InterfaceStatus| own.ifindex == interface.ifindex;
        self.attach(&parent, &interface).map_err(|why| self.classify(why, is_the_same))
    }

    /// A failure comes from a race if the daemon no longer has the interface that it concerns.
    fn classify(&self, why: Error, is_concerned: impl Fn(&InterfaceStatus) -> bool) -> Failure {
        match self.daemon.interfaces() {
            Ok(all) if !all.iter().any(is_concerned) => Failure::Raced(why),
            _ => Failure::Final(why),
        }
    }

    /// Records the pod on its interface, which is added if it is missing.
    fn claim_parent(&self) -> std::result::Result<Parent, Failure> {
        let interfaces = self.daemon.interfaces().map_err(Failure::Final)?;
        let place = self.placement.find(&interfaces, &self.host, &Verbs::default());
        let record = |name: &str| self.records.insert(self.network, &self.attachment, name);
        match place.map_err(Failure::Final)? {
            Place::Existing(parent) => {
                record(&parent.name);
                Ok(parent)
            }
            Place::Missing(port, pkey) => {
                let name = unused_name(pkey, &interfaces);
                // The record comes first, so that no DEL takes the new interface for an idle one.
                record(&name);
                self.daemon.add(&name, port.guid, port.port, pkey).map_err(Failure::Raced)?;
                Ok(Parent::interface(&name, Some(pkey)))
            }
        }
    }

    /// Waits until one of the parent's interfaces carries traffic.
    fn await_interface(&self, parent: &Parent) -> Result<InterfaceStatus> {
        let deadline = Instant::now() + LINK_PATIENCE;
        let mut pause = FIRST_POLL;
        loop {
            let interface = parent.interface_among(self.daemon.interfaces()?)?;
            if interface.state == LinkState::Up || Instant::now() >= deadline {
                return working(interface);
            }
            std::thread::sleep(pause);
            pause = SLOWEST_POLL.min(pause * 2);
        }
    }

    fn attach(&self, parent: &Parent, interface: &InterfaceStatus) -> Result<Object> {
        let link = parent.usable_link(interface, &self.host)?;
        self.settings.check(&link, interface, &self.host, &self.daemon)?;
        self.make_link(parent, interface).inspect_err(|_| {
            log_failure(self.macvlan.delete(&self.attachment, Some(&self.pod.namespace)));
        })
    }

    fn make_link(&self, parent: &Parent, interface: &InterfaceStatus) -> Result<Object> {
        let ifname = &self.attachment.ifname;
        let added = self.macvlan.add(&parent.name, self.settings.mtu)?;
        self.pod.mark_link(self.network, &self.attachment)?;
        if let Some(frames) = self.settings.broadcast_queue {
            self.pod.set_broadcast_queue(ifname, frames)?;
        }
        self.daemon.await_removals(interface)?;
        // The macvlan now holds its parent in the partition, which it may have left before.
        let present = self.await_interface(parent)?;
        if present.name == interface.name && present.ifindex != interface.ifindex {
            let cause = format!("{} was removed while the pod was being added", interface.name);
            return Err(Code::TRY_AGAIN_LATER.error(cause, "create the pod again"));
        }
        self.pod.await_carrier(ifname)?;
        if result::has_ipv6(&added) {
            self.pod.await_addresses(ifname)?;
        }
        Ok(added)
    }
}

/// Finds a free name, such as `ibcni0.8001`. The packages' udev rule covers the names that
/// start with `ib`.
fn unused_name(pkey: PKey, interfaces: &[InterfaceStatus]) -> String {
    let is_unused = |name: &String| {
        interfaces.iter().all(|interface| interface.name != *name)
            && nix::net::if_::if_nametoindex(name.as_str()).is_err()
    };
    (0_u32..).map(|n| format!("ibcni{n}.{:04x}", pkey.0)).find(is_unused).unwrap_or_default()
}
