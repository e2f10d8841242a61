//! Tells peers which addresses are behind our link address, after making sure of the guests'.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use offload::VnetHeader;
use translate::{ethernet, ndp};

use super::Node;
use crate::tables::Claim;
use crate::{Counter, limits};

const PER_ERRAND: usize = 32;

/// What is said of an address, several times over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    /// It is repeated, since a switch learns of our join only after the SA has confirmed it.
    Announce,
    /// What gave us a new GID has cost every peer its groups too, so this lasts longer.
    AnnounceNewGid,
    /// Asks a guest whether it still has the address. A bridge may take a second to open its port,
    /// and with STP half a minute.
    Ask,
}

impl Series {
    /// The wait before each round.
    fn wait(self, round: u8) -> Option<Duration> {
        let milliseconds: &[u64] = match self {
            Self::Announce => &[0, 300, 1200],
            Self::AnnounceNewGid => &[0, 300, 1200, 3500, 10_000],
            Self::Ask => &[0, 50, 100, 200, 300, 400, 500, 1500, 3000, 6000, 12_000, 12_000],
        };
        milliseconds.get(usize::from(round)).copied().map(Duration::from_millis)
    }
}

/// The next round of each series, soonest first.
#[derive(Default)]
pub struct Announcements(BTreeSet<(Instant, IpAddr, Series, u8)>);

impl Announcements {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn plan(&mut self, now: Instant, ip: IpAddr, series: Series, round: u8) {
        if let Some(wait) = series.wait(round).filter(|_| self.0.len() < limits::ANNOUNCEMENTS) {
            self.0.insert((now + wait, ip, series, round));
        }
    }

    fn take_due(&mut self, now: Instant) -> Option<(IpAddr, Series, u8)> {
        self.0.first().filter(|(due, ..)| *due <= now)?;
        self.0.pop_first().map(|(_, ip, series, round)| (ip, series, round))
    }
}

impl Node {
    /// Announces the host's addresses and the guests'. A doubted guest is asked first.
    pub(super) fn announce_everything(&mut self, series: Series) {
        self.announcements.0.clear();
        let sure = self.host_addresses.iter().copied().chain(self.guests.with(Claim::Held));
        self.begin(series, sure.collect::<Vec<_>>());
        self.begin(Series::Ask, self.guests.with(Claim::Doubted).collect::<Vec<_>>());
    }

    pub(super) fn begin(&mut self, series: Series, addresses: impl IntoIterator<Item = IpAddr>) {
        addresses.into_iter().for_each(|ip| self.announcements.plan(self.now, ip, series, 0));
        self.agenda.plan_errands(self.now);
    }

    pub(super) fn send_announcements(&mut self) {
        if self.link.is_none() || self.host.is_standby {
            self.announcements.0.clear();
        }
        let mut sent = 0;
        while sent < PER_ERRAND
            && let Some((ip, series, round)) = self.announcements.take_due(self.now)
        {
            let goes_on = if series == Series::Ask { self.ask(ip) } else { self.announce(ip) };
            if goes_on {
                self.announcements.plan(self.now, ip, series, round + 1);
                sent += 1;
            }
        }
    }

    /// Returns false if the doubt is over. An answer is a claim, which is announced as news.
    fn ask(&mut self, ip: IpAddr) -> bool {
        let Some(guest) = self.guests.get(ip).filter(|guest| guest.claim == Claim::Doubted) else {
            return false;
        };
        // Whoever is probing for the address would take our question for a rival's (RFC 5227).
        if self.guests.prober_of(self.now, ip).is_some() {
            return true;
        }
        let mut frame = self.search_for(ip);
        // A broadcast for each guest would be flooded to all of them.
        frame[VnetHeader::LEN..][..guest.mac.0.len()].copy_from_slice(&guest.mac.0);
        self.deliver_own_frame(&frame);
        true
    }

    /// Returns false if the address has left us meanwhile.
    fn announce(&mut self, ip: IpAddr) -> bool {
        let is_router = match self.guests.get(ip) {
            _ if self.host_addresses.contains(&ip) => self.host.is_router,
            Some(guest) if guest.claim == Claim::Held => guest.is_router,
            _ => return false,
        };
        let frame = match ip {
            IpAddr::V4(ip) => self.own_arp(ip, ip),
            IpAddr::V6(ip) => self.own_frame(ethernet::IPV6, |out| {
                ndp::advertisement(ip, self.service_mac, is_router, out).into()
            }),
        };
        self.counters()[Counter::Announcements] += 1;
        self.send_own_frame(frame);
        true
    }
}
