//! Finds the port that the settings mean.

use fabric::{LinkLayer, PortName};

use super::device::{DeviceChoice, PciAddress};
use crate::diagnosis::Diagnosis;

/// Why no port fits. Each message names the ports that exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PickError {
    /// The device is not there, and may come later.
    Absent(Diagnosis),
    /// The port speaks Ethernet.
    Roce(Diagnosis),
    /// The device is there, without that port.
    NoSuchPort(Diagnosis),
}

impl From<PickError> for Diagnosis {
    fn from(error: PickError) -> Self {
        let (PickError::Absent(why) | PickError::Roce(why) | PickError::NoSuchPort(why)) = error;
        why
    }
}

/// A port, with the place of its adapter in the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub name: PortName,
    pub pci: Option<PciAddress>,
}

impl HostPort {
    /// Asks sysfs where the port's adapter is.
    pub fn locate(name: &PortName) -> Self {
        Self { name: name.clone(), pci: PciAddress::of_device(&name.device) }
    }

    /// Whether `device` names this port or its adapter. No choice means any InfiniBand port.
    pub fn fits(&self, device: Option<&DeviceChoice>) -> bool {
        let port = &self.name;
        match device {
            None => is_infiniband(port),
            Some(DeviceChoice::Name(name)) => port.device == *name,
            Some(DeviceChoice::Guid(guid)) => port.guid == *guid || port.node_guid == *guid,
            Some(DeviceChoice::Pci(address)) => self.pci == Some(*address),
            // No device's name has a colon, and every PCI address does.
            Some(DeviceChoice::Pattern(pattern)) if pattern.as_str().contains(':') => {
                self.pci.is_some_and(|address| address.matches(pattern))
            }
            Some(DeviceChoice::Pattern(pattern)) => pattern.matches(&port.device),
        }
    }
}

/// The first InfiniBand port of this host's `ports` that fits `device` and `number`.
pub fn pick_port(
    ports: &[PortName],
    device: Option<&DeviceChoice>,
    number: Option<u8>,
) -> Result<PortName, PickError> {
    pick_among(&ports.iter().map(HostPort::locate).collect::<Vec<_>>(), device, number)
}

/// The same as [`pick_port`], without a look at sysfs.
pub fn pick_among(
    ports: &[HostPort],
    device: Option<&DeviceChoice>,
    number: Option<u8>,
) -> Result<PortName, PickError> {
    let mut fitting: Vec<_> =
        ports.iter().filter(|port| port.fits(device)).map(|port| &port.name).collect();
    if fitting.is_empty() {
        return Err(PickError::Absent(absent(ports, device)));
    }
    if let Some(number) = number {
        fitting.retain(|port| port.port == number);
    }
    // A device often shares its GUID with one of its ports, and then that port is meant.
    let by_guid = fitting.iter().find(|port| device == Some(&DeviceChoice::Guid(port.guid)));
    let best = by_guid.or_else(|| fitting.iter().find(|port| is_infiniband(port)));
    match best.or(fitting.first()) {
        Some(&port) if is_infiniband(port) => Ok(port.clone()),
        Some(port) => Err(PickError::Roce(Diagnosis::new(
            format!("{port} speaks Ethernet (RoCE), and IPoIB needs InfiniBand"),
            format!("use its Ethernet interface or switch it to InfiniBand; {}", present(ports)),
        ))),
        None => {
            let device = device.map_or("InfiniBand hardware here".into(), ToString::to_string);
            let cause = format!("{device} has no port {}", number.unwrap_or_default());
            Err(PickError::NoSuchPort(Diagnosis::new(cause, present(ports))))
        }
    }
}

fn is_infiniband(port: &PortName) -> bool {
    port.link_layer == LinkLayer::InfiniBand
}

fn absent(ports: &[HostPort], device: Option<&DeviceChoice>) -> Diagnosis {
    let cause = match device {
        None => "there is no InfiniBand port".into(),
        Some(DeviceChoice::Name(name)) => format!("there is no RDMA device named {name}"),
        Some(DeviceChoice::Guid(guid)) => format!("no port or device has the GUID {guid}"),
        Some(DeviceChoice::Pci(address)) => format!("no RDMA device has the PCI address {address}"),
        Some(DeviceChoice::Pattern(pattern)) => format!("no RDMA device matches {pattern}"),
    };
    Diagnosis::new(cause, present(ports))
}

fn present(ports: &[HostPort]) -> String {
    if ports.is_empty() {
        return "no RDMA device is visible here: load the adapter's driver and ib_uverbs, or \
                try `ipoibd demo`, which needs no adapter"
            .into();
    }
    let describe = |HostPort { name: port, pci }: &HostPort| match (port.link_layer, pci) {
        (LinkLayer::InfiniBand, None) => format!("{port} ({})", port.guid),
        (LinkLayer::InfiniBand, Some(pci)) => format!("{port} ({}) at {pci}", port.guid),
        (LinkLayer::Ethernet, _) => format!("{port} (RoCE, which cannot carry IPoIB)"),
    };
    format!("this host has {}", ports.iter().map(describe).collect::<Vec<_>>().join(", "))
}
