//! The program by which the kernel chooses a frame's queue.
//!
//! Each worker has several queues and reads them in turn, so a sender that fills its own delays
//! no other. The kernel's own choice will not do: it knows no guest from the host, and it hashes a
//! fragment without its ports, and so parts it from the whole datagrams of its flow.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::{Mutex, OnceLock, PoisonError};

use translate::ethernet;
use wire::Mac;

use super::bpf::Condition::{Equal, Unequal};
use super::bpf::Operation::{
    Add, AddToPointer, And, Move, MovePointer, Multiply, Remainder, ShiftRight,
};
use super::bpf::Size::{Byte, Half, Word};
use super::bpf::{Operand, Program, Register, filter_by, shared_memory};
use super::layout::{Kinds, Layout};

/// A hash table of 2^`bits` entries of 16 bits, in the memory that the programs share.
#[derive(Clone, Copy)]
struct Table {
    start: u32,
    bits: u32,
}

impl Table {
    const ENTRY_BYTES: u32 = 2;

    const fn end(self) -> u32 {
        self.start + (Self::ENTRY_BYTES << self.bits)
    }
}

/// The first entry of the memory is the last number that a guest was given.
const GUEST_NUMBERS: Table = Table { start: Table::ENTRY_BYTES, bits: 11 };
/// The MACs of the host, on all TAPs, as a counting Bloom filter.
const HOST_MACS: Table = Table { start: GUEST_NUMBERS.end(), bits: 12 };
const ENTRIES_PER_HOST_MAC: usize = 3;
/// A first fragment stores its flow's hash here, for the fragments that follow it.
const FRAGMENTS: Table = Table { start: HOST_MACS.end(), bits: 13 };

/// So many bits of a hash choose the worker, and the queue still fits in 16.
const WORKER_BITS: u32 = 11;
const _: () = assert!(Layout::WIDE.lanes() << WORKER_BITS <= 1 << 16);
/// 2^32 over the golden ratio, whose multiples spread evenly (Knuth, volume 3, section 6.4).
const SPREAD: u32 = 0x9e37_79b9;

const READ: Register = Register(0);
const SCRATCH: Register = Register(1);
/// These two last only until the next call or read of the frame.
const HASH: Register = Register(2);
const IS_HOST: Register = Register(3);
const FRAME: Register = Register(6);
/// The flow's hash, and at last its queue.
const FLOW: Register = Register(7);
const PROTOCOL: Register = Register(8);
/// Where the header that is being read starts. Once all are read, it points at the tables.
const HEADER: Register = Register(9);
const TABLES: Register = HEADER;

/// The slots of the stack.
const ZERO: i16 = 1;
const IS_FRAGMENT: i16 = 2;
const FRAGMENT_OFFSET: i16 = 3;
const IDENTIFICATION: i16 = 4;
const SENDER: i16 = 5;

const HOP_BY_HOP: u32 = 0;
const ICMP: u32 = 1;
const IGMP: u32 = 2;
const TCP: u32 = 6;
const UDP: u32 = 17;
const FRAGMENT: u32 = 44;
const ICMPV6: u32 = 58;
const NOT_IP: u32 = 256;

/// The programs for all TAPs.
#[derive(Debug)]
pub struct Steering {
    wide: OwnedFd,
    narrow: OwnedFd,
    /// Before Linux 5.19, `bpf()` may refuse even a write to a map once CAP_BPF is gone. So the
    /// host's MACs are counted by a filter on the second of these sockets.
    host_macs: Mutex<(UnixDatagram, UnixDatagram)>,
}

impl Steering {
    /// The first call loads the programs, which takes CAP_BPF.
    pub fn get() -> Result<&'static Self, &'static io::Error> {
        static STEERING: OnceLock<io::Result<Steering>> = OnceLock::new();
        STEERING.get_or_init(Self::load).as_ref()
    }

    fn load() -> io::Result<Self> {
        let tables = shared_memory(FRAGMENTS.end())?;
        let sockets = UnixDatagram::pair()?;
        filter_by(&sockets.1, &assemble_counter(&tables).load()?)?;
        let load = |layout| assemble(&tables, layout).load();
        let (wide, narrow) = (load(Layout::WIDE)?, load(Layout::NARROW)?);
        Ok(Self { wide, narrow, host_macs: Mutex::new(sockets) })
    }

    pub fn program(&self, layout: Layout) -> &OwnedFd {
        if layout == Layout::WIDE { &self.wide } else { &self.narrow }
    }

    /// The filter runs inside the call and drops the datagram, so this never waits.
    fn count(&self, mac: Mac, change: i16) -> io::Result<()> {
        let mut message = [0; 12];
        message[..2].copy_from_slice(&change.to_be_bytes());
        message[6..].copy_from_slice(&mac.0);
        self.host_macs.lock().unwrap_or_else(PoisonError::into_inner).0.send(&message).map(drop)
    }
}

/// While this exists, frames from its MAC go to the host's lanes.
#[derive(Debug)]
pub struct HostMac(Mac);

