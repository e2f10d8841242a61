//! What the kernel says about adapters, which needs neither a provider nor a permission.
//!
//! The libraries leave out a device that they cannot use, and do not say why. This finds out.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use fabric::{Error, LinkLayer, PortName, Result};
use wire::{Gid, Guid};

/// A kind of device file, and the kernel module that makes it.
struct FileKind {
    class: &'static str,
    prefix: &'static str,
    load_module: &'static str,
}

const UVERBS: FileKind = FileKind {
    class: "infiniband_verbs",
    prefix: "uverbs",
    load_module: "load the kernel module with `modprobe ib_uverbs`",
};
const UMAD: FileKind = FileKind {
    class: "infiniband_mad",
    prefix: "umad",
    load_module: "load the kernel module with `modprobe ib_umad`",
};

/// The kernel's device classes, and the device files that go with them.
#[derive(Clone, Debug)]
pub struct Sysfs {
    classes: PathBuf,
    device_files: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self { classes: "/sys/class".into(), device_files: "/dev/infiniband".into() }
    }
}

impl Sysfs {
    /// Every port, in the order in which the devices registered.
    pub fn ports(&self) -> Result<Vec<PortName>> {
        let mut devices = match entries(&self.classes.join("infiniband")) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(|cause| Error::system("list the RDMA devices", cause))?,
        };
        // uverbs numbers follow registration. Without them, mlx5_2 goes before mlx5_10.
        devices.sort_by_cached_key(|device| {
            let number = self.file_number(&UVERBS, device, None);
            (number.unwrap_or(u32::MAX), device.len(), device.clone())
        });
        Ok(devices.iter().filter_map(|device| self.ports_of(device)).flatten().collect())
    }

    /// Fails unless the port exists.
    pub fn check_port(&self, device: &str, port: u8) -> Result<()> {
        let mut ports = self.ports()?;
        ports.retain(|name| name.device == device);
        match ports.last() {
            None => Err(Error::NoDevice(device.into())),
            Some(_) if ports.iter().any(|name| name.port == port) => Ok(()),
            Some(last) => Err(Error::NoPort { device: device.into(), port, ports: last.port }),
        }
    }

    /// Fails unless this process can open the device's verbs file.
    pub fn check_uverbs(&self, device: &str) -> Result<()> {
        self.check_file(&UVERBS, device, None)
    }

    /// Fails unless this process can open the port's management file.
    pub fn check_umad(&self, device: &str, port: u8) -> Result<()> {
        self.check_file(&UMAD, device, Some(port))
    }

    /// Nothing if the device goes away meanwhile.
    fn ports_of(&self, device: &str) -> Option<Vec<PortName>> {
        let folder = self.classes.join("infiniband").join(device);
        let node_guid = read(&folder.join("node_guid"))?.replace(':', "");
        let node_guid = Guid(u64::from_str_radix(&node_guid, 16).ok()?);
        let numbers = entries(&folder.join("ports")).ok()?;
        let mut numbers: Vec<u8> = numbers.iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        let describe = |port| {
            let folder = folder.join(format!("ports/{port}"));
            let link_layer = match read(&folder.join("link_layer"))?.as_str() {
                "InfiniBand" => LinkLayer::InfiniBand,
                _ => LinkLayer::Ethernet,
            };
            let gid = read(&folder.join("gids/0")).and_then(|gid| gid.parse::<Ipv6Addr>().ok());
            let guid = match (gid, link_layer) {
                (Some(gid), _) => Gid(gid.octets()).guid(),
                // An Ethernet port has no GID while its interface is down.
                (None, LinkLayer::Ethernet) => Guid(0),
                (None, LinkLayer::InfiniBand) => return None,
            };
            Some(PortName { device: device.into(), port, guid, node_guid, link_layer })
        };
        numbers.into_iter().map(describe).collect()
    }

    fn file_number(&self, kind: &FileKind, device: &str, port: Option<u8>) -> Option<u32> {
        let class = self.classes.join(kind.class);
        entries(&class).ok()?.iter().find_map(|name| {
            let number = name.strip_prefix(kind.prefix)?.parse().ok()?;
            let attribute = |attribute| read(&class.join(name).join(attribute));
            let is_ours = attribute("ibdev")? == device
                && port.is_none_or(|port| attribute("port") == Some(port.to_string()));
            is_ours.then_some(number)
        })
    }

    fn check_file(&self, kind: &FileKind, device: &str, port: Option<u8>) -> Result<()> {
        let stem = self.device_files.join(kind.prefix).display().to_string();
        let Some(number) = self.file_number(kind, device, port) else {
            let cause = io::Error::new(ErrorKind::NotFound, format!("{device} has none"));
            let path = format!("{stem}*");
            return Err(Error::DeviceFile { path, cause, cure: kind.load_module });
        };
        let path = format!("{stem}{number}");
        let Err(cause) = File::options().read(true).write(true).open(&path) else { return Ok(()) };
        let cure = match cause.kind() {
            ErrorKind::NotFound => "check that udev made it, or pass it into the container",
            ErrorKind::PermissionDenied => "run as root, or let this user read and write it",
            _ => "see the kernel's log for the state of the adapter",
        };
        Err(Error::DeviceFile { path, cause, cure })
    }
}

fn entries(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

fn read(attribute: &Path) -> Option<String> {
    Some(fs::read_to_string(attribute).ok()?.trim_end().into())
}

#[cfg(test)]
mod tests;
