//! A TCP acknowledgement that the next one makes needless.
//!
//! Each costs a write and a pass through the host's stack, and makes the sender cut a smaller
//! super-packet. A receiver that coalesces data would have sent only the later one.

use super::rules::Candidate;
use crate::headers::{Transport, Version, get32, ipv4, ipv6, tcp};

/// Two NOPs, then the timestamp option's kind and length (RFC 7323, appendix A).
const TIMESTAMPS: [u8; 4] = [1, 1, 8, 10];
const TIMESTAMPS_LEN: usize = 12;

/// Whether `later` says all that `earlier` does, and more, so that `earlier` need not be delivered.
///
/// Both must be bare acknowledgements of one flow. Duplicates, selective acknowledgements and
/// congestion signals all mean something by themselves, and are never superseded.
#[inline]
pub fn supersedes(later: &[u8], earlier: &[u8]) -> bool {
    if later.len() != earlier.len() || later.len() > ipv6::LEN + tcp::LEN + TIMESTAMPS_LEN {
        return false;
    }
    let (Some(new), Some(old)) = (bare_ack(later), bare_ack(earlier)) else { return false };
    let (class, addresses) = match new.layout.version {
        Version::V4 => (0..ipv4::TOTAL_LENGTH, ipv4::ADDRESSES),
        Version::V6 => (0..ipv6::PAYLOAD_LENGTH, ipv6::ADDRESSES),
    };
    let up_to_sequence = addresses..new.layout.transport_start + tcp::ACKNOWLEDGMENT;
    let acknowledged = |ack: &Candidate| get32(ack.segment(), tcp::ACKNOWLEDGMENT);
    later[class.clone()] == earlier[class]
        && later[up_to_sequence.clone()] == earlier[up_to_sequence]
        && acknowledged(&new).wrapping_sub(acknowledged(&old)).cast_signed() > 0
        && new.checksums_hold()
}

fn bare_ack(packet: &[u8]) -> Option<Candidate<'_>> {
    Candidate::parse(packet).filter(|candidate| {
        let layout = &candidate.layout;
        if layout.transport != Transport::Tcp || layout.payload_start != packet.len() {
            return false;
        }
        let header = candidate.segment();
        let options = &header[tcp::LEN..];
        header[tcp::DATA_OFFSET] & 0x0f == 0
            && header[tcp::FLAGS] == tcp::ACK
            && (options.is_empty()
                || options.len() == TIMESTAMPS_LEN && options.starts_with(&TIMESTAMPS))
    })
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader, TcpOptionElement};

    use super::*;

    type Builder = PacketBuilderStep<TcpHeader>;

    fn ack(port: u16, number: u32) -> Builder {
        PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).tcp(port, 80, 7, 512).ack(number)
    }

    fn bytes(builder: Builder, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        builder.write(&mut packet, payload).unwrap();
        packet
    }

    #[test]
    fn a_higher_number_supersedes_also_across_the_wrap_and_with_timestamps() {
        let stamped = |number| {
            let ack = PacketBuilder::ipv6([1; 16], [2; 16], 64).tcp(1, 80, 7, 512).ack(number);
            bytes(
                ack.options(&[
                    TcpOptionElement::Noop,
                    TcpOptionElement::Noop,
                    TcpOptionElement::Timestamp(number, 0),
                ])
                .unwrap(),
                &[],
            )
        };
        assert!(supersedes(&bytes(ack(1, 2000), &[]), &bytes(ack(1, 1000), &[])));
        assert!(supersedes(&stamped(5), &stamped(u32::MAX)));
        assert!(!supersedes(&stamped(u32::MAX), &stamped(5)));
    }

    #[test]
    fn whatever_means_something_by_itself_is_kept() {
        let sack = [TcpOptionElement::SelectiveAcknowledgement((3000, 4000), [None; 3])];
        let selective = |number| bytes(ack(1, number).options(&sack).unwrap(), &[]);
        let (earlier, later) = (bytes(ack(1, 1000), &[]), bytes(ack(1, 2000), &[]));
        let mut corrupt = later.clone();
        corrupt[ipv4::LEN + tcp::WINDOW] ^= 1;
        let cases = [
            ("a duplicate", earlier.clone(), earlier.clone()),
            ("another flow", bytes(ack(2, 2000), &[]), earlier.clone()),
            ("a bad checksum", corrupt, earlier),
            ("a congestion echo", later.clone(), bytes(ack(1, 1000).ece(), &[])),
            ("the end", later, bytes(ack(1, 1000).fin(), &[])),
            ("data", bytes(ack(1, 2000), b"x"), bytes(ack(1, 1000), b"x")),
            ("a selective one", selective(2000), selective(1000)),
        ];
        for (what, later, earlier) in cases {
            assert!(!supersedes(&later, &earlier), "{what}");
        }
    }
}