impl HostMac {
    pub fn new(mac: Mac) -> Option<Self> {
        Steering::get().ok()?.count(mac, 1).ok().map(|()| Self(mac))
    }
}

impl Drop for HostMac {
    fn drop(&mut self) {
        // This fails only for want of memory, and the MAC then keeps the host's lanes.
        let _ = Steering::get().map(|steering| steering.count(self.0, -1));
    }
}

/// Adds a datagram's first two bytes to the count of the MAC that stands where a frame's source does.
fn assemble_counter(tables: &OwnedFd) -> Program {
    const CHANGE: Register = FLOW;
    let mut program = Program::default();
    let p = &mut program;
    read_source(p);
    p.read_frame(Half, HEADER, 0);
    p.compute(Move, CHANGE, READ);
    find_tables(p, tables);
    for_each_host_entry(p, |p| {
        p.load_from(Half, SCRATCH, READ);
        p.compute(Add, SCRATCH, CHANGE);
        p.store_at(Half, READ, SCRATCH);
    });
    p.exit_with(0);
    program
}

fn assemble(tables: &OwnedFd, layout: Layout) -> Program {
    let mut program = Program::default();
    let p = &mut program;
    read_source(p);
    [IS_FRAGMENT, FRAGMENT_OFFSET, IDENTIFICATION].into_iter().for_each(|n| p.save(n, HEADER));
    p.compute(Move, FLOW, 0);
    p.compute(Move, PROTOCOL, NOT_IP);

    p.read_frame(Half, HEADER, 12);
    p.compute(Move, HEADER, 14);
    p.unless((READ, Unequal, ethernet::IPV4.into()), |p| {
        read_ipv4(p);
        p.compute(Move, READ, 0);
    });
    p.unless((READ, Unequal, ethernet::IPV6.into()), read_ipv6);

    p.restore(SCRATCH, IDENTIFICATION);
    p.compute(Add, SCRATCH, FLOW);
    p.save(IDENTIFICATION, SCRATCH);
    p.restore(SCRATCH, FRAGMENT_OFFSET);
    p.unless((SCRATCH, Unequal, 0), finish_flow_hash);
    find_tables(p, tables);
    p.restore(SCRATCH, IS_FRAGMENT);
    p.unless((SCRATCH, Equal, 0), follow_first_fragment);

    p.compute(Move, IS_HOST, 1);
    for_each_host_entry(p, |p| {
        p.load_from(Half, SCRATCH, READ);
        p.compute(Multiply, IS_HOST, SCRATCH);
    });
    p.unless((IS_HOST, Equal, 0), |p| {
        p.compute(Move, HASH, FLOW);
        exit_with_queue(p, layout, layout.host(), 0);
    });
    number_guest(p);
    exit_with_queue(p, layout, layout.guests(), HASH);
    program
}

/// Starts a program, and leaves a hash of the source MAC in `SENDER`.
fn read_source(p: &mut Program) {
    p.compute(MovePointer, FRAME, Register(1));
    p.compute(Move, HEADER, 0);
    p.save(ZERO, HEADER);
    p.compute(Move, FLOW, 0);
    mix_in(p, 6);
    p.read_frame(Half, HEADER, 10);
    p.compute(Add, FLOW, READ);
    p.save(SENDER, FLOW);
}

/// RFC 791, 3.1.
fn read_ipv4(p: &mut Program) {
    [12, 16].into_iter().for_each(|address| mix_in(p, address));
    p.read_frame(Byte, HEADER, 9);
    p.compute(Move, PROTOCOL, READ);
    p.read_frame(Half, HEADER, 4);
    p.save(IDENTIFICATION, READ);
    p.read_frame(Half, HEADER, 6);
    for (mask, slot) in [(0x3fff, IS_FRAGMENT), (0x1fff, FRAGMENT_OFFSET)] {
        p.compute(And, READ, mask);
        p.save(slot, READ);
    }
    p.read_frame(Byte, HEADER, 0);
    p.compute(And, READ, 0xf);
    p.compute(Multiply, READ, 4);
    p.compute(Add, HEADER, READ);
}

/// RFC 8200, 3, 4.3 and 4.5. The last word of an address is enough to tell hosts apart.
fn read_ipv6(p: &mut Program) {
    [20, 36].into_iter().for_each(|address| mix_in(p, address));
    p.read_frame(Byte, HEADER, 6);
    p.compute(Move, PROTOCOL, READ);
    p.compute(Add, HEADER, 40);
    let skip_extension = |p: &mut Program| {
        p.read_frame(Byte, HEADER, 0);
        p.compute(Move, PROTOCOL, READ);
        p.read_frame(Byte, HEADER, 1);
        p.compute(Add, READ, 1);
        p.compute(Multiply, READ, 8);
        p.compute(Add, HEADER, READ);
    };
    p.unless((PROTOCOL, Unequal, HOP_BY_HOP), skip_extension);
    p.unless((PROTOCOL, Unequal, FRAGMENT), |p| {
        p.save(IS_FRAGMENT, PROTOCOL);
        p.read_frame(Half, HEADER, 2);
        p.compute(ShiftRight, READ, 3);
        p.save(FRAGMENT_OFFSET, READ);
        p.read_frame(Word, HEADER, 4);
        p.save(IDENTIFICATION, READ);
        skip_extension(p);
    });
}

