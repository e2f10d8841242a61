//! The addresses that stations behind the TAP are checking for a conflict, by ARP or by IPv6's
//! duplicate address detection.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::addresses::Station;

/// Probing takes up to 9 s (RFC 5227, 1.1).
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 256;

/// The newest probe comes first.
#[derive(Debug, Default)]
pub struct Probes(VecDeque<(IpAddr, Station, Instant)>);

impl Probes {
    pub fn note(&mut self, now: Instant, target: IpAddr, prober: Station) {
        self.end(target);
        self.0.truncate(CAPACITY - 1);
        self.0.push_front((target, prober, now));
    }

    pub fn prober(&self, now: Instant, target: IpAddr) -> Option<Station> {
        let mut recent = self.0.iter().take_while(|&&(.., sent)| now - sent < LIFETIME);
        recent.find(|&&(known, ..)| known == target).map(|&(_, prober, _)| prober)
    }

    pub fn end(&mut self, target: IpAddr) {
        self.0.retain(|&(known, ..)| known != target);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn a_probe_is_remembered_for_ten_seconds_or_until_the_address_is_taken() {
        let (mut probes, ip) = (Probes::default(), [10, 0, 0, 1].into());
        probes.note(at(0), ip, Station::Host);
        assert_eq!(
            [9999, 10_000].map(|time| probes.prober(at(time), ip)),
            [Some(Station::Host), None]
        );
        probes.end(ip);
        assert_eq!(probes.prober(at(0), ip), None);
    }
}
