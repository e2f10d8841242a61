//! What a port says of itself in `status` and `stats`.

use std::time::Duration;

use mcast_core::{AuditMethod, GroupState, Latency};

use super::state::Port;
use crate::report::{Bucket, Counts, Histogram, PortStats};

impl Port {
    /// `None` while the port is down, and until the SA has been asked.
    pub fn sm_reachable(&self) -> Option<bool> {
        self.engine.sa_reachable()
    }

    pub fn audit_method(&self) -> AuditMethod {
        self.engine.audit_method()
    }

    pub fn stats(&self) -> PortStats {
        let stats = self.engine.stats();
        let bucket =
            |(bound, count): (Duration, u64)| Bucket { le_seconds: bound.as_secs_f64(), count };
        let buckets = Latency::BOUNDS.into_iter().zip(stats.latency.buckets).map(bucket);
        PortStats {
            device: self.name.device.clone(),
            port: self.name.port,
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
                ("mad_send_errors", self.tallies.mad_send_errors),
                ("mad_receive_errors", self.tallies.mad_receive_errors),
            ]),
            joins: self.tallies.joins.clone(),
            paths: self.tallies.paths.clone(),
            events: self.tallies.events.clone(),
            sa_latency: Histogram {
                buckets: buckets.collect(),
                count: stats.latency.count,
                sum_seconds: stats.latency.sum.as_secs_f64(),
            },
            gauges: self.gauges(),
            out_of_buffer: self.adapter.as_ref().and_then(|adapter| adapter.handle.out_of_buffer()),
        }
    }

    fn gauges(&self) -> Counts {
        let lid = self.info().map(|info| info.lid).filter(|lid| lid.is_unicast());
        let joined = self.engine.groups().filter(|group| group.state == GroupState::Joined);
        counts([
            ("lid", lid.map_or(0, |lid| lid.0.into())),
            ("rate_mbps", self.info().map_or(0, |info| info.mbps.into())),
            ("groups", joined.count() as u64),
            ("sm_reachable", (self.sm_reachable() == Some(true)).into()),
        ])
    }
}

fn counts<const N: usize>(named: [(&str, u64); N]) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}
