//! An open device, its events, and the ownership of the objects made on it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use fabric::{Error, Event, Result};
use rdma_sys::{self as sys, ibv_event_type as Kind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wire::Qpn;

use crate::errors::{check, created, failed};

// Without this variable, libibverbs refuses to destroy the objects of a removed device, and so
// leaks their memory and descriptors. It has no call to the same effect, and the environment
// can be changed safely only before there are threads.
#[used]
#[unsafe(link_section = ".init_array")]
static ALLOW_DESTROY_AFTER_REMOVAL: extern "C" fn() = {
    extern "C" fn allow() {
        // SAFETY: both strings end in NUL, and no other thread runs before `main`.
        unsafe { libc::setenv(c"RDMAV_ALLOW_DISASSOC_DESTROY".as_ptr(), c"1".as_ptr(), 1) };
    }
    allow
};

/// An open device. Each port has its own, and so its own copy of the device's events.
pub struct Context {
    raw: NonNull<sys::ibv_context>,
    /// Held alone from reading an event to acknowledging it, and shared while an object is
    /// destroyed. libibverbs itself stops waiting for acknowledgements once the device is gone.
    /// A waiting writer goes first, so an event waits for one of thousands of destructions.
    objects: RwLock<()>,
}

// SAFETY: libibverbs lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: libibverbs lets several threads use a context at once.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the device of a verbs file, such as `uverbs0`, that is known to be usable.
    pub fn open(uverbs: &str) -> Result<Arc<Self>> {
        let raw = DeviceList::new()?.open(uverbs)?;
        let context = Self { raw, objects: RwLock::new(()) };
        set_nonblocking(context.event_fd())?;
        Ok(Arc::new(context))
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    /// The longest work queue that the adapter offers. It may refuse a shorter one all the same.
    pub fn max_qp_wr(&self) -> Result<u32> {
        Ok(self.query()?.max_qp_wr.cast_unsigned())
    }

    /// The longest SRQ that the adapter offers, which is 0 if it has none.
    pub fn max_srq_wr(&self) -> Result<u32> {
        Ok(self.query()?.max_srq_wr.cast_unsigned())
    }

    /// Whether the adapter says that it has checksum offload for UD.
    pub fn claims_checksums(&self) -> bool {
        let flag = sys::ibv_device_cap_flags::IBV_DEVICE_UD_IP_CSUM.0;
        self.query().is_ok_and(|device| device.device_cap_flags & flag != 0)
    }

    pub fn firmware(&self) -> Result<String> {
        let bytes = self.query()?.fw_ver.map(|byte| byte.to_ne_bytes()[0]);
        Ok(bytes.into_iter().take_while(|&byte| byte != 0).map(char::from).collect())
    }

    fn query(&self) -> Result<sys::ibv_device_attr> {
        // SAFETY: the structure holds only integers.
        let mut device: sys::ibv_device_attr = unsafe { std::mem::zeroed() };
        // SAFETY: the context is open, and `device` is writable.
        check(unsafe { sys::ibv_query_device(self.as_ptr(), &raw mut device) })
            .map_err(failed("query the adapter"))?;
        Ok(device)
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open, and unchanged, until the context is closed.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// The oldest event that concerns `port` or a queue. A failure to read is the device's end.
    pub fn next_event(&self, port: u8) -> Option<Event> {
        // With nothing to read, the caller need not wait for an object's destruction.
        let events = self.event_fd();
        if poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
            return None;
        }
        let _objects = self.lock();
        loop {
            let mut raw = MaybeUninit::<sys::ibv_async_event>::zeroed();
            // SAFETY: the context is open, and there is room for one event.
            if unsafe { sys::ibv_get_async_event(self.as_ptr(), raw.as_mut_ptr()) } != 0 {
                let is_empty = io::Error::last_os_error().kind() == ErrorKind::WouldBlock;
                return (!is_empty).then_some(Event::DeviceFatal);
            }
            // SAFETY: the event was just read, and the lock keeps its object alive.
            let event = unsafe { decode(raw.as_ptr(), port) };
            // SAFETY: as above, and this is its only acknowledgement.
            unsafe { sys::ibv_ack_async_event(raw.as_mut_ptr()) };
            if event.is_some() {
                return event;
            }
        }
    }

    /// Makes the events of `cq` carry `qpn`.
    pub fn label(&self, cq: &Owned<sys::ibv_cq>, qpn: Qpn) {
        let _objects = self.lock();
        // SAFETY: the field is the application's, and the lock excludes `decode`.
        unsafe { (*cq.as_ptr()).cq_context = ptr::without_provenance_mut(qpn.0 as usize) };
    }

    /// Takes the result of a verb that makes an object.
    ///
    /// # Safety
    /// `object` must be null or a new object of this context, which `destroy` destroys.
    pub unsafe fn own<T>(
        self: &Arc<Self>,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Owned<T>> {
        Ok(Owned { object: created(object)?, destroy, context: Arc::clone(self) })
    }

    fn lock(&self) -> RwLockWriteGuard<'_, ()> {
        self.objects.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object holds the context, so none is left.
        unsafe { sys::ibv_close_device(self.as_ptr()) };
    }
}

/// A verbs object. It must be dropped before the objects that it was made from.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    context: Arc<Context>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let _objects = self.context.objects.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `Context::own` was given the matching destructor. If it refuses, the kernel
        // frees the object when the context is closed.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// The devices that have a provider. Each new list reflects removals and arrivals.
struct DeviceList {
    devices: NonNull<*mut sys::ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self> {
        // If the library lacks descriptors at its first call, it loads no provider and never tries
        // again. So this checks that there are some.
        let spare = [io::pipe(), io::pipe()].into_iter().collect::<io::Result<Vec<_>>>();
        drop(spare.map_err(failed("list the RDMA devices"))?);
        let mut len = 0;
        // SAFETY: `len` is writable.
        let devices = created(unsafe { sys::ibv_get_device_list(&raw mut len) })
            .map_err(failed("list the RDMA devices"))?;
        Ok(Self { devices, len: usize::try_from(len).unwrap_or(0) })
    }

    /// Finds the device by its verbs file, because the library keeps the name from before a rename.
    fn open(&self, uverbs: &str) -> Result<NonNull<sys::ibv_context>> {
        // SAFETY: the list has this many entries.
        let devices = unsafe { std::slice::from_raw_parts(self.devices.as_ptr(), self.len) };
        let device = devices.iter().find(|&&device| {
            // SAFETY: the list keeps its devices alive, and each has a name that ends in NUL.
            unsafe { CStr::from_ptr((*device).dev_name.as_ptr()) }.to_bytes() == uverbs.as_bytes()
        });
        let &device = device.ok_or_else(|| Error::DeviceFile {
            path: uverbs.into(),
            cause: io::Error::new(ErrorKind::Unsupported, "libibverbs has no provider for it"),
            cure: "install ibverbs-providers, or the adapter vendor's library",
        })?;
        // SAFETY: the device is alive, and an open one outlives the list.
        created(unsafe { sys::ibv_open_device(device) }).map_err(failed("open the adapter"))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: this is the list from `new`, and nothing borrows from it.
        unsafe { sys::ibv_free_device_list(self.devices.as_ptr()) };
    }
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true)
        .map_err(|cause| Error::system("make a descriptor non-blocking", cause))
}

