//! What a report from hardware must say of its machine. Nothing here names a host or an address.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// What is unknown is null.
#[derive(Serialize)]
pub struct System {
    ipoibd: &'static str,
    kernel: Option<String>,
    rdma_core: Option<String>,
    adapter: Option<String>,
    driver: Option<String>,
    firmware: Option<String>,
    subnet_manager: Option<String>,
}

impl System {
    pub fn read(
        port: Option<(String, u8)>,
        firmware: Option<String>,
        subnet_manager: Option<String>,
    ) -> Self {
        let device = port.map(|(name, number)| Device::new(name, number));
        let release = read("/proc/sys/kernel/osrelease");
        Self {
            ipoibd: env!("IPOIBD_VERSION"),
            kernel: release.map(|release| format!("{release} {}", std::env::consts::ARCH)),
            rdma_core: read("/proc/self/maps").as_deref().and_then(rdma_core),
            adapter: device.as_ref().map(Device::describe),
            driver: device.as_ref().map(|device| device.driver().unwrap_or("unknown".into())),
            firmware: firmware.or_else(|| device?.attribute("fw_ver")),
            subnet_manager,
        }
    }
}

struct Device {
    name: String,
    number: u8,
    folder: PathBuf,
}

impl Device {
    fn new(name: String, number: u8) -> Self {
        Self { folder: Path::new("/sys/class/infiniband").join(&name), name, number }
    }

    fn attribute(&self, name: &str) -> Option<String> {
        read(self.folder.join(name))
    }

    fn describe(&self) -> String {
        let ids = self.attribute("device/vendor").zip(self.attribute("device/device"));
        let parts = [
            Some(format!("{} port {}", self.name, self.number)),
            self.attribute("hca_type"),
            self.attribute("board_id").map(|id| format!("board {id}")),
            ids.map(|(vendor, device)| format!("PCI vendor {vendor} and device {device}")),
            self.folder.join("device/physfn").exists().then(|| "a virtual function".into()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn driver_name(&self) -> Option<String> {
        let link = fs::read_link(self.folder.join("device/driver")).ok()?;
        Some(link.file_name()?.to_string_lossy().into())
    }

    /// A module has a version if it is a vendor's, and not the kernel's own.
    fn driver(&self) -> Option<String> {
        let name = self.driver_name()?;
        Some(match self.attribute("device/driver/module/version") {
            Some(version) => format!("{name} {version}"),
            None => name,
        })
    }
}

/// The drivers that make their packets in software leave that to the switch.
pub fn loops_multicast_back(device: &str) -> bool {
    !matches!(Device::new(device.into(), 1).driver_name().as_deref(), Some("hfi1" | "ib_qib"))
}

/// No call gives the release, but it ends the library's file name: libibverbs.so.1.14.44.0 is 44.0.
fn rdma_core(maps: &str) -> Option<String> {
    let (_, rest) = maps.split_once("/libibverbs.so.")?;
    let version = rest.split_whitespace().next()?;
    Some(version.splitn(3, '.').nth(2).unwrap_or(version).into())
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_release_of_rdma_core_is_in_the_name_of_its_library() {
        let maps = "7f00-7f01 r--p 0 08:01 7 /usr/lib64/libibverbs.so.1.14.44.0\n7f01-7f02 rw-p";
        assert_eq!(rdma_core(maps).as_deref(), Some("44.0"));
        assert_eq!(rdma_core("7f01-7f02 rw-p"), None);
    }

    #[test]
    fn an_adapter_is_described_from_sysfs_without_its_node_description() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("mlx5_0/hca_type", "MT4123"),
            ("mlx5_0/node_desc", "node7 mlx5_0"),
            ("mlx5_0/device/vendor", "0x15b3"),
            ("mlx5_0/device/device", "0x101b"),
            ("mlx5_core/module/version", "24.10-1.1.4"),
        ] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let folder = root.path().join("mlx5_0");
        symlink("../../mlx5_core", folder.join("device/driver")).unwrap();
        let device = Device { folder, ..Device::new("mlx5_0".into(), 1) };
        assert_eq!(device.describe(), "mlx5_0 port 1, MT4123, PCI vendor 0x15b3 and device 0x101b");
        assert_eq!(device.driver().as_deref(), Some("mlx5_core 24.10-1.1.4"));
    }
}
