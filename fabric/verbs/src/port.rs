//! One port of an open device.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{io, mem};

use fabric::memory::Region;
use fabric::raw::{QpHints, QueueSizes, RawQueuePair};
use fabric::{Error, Event, Port, PortInfo, Result, SaChannel};
use netlink::RdmaDevice;
use rdma_sys as sys;

use crate::attributes;
use crate::context::Context;
use crate::errors::{check, failed};
use crate::objects::Objects;
use crate::qp_control;
use crate::sa::Channel;
use crate::sysfs::Sysfs;

const KERNEL_IPOIB: &str = "ib_ipoib";

pub struct VerbsPort {
    context: Arc<Context>,
    sysfs: Sysfs,
    /// The name of its verbs file, which lasts when the device is renamed.
    uverbs: String,
    resources: Option<RdmaDevice>,
    number: u8,
    reported_gone: bool,
    /// The link's speed at the last query, for the QPs.
    mbps: Arc<AtomicU32>,
}

impl VerbsPort {
    pub fn open(sysfs: Sysfs, uverbs: String, number: u8) -> Result<Self> {
        let context = Context::open(&uverbs)?;
        Ok(Self {
            context,
            sysfs,
            uverbs,
            resources: None,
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

    fn resources(&mut self) -> Result<&mut RdmaDevice> {
        if self.resources.is_none() {
            self.resources =
                self.by_name(|device| RdmaDevice::open(device).map_err(restrack_failed))?;
        }
        self.resources.as_mut().ok_or(Error::DeviceGone)
    }

    /// Does something by the device's name, and again if that has changed meanwhile.
    fn by_name<T>(&self, action: impl Fn(&str) -> Result<T>) -> Result<T> {
        let name = self.sysfs.device_of(&self.uverbs)?;
        action(&name).or_else(|error| match self.sysfs.device_of(&self.uverbs)? {
            new if new != name => action(&new),
            _ => Err(error),
        })
    }
}

impl Port for VerbsPort {
    fn info(&self) -> Result<PortInfo> {
        let port = self.query()?;
        self.by_name(|device| {
            let (gid, pkeys) = self.sysfs.tables(device, self.number, port.pkey_tbl_len)?;
            let mbps = self.sysfs.mbps(device, self.number).unwrap_or(0);
            self.mbps.store(mbps, Relaxed);
            Ok(attributes::port_info(&port, gid, pkeys, mbps))
        })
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
        // The verbs file's name may by now be another device's.
        self.query()?;
        self.by_name(|device| self.sysfs.check_umad(device, self.number))?;
        Ok(Box::new(Channel::open(self.sysfs.clone(), self.uverbs.clone(), self.number)?))
    }

    fn create_qp(
        &self,
        memory: Arc<Region>,
        sizes: QueueSizes,
        hints: QpHints,
    ) -> Result<RawQueuePair> {
        let objects = Objects::new(&self.context, self.number, memory, sizes, hints)?;
        Ok(qp_control::into_parts(objects, Arc::clone(&self.mbps)))
    }

    fn out_of_buffer(&self) -> Option<u64> {
        self.sysfs.out_of_buffer(&self.present_name()?, self.number)
    }

    fn firmware(&self) -> Option<String> {
        self.context.firmware().ok()
    }

    fn present_name(&self) -> Option<String> {
        self.sysfs.device_of(&self.uverbs).ok()
    }

    fn kernel_ipoib_objects(&mut self) -> Result<Vec<u64>> {
        self.resources()?.domains_of(KERNEL_IPOIB).map_err(restrack_failed)
    }

    fn kernel_ipoib_queue_pairs(&mut self) -> Result<Vec<(wire::Qpn, bool)>> {
        self.resources()?.queue_pairs_of(KERNEL_IPOIB).map_err(restrack_failed)
    }
}

fn restrack_failed(cause: netlink::Error) -> Error {
    Error::system("look for the kernel's IPoIB", io::Error::other(cause))
}