/// # Safety
/// `event` must come from `ibv_get_async_event`, and its object be alive.
unsafe fn decode(event: *const sys::ibv_async_event, port: u8) -> Option<Event> {
    const QP_FAILURES: [Kind; 3] =
        [Kind::IBV_EVENT_QP_FATAL, Kind::IBV_EVENT_QP_REQ_ERR, Kind::IBV_EVENT_QP_ACCESS_ERR];
    const PORT_EVENTS: [(Kind, Event); 7] = [
        (Kind::IBV_EVENT_PORT_ACTIVE, Event::PortActive),
        (Kind::IBV_EVENT_PORT_ERR, Event::PortError),
        (Kind::IBV_EVENT_LID_CHANGE, Event::LidChange),
        (Kind::IBV_EVENT_GID_CHANGE, Event::GidChange),
        (Kind::IBV_EVENT_PKEY_CHANGE, Event::PKeyChange),
        (Kind::IBV_EVENT_SM_CHANGE, Event::SmChange),
        (Kind::IBV_EVENT_CLIENT_REREGISTER, Event::ClientReregister),
    ];
    // SAFETY: the type says which member of the union is set. It is read as a number, because
    // a newer library may give one that the enum lacks.
    unsafe {
        let code = (&raw const (*event).event_type).cast::<u32>().read();
        let is = |kind: Kind| kind as u32 == code;
        if is(Kind::IBV_EVENT_DEVICE_FATAL) {
            Some(Event::DeviceFatal)
        } else if is(Kind::IBV_EVENT_CQ_ERR) {
            let label = (*(*event).element.cq).cq_context.addr();
            Some(Event::CqError(Qpn(label.try_into().ok()?)))
        } else if is(Kind::IBV_EVENT_SRQ_ERR) {
            let label = (*(*event).element.srq).srq_context.addr();
            Some(Event::SrqError(Qpn(label.try_into().ok()?)))
        } else if is(Kind::IBV_EVENT_QP_LAST_WQE_REACHED) {
            Some(Event::LastWqeReached(Qpn((*(*event).element.qp).qp_num)))
        } else if QP_FAILURES.into_iter().any(is) {
            Some(Event::QpFatal(Qpn((*(*event).element.qp).qp_num)))
        } else {
            let (_, port_event) = PORT_EVENTS.into_iter().find(|&(kind, _)| is(kind))?;
            ((*event).element.port_num == c_int::from(port)).then_some(port_event)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes for port 1. `code` is from the kernel's `enum ib_event_type`.
    fn decode_port_event(code: u32, port: c_int) -> Option<Event> {
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: both fields are writable, and a port's event points to no object.
        unsafe {
            (&raw mut (*event).event_type).cast::<u32>().write(code);
            (*event).element.port_num = port;
            decode(event, 1)
        }
    }

    #[test]
    fn events_of_other_ports_and_of_unknown_types_are_ignored() {
        assert_eq!(decode_port_event(17, 1), Some(Event::ClientReregister));
        assert_eq!(decode_port_event(17, 2), None);
        assert_eq!(decode_port_event(200, 1), None);
        assert_eq!(decode_port_event(8, 0), Some(Event::DeviceFatal));
    }

    #[test]
    fn destruction_after_removal_is_allowed_before_main() {
        assert_eq!(std::env::var("RDMAV_ALLOW_DISASSOC_DESTROY").as_deref(), Ok("1"));
    }
}
