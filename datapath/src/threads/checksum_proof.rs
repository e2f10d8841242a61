//! Finds out which checksums the adapter fills in. Its capability flag is not enough: mlx5 sets it,
//! and ignores the request on a program's queue pair.

use fabric::QpControl;
use offload::{AdapterChecksums, Probe};
use translate::ethernet;
use wire::ipoib;

use crate::LinkConfig;

/// Sends probes to the link's own port, and sleeps until they are back. Any failure proves nothing.
pub fn prove_checksums(qp: &QpControl, link: &LinkConfig) -> AdapterChecksums {
    let probes = Probe::all();
    let heads: Vec<_> = probes.iter().map(|probe| datagram(probe.parts()[0])).collect();
    let sent: Vec<_> =
        heads.iter().zip(&probes).map(|(head, probe)| [&head[..], probe.parts()[1]]).collect();
    let arrived = qp.try_checksums(link.lid, link.address.gid, link.keys, &sent);
    AdapterChecksums::proven_by(&probes, |packet| arrived.contains(&datagram(packet)))
}

fn datagram(packet: &[u8]) -> Vec<u8> {
    let ether_type = if packet[0] >> 4 == 4 { ethernet::IPV4 } else { ethernet::IPV6 };
    [&ipoib::header(ether_type), packet].concat()
}