fn mix_in(p: &mut Program, offset: u32) {
    p.read_frame(Word, HEADER, offset);
    p.compute(Add, FLOW, READ);
    p.compute(Multiply, FLOW, SPREAD);
}

/// Leaves 16 bits in `FLOW`.
fn finish_flow_hash(p: &mut Program) {
    for protocol in [TCP, UDP] {
        p.unless((PROTOCOL, Unequal, protocol), |p| mix_in(p, 0));
    }
    // A product's low bits know nothing of the source port, so they are folded in and mixed again.
    p.compute(Move, SCRATCH, FLOW);
    p.compute(ShiftRight, SCRATCH, 16);
    p.compute(Add, FLOW, SCRATCH);
    p.compute(Multiply, FLOW, SPREAD);
    p.compute(ShiftRight, FLOW, 16);
}

fn find_tables(p: &mut Program, tables: &OwnedFd) {
    p.look_up(tables, ZERO);
    p.unless((READ, Unequal, 0), |p| p.exit_with(0));
    p.compute(MovePointer, TABLES, READ);
}

/// Mixes `HASH` once more, and points `READ` at its entry.
fn find_entry(p: &mut Program, table: Table) {
    p.compute(Multiply, HASH, SPREAD);
    p.compute(Move, SCRATCH, HASH);
    p.compute(ShiftRight, SCRATCH, u32::BITS - table.bits);
    // Old verifiers learn a number's bounds only from a mask.
    p.compute(And, SCRATCH, (1 << table.bits) - 1);
    p.compute(Multiply, SCRATCH, Table::ENTRY_BYTES);
    p.compute(Add, SCRATCH, table.start);
    p.compute(MovePointer, READ, TABLES);
    p.compute(AddToPointer, READ, SCRATCH);
}

fn for_each_host_entry(p: &mut Program, body: impl Fn(&mut Program)) {
    p.restore(HASH, SENDER);
    for _ in 0..ENTRIES_PER_HOST_MAC {
        find_entry(p, HOST_MACS);
        body(p);
    }
}

fn follow_first_fragment(p: &mut Program) {
    p.restore(HASH, IDENTIFICATION);
    find_entry(p, FRAGMENTS);
    p.restore(SCRATCH, FRAGMENT_OFFSET);
    p.unless((SCRATCH, Unequal, 0), |p| p.store_at(Half, READ, FLOW));
    p.load_from(Half, FLOW, READ);
}

/// Leaves the guest's number in `HASH`. Guests are numbered as they first speak, so that a few of
/// them never share a lane.
///
/// A guest can make up any number of MACs. So it is known by its port if a bridge has forwarded the
/// frame, and by its socket if a program has written its own ARP.
fn number_guest(p: &mut Program) {
    p.unless((PROTOCOL, Unequal, NOT_IP), |p| {
        p.read_socket(FRAME);
        p.unless((READ, Equal, 0), |p| {
            // Cookies are small numbers, as the indices of ports are.
            p.compute(Multiply, READ, SPREAD);
            p.save(SENDER, READ);
        });
    });
    p.read_ingress(HASH, FRAME);
    p.unless((HASH, Unequal, 0), |p| p.restore(HASH, SENDER));
    find_entry(p, GUEST_NUMBERS);
    p.load_from(Half, HASH, READ);
    p.unless((HASH, Unequal, 0), |p| {
        p.load_from(Half, HASH, TABLES);
        p.compute(Add, HASH, 1);
        p.store_at(Half, TABLES, HASH);
        p.store_at(Half, READ, HASH);
    });
}

/// `HASH` chooses among the lanes of the frame's kind, and `FLOW` chooses the worker.
///
/// The kernel keeps 16 bits of the result, and takes them modulo the number of queues.
fn exit_with_queue(
    p: &mut Program,
    layout: Layout,
    kinds: Kinds,
    control_worker: impl Into<Operand> + Copy,
) {
    let exit_in = |p: &mut Program, lanes: &Range<u32>| {
        p.compute(Remainder, HASH, lanes.end - lanes.start);
        p.compute(Add, HASH, lanes.start);
        p.compute(Multiply, FLOW, layout.lanes());
        p.compute(Add, FLOW, HASH);
        p.exit_with(FLOW);
    };
    for protocol in [NOT_IP, ICMP, IGMP, ICMPV6] {
        p.unless((PROTOCOL, Unequal, protocol), |p| {
            p.compute(Move, FLOW, control_worker);
            p.compute(And, FLOW, (1 << WORKER_BITS) - 1);
            exit_in(p, &kinds.control);
        });
    }
    p.compute(ShiftRight, FLOW, 16 - WORKER_BITS);
    p.unless((PROTOCOL, Unequal, TCP), |p| exit_in(p, &kinds.tcp));
    exit_in(p, &kinds.other);
}
