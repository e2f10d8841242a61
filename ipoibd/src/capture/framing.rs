//! The headers that a dissector expects, and that the adapter never shows us.

use std::time::Duration;

use datapath::Datagram;
use wire::sa::MAD_LEN;
use wire::{Grh, PKey, QKey, Qpn};

use super::packet::SaMessage;

/// Frames a datagram as link type 242, which puts 40 bytes in front of it.
///
/// For an outgoing datagram those hold only the destination's link address. For an incoming one
/// they are shaped like a GRH, with the source's QPN in bytes 5 to 7.
pub fn ipoib(datagram: &Datagram) -> Vec<u8> {
    let Datagram { outbound, source, destination, parts: [head, rest] } = *datagram;
    let mut prefix = [0; Grh::LEN];
    prefix[20..].copy_from_slice(&destination.to_bytes());
    if !outbound {
        prefix[0] = 0x60;
        prefix[4..8].copy_from_slice(&source.qpn.0.to_be_bytes());
        prefix[8..24].copy_from_slice(&source.gid.0);
    }
    [&prefix, head, rest].concat()
}

/// Frames a MAD as link type 197, an ERF record, as `ibdump` does. Wireshark 4.0 does not know
/// type 247, which would hold the bare packet.
pub fn erf(message: &SaMessage, since_epoch: Duration) -> Vec<u8> {
    const HEADER_LEN: u16 = 16;
    const INFINIBAND: u8 = 21;
    const VARYING_LENGTH: u8 = 4;

    let packet = ud_packet(message);
    let len = u16::try_from(packet.len()).expect("the packet holds one MAD");
    let fixed_point_time = (since_epoch.as_secs() << 32)
        | ((u64::from(since_epoch.subsec_nanos()) << 32) / 1_000_000_000);
    let fields =
        [[INFINIBAND, VARYING_LENGTH], (HEADER_LEN + len).to_be_bytes(), [0; 2], len.to_be_bytes()];
    [&fixed_point_time.to_le_bytes(), fields.as_flattened(), &packet].concat()
}

/// A whole packet between two management QPs, with CRCs of zero.
fn ud_packet(message: &SaMessage) -> Vec<u8> {
    const NEXT_IS_BTH: u8 = 2;
    const UD_SEND_ONLY: u8 = 0x64;
    const HEADERS_LEN: usize = 8 + 12 + 8;
    const UP_TO_VARIANT_CRC: usize = HEADERS_LEN + MAD_LEN + 4;

    let qp1 = Qpn::GSI.0.to_be_bytes();
    let words = u16::try_from(UP_TO_VARIANT_CRC / 4).expect("a MAD is short").to_be_bytes();
    let [to, from] = [message.destination, message.source].map(|lid| lid.0.to_be_bytes());
    let lrh = [[0, NEXT_IS_BTH], to, words, from];
    let [pkey_high, pkey_low] = PKey::DEFAULT.0.to_be_bytes();
    let bth = [[UD_SEND_ONLY, 0, pkey_high, pkey_low], qp1, [0; 4]];
    let deth = [QKey::GSI.0.to_be_bytes(), qp1];
    let mad = &message.bytes[..message.bytes.len().min(MAD_LEN)];
    let mut bytes = [lrh.as_flattened(), bth.as_flattened(), deth.as_flattened(), mad].concat();
    bytes.resize(UP_TO_VARIANT_CRC + 2, 0);
    bytes
}
