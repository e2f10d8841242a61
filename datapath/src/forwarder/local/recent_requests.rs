//! The recent ARP requests and DAD probes of the stations behind the TAP.
//!
//! A reply from the fabric is normally delivered by the requester's IP address. This table serves
//! where that is not enough: a probe has no sender address, and a program may put any address
//! there.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use wire::Mac;

/// Probing takes up to 9 s (RFC 5227, 1.1).
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 256;

#[derive(Debug)]
struct Request {
    target: IpAddr,
    /// This is `None` in a probe.
    sender: Option<IpAddr>,
    requester: Mac,
    sent_at: Instant,
}

/// The newest request comes first.
#[derive(Debug, Default)]
pub struct RecentRequests(VecDeque<Request>);

impl RecentRequests {
    pub fn note(&mut self, now: Instant, target: IpAddr, sender: Option<IpAddr>, requester: Mac) {
        self.0.retain(|known| (known.target, known.sender) != (target, sender));
        self.0.truncate(CAPACITY - 1);
        self.0.push_front(Request { target, sender, requester, sent_at: now });
    }

    pub fn find(&self, now: Instant, target: IpAddr, sender: Option<IpAddr>) -> Option<Mac> {
        let mut recent = self.0.iter().take_while(|known| now - known.sent_at < LIFETIME);
        recent
            .find(|known| (known.target, known.sender) == (target, sender))
            .map(|request| request.requester)
    }

    /// Forgets the probe for an address that its prober has now taken.
    pub fn end_probe(&mut self, target: IpAddr) {
        self.0.retain(|known| (known.target, known.sender) != (target, None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn a_probe_is_remembered_for_ten_seconds_or_until_the_address_is_taken() {
        let (mut recent_requests, ip, mac) =
            (RecentRequests::default(), [10, 0, 0, 1].into(), Mac([2; 6]));
        recent_requests.note(at(0), ip, None, mac);
        assert_eq!(
            [9999, 10_000].map(|time| recent_requests.find(at(time), ip, None)),
            [Some(mac), None]
        );
        assert_eq!(recent_requests.find(at(0), ip, Some(ip)), None);
        recent_requests.end_probe(ip);
        assert_eq!(recent_requests.find(at(0), ip, None), None);
    }
}
