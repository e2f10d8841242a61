//! Containers and virtual machines behind the TAP: finding their addresses and their groups.
//!
//! Towards them the node acts as a multicast querier. Its queries never reach the fabric.

use std::net::IpAddr;

use translate::ethernet;
use translate::membership::{self, Interest, Timing};
use wire::Mac;

use super::announce::Series;
use super::{Fate, Node};
use crate::tables::{Evidence, Listeners};
use crate::{DropReason, Report};

const TIMING: Timing =
    Timing { max_response: Listeners::RESPONSE_TIME, interval: Listeners::QUERY_INTERVAL };

impl Node {
    #[inline]
    fn is_guest(&self, mac: Mac) -> bool {
        mac != self.host.mac && mac != self.service_mac && !mac.is_multicast()
    }

    /// Who behind the TAP has `ip`. If we do not know, we ask, for the next packet's sake.
    #[inline]
    pub(super) fn local_owner(&mut self, ip: IpAddr) -> Option<Mac> {
        if self.host_addresses.contains(&ip) {
            return Some(self.host.mac);
        }
        let owner = self.guests.get(ip).map(|guest| guest.mac);
        if owner.is_none() {
            self.search_for_guest(ip);
        }
        owner
    }

    pub(super) fn search_for_guest(&mut self, ip: IpAddr) {
        // Whoever is probing for the address would take our search for a rival's (RFC 5227).
        if self.sought_guests.admit(ip) && self.guests.prober_of(self.now, ip).is_none() {
            self.deliver_own_frame(&self.search_for(ip));
        }
    }

    /// Learns from an outbound frame that its source has `ip`.
    #[inline]
    pub(super) fn note_sender(&mut self, header: ethernet::Header, ip: IpAddr, evidence: Evidence) {
        if self.is_guest(header.source) {
            self.note_guest(header, ip, evidence);
        } else if evidence != Evidence::Traffic && header.source == self.host.mac {
            self.guests.forget(ip);
        }
    }

    fn note_guest(&mut self, header: ethernet::Header, ip: IpAddr, evidence: Evidence) {
        let is_news = !ip.is_unspecified()
            && !ip.is_multicast()
            && !self.host_addresses.contains(&ip)
            && self.guests.learn(self.now, ip, header.source, evidence);
        if is_news && evidence == Evidence::Traffic {
            self.search_for_guest(ip);
        } else if is_news {
            // It may have moved here, or outlived a QP, with peers none the wiser.
            self.begin(Series::Announce, [ip]);
        }
    }

    pub fn expect_guests(&mut self, guests: Vec<(IpAddr, Mac)>) {
        guests.iter().for_each(|&(ip, mac)| self.guests.expect(self.now, ip, mac));
        self.begin(Series::Ask, guests.into_iter().map(|(ip, _)| ip));
    }

    /// Takes note of outbound IGMP or MLD.
    #[cold]
    pub(super) fn snoop(
        &mut self,
        header: ethernet::Header,
        source: IpAddr,
        packet: &[u8],
    ) -> Fate {
        self.note_sender(header, source, Evidence::Traffic);
        for (group, interest) in membership::parse(packet).map_err(|_| DropReason::TxMalformed)? {
            self.note_interest(header.source, group, interest);
        }
        Ok(())
    }

    pub(super) fn note_interest(&mut self, listener: Mac, group: IpAddr, interest: Interest) {
        if !self.is_guest(listener) {
            // The kernel's own list is complete, so this only prompts a look at it.
            self.note_host_groups_changed();
            return;
        }
        match interest {
            Interest::Listening if self.listeners.listen(self.now, group) => {
                self.report(Report::GuestJoined(group))
            }
            Interest::MaybeLeft if self.listeners.doubt(self.now, group) => {
                self.query_listeners(Some(group))
            }
            _ => {}
        }
    }

    /// Asks who listens to one group, or to any.
    pub(super) fn query_listeners(&mut self, group: Option<IpAddr>) {
        if self.link.is_none() {
            return;
        }
        let (ipv4, ipv6) = match group {
            None => (Some(None), Some(None)),
            Some(IpAddr::V4(group)) => (Some(Some(group)), None),
            Some(IpAddr::V6(group)) => (None, Some(Some(group))),
        };
        if let Some(group) = ipv4 {
            let query = |out: &mut _| membership::igmp_query(group, TIMING, out).into();
            self.deliver_own_frame(&self.own_frame(ethernet::IPV4, query));
        }
        if let Some(group) = ipv6 {
            let query =
                |out: &mut _| membership::mld_query(self.service_ip(), group, TIMING, out).into();
            self.deliver_own_frame(&self.own_frame(ethernet::IPV6, query));
        }
    }

    /// The periodic round. A host without guests is spared it, and so is the fabric.
    pub(super) fn check_on_guests(&mut self) {
        if self.host.is_bridged || self.guests.len() + self.listeners.len() > 0 {
            self.query_listeners(None);
        }
        for ip in self.guests.age(self.now).collect::<Vec<_>>() {
            self.deliver_own_frame(&self.search_for(ip));
        }
    }
}
