//! What the kernel says about adapters, which needs neither a provider nor a permission.
//!
//! The libraries leave out a device that they cannot use, and do not say why. This finds out.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use fabric::{Error, LinkLayer, PortName, Result};
use wire::{Gid, Guid, PKey};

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
        let mut devices = Vec::new();
        for device in entries(&self.classes.join("infiniband"))? {
            let number = self.file_number(&UVERBS, &device, None)?.unwrap_or(u32::MAX);
            devices.push((number, device.len(), device));
        }
        // uverbs numbers follow registration. Without them, mlx5_2 goes before mlx5_10.
        devices.sort_unstable();
        let mut ports = Vec::new();
        for (.., device) in devices {
            ports.extend(self.ports_of(&device)?);
        }
        Ok(ports)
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

    /// The name of the device's verbs file, such as `uverbs0`, if this process can open it.
    pub fn check_uverbs(&self, device: &str) -> Result<String> {
        self.check_file(&UVERBS, device, None)
    }

    /// The present name of a verbs file's device. udev renames an adapter after it has appeared.
    pub fn device_of(&self, uverbs: &str) -> Result<String> {
        read(&self.classes.join(UVERBS.class).join(uverbs).join("ibdev"))?.ok_or(Error::DeviceGone)
    }

    /// The port's first GID, and the `len` entries of its P_Key table. libibverbs would look for
    /// them under the device's first name.
    pub fn tables(&self, device: &str, port: u8, len: u16) -> Result<(Gid, Vec<PKey>)> {
        let folder = self.classes.join(format!("infiniband/{device}/ports/{port}"));
        let pkey = |index| {
            let text = read(&folder.join(format!("pkeys/{index}")))?.unwrap_or_default();
            let key = u16::from_str_radix(text.trim_start_matches("0x"), 16);
            key.map(PKey).map_err(|_| Error::DeviceGone)
        };
        let gid = first_gid(&folder)?.ok_or(Error::DeviceGone)?;
        Ok((gid, (0..len).map(pkey).collect::<Result<_>>()?))
    }

    /// Fails unless this process can open the port's management file.
    pub fn check_umad(&self, device: &str, port: u8) -> Result<()> {
        self.check_file(&UMAD, device, Some(port)).map(drop)
    }

    /// The name of the port's management file, such as `umad0`.
    pub fn umad_name(&self, device: &str, port: u8) -> Option<String> {
        Some(format!("{}{}", UMAD.prefix, self.file_number(&UMAD, device, Some(port)).ok()??))
    }

    /// The datagrams that found no receive buffer. mlx5 counts them here, and nowhere in verbs.
    pub fn out_of_buffer(&self, device: &str, port: u8) -> Option<u64> {
        let counter = format!("infiniband/{device}/ports/{port}/hw_counters/out_of_buffer");
        read(&self.classes.join(counter)).ok()??.parse().ok()
    }

    /// The speed of the port's link, from a line such as `800 Gb/sec (4X XDR)`.
    ///
    /// Verbs gives XDR and later speeds only in `active_speed_ex`, which older libraries lack, and
    /// shows them as NDR in `active_speed`.
    pub fn mbps(&self, device: &str, port: u8) -> Option<u32> {
        let rate =
            read(&self.classes.join(format!("infiniband/{device}/ports/{port}/rate"))).ok()??;
        let (gbps, _) = rate.split_once(" Gb/sec")?;
        let (whole, tenths) = gbps.split_once('.').unwrap_or((gbps, "0"));
        let (whole, tenths): (u16, u8) = (whole.parse().ok()?, tenths.parse().ok()?);
        Some(u32::from(whole) * 1000 + u32::from(tenths) * 100)
    }

    /// The list is empty if the device goes away meanwhile.
    fn ports_of(&self, device: &str) -> Result<Vec<PortName>> {
        let folder = self.classes.join("infiniband").join(device);
        let node_guid = read(&folder.join("node_guid"))?.unwrap_or_default().replace(':', "");
        let Ok(node_guid) = u64::from_str_radix(&node_guid, 16).map(Guid) else {
            return Ok(Vec::new());
        };
        let numbers = entries(&folder.join("ports"))?;
        let mut numbers: Vec<u8> = numbers.iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        let mut ports = Vec::new();
        for port in numbers {
            let folder = folder.join(format!("ports/{port}"));
            let guid = first_gid(&folder)?.map(Gid::guid);
            let (link_layer, guid) = match (read(&folder.join("link_layer"))?.as_deref(), guid) {
                (Some("InfiniBand"), Some(guid)) => (LinkLayer::InfiniBand, guid),
                (Some("InfiniBand") | None, _) => return Ok(Vec::new()),
                // An Ethernet port has no GID while its interface is down.
                (Some(_), guid) => (LinkLayer::Ethernet, guid.unwrap_or(Guid(0))),
            };
            ports.push(PortName { device: device.into(), port, guid, node_guid, link_layer });
        }
        Ok(ports)
    }

    fn file_number(&self, kind: &FileKind, device: &str, port: Option<u8>) -> Result<Option<u32>> {
        let class = self.classes.join(kind.class);
        for name in entries(&class)? {
            let attribute = |attribute| read(&class.join(&name).join(attribute));
            if let Some(number) = name.strip_prefix(kind.prefix).and_then(|n| n.parse().ok())
                && attribute("ibdev")?.as_deref() == Some(device)
                && (port.is_none() || attribute("port")? == port.map(|port| port.to_string()))
            {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }

    fn check_file(&self, kind: &FileKind, device: &str, port: Option<u8>) -> Result<String> {
        let stem = self.device_files.join(kind.prefix).display().to_string();
        let Some(number) = self.file_number(kind, device, port)? else {
            let cause = io::Error::new(ErrorKind::NotFound, format!("{device} has none"));
            let path = format!("{stem}*");
            return Err(Error::DeviceFile { path, cause, cure: kind.load_module });
        };
        let path = format!("{stem}{number}");
        let Err(cause) = File::options().read(true).write(true).open(&path) else {
            return Ok(format!("{}{number}", kind.prefix));
        };
        let cure = match cause.kind() {
            _ if is_exhaustion(&cause) => return Err(Error::system("open a device file", cause)),
            ErrorKind::NotFound => "check that udev made it, or pass it into the container",
            ErrorKind::PermissionDenied => "run as root, or let this user read and write it",
            _ => "see the kernel's log for the state of the adapter",
        };
        Err(Error::DeviceFile { path, cause, cure })
    }
}

fn first_gid(port_folder: &Path) -> Result<Option<Gid>> {
    let gid = read(&port_folder.join("gids/0"))?.and_then(|gid| gid.parse::<Ipv6Addr>().ok());
    Ok(gid.map(|gid| Gid(gid.octets())))
}

/// The list is empty if the folder does not exist.
fn entries(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    });
    match names {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(|cause| Error::system("list the RDMA devices", cause)),
    }
}

/// Drivers give many different errors for an attribute of a device that is going away. So every
/// failure gives `None`, except a lack of descriptors or memory.
fn read(attribute: &Path) -> Result<Option<String>> {
    match fs::read_to_string(attribute) {
        Err(cause) if is_exhaustion(&cause) => Err(Error::system("read sysfs", cause)),
        text => Ok(text.ok().map(|text| text.trim_end().into())),
    }
}

fn is_exhaustion(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

#[cfg(test)]
mod tests;
