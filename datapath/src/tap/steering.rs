//! The program by which the kernel chooses a frame's queue.
//!
//! Each worker has [`LANES`] queues and reads them in turn, so a sender that fills its own delays
//! no other. The kernel's own choice will not do: it hashes a fragment without its ports, and so
//! parts it from the whole datagrams of its flow.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use translate::ethernet;

use super::bpf::Condition::{Equal, Unequal};
use super::bpf::Operation::{
    Add, AddToPointer, And, Move, MovePointer, Multiply, Remainder, ShiftRight,
};
use super::bpf::Size::{Byte, Half, Word};
use super::bpf::{Program, Register, shared_memory};

/// Queue `n` is lane `n % LANES` of worker `n / LANES`. A TAP can have 256 queues.
pub const LANES: u32 = 8;
/// ARP, ICMP and IGMP go to the first lane of the first worker.
const CONTROL: u32 = 0;
/// TCP slows itself down, and each lane in use costs a read that finds nothing.
const TCP_LANES: Range<u32> = 1..2;
const OTHER_LANES: Range<u32> = 2..LANES;

/// A first fragment stores its queue in a table of 2^13 entries, for the fragments that follow it.
const FRAGMENT_TABLE_BITS: u32 = 13;
const FRAGMENT_ENTRY_BYTES: u32 = 2;
/// 2^32 over the golden ratio, whose multiples spread evenly (Knuth, volume 3, section 6.4).
const SPREAD: u32 = 0x9e37_79b9;

const READ: Register = Register(0);
const SCRATCH: Register = Register(1);
const FRAME: Register = Register(6);
/// The flow's hash, and at last its queue.
const FLOW: Register = Register(7);
const PROTOCOL: Register = Register(8);
/// Where the header that is being read starts.
const HEADER: Register = Register(9);

/// The slots of the stack.
const ZERO: i16 = 1;
const IS_FRAGMENT: i16 = 2;
const FRAGMENT_OFFSET: i16 = 3;
const IDENTIFICATION: i16 = 4;

const HOP_BY_HOP: u32 = 0;
const ICMP: u32 = 1;
const IGMP: u32 = 2;
const TCP: u32 = 6;
const UDP: u32 = 17;
const FRAGMENT: u32 = 44;
const ICMPV6: u32 = 58;

/// The one program for all TAPs. The first call loads it, which takes CAP_BPF.
pub fn program() -> Result<&'static OwnedFd, &'static io::Error> {
    static PROGRAM: OnceLock<io::Result<OwnedFd>> = OnceLock::new();
    let load = || {
        let fragment_table = shared_memory(FRAGMENT_ENTRY_BYTES << FRAGMENT_TABLE_BITS)?;
        assemble(&fragment_table).load()
    };
    PROGRAM.get_or_init(load).as_ref()
}

fn assemble(fragment_table: &OwnedFd) -> Program {
    let mut program = Program::default();
    let p = &mut program;
    p.compute(MovePointer, FRAME, Register(1));
    p.compute(Move, HEADER, 0);
    [ZERO, IS_FRAGMENT, FRAGMENT_OFFSET, IDENTIFICATION]
        .into_iter()
        .for_each(|n| p.save(n, HEADER));
    p.compute(Move, FLOW, 0);
    p.compute(Move, PROTOCOL, ICMP);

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
    p.unless((SCRATCH, Unequal, 0), choose_queue);
    p.restore(SCRATCH, IS_FRAGMENT);
    p.unless((SCRATCH, Equal, 0), |p| follow_first_fragment(p, fragment_table));
    p.exit_with(FLOW);
    program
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

/// The kernel keeps 16 bits of the result, and takes them modulo the number of queues.
fn choose_queue(p: &mut Program) {
    for protocol in [TCP, UDP] {
        p.unless((PROTOCOL, Unequal, protocol), |p| mix_in(p, 0));
    }
    // A product's low bits know nothing of the source port, so they are folded in and mixed again.
    p.compute(Move, SCRATCH, FLOW);
    p.compute(ShiftRight, SCRATCH, 16);
    p.compute(Add, FLOW, SCRATCH);
    p.compute(Multiply, FLOW, SPREAD);
    p.compute(ShiftRight, FLOW, 8);

    let choose_lane = |p: &mut Program, lanes: Range<u32>| {
        p.compute(Move, SCRATCH, FLOW);
        p.compute(Remainder, SCRATCH, lanes.end - lanes.start);
        p.compute(Add, SCRATCH, lanes.start);
    };
    choose_lane(p, OTHER_LANES);
    p.unless((PROTOCOL, Unequal, TCP), |p| choose_lane(p, TCP_LANES));
    p.compute(ShiftRight, FLOW, 11);
    p.compute(Multiply, FLOW, LANES);
    p.compute(Add, FLOW, SCRATCH);
    for protocol in [ICMP, IGMP, ICMPV6] {
        p.unless((PROTOCOL, Unequal, protocol), |p| p.compute(Move, FLOW, CONTROL));
    }
}

fn follow_first_fragment(p: &mut Program, fragment_table: &OwnedFd) {
    p.look_up(fragment_table, ZERO);
    p.unless((READ, Equal, 0), |p| {
        p.restore(SCRATCH, IDENTIFICATION);
        p.compute(Multiply, SCRATCH, SPREAD);
        p.compute(ShiftRight, SCRATCH, u32::BITS - FRAGMENT_TABLE_BITS);
        // Old verifiers learn a number's bounds only from a mask.
        p.compute(And, SCRATCH, (1 << FRAGMENT_TABLE_BITS) - 1);
        p.compute(Multiply, SCRATCH, FRAGMENT_ENTRY_BYTES);
        p.compute(AddToPointer, READ, SCRATCH);
        p.restore(SCRATCH, FRAGMENT_OFFSET);
        p.unless((SCRATCH, Unequal, 0), |p| p.store_at(Half, READ, FLOW));
        p.load_from(Half, FLOW, READ);
    });
}
