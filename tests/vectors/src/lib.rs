//! Reads the captures beside this crate, for tests. `README.md` says what each holds.
//!
//! It shares no code with the codecs that it checks, and panics on a damaged file.

#![forbid(unsafe_code)]

use std::fs;

const DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");
const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
const ERF_HEADER_LEN: usize = 16;
const CRCS_LEN: usize = 6;

/// One unreliable datagram, as it left its sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The LRH's service level.
    pub sl: u8,
    /// The LRH's destination.
    pub dlid: u16,
    /// The LRH's source.
    pub slid: u16,
    /// The GRH, if there is one: SGID at 8, DGID at 24.
    pub grh: Option<[u8; 40]>,
    /// The BTH's partition key.
    pub pkey: u16,
    /// The BTH's destination QP.
    pub dest_qpn: u32,
    /// The DETH's queue key.
    pub qkey: u32,
    /// The DETH's source QP.
    pub source_qpn: u32,
    /// A MAD, or an IPoIB header and what follows it. Without padding or CRCs.
    pub payload: Vec<u8>,
}

impl Packet {
    /// Whether it is a management datagram, and not IPoIB.
    pub fn is_mad(&self) -> bool {
        self.dest_qpn <= 1
    }

    fn parse(mut bytes: &[u8]) -> Self {
        let lrh: [u8; 8] = take(&mut bytes);
        let grh = (lrh[1] & 3 == 3).then(|| take(&mut bytes));
        let bth: [u8; 12] = take(&mut bytes);
        let deth: [u8; 8] = take(&mut bytes);
        let padding = usize::from(bth[1] >> 4 & 3);
        Self {
            sl: lrh[1] >> 4,
            dlid: u16::from_be_bytes([lrh[2], lrh[3]]),
            slid: u16::from_be_bytes([lrh[6], lrh[7]]),
            grh,
            pkey: u16::from_be_bytes([bth[2], bth[3]]),
            dest_qpn: u32::from_be_bytes([0, bth[5], bth[6], bth[7]]),
            qkey: u32::from_be_bytes([deth[0], deth[1], deth[2], deth[3]]),
            source_qpn: u32::from_be_bytes([0, deth[5], deth[6], deth[7]]),
            payload: bytes[..bytes.len() - padding - CRCS_LEN].to_vec(),
        }
    }
}

/// Every packet of the capture `name`, such as `"join-broadcast"`, in order.
pub fn capture(name: &str) -> Vec<Packet> {
    let path = format!("{DIRECTORY}/{name}.pcap");
    let file = fs::read(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"));
    let mut rest = &file[FILE_HEADER_LEN..];
    let mut packets = Vec::new();
    while !rest.is_empty() {
        let [.., a, b, c, d, _, _, _, _] = take::<RECORD_HEADER_LEN>(&mut rest);
        let (record, after) = rest.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
        packets.push(Packet::parse(&record[ERF_HEADER_LEN..]));
        rest = after;
    }
    packets
}

/// The name of every capture, sorted.
pub fn names() -> Vec<String> {
    let files = fs::read_dir(DIRECTORY).expect("the captures lie beside the manifest");
    let mut names: Vec<_> = files
        .filter_map(|file| Some(file.ok()?.file_name().to_str()?.strip_suffix(".pcap")?.to_owned()))
        .collect();
    names.sort();
    names
}

fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (head, rest) = bytes.split_first_chunk().expect("the capture is cut off");
    *bytes = rest;
    *head
}
