//! Finds the port and the partition that a network means, and the daemon's interface there.

use fabric::{Fabric, LinkLayer, PortName};
use netlink::{KernelIpoib, Netlink};
use wire::PKey;

use super::daemon::is_ours;
use super::error::{Code, Error, Result};
use super::parent::{Parent, masters_of};
use super::request::{Network, go_setting, setting};
use crate::config::{DeviceChoice, HostPort, PickError, pick_port, value};
use crate::diagnosis::{port_active, usable_pkey};
use crate::report::{InterfaceStatus, LinkState};

/// Where the network's pods go. DEL does not read these keys, so that a mistake in them cannot
/// keep a pod from being deleted.
pub struct Placement {
    pub master: Option<String>,
    device: Option<DeviceChoice>,
    port: Option<u8>,
    pub pkey: Option<PKey>,
}

pub enum Place {
    Existing(Parent),
    /// The daemon has no interface there yet.
    Missing(PortName, PKey),
}

impl Placement {
    pub fn parse(network: &Network) -> Result<Self> {
        network.check_keys()?;
        Ok(Self {
            master: go_setting(&network.fields, "master", value::interface_name)?,
            device: setting(&network.fields, "device", value::device)?,
            port: setting(&network.fields, "port", value::port)?,
            pkey: setting(&network.fields, "pkey", value::pkey)?,
        })
    }

    pub fn find(
        &self,
        interfaces: &[InterfaceStatus],
        host: &Netlink,
        fabric: &dyn Fabric,
    ) -> Result<Place> {
        let ports = fabric.ports().map_err(|why| Code::IO_FAILURE.diagnosed(why))?;
        let Some(master) = &self.master else {
            let port = find_port(self.device.as_ref(), self.port, interfaces, &ports)?;
            return find_on_port(port, self.pkey, interfaces, &ports, fabric);
        };
        let below = interfaces_under(master, interfaces, host)?;
        if !below.is_empty() {
            // Only one port of a bond need be the one that the other keys name.
            let agrees =
                |own: &&InterfaceStatus| self.check(master, port_of(own, &ports), own.pkey);
            below.iter().map(agrees).reduce(Result::or).transpose()?;
            let interfaces = below.iter().map(|own| own.name.clone()).collect();
            return Ok(Place::Existing(Parent { name: master.clone(), interfaces, pkey: None }));
        }
        let kernel = kernel_interface(master, host)?;
        let port = find_port(Some(&DeviceChoice::Guid(kernel.guid)), None, interfaces, &ports)?;
        // Until the subnet manager has filled in the port's table, ib0 has no partition.
        let pkey = Some(kernel.pkey).filter(|pkey| pkey.is_valid());
        self.check(master, Some(port.clone()), pkey)?;
        find_on_port(port, pkey.or(self.pkey), interfaces, &ports, fabric)
    }

    /// The other keys may repeat what `master` stands for, but not contradict it.
    fn check(&self, master: &str, port: Option<PortName>, pkey: Option<PKey>) -> Result<()> {
        let contradiction = |key: &str, place: String| {
            let cause = format!("`{key}` contradicts `master`: {master} is {place}");
            Err(Code::INVALID_CONFIGURATION
                .error(cause, "give either `master`, or `device`, `port` and `pkey`"))
        };
        match (port, pkey.zip(self.pkey)) {
            (Some(port), _) if !HostPort::locate(&port).fits(self.device.as_ref()) => {
                contradiction("device", format!("on {port}"))
            }
            (Some(port), _) if self.port.is_some_and(|number| number != port.port) => {
                contradiction("port", format!("on {port}"))
            }
            (_, Some((pkey, wanted))) if !pkey.same_partition(wanted) => {
                contradiction("pkey", format!("in partition {pkey}"))
            }
            _ => Ok(()),
        }
    }
}

/// The daemon's interface of that name, or those under a bond or a bridge of that name.
fn interfaces_under<'a>(
    master: &str,
    interfaces: &'a [InterfaceStatus],
    host: &Netlink,
) -> Result<Vec<&'a InterfaceStatus>> {
    if let Some(own) = interfaces.iter().find(|own| own.name == master) {
        return Ok(vec![own]);
    }
    let mut below = Vec::new();
    for own in interfaces {
        if let Some(link) = host.link_by_name(&own.name)?
            && masters_of(&link, host)?.iter().any(|above| above.name == master)
        {
            below.push(own);
        }
    }
    Ok(below)
}

fn kernel_interface(master: &str, host: &Netlink) -> Result<KernelIpoib> {
    // This also finds an interface by an alternative name, as the reference plugins do.
    let index = nix::net::if_::if_nametoindex(master).ok();
    let found = host.kernel_ipoib()?.into_iter().find(|kernel| Some(kernel.index) == index);
    found.ok_or_else(|| wrong_master(master, index.is_some()))
}

fn wrong_master(master: &str, exists: bool) -> Error {
    let cause = if exists {
        format!("`master`: {master} is no IPoIB interface of this daemon's or of the kernel's")
    } else {
        format!("`master`: there is no interface {master}")
    };
    let cure = "name one that `ipoibd status` lists, a bond or bridge above it, or one such as ib0; \
                or give `device`, `port` and `pkey` instead";
    Code::INVALID_CONFIGURATION.error(cause, cure)
}

fn find_on_port(
    port: PortName,
    wanted: Option<PKey>,
    interfaces: &[InterfaceStatus],
    host_ports: &[PortName],
    fabric: &dyn Fabric,
) -> Result<Place> {
    let on_partition = |pkey: Option<PKey>| {
        interfaces.iter().find(|interface| {
            interface.guid == Some(port.guid)
                && pkey.is_none_or(|pkey| interface.pkey.map(PKey::full) == Some(pkey))
        })
    };
    let mut pkey = wanted;
    let is_working = pkey.is_some() && on_partition(pkey).is_some_and(|i| i.state == LinkState::Up);
    // A daemon on the software fabric has ports that the host lacks.
    if !is_working && host_ports.contains(&port) {
        pkey = Some(partition_of(&port, pkey, fabric)?);
    }
    match (on_partition(pkey), pkey) {
        (Some(interface), _) => Ok(Place::Existing(Parent::interface(&interface.name, wanted))),
        (None, pkey) => Ok(Place::Missing(port, pkey.unwrap_or(PKey::DEFAULT))),
    }
}

fn port_of(interface: &InterfaceStatus, host_ports: &[PortName]) -> Option<PortName> {
    let (device, port, guid) = (interface.device.clone()?, interface.port?, interface.guid?);
    let reported =
        PortName { device, port, guid, node_guid: guid, link_layer: LinkLayer::InfiniBand };
    Some(host_ports.iter().find(|port| port.guid == guid).cloned().unwrap_or(reported))
}

/// Of the ports that fit, those that the administrator has given to the daemon come first.
fn find_port(
    device: Option<&DeviceChoice>,
    number: Option<u8>,
    interfaces: &[InterfaceStatus],
    host_ports: &[PortName],
) -> Result<PortName> {
    let configured = interfaces.iter().filter(|own| !is_ours(own));
    let configured = configured.filter_map(|own| port_of(own, host_ports));
    let mut ports = Vec::new();
    for port in configured.chain(host_ports.iter().cloned()) {
        if !ports.contains(&port) {
            ports.push(port);
        }
    }
    pick_port(&ports, device, number).map_err(|why| match why {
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
