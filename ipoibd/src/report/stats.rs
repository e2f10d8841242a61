//! Counters, gauges and latencies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Numbers by name. Names are in `snake_case`, because metrics are named after them.
pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    pub interfaces: Vec<InterfaceStats>,
    pub ports: Vec<PortStats>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InterfaceStats {
    pub name: String,
    /// Such as `rx_packets` and `tx_bytes`. Each is the metric `ipoibd_NAME_total`.
    pub counters: Counts,
    /// Packets dropped, by reason.
    pub drops: Counts,
    /// Such as the sizes of tables. Each is the metric `ipoibd_NAME`.
    pub gauges: Counts,
}

/// One port's dealings with the SA. Every number here only grows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortStats {
    pub device: String,
    pub port: u8,
    /// Such as `requests` and `timeouts`. Each is the metric `ipoibd_sa_NAME_total`.
    pub sa: Counts,
    /// Memberships joined, failed and lost.
    pub joins: Counts,
    /// Path queries, by outcome.
    pub paths: Counts,
    /// The adapter's events, by name.
    pub events: Counts,
    pub sa_latency: Histogram,
}

/// A distribution of times, as Prometheus has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// In rising order.
    pub buckets: Vec<Bucket>,
    pub count: u64,
    pub sum_seconds: f64,
}

/// How many times were at most `le_seconds`, those of lower buckets included.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub le_seconds: f64,
    pub count: u64,
}
