//! How often each thing has happened on a port. Every name exists from the start, so that an alert
//! on its increase sees the first time.

use std::time::Duration;

use datapath::PathOutcome;
use fabric::{Event, PortInfo, PortName};
use mcast_core::{Engine, GroupState, Latency};

use crate::report::{Bucket, Counts, Histogram, PortStats};

const EVENTS: [&str; 11] = [
    "port_active",
    "port_error",
    "lid_change",
    "gid_change",
    "pkey_change",
    "sm_change",
    "client_reregister",
    "qp_fatal",
    "cq_error",
    "srq_error",
    "device_fatal",
];

pub struct Counters {
    events: Counts,
    joins: Counts,
    paths: Counts,
    pub mad_send_errors: u64,
    pub mad_receive_errors: u64,
}

impl Default for Counters {
    fn default() -> Self {
        let zeros = |names: &[&str]| names.iter().map(|&name| (name.to_owned(), 0)).collect();
        Self {
            events: zeros(&EVENTS),
            joins: zeros(&["joined", "failed", "lost"]),
            paths: zeros(&["found", "refused", "unanswered"]),
            mad_send_errors: 0,
            mad_receive_errors: 0,
        }
    }
}

impl Counters {
    /// Returns the event's name, unless it is only a step in the life of a guest's QP.
    pub fn count_event(&mut self, event: Event) -> Option<&'static str> {
        event_name(event).inspect(|name| count(&mut self.events, name))
    }

    pub fn count_join(&mut self, event: mcast_core::Event) {
        let name = match event {
            mcast_core::Event::Joined(_) => "joined",
            mcast_core::Event::Failed(_) => "failed",
            mcast_core::Event::Lost(_) => "lost",
        };
        count(&mut self.joins, name);
    }

    pub fn count_path(&mut self, outcome: PathOutcome) {
        let name = match outcome {
            PathOutcome::Found(_) => "found",
            PathOutcome::Refused => "refused",
            PathOutcome::Unanswered => "unanswered",
        };
        count(&mut self.paths, name);
    }

    /// These counters with the engine's own, as `stats` gives them.
    pub fn report(
        &self,
        name: &PortName,
        info: Option<&PortInfo>,
        engine: &Engine,
        out_of_buffer: Option<u64>,
    ) -> PortStats {
        let stats = engine.stats();
        let lid = info.map(|info| info.lid).filter(|lid| lid.is_unicast());
        let joined = engine.groups().filter(|group| group.state == GroupState::Joined);
        let bucket =
            |(bound, count): (Duration, u64)| Bucket { le_seconds: bound.as_secs_f64(), count };
        let buckets = Latency::BOUNDS.into_iter().zip(stats.latency.buckets).map(bucket);
        PortStats {
            device: name.device.clone(),
            port: name.port,
            sa: counts([
                ("requests", stats.requests),
                ("join_requests", stats.joins),
                ("leave_requests", stats.leaves),
                ("path_requests", stats.path_queries),
                ("retries", stats.retries),
                ("timeouts", stats.timeouts),
                ("busy_replies", stats.busy),
                ("refusals", stats.refusals),
                ("late_replies", stats.late),
                ("duplicate_replies", stats.duplicate),
                ("foreign_replies", stats.foreign),
                ("malformed_replies", stats.malformed),
                ("audits", stats.audits),
                ("audit_repairs", stats.repairs),
                ("mad_send_errors", self.mad_send_errors),
                ("mad_receive_errors", self.mad_receive_errors),
            ]),
            joins: self.joins.clone(),
            paths: self.paths.clone(),
            events: self.events.clone(),
            sa_latency: Histogram {
                buckets: buckets.collect(),
                count: stats.latency.count,
                sum_seconds: stats.latency.sum.as_secs_f64(),
            },
            gauges: counts([
                ("lid", lid.map_or(0, |lid| lid.0.into())),
                ("rate_mbps", info.map_or(0, |info| info.mbps.into())),
                ("groups", joined.count() as u64),
                ("sm_reachable", (engine.sa_reachable() == Some(true)).into()),
            ]),
            out_of_buffer,
        }
    }
}

fn counts<const N: usize>(named: [(&str, u64); N]) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}

fn count(counts: &mut Counts, name: &str) {
    debug_assert!(counts.contains_key(name), "{name} must exist from the start");
    if let Some(count) = counts.get_mut(name) {
        *count += 1;
    }
}

fn event_name(event: Event) -> Option<&'static str> {
    Some(match event {
        Event::PortActive => "port_active",
        Event::PortError => "port_error",
        Event::LidChange => "lid_change",
        Event::GidChange => "gid_change",
        Event::PKeyChange => "pkey_change",
        Event::SmChange => "sm_change",
        Event::ClientReregister => "client_reregister",
        Event::QpFatal(_) => "qp_fatal",
        Event::CqError(_) => "cq_error",
        Event::SrqError(_) => "srq_error",
        Event::DeviceFatal => "device_fatal",
        Event::LastWqeReached(_) => return None,
    })
}
