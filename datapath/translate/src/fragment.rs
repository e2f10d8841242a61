//! Cutting an IPv4 packet into fragments (RFC 791, 3.2).

use crate::ip::V4;
use crate::to_u16;

/// Offsets count in units of this many bytes.
const UNIT: usize = 8;
const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
/// Marks an option that every fragment has.
const COPIED: u8 = 0x80;

/// The fragments of `packet`, none longer than `mtu`. It may be a fragment itself.
///
/// Gives `None` for IPv6, which only its source may fragment, and for a packet that forbids it.
pub fn split(packet: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let ip = V4::parse(packet).ok().filter(|ip| ip.fragment & V4::DONT_FRAGMENT == 0)?;
    let size = Some(mtu.checked_sub(ip.header.len())? / UNIT * UNIT).filter(|&size| size > 0)?;
    let start = usize::from(ip.fragment & V4::OFFSET_MASK) * UNIT;
    (start + ip.payload.len() <= u16::MAX.into()).then_some(())?;
    let later_header = without_first_only_options(ip.header)?;
    let fragment = |(index, payload): (usize, &[u8])| {
        let mut fragment = [if index == 0 { ip.header } else { &later_header }, payload].concat();
        let is_last = index * size + payload.len() == ip.payload.len();
        let more = if is_last { ip.fragment & V4::MORE_FRAGMENTS } else { V4::MORE_FRAGMENTS };
        let offset = to_u16((start + index * size) / UNIT);
        fragment[6..8].copy_from_slice(&(more | offset).to_be_bytes());
        V4::finish(&mut fragment);
        fragment
    };
    Some(ip.payload.chunks(size).enumerate().map(fragment).collect())
}

/// Blanks those options, so that every fragment's header has the same length.
fn without_first_only_options(header: &[u8]) -> Option<Vec<u8>> {
    let mut header = header.to_vec();
    let mut at = V4::HEADER_LEN;
    while let Some(&kind) = header.get(at).filter(|&&kind| kind != END_OF_OPTIONS) {
        let len = match kind {
            NO_OPERATION => 1,
            _ => header.get(at + 1).copied().filter(|&len| len >= 2)?.into(),
        };
        let option = header.get_mut(at..at + len)?;
        if kind & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
        at += len;
    }
    Some(header)
}
