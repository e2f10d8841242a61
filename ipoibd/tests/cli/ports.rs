//! Choosing a port.

use fabric::{LinkLayer, PortName};
use ipoibd::config::{PickError, pick_port, value};
use wire::Guid;

use crate::mock::assert_has;

/// A RoCE adapter, one whose first port is RoCE, and one that shares its GUID with a port.
fn pick(device: Option<&str>, port: Option<u8>) -> Result<String, PickError> {
    use LinkLayer::{Ethernet, InfiniBand};
    let ports = [
        ("roce0", 1, 0x11, 0x10, Ethernet),
        ("mlx4_0", 1, 0x21, 0x20, Ethernet),
        ("mlx4_0", 2, 0x22, 0x20, InfiniBand),
        ("qib0", 1, 0x30, 0x30, InfiniBand),
        ("qib0", 2, 0x31, 0x30, InfiniBand),
    ]
    .map(|(device, port, guid, node, link_layer)| PortName {
        device: device.into(),
        port,
        guid: Guid(guid),
        node_guid: Guid(node),
        link_layer,
    });
    let device = device.map(|text| value::device(text).unwrap());
    pick_port(&ports, device.as_ref(), port).map(|name| name.to_string())
}

#[test]
fn the_first_infiniband_port_that_fits_is_chosen() {
    for (device, port, expected) in [
        (None, None, "mlx4_0 port 2"),
        (None, Some(1), "qib0 port 1"),
        (Some("mlx4_0"), None, "mlx4_0 port 2"),
        (Some("0x20"), None, "mlx4_0 port 2"),
        (Some("0x30"), None, "qib0 port 1"),
        (Some("0x30"), Some(2), "qib0 port 2"),
        (Some("0x31"), None, "qib0 port 2"),
    ] {
        assert_eq!(pick(device, port).unwrap(), expected, "{device:?} {port:?}");
    }
}

#[test]
fn absence_is_told_from_a_wrong_choice() {
    for (device, port) in [("roce0", None), ("mlx4_0", Some(1)), ("0x21", None)] {
        assert!(matches!(pick(Some(device), port), Err(PickError::Roce(_))), "{device}");
    }
    for (device, port) in [(Some("qib0"), 3), (Some("0x31"), 1), (None, 3)] {
        assert!(matches!(pick(device, Some(port)), Err(PickError::NoSuchPort(_))), "{device:?}");
    }
    let Err(PickError::Absent(why)) = pick(Some("mlx5_0"), None) else { panic!("not absent") };
    assert_has(&why.cure, "mlx4_0 port 2 (0x0000000000000022)");
}
