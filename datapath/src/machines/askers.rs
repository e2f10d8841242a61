//! Who behind the TAP has lately asked about which address.
//!
//! An answer from the fabric is addressed by the asker's IP address. This table serves where that
//! is not enough: a probe has none, and a program may ask in the name of any address.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use wire::Mac;

/// Probing takes up to 9 s (RFC 5227, 1.1).
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 256;

#[derive(Debug)]
struct Question {
    target: IpAddr,
    /// This is `None` in a probe.
    sender: Option<IpAddr>,
    asker: Mac,
    asked: Instant,
}

/// The newest question comes first.
#[derive(Debug, Default)]
pub struct Askers(VecDeque<Question>);

impl Askers {
    pub fn note(&mut self, now: Instant, target: IpAddr, sender: Option<IpAddr>, asker: Mac) {
        self.0.retain(|known| (known.target, known.sender) != (target, sender));
        self.0.truncate(CAPACITY - 1);
        self.0.push_front(Question { target, sender, asker, asked: now });
    }

    pub fn find(&self, now: Instant, target: IpAddr, sender: Option<IpAddr>) -> Option<Mac> {
        let mut recent = self.0.iter().take_while(|known| now - known.asked < LIFETIME);
        recent.find(|known| (known.target, known.sender) == (target, sender)).map(|q| q.asker)
    }

    /// The prober has taken the address, so it probes no more.
    pub fn end_probe(&mut self, target: IpAddr) {
        self.0.retain(|known| (known.target, known.sender) != (target, None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machines::clock::at;

    #[test]
    fn a_probe_is_remembered_for_ten_seconds_or_until_the_address_is_taken() {
        let (mut askers, ip, mac) = (Askers::default(), [10, 0, 0, 1].into(), Mac([2; 6]));
        askers.note(at(0), ip, None, mac);
        assert_eq!([9999, 10_000].map(|time| askers.find(at(time), ip, None)), [Some(mac), None]);
        assert_eq!(askers.find(at(0), ip, Some(ip)), None);
        askers.end_probe(ip);
        assert_eq!(askers.find(at(0), ip, None), None);
    }
}
