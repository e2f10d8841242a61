//! libibumad, for which no crate has bindings: one agent of the SA's class on one port.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{io, ptr, slice};

use fabric::{SaAddress, SaReceipt};
use rustix::io::{FdFlags, fcntl_setfd};
use wire::sa::Mad;
use wire::{Lid, QKey, Qpn};

const SA_CLASS: c_int = 0x03;
const SA_CLASS_VERSION: c_int = 2;
/// Has the kernel join the segments of a table.
const RMPP_VERSION: u8 = 1;

/// `ib_mad_addr_t`. The QPN, Q_Key, LID and flow label are big-endian.
#[repr(C)]
#[derive(Default)]
struct Address {
    qpn: u32,
    qkey: u32,
    lid: u16,
    sl: u8,
    path_bits: u8,
    grh_present: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: u32,
    pkey_index: u16,
    reserved: [u8; 6],
}
const _: () = assert!(size_of::<Address>() == 44);

#[link(name = "ibumad")]
unsafe extern "C" {
    safe fn umad_init() -> c_int;
    safe fn umad_size() -> usize;
    fn umad_open_port(device: *const c_char, port: c_int) -> c_int;
    fn umad_close_port(port: c_int) -> c_int;
    fn umad_get_fd(port: c_int) -> c_int;
    fn umad_register(
        port: c_int,
        class: c_int,
        version: c_int,
        rmpp: u8,
        methods: *mut c_long,
    ) -> c_int;
    fn umad_get_mad(umad: *mut c_void) -> *mut c_void;
    fn umad_get_mad_addr(umad: *mut c_void) -> *mut Address;
    fn umad_status(umad: *mut c_void) -> c_int;
    fn umad_send(
        port: c_int,
        agent: c_int,
        umad: *mut c_void,
        len: c_int,
        timeout_ms: c_int,
        retries: c_int,
    ) -> c_int;
    fn umad_recv(port: c_int, umad: *mut c_void, len: *mut c_int, timeout_ms: c_int) -> c_int;
}

/// What one read found.
pub enum Received {
    Reply(SaReceipt),
    /// One of our requests came back, because it had no answer in time.
    TimedOut,
    /// The message has this many bytes, and stays first in the queue.
    TooLong(usize),
    Nothing,
}

/// It asks for no method, so the kernel gives it only the replies to its own requests.
pub struct Agent {
    port: c_int,
    id: c_int,
}

impl Agent {
    pub fn register(device: &CStr, port: u8) -> io::Result<Self> {
        non_negative(umad_init())?;
        // SAFETY: the name ends in NUL.
        let port = non_negative(unsafe { umad_open_port(device.as_ptr(), port.into()) })?;
        let mut agent = Self { port, id: 0 };
        fcntl_setfd(&agent, FdFlags::CLOEXEC)?;
        // SAFETY: the port is open, and the method mask may be null.
        agent.id = non_negative(unsafe {
            umad_register(port, SA_CLASS, SA_CLASS_VERSION, RMPP_VERSION, ptr::null_mut())
        })?;
        Ok(agent)
    }

    pub fn send(&mut self, to: &SaAddress, request: &Mad, timeout: Duration) -> io::Result<()> {
        let address = Address {
            qpn: Qpn::GSI.0.to_be(),
            qkey: QKey::GSI.0.to_be(),
            lid: to.lid.0.to_be(),
            sl: to.sl,
            grh_present: to.gid.is_some().into(),
            gid: to.gid.unwrap_or_default().0,
            pkey_index: to.pkey_index,
            ..Address::default()
        };
        // With a time-out of 0 the kernel would expect no reply, and discard it.
        let timeout_ms = c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX).max(1);
        let len = c_int::try_from(request.len()).map_err(io::Error::other)?;
        let mut buffer = self.buffer(request.len());
        let umad = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer is aligned, and has room for the header and the request.
        non_negative(unsafe {
            umad_get_mad_addr(umad).write(address);
            umad_get_mad(umad).cast::<Mad>().write(*request);
            umad_send(self.port, self.id, umad, len, timeout_ms, 0)
        })?;
        Ok(())
    }

    /// Reads a message of up to `room` bytes, which must be at least one MAD. It does not block.
    pub fn receive(&mut self, room: usize) -> io::Result<Received> {
        let mut len = c_int::try_from(room).map_err(io::Error::other)?;
        let mut buffer = self.buffer(room);
        let umad = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer is aligned, and has room for the header and `len` bytes.
        let outcome = non_negative(unsafe { umad_recv(self.port, umad, &raw mut len, 0) });
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        if let Err(cause) = outcome {
            return match cause.raw_os_error() {
                Some(libc::EAGAIN) => Ok(Received::Nothing),
                Some(libc::ENOSPC) if len > room => Ok(Received::TooLong(len)),
                _ => Err(cause),
            };
        }
        // SAFETY: the header and the slice lie within the buffer, all of which is initialised.
        unsafe {
            if umad_status(umad) != 0 {
                return Ok(Received::TimedOut);
            }
            let from = Lid(u16::from_be((*umad_get_mad_addr(umad)).lid));
            let message = slice::from_raw_parts(umad_get_mad(umad).cast::<u8>(), len.min(room));
            Ok(Received::Reply(SaReceipt { from, message: message.to_vec() }))
        }
    }

    /// A buffer for the header and `len` bytes. The header's size is known only once a port is
    /// open.
    fn buffer(&self, len: usize) -> Vec<u64> {
        vec![0; (umad_size() + len).div_ceil(size_of::<u64>())]
    }
}

impl AsFd for Agent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the port is open until the agent is dropped.
        unsafe { BorrowedFd::borrow_raw(umad_get_fd(self.port)) }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: the port is open. Closing it also unregisters the agent.
        unsafe { umad_close_port(self.port) };
    }
}

/// The library's own codes hide the cause: `errno` has it.
fn non_negative(code: c_int) -> io::Result<c_int> {
    if code < 0 { Err(io::Error::last_os_error()) } else { Ok(code) }
}
