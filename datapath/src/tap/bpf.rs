//! Assembles an eBPF socket filter, and gives it to the kernel.
//!
//! RFC 9669 has the encoding. Only the instructions that the steering program needs are here.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;

#[derive(Clone, Copy)]
pub struct Register(pub u8);

#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Number(u32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<u32> for Operand {
    fn from(number: u32) -> Self {
        Self::Number(number)
    }
}

#[derive(Clone, Copy)]
pub enum Size {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
}

/// All work on 32 bits, except the two for pointers.
#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x04,
    Multiply = 0x24,
    And = 0x54,
    ShiftRight = 0x74,
    Remainder = 0x94,
    Move = 0xb4,
    AddToPointer = 0x07,
    MovePointer = 0xb7,
}

#[derive(Clone, Copy)]
pub enum Condition {
    Equal = 0x15,
    Unequal = 0x55,
}

const FROM_REGISTER: u8 = 0x08;
const STACK: Register = Register(10);

#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

#[derive(Default)]
pub struct Program(Vec<Instruction>);

impl Program {
    pub fn compute(&mut self, operation: Operation, to: Register, operand: impl Into<Operand>) {
        self.push_with(operation as u8, to, operand.into());
    }

    /// Reads a big-endian number of the frame into register 0, and spoils registers 1 to 5. The
    /// frame must be in register 6. If it is too short, the program ends with 0.
    pub fn read_frame(&mut self, size: Size, base: Register, offset: u32) {
        self.push(0x40 | size as u8, Register(0), base, 0, offset);
    }

    pub fn load_from(&mut self, size: Size, to: Register, pointer: Register) {
        self.push(0x61 | size as u8, to, pointer, 0, 0);
    }

    /// Reads the index of the interface by which a frame came in, or 0 if it was made here.
    pub fn read_ingress(&mut self, to: Register, frame: Register) {
        const INGRESS_IFINDEX: i16 = 36;
        self.push(0x61 | Size::Word as u8, to, frame, INGRESS_IFINDEX, 0);
    }

    /// Reads the cookie of the socket that sent a frame, or else 0, into register 0. It spoils
    /// registers 1 to 5.
    pub fn read_socket(&mut self, frame: Register) {
        const GET_SOCKET_COOKIE: u32 = 46;
        self.compute(Operation::MovePointer, Register(1), frame);
        self.push(0x85, Register(0), Register(0), 0, GET_SOCKET_COOKIE);
    }

    pub fn store_at(&mut self, size: Size, pointer: Register, from: Register) {
        self.push(0x63 | size as u8, pointer, from, 0, 0);
    }

    /// Reads a slot of the stack. Slots count from 1, and hold a whole register: without
    /// CAP_PERFMON, Linux 6.1 refuses to write half of one twice.
    pub fn restore(&mut self, to: Register, slot: i16) {
        self.push(0x79, to, STACK, -8 * slot, 0);
    }

    pub fn save(&mut self, slot: i16, from: Register) {
        self.push(0x7b, STACK, from, -8 * slot, 0);
    }

    /// Points register 0 at the value whose key is in a slot, and spoils registers 1 to 5.
    pub fn look_up(&mut self, map: &OwnedFd, slot: i16) {
        const IS_DESCRIPTOR: Register = Register(1);
        const MAP_LOOKUP_ELEM: u32 = 1;
        let none = Register(0);
        self.push(0x18, Register(1), IS_DESCRIPTOR, 0, map.as_raw_fd().cast_unsigned());
        self.push(0, none, none, 0, 0);
        self.compute(Operation::MovePointer, Register(2), STACK);
        self.compute(Operation::AddToPointer, Register(2), i32::from(-8 * slot).cast_unsigned());
        self.push(0x85, none, none, 0, MAP_LOOKUP_ELEM);
    }

    /// Runs what `body` adds unless the condition holds.
    pub fn unless(
        &mut self,
        (register, condition, number): (Register, Condition, u32),
        body: impl FnOnce(&mut Self),
    ) {
        let jump = self.0.len();
        self.push_with(condition as u8, register, number.into());
        body(self);
        self.0[jump].offset = i16::try_from(self.0.len() - jump - 1).unwrap_or(i16::MAX);
    }

    pub fn exit_with(&mut self, result: impl Into<Operand>) {
        self.compute(Operation::Move, Register(0), result);
        self.push(0x95, Register(0), Register(0), 0, 0);
    }

    fn push_with(&mut self, code: u8, to: Register, operand: Operand) {
        match operand {
            Operand::Register(from) => self.push(code | FROM_REGISTER, to, from, 0, 0),
            Operand::Number(number) => self.push(code, to, Register(0), 0, number),
        }
    }

    fn push(&mut self, code: u8, to: Register, from: Register, offset: i16, immediate: u32) {
        let registers =
            if cfg!(target_endian = "little") { from.0 << 4 | to.0 } else { to.0 << 4 | from.0 };
        self.0.push(Instruction { code, registers, offset, immediate });
    }

    pub fn load(&self) -> io::Result<OwnedFd> {
        const PROG_LOAD: u32 = 5;
        const SOCKET_FILTER: u32 = 1;
        #[repr(C)]
        struct Request(u32, u32, u64, u64);
        let count = u32::try_from(self.0.len()).map_err(io::Error::other)?;
        // No helper that the program calls asks for a certain licence.
        let code = self.0.as_ptr() as u64;
        let licence = c"".as_ptr() as u64;
        // SAFETY: the command reads so many instructions and the string, which outlive the call.
        unsafe { bpf(PROG_LOAD, &Request(SOCKET_FILTER, count, code, licence)) }
    }
}

/// Has `program` run on each datagram that is sent to `socket`. This takes no privilege.
pub fn filter_by(socket: &UnixDatagram, program: &OwnedFd) -> io::Result<()> {
    let program = program.as_raw_fd();
    let (value, len) = ((&raw const program).cast(), RawFd::BITS / 8);
    // SAFETY: the option reads one int, which outlives the call.
    super::check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_BPF, value, len)
    })
}

/// Memory that every run of a program shares, as the value of key 0.
pub fn shared_memory(bytes: u32) -> io::Result<OwnedFd> {
    const MAP_CREATE: u32 = 0;
    const ARRAY: u32 = 2;
    let key_bytes = 4;
    let entries = 1;
    // SAFETY: the request holds no pointer.
    unsafe { bpf(MAP_CREATE, &[ARRAY, key_bytes, bytes, entries]) }
}

/// # Safety
///
/// `request` must be the start of `union bpf_attr` for a command that returns a new descriptor.
unsafe fn bpf<T>(command: u32, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads only so many bytes, and takes the rest for zeros.
    let fd = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(request), size_of::<T>())
    };
    let fd = RawFd::try_from(fd).ok().filter(|&fd| fd >= 0).ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
