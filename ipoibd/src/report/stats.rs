//! Counters, gauges and latencies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Numbers by name. Names are in `snake_case`, because metrics are named after them.
pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub interfaces: Vec<InterfaceStats>,
    pub ports: Vec<PortStats>,
    pub daemon: DaemonStats,
}

/// What concerns the whole process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DaemonStats {
    /// The start, in seconds since the Unix epoch.
    pub start_time_seconds: f64,
    /// Whether the last reload left any part of the files out of force.
    pub reload_failed: bool,
    /// Lines that were dropped because nobody read standard error.
    pub log_lines_lost: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InterfaceStats {
    pub name: String,
    /// Counters such as `rx_packets` and `tx_bytes`. Each is the metric `ipoibd_NAME_total`.
    pub counters: Counts,
    /// Packets dropped, by reason.
    pub drops: Counts,
    /// Levels such as the sizes of tables. Each is the metric `ipoibd_NAME`.
    pub gauges: Counts,
}

/// One port's state, and its dealings with the SA. Every number but the gauges only grows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortStats {
    pub device: String,
    pub port: u8,
    /// Counters such as `requests` and `timeouts`. Each is the metric `ipoibd_sa_NAME_total`.
    pub sa: Counts,
    /// Memberships joined, failed and lost.
    pub joins: Counts,
    /// Path queries, by outcome.
    pub paths: Counts,
    /// The adapter's events, by name.
    pub events: Counts,
    pub sa_latency: Histogram,
    /// `lid`, `rate_mbps`, `groups`, and `sm_reachable` as 0 or 1.
    pub gauges: Counts,
    /// The adapter's own count of datagrams that found no receive buffer, if it keeps one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_buffer: Option<u64>,
}

/// A distribution of times, as Prometheus has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// The buckets, in rising order.
    pub buckets: Vec<Bucket>,
    pub count: u64,
    pub sum_seconds: f64,
}

/// Counts the samples of at most `le_seconds`, including those of the lower buckets.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub le_seconds: f64,
    pub count: u64,
}
