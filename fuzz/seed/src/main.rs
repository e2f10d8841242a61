//! Starts the corpus of each target that reads whole packets from the captures.

use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../corpus");
    for name in vectors::names() {
        for (index, packet) in vectors::capture(&name).iter().enumerate() {
            let (targets, bytes): (&[_], _) = match packet.payload.as_slice() {
                mad if packet.is_mad() => (&["wire"], mad),
                [0x08, 0x06, _, _, arp @ ..] => (&["arp"], arp),
                ipoib => (&["ip", "ndp", "dhcp", "membership", "icmp"], &ipoib[4..]),
            };
            for target in targets {
                fs::create_dir_all(corpus.join(target))?;
                fs::write(corpus.join(target).join(format!("{name}-{index}")), bytes)?;
            }
        }
    }
    Ok(())
}
