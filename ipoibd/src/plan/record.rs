//! What one run of the daemon leaves for the next: a file beside the control socket.
//!
//! The record describes interfaces that the kernel holds, so it counts only until a reboot.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fabric::{LinkLayer, PortName};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::Guid;

use super::numbering::NumberedPort;
use crate::config::template::HostName;
use crate::config::{HostPort, InterfaceTable, PciAddress};
use crate::files::{remove_if_present, with_suffix};
use crate::report::plain;

/// Changes only when a daemon of the one before would be misled.
const VERSION: u64 = 1;
const LARGEST_RECORD: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The tables that `ipoibd add` brought, each with its owner.
    pub added: Vec<(InterfaceTable, Option<String>)>,
    /// The numbered ports, each with the name of its interface.
    pub ports: Vec<(String, NumberedPort)>,
    pub names: Vec<(HostName, IpAddr)>,
    /// The port that each device's name and port number has stood for.
    pub devices: BTreeMap<(String, u8), Guid>,
}

pub struct RecordFile {
    path: PathBuf,
    boot_id: String,
    /// What the file holds, if that is known.
    saved: Option<Record>,
}

impl RecordFile {
    pub fn beside(socket: &Path) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let path = with_suffix(socket, ".interfaces");
        Self { path, boot_id: boot_id.trim().into(), saved: None }
    }

    /// A record that cannot be used is moved aside, so that the next save does not destroy it.
    pub fn load(&mut self) -> Result<Record> {
        self.read().map_err(|why| {
            // A want of resources says nothing about the file, and is about to end the start.
            let errno = why.downcast_ref().and_then(Errno::from_io_error);
            let is_passing = matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM));
            let aside = with_suffix(&self.path, ".unreadable");
            let is_moved = !is_passing && fs::rename(&self.path, &aside).is_ok();
            let path = if is_moved { &aside } else { &self.path };
            why.context(format!("cannot use the record {}", path.display()))
        })
    }

    fn read(&self) -> Result<Record> {
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let file = match File::options().read(true).custom_flags(flags).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Record::default()),
            opened => opened?,
        };
        // In a directory such as /tmp, anyone could have left a file of this name.
        let directory = fs::metadata(Path::new(".").join(&self.path).with_file_name("."))?;
        let trusted = [0, rustix::process::geteuid().as_raw(), directory.uid()];
        ensure!(trusted.contains(&file.metadata()?.uid()), "it belongs to another user");
        let mut bytes = Vec::new();
        file.take(LARGEST_RECORD).read_to_end(&mut bytes)?;
        let Versioned { version } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "it has version {version}, and this daemon reads {VERSION}");
        let stored: Stored = serde_json::from_slice(&bytes)?;
        Ok(if stored.boot_id == self.boot_id { stored.into() } else { Record::default() })
    }

    /// Replaces the file in one step, so that a crash leaves the old record or the new one. There
    /// is no `fsync`, because only a reboot could lose the data.
    pub fn save(&mut self, record: Record) -> Result<()> {
        if self.saved.as_ref() == Some(&record) {
            return Ok(());
        }
        let outcome = if record == Record::default() {
            remove_if_present(&self.path)
        } else {
            self.replace(&Stored::new(&record, &self.boot_id))
        };
        outcome.with_context(|| format!("cannot write the record {}", self.path.display()))?;
        self.saved = Some(record);
        Ok(())
    }

    fn replace(&self, stored: &Stored) -> std::io::Result<()> {
        let draft = with_suffix(&self.path, ".new");
        remove_if_present(&draft)?;
        let mut file = File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
        file.write_all(&serde_json::to_vec(stored)?)?;
        fs::rename(draft, &self.path)
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

/// The file's format, which stays apart from the types that may change with the code.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    boot_id: String,
    added: Vec<StoredTable>,
    ports: Vec<StoredPort>,
    names: Vec<StoredName>,
    #[serde(default)]
    devices: Vec<StoredDevice>,
}

#[derive(Serialize, Deserialize)]
struct StoredDevice {
    device: String,
    port: u8,
    #[serde(with = "plain")]
    guid: Guid,
}

#[derive(Serialize, Deserialize)]
struct StoredTable {
    interface: InterfaceTable,
    owner: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredPort {
    interface: String,
    table: String,
    n: usize,
    device: String,
    port: u8,
    #[serde(with = "plain")]
    guid: Guid,
    #[serde(with = "plain")]
    node_guid: Guid,
    pci: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredName {
    name: String,
    address: IpAddr,
}

impl Stored {
    fn new(record: &Record, boot_id: &str) -> Self {
        let Record { added, ports, names, devices } = record.clone();
        let port = |(interface, NumberedPort { table, n, port })| {
            let HostPort { name: PortName { device, port, guid, node_guid, .. }, pci } = port;
            let pci = pci.map(|address| address.to_string());
            StoredPort { interface, table, n, device, port, guid, node_guid, pci }
        };
        let table = |(interface, owner)| StoredTable { interface, owner };
        let name = |(HostName { name, .. }, address)| StoredName { name, address };
        Self {
            version: VERSION,
            boot_id: boot_id.into(),
            added: added.into_iter().map(table).collect(),
            ports: ports.into_iter().map(port).collect(),
            names: names.into_iter().map(name).collect(),
            devices: devices
                .into_iter()
                .map(|((device, port), guid)| StoredDevice { device, port, guid })
                .collect(),
        }
    }
}

impl From<Stored> for Record {
    fn from(Stored { added, ports, names, devices, .. }: Stored) -> Self {
        let port = |StoredPort { interface, table, n, device, port, guid, node_guid, pci }| {
            let link_layer = LinkLayer::InfiniBand;
            let name = PortName { device, port, guid, node_guid, link_layer };
            let pci = pci.as_deref().and_then(PciAddress::parse);
            (interface, NumberedPort { table, n, port: HostPort { name, pci } })
        };
        let name =
            |StoredName { name, address }| (HostName { name, is_ipv6: address.is_ipv6() }, address);
        Self {
            devices: devices.into_iter().map(|own| ((own.device, own.port), own.guid)).collect(),
            added: added.into_iter().map(|table| (table.interface, table.owner)).collect(),
            ports: ports.into_iter().map(port).collect(),
            names: names.into_iter().map(name).collect(),
        }
    }
}
