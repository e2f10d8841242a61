//! Which flow a packet belongs to, so that all of its packets can take one way.

use crate::headers::{Transport, get16, ipv4, ipv6};

const PORTS_LEN: usize = 4;
/// 2^64 over the golden ratio, whose multiples spread evenly (Knuth, volume 3, section 6.4).
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// A number that is the same for all packets of a flow, and 0 for what is not IP.
///
/// Only TCP's ports count. A UDP flow may mix whole datagrams with fragments, which have no ports,
/// and would then be reordered.
#[inline]
pub fn flow_hash(packet: &[u8]) -> usize {
    let Some((addresses, ports)) = flow_of(packet) else { return 0 };
    let words = addresses.as_chunks().0.iter().chain(ports);
    let mix = |hash: u64, word: &[u8; 4]| {
        (hash.rotate_left(32) ^ u64::from(u32::from_be_bytes(*word))).wrapping_mul(SPREAD)
    };
    (words.fold(0, mix) >> 48) as usize
}

#[inline]
fn flow_of(packet: &[u8]) -> Option<(&[u8], Option<&[u8; PORTS_LEN]>)> {
    let (addresses, protocol, transport_start) = match packet.first()? >> 4 {
        4 => {
            let header = packet.get(..ipv4::LEN)?;
            let is_whole = get16(header, ipv4::FRAGMENT) & ipv4::MORE_FRAGMENTS_AND_OFFSET == 0;
            let protocol = is_whole.then_some(header[ipv4::PROTOCOL]);
            (&header[ipv4::ADDRESSES..], protocol, usize::from(header[0] & 0xf) * 4)
        }
        6 => {
            let header = packet.get(..ipv6::LEN)?;
            (&header[ipv6::ADDRESSES..], Some(header[ipv6::NEXT_HEADER]), ipv6::LEN)
        }
        _ => return None,
    };
    let segment = packet.get(transport_start..).filter(|_| protocol == Some(Transport::Tcp as u8));
    Some((addresses, segment.and_then(<[u8]>::first_chunk)))
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn tcp(port: u16, sequence: u32) -> Vec<u8> {
        let mut packet = Vec::new();
        let builder = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        builder.tcp(port, 5201, sequence, 512).write(&mut packet, b"data").unwrap();
        packet
    }

    #[test]
    fn connections_between_two_hosts_spread_over_the_workers_and_each_stays_with_one() {
        let mut flows = [0; 4];
        for port in (40_000..40_800).step_by(2) {
            assert_eq!(flow_hash(&tcp(port, 0)), flow_hash(&tcp(port, 9000)));
            flows[flow_hash(&tcp(port, 0)) % flows.len()] += 1;
        }
        assert!(flows.iter().all(|count| (75..125).contains(count)), "{flows:?}");
    }

    #[test]
    fn a_fragment_goes_with_the_whole_datagrams_of_its_flow() {
        let mut whole = Vec::new();
        let builder = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(1, 2);
        builder.write(&mut whole, b"data").unwrap();
        let mut fragment = whole.clone();
        fragment[ipv4::FRAGMENT + 1] = 1;
        fragment[ipv4::LEN..].fill(9);
        assert_eq!(flow_hash(&fragment), flow_hash(&whole));
    }

    #[test]
    fn a_packet_that_is_cut_off_anywhere_has_a_hash() {
        let packet = tcp(1, 0);
        let hashes: Vec<_> = (0..packet.len()).map(|len| flow_hash(&packet[..len])).collect();
        assert_eq!((hashes[ipv4::LEN - 1], hashes[ipv4::LEN + 4]), (0, flow_hash(&packet)));
    }
}
