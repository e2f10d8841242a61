//! What the targets share. None of it uses the code under test.

use std::ops::Range;

use etherparse::checksum::Sum16BitWords;

/// The input as it came, and with its lengths and checksums repaired.
pub fn raw_and_repaired(input: &[u8]) -> [Vec<u8>; 2] {
    [input.to_vec(), repaired(input)]
}

/// Sets the lengths and checksums of an IP packet, as far as it is one.
pub fn repaired(input: &[u8]) -> Vec<u8> {
    let mut packet = input.to_vec();
    repair(&mut packet);
    packet
}

/// Whether its lengths and checksums are right already.
pub fn is_valid(packet: &[u8]) -> bool {
    repaired(packet) == packet
}

fn repair(packet: &mut [u8]) -> Option<()> {
    let len = u16::try_from(packet.len()).ok()?;
    match *packet.first()? {
        first @ 0x45..=0x4f => {
            let header_len = usize::from(first & 0x0f) * 4;
            let header = packet.get_mut(..header_len)?;
            header[2..4].copy_from_slice(&len.to_be_bytes());
            set_checksum(header, 10, Sum16BitWords::new())?;
            repair_transport(packet, packet[9], header_len, 12..20)
        }
        0x60..=0x6f => {
            let payload_len = len.checked_sub(40)?;
            packet[4..6].copy_from_slice(&payload_len.to_be_bytes());
            let (protocol, start) = match packet[6] {
                0 => (*packet.get(40)?, 48 + usize::from(*packet.get(41)?) * 8),
                protocol => (protocol, 40),
            };
            repair_transport(packet, protocol, start, 8..40)
        }
        _ => None,
    }
}

fn repair_transport(
    packet: &mut [u8],
    protocol: u8,
    start: usize,
    addresses: Range<usize>,
) -> Option<()> {
    let (header, message) = packet.split_at_mut_checked(start)?;
    let len = u16::try_from(message.len()).ok()?.to_be_bytes();
    let addresses = Sum16BitWords::new().add_slice(&header[addresses]);
    let pseudo_header = addresses.add_2bytes([0, protocol]).add_2bytes(len);
    match protocol {
        1 | 2 => set_checksum(message, 2, Sum16BitWords::new()),
        6 => set_checksum(message, 16, pseudo_header),
        17 => {
            message.get_mut(4..6)?.copy_from_slice(&len);
            set_checksum(message, 6, pseudo_header)?;
            if message[6..8] == [0, 0] {
                message[6..8].fill(0xff);
            }
            Some(())
        }
        58 => set_checksum(message, 2, pseudo_header),
        _ => None,
    }
}

fn set_checksum(bytes: &mut [u8], at: usize, start: Sum16BitWords) -> Option<()> {
    bytes.get_mut(at..at + 2)?.fill(0);
    let sum = start.add_slice(bytes).ones_complement();
    bytes[at..at + 2].copy_from_slice(&sum.to_ne_bytes());
    Some(())
}
