//! What one run of the daemon leaves for the next: a file beside the control socket.
//!
//! The record describes interfaces that the kernel holds, so it counts only until a reboot.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use fabric::{LinkLayer, PortName};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::Guid;

use super::numbering::NumberedPort;
use crate::config::template::HostName;
use crate::config::{HostPort, InterfaceTable, PciAddress};
use crate::report::plain;
use crate::state_file::{Format, StateFile, boot_id};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The tables that `ipoibd add` brought, each with its owner.
    pub added: Vec<(InterfaceTable, Option<String>)>,
    /// The numbered ports, each with the name of its interface.
    pub ports: Vec<(String, NumberedPort)>,
    pub names: Vec<(HostName, IpAddr)>,
}

pub struct RecordFile {
    file: StateFile<Stored>,
    /// Where a record goes that cannot be used, so that the next save does not destroy it.
    aside: StateFile<Stored>,
    /// What the file holds, if that is known.
    saved: Option<Record>,
}

impl RecordFile {
    pub fn beside(socket: &Path) -> Self {
        Self {
            file: StateFile::beside(socket, ".interfaces"),
            aside: StateFile::beside(socket, ".interfaces.unreadable"),
            saved: None,
        }
    }

    pub fn load(&mut self) -> Result<Record> {
        let stored = self.file.load().map_err(|why| {
            // A want of resources says nothing about the file, and is about to end the start.
            let errno = why.downcast_ref().and_then(Errno::from_io_error);
            let is_passing = matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM));
            if is_passing || self.file.move_to(&self.aside).is_err() {
                return why;
            }
            why.context("renamed a record to end in .unreadable")
        })?;
        Ok(stored.filter(|own| own.boot_id == boot_id()).map(Record::from).unwrap_or_default())
    }

    pub fn save(&mut self, record: Record) -> Result<()> {
        if self.saved.as_ref() == Some(&record) {
            return Ok(());
        }
        if record == Record::default() {
            self.file.remove()?;
        } else {
            self.file.save(&Stored::new(&record))?;
        }
        self.saved = Some(record);
        Ok(())
    }
}

/// The file's format, which stays apart from the types that may change with the code.
#[derive(Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    added: Vec<StoredTable>,
    ports: Vec<StoredPort>,
    names: Vec<StoredName>,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = true;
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
    fn new(record: &Record) -> Self {
        let Record { added, ports, names } = record.clone();
        let port = |(interface, NumberedPort { table, n, port })| {
            let HostPort { name: PortName { device, port, guid, node_guid, .. }, pci } = port;
            let pci = pci.map(|address| address.to_string());
            StoredPort { interface, table, n, device, port, guid, node_guid, pci }
        };
        let table = |(interface, owner)| StoredTable { interface, owner };
        let name = |(HostName { name, .. }, address)| StoredName { name, address };
        Self {
            boot_id: boot_id().into(),
            added: added.into_iter().map(table).collect(),
            ports: ports.into_iter().map(port).collect(),
            names: names.into_iter().map(name).collect(),
        }
    }
}

impl From<Stored> for Record {
    fn from(Stored { added, ports, names, .. }: Stored) -> Self {
        let port = |StoredPort { interface, table, n, device, port, guid, node_guid, pci }| {
            let link_layer = LinkLayer::InfiniBand;
            let name = PortName { device, port, guid, node_guid, link_layer };
            let pci = pci.as_deref().and_then(PciAddress::parse);
            (interface, NumberedPort { table, n, port: HostPort { name, pci } })
        };
        let name =
            |StoredName { name, address }| (HostName { name, is_ipv6: address.is_ipv6() }, address);
        Self {
            added: added.into_iter().map(|table| (table.interface, table.owner)).collect(),
            ports: ports.into_iter().map(port).collect(),
            names: names.into_iter().map(name).collect(),
        }
    }
}
