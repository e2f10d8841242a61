//! Finds the port and the partition that a network means, and the daemon's interface there.

use fabric::{Fabric, LinkLayer, PortName};
use wire::PKey;

use super::error::{Code, Result};
use super::request::Placement;
use crate::config::{PickError, pick_port};
use crate::diagnosis::{port_active, usable_pkey};
use crate::report::{InterfaceStatus, LinkState};

/// Marks the interfaces that the plugin has added.
pub const OWNER: &str = "cni";

pub fn is_ours(interface: &InterfaceStatus) -> bool {
    interface.owner.as_deref() == Some(OWNER)
}

/// The interface that a network's pods go on.
#[derive(Debug, PartialEq)]
pub enum Parent {
    Existing(String),
    Missing(PortName, PKey),
}

pub fn find_parent(
    placement: &Placement,
    interfaces: &[InterfaceStatus],
    fabric: &dyn Fabric,
) -> Result<Parent> {
    let host_ports = fabric.ports().map_err(|why| Code::IO_FAILURE.diagnosed(why))?;
    let port = find_port(placement, interfaces, &host_ports)?;
    let on_partition = |pkey: Option<PKey>| {
        interfaces.iter().find(|interface| {
            interface.guid == Some(port.guid)
                && pkey.is_none_or(|pkey| interface.pkey.map(PKey::full) == Some(pkey))
        })
    };
    let mut pkey = placement.pkey;
    let is_working = pkey.is_some() && on_partition(pkey).is_some_and(|i| i.state == LinkState::Up);
    // A daemon on the software fabric has ports that the host lacks.
    if !is_working && host_ports.contains(&port) {
        pkey = Some(partition_of(&port, pkey, fabric)?);
    }
    match (on_partition(pkey), pkey) {
        (Some(interface), _) => Ok(Parent::Existing(interface.name.clone())),
        (None, pkey) => Ok(Parent::Missing(port, pkey.unwrap_or(PKey::DEFAULT))),
    }
}

/// Of the ports that fit, those that the administrator has given to the daemon come first.
fn find_port(
    placement: &Placement,
    interfaces: &[InterfaceStatus],
    host_ports: &[PortName],
) -> Result<PortName> {
    let port_of = |interface: &InterfaceStatus| {
        let (device, port, guid) = (interface.device.clone()?, interface.port?, interface.guid?);
        let reported =
            PortName { device, port, guid, node_guid: guid, link_layer: LinkLayer::InfiniBand };
        Some(host_ports.iter().find(|port| port.guid == guid).cloned().unwrap_or(reported))
    };
    let configured = interfaces.iter().filter(|interface| !is_ours(interface)).filter_map(port_of);
    let mut ports = Vec::new();
    for port in configured.chain(host_ports.iter().cloned()) {
        if !ports.contains(&port) {
            ports.push(port);
        }
    }
    pick_port(&ports, placement.device.as_ref(), placement.port).map_err(|why| match why {
        PickError::Absent(why) => Code::TRY_AGAIN_LATER.diagnosed(why),
        other => Code::INVALID_CONFIGURATION.diagnosed(other),
    })
}

/// Checks that the port is in the partition, by default the one at index 0.
fn partition_of(port: &PortName, pkey: Option<PKey>, fabric: &dyn Fabric) -> Result<PKey> {
    let info = fabric.open(&port.device, port.port).and_then(|port| port.info());
    let info = info.map_err(|why| Code::TRY_AGAIN_LATER.diagnosed(why))?;
    let code = if port_active(&info).is_ok() {
        Code::INVALID_CONFIGURATION
    } else {
        Code::TRY_AGAIN_LATER
    };
    let (_, entry) = usable_pkey(&info, pkey).map_err(|why| code.diagnosed(why.context(port)))?;
    Ok(entry.full())
}
