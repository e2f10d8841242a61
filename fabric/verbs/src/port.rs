//! One port of an open device.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fabric::memory::Region;
use fabric::raw::{QpHints, QueueSizes, RawQueuePair};
use fabric::{Error, Event, Port, PortInfo, Result, SaChannel};
use rdma_sys as sys;
use wire::{Gid, PKey};

use crate::attributes;
use crate::context::Context;
use crate::errors::{check, failed};
use crate::objects::Objects;
use crate::queue_pair::QueuePair;
use crate::sa::Channel;
use crate::sysfs::Sysfs;

pub struct VerbsPort {
    context: Arc<Context>,
    sysfs: Sysfs,
    device: String,
    number: u8,
    reported_gone: bool,
    /// The link's speed at the last query, for the QPs.
    mbps: Arc<AtomicU32>,
}

impl VerbsPort {
    pub fn open(sysfs: Sysfs, device: &str, number: u8) -> Result<Self> {
        let context = Context::open(device)?;
        Ok(Self {
            context,
            sysfs,
            device: device.into(),
            number,
            reported_gone: false,
            mbps: Arc::default(),
        })
    }

    fn query(&self) -> Result<sys::ibv_port_attr> {
        // SAFETY: the structure holds only integers.
        let mut port: sys::ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the exported function fills the structure's older, leading fields.
        check(unsafe {
            sys::ibv_query_port(self.context.as_ptr(), self.number, (&raw mut port).cast())
        })
        .map_err(failed("query the port"))?;
        Ok(port)
    }

    fn gid(&self) -> io::Result<Gid> {
        let mut gid = sys::ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and `gid` is writable.
        check(unsafe { sys::ibv_query_gid(self.context.as_ptr(), self.number, 0, &raw mut gid) })?;
        // SAFETY: any 16 bytes are a GID.
        Ok(Gid(unsafe { gid.raw }))
    }

    fn pkey(&self, index: u16) -> io::Result<PKey> {
        let mut key = 0;
        // SAFETY: the context is open, and `key` is writable.
        check(unsafe {
            sys::ibv_query_pkey(self.context.as_ptr(), self.number, index.into(), &raw mut key)
        })?;
        Ok(PKey(u16::from_be(key)))
    }
}

impl Port for VerbsPort {
    fn info(&self) -> Result<PortInfo> {
        // libibverbs reads the tables from sysfs, under the name that the device was opened by.
        let unreadable = |cause: io::Error| match cause.kind() {
            ErrorKind::NotFound => Error::DeviceGone,
            _ => failed("read the port's GID and P_Key tables")(cause),
        };
        let port = self.query()?;
        let pkeys: io::Result<_> = (0..port.pkey_tbl_len).map(|index| self.pkey(index)).collect();
        let (gid, pkeys) = (self.gid().map_err(unreadable)?, pkeys.map_err(unreadable)?);
        let mbps = self.sysfs.mbps(&self.device, self.number).unwrap_or(0);
        self.mbps.store(mbps, Relaxed);
        Ok(attributes::port_info(&port, gid, pkeys, mbps))
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.context.event_fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        if self.reported_gone {
            return None;
        }
        let event = self.context.next_event(self.number);
        self.reported_gone = event == Some(Event::DeviceFatal);
        event
    }

    fn open_sa(&self) -> Result<Box<dyn SaChannel>> {
        // libibumad goes by name, which may by now be another device's.
        self.query()?;
        self.sysfs.check_umad(&self.device, self.number)?;
        Ok(Box::new(Channel::open(&self.device, self.number)?))
    }

    fn create_qp(&self, memory: Arc<Region>, sizes: QueueSizes) -> Result<Box<dyn RawQueuePair>> {
        self.create_qp_with(memory, sizes, QpHints::default())
    }

    fn create_qp_with(
        &self,
        memory: Arc<Region>,
        sizes: QueueSizes,
        hints: QpHints,
    ) -> Result<Box<dyn RawQueuePair>> {
        let objects = Objects::new(&self.context, memory, sizes, hints)?;
        Ok(Box::new(QueuePair::new(objects, self.number, Arc::clone(&self.mbps))))
    }

    fn out_of_buffer(&self) -> Option<u64> {
        self.sysfs.out_of_buffer(&self.device, self.number)
    }
}
