//! Finds the port that the settings mean.

use fabric::{LinkLayer, PortName};

use super::DeviceChoice;
use crate::diagnosis::Diagnosis;

/// Why no port fits. Each message names the ports that exist.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PickError {
    /// The device is not there, and may come later.
    #[error(transparent)]
    Absent(Diagnosis),
    /// The port speaks Ethernet.
    #[error(transparent)]
    Roce(Diagnosis),
    /// The device is there, without that port.
    #[error(transparent)]
    NoSuchPort(Diagnosis),
}

impl From<PickError> for Diagnosis {
    fn from(error: PickError) -> Self {
        let (PickError::Absent(why) | PickError::Roce(why) | PickError::NoSuchPort(why)) = error;
        why
    }
}

/// The first InfiniBand port of `ports` that fits `device` and `number`.
pub fn pick_port(
    ports: &[PortName],
    device: Option<&DeviceChoice>,
    number: Option<u8>,
) -> Result<PortName, PickError> {
    let mut fitting: Vec<_> = ports.iter().filter(|port| is_chosen(port, device)).collect();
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

fn is_chosen(port: &PortName, device: Option<&DeviceChoice>) -> bool {
    match device {
        None => is_infiniband(port),
        Some(DeviceChoice::Name(name)) => port.device == *name,
        Some(DeviceChoice::Guid(guid)) => port.guid == *guid || port.node_guid == *guid,
    }
}

fn absent(ports: &[PortName], device: Option<&DeviceChoice>) -> Diagnosis {
    let cause = match device {
        None => "there is no InfiniBand port".into(),
        Some(DeviceChoice::Name(name)) => format!("there is no RDMA device named {name}"),
        Some(DeviceChoice::Guid(guid)) => format!("no port or device has the GUID {guid}"),
    };
    Diagnosis::new(cause, present(ports))
}

fn present(ports: &[PortName]) -> String {
    if ports.is_empty() {
        return "no RDMA device is visible here: load the adapter's driver and ib_uverbs, or \
                try `ipoibd demo`, which needs no adapter"
            .into();
    }
    let describe = |port: &PortName| match port.link_layer {
        LinkLayer::InfiniBand => format!("{port} ({})", port.guid),
        LinkLayer::Ethernet => format!("{port} (RoCE, which cannot carry IPoIB)"),
    };
    format!("this host has {}", ports.iter().map(describe).collect::<Vec<_>>().join(", "))
}
