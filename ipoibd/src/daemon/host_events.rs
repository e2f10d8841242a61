//! Carries what the kernel says of links, addresses and groups to the interfaces that it concerns.

use std::collections::BTreeSet;
use std::time::Instant;

use netlink::News;
use tracing::warn;

use super::host_watch::Reading;
use super::inbox::Input;
use super::state::Daemon;
use crate::diagnosis::Diagnosis;

impl Daemon {
    pub(super) fn read_host_events(&mut self, now: Instant) {
        let news = self.environment.observer.read(&self.environment.netlink);
        // A failed read is made good at the next tick.
        self.host_events_failed = news.is_err();
        let news =
            news.inspect_err(|error| warn!("{}", Diagnosis::of_error(error))).unwrap_or_default();
        let reading = self.spread_host_news(now, &news);
        self.host_watch.record_reading(now, reading, &self.environment);
    }

    fn spread_host_news(&mut self, now: Instant, news: &News) -> Reading {
        if news.is_partial {
            self.environment.inbox.send(Input::HostChanged);
        }
        let mut reading = if *news == News::default() { Reading::Empty } else { Reading::Foreign };
        if news.kernel_ipoib {
            for port in self.ports.values_mut() {
                port.look_for_kernel(now, Some(&news.went_down), &self.environment);
            }
        }
        if self.rails.is_touched_by(news) {
            self.rails.read(&self.environment);
            self.rails.tell(now, &mut self.interfaces);
            reading = Reading::Ours;
        }
        for interface in self.interfaces.values_mut() {
            if interface.handle_host_news(now, news, &self.environment) {
                self.group_poll.handle_device_change();
            }
            if interface.deadline().is_some_and(|deadline| deadline <= now) {
                reading = Reading::Ours;
            }
        }
        reading
    }

    /// Reads the next batch of events, if that is due.
    pub(super) fn poll_host_events(&mut self, now: Instant) {
        if self.host_watch.deadline().is_some_and(|deadline| deadline <= now) {
            self.read_host_events(now);
        }
    }

    /// Lists the groups of every interface at once, if that is due.
    pub(super) fn poll_host_groups(&mut self, now: Instant) {
        if self.group_poll.deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        let devices: BTreeSet<_> =
            self.interfaces.values().flat_map(|interface| interface.devices()).collect();
        match self.environment.netlink.memberships(&devices) {
            Ok(found) => {
                // The pause starts when the listing ends, however long that took.
                self.group_poll.record_listing(Instant::now(), self.interfaces.len(), found.listed);
                for interface in self.interfaces.values_mut() {
                    interface.set_host_groups(now, &found.groups);
                }
            }
            Err(error) => {
                self.group_poll.record_listing(now, 0, 0);
                self.host_events_failed = true;
                if self.log_limit.admits(now, "netlink") {
                    warn!("{}", Diagnosis::from(error));
                }
            }
        }
    }

    /// Asks the kernel again for whatever it failed to give.
    pub(super) fn retry_host_reads(&mut self, now: Instant) {
        if self.host_events_failed {
            self.group_poll.handle_device_change();
            self.read_host_events(now);
        }
    }
}
