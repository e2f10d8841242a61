use tempfile::TempDir;

use super::*;

struct Host {
    root: TempDir,
    sysfs: Sysfs,
}

impl Host {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let sysfs =
            Sysfs { classes: root.path().join("class"), device_files: root.path().join("dev") };
        Self { root, sysfs }
    }

    fn write(&self, path: &str, value: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
    }

    fn add_port(&self, device: &str, port: u8, link_layer: &str) {
        let folder = format!("class/infiniband/{device}");
        self.write(&format!("{folder}/node_guid"), "0002:c903:00a1:b2c0");
        self.write(&format!("{folder}/ports/{port}/link_layer"), link_layer);
        if link_layer == "InfiniBand" {
            let gid = format!("fe80:0000:0000:0000:0002:c903:00a1:b2c{port}");
            self.write(&format!("{folder}/ports/{port}/gids/0"), &gid);
        }
    }

    fn names(&self) -> Vec<String> {
        self.sysfs.ports().unwrap().iter().map(ToString::to_string).collect()
    }
}

#[test]
fn a_host_without_rdma_has_no_ports() {
    assert_eq!(Host::new().sysfs.ports().unwrap(), []);
}

#[test]
fn ports_are_described_without_any_device_file() {
    let host = Host::new();
    host.add_port("mlx4_0", 2, "Ethernet");
    host.add_port("mlx4_0", 1, "InfiniBand");
    let port = |port, guid, link_layer| PortName {
        device: "mlx4_0".into(),
        port,
        guid: Guid(guid),
        node_guid: Guid(0x0002_c903_00a1_b2c0),
        link_layer,
    };
    assert_eq!(
        host.sysfs.ports().unwrap(),
        [port(1, 0x0002_c903_00a1_b2c1, LinkLayer::InfiniBand), port(2, 0, LinkLayer::Ethernet)]
    );
}

#[test]
fn devices_are_in_order_of_registration_and_then_of_number() {
    let host = Host::new();
    for device in ["mlx5_10", "mlx5_2", "qib_last_by_name"] {
        host.add_port(device, 1, "InfiniBand");
    }
    host.write("class/infiniband_verbs/uverbs0/ibdev", "qib_last_by_name");
    assert_eq!(host.names(), ["qib_last_by_name port 1", "mlx5_2 port 1", "mlx5_10 port 1"]);
}

#[test]
fn a_device_that_is_half_gone_is_left_out() {
    let host = Host::new();
    host.add_port("mlx5_0", 1, "InfiniBand");
    host.write("class/infiniband/mlx5_1/node_guid", "0002:c903:00a1:b2d0");
    assert_eq!(host.names(), ["mlx5_0 port 1"]);
}

#[test]
fn speeds_are_those_that_the_kernel_prints() {
    let host = Host::new();
    for (rate, mbps) in [
        ("2.5 Gb/sec (1X SDR)", Some(2_500)),
        ("10 Gb/sec (4X)", Some(10_000)),
        ("56 Gb/sec (4X FDR)", Some(56_000)),
        ("800 Gb/sec (4X XDR)", Some(800_000)),
        ("3200 Gb/sec (8X GDR)", Some(3_200_000)),
        ("Invalid rate", None),
    ] {
        host.write("class/infiniband/mlx5_0/ports/1/rate", rate);
        assert_eq!(host.sysfs.mbps("mlx5_0", 1), mbps, "{rate}");
    }
}

#[test]
fn only_a_listed_port_is_accepted() {
    let host = Host::new();
    host.add_port("mlx5_0", 1, "InfiniBand");
    assert!(host.sysfs.check_port("mlx5_0", 1).is_ok());
    for port in [0, 2] {
        assert!(matches!(
            host.sysfs.check_port("mlx5_0", port),
            Err(Error::NoPort { ports: 1, .. })
        ));
    }
    for device in ["", "mlx5_1", "../infiniband/mlx5_0", "mlx5_0\0"] {
        assert!(matches!(host.sysfs.check_port(device, 1), Err(Error::NoDevice(_))));
    }
}

#[test]
fn a_missing_module_is_told_from_a_missing_file() {
    let host = Host::new();
    let complaint = || host.sysfs.check_umad("mlx4_0", 2).unwrap_err();
    assert!(complaint().cure().unwrap().contains("modprobe ib_umad"), "{}", complaint());

    for (name, port) in [("umad0", "1"), ("issm1", "2"), ("umad1", "2")] {
        host.write(&format!("class/infiniband_mad/{name}/ibdev"), "mlx4_0");
        host.write(&format!("class/infiniband_mad/{name}/port"), port);
    }
    assert!(complaint().to_string().contains("umad1"), "{}", complaint());
    assert!(complaint().cure().unwrap().contains("udev"), "{}", complaint());

    host.write("dev/umad1", "");
    assert!(host.sysfs.check_umad("mlx4_0", 2).is_ok());
}

#[test]
fn the_tables_are_found_under_the_name_that_a_device_has_now() {
    let host = Host::new();
    host.add_port("ibp1s0", 1, "InfiniBand");
    host.write("class/infiniband_verbs/uverbs3/ibdev", "ibp1s0");
    host.write("class/infiniband/ibp1s0/ports/1/pkeys/0", "0xffff");
    host.write("class/infiniband/ibp1s0/ports/1/pkeys/1", "0x0000");
    let device = host.sysfs.device_of("uverbs3").unwrap();
    let (gid, pkeys) = host.sysfs.tables(&device, 1, 2).unwrap();
    assert_eq!((gid.guid(), pkeys), (Guid(0x0002_c903_00a1_b2c1), vec![PKey(0xffff), PKey(0)]));
    assert!(matches!(host.sysfs.tables("mlx5_0", 1, 2), Err(Error::DeviceGone)));
}
