//! The fabric back end for libibverbs and libibumad.
//!
//! Everything opened on an adapter can be dropped after the adapter is gone, and leaves nothing
//! behind. For that, linking this crate sets `RDMAV_ALLOW_DISASSOC_DESTROY` before `main`.

mod attributes;
mod chain;
mod context;
mod domain;
mod errors;
mod objects;
mod port;
mod qp;
mod qp_control;
mod sa;
mod srq;
mod sysfs;
mod umad;
mod work_queues;

use fabric::{Fabric, Port, PortName, Result};

use crate::sysfs::Sysfs;

/// This host's adapters.
///
/// A device that has just appeared is listed a moment before its device files exist, so
/// [`fabric::Error::DeviceFile`] is worth a retry after a replug.
#[derive(Debug, Default)]
pub struct Verbs {
    sysfs: Sysfs,
}

impl Verbs {
    /// The name of the port's management file in `/dev/infiniband`, such as `umad0`.
    pub fn umad_name(&self, port: &PortName) -> Option<String> {
        self.sysfs.umad_name(&port.device, port.port)
    }
}

impl Fabric for Verbs {
    fn ports(&self) -> Result<Vec<PortName>> {
        self.sysfs.ports()
    }

    fn open(&self, device: &str, port: u8) -> Result<Box<dyn Port>> {
        self.sysfs.check_port(device, port)?;
        let uverbs = self.sysfs.check_uverbs(device)?;
        Ok(Box::new(port::VerbsPort::open(self.sysfs.clone(), uverbs, port)?))
    }
}
