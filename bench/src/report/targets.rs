//! What ipoibd is meant to reach. A ratio is between medians of one run.

use serde::Serialize;

use Bound::{AtLeast, AtMost};
use Quantity::{Links, Metrics, Value};

pub const HOST: &[Target] = &[
    Target(Links("tcp", "ipoibd", "veth-per-packet"), AtLeast(1.3)),
    Target(Links("tcp", "ipoibd", "previous"), AtLeast(1.0)),
    Target(Links("udp", "ipoibd", "previous"), AtLeast(1.3)),
    Target(Links("rtt-loaded", "ipoibd", "previous"), AtMost(0.5)),
    Target(Links("retransmits", "ipoibd", "previous"), AtMost(0.2)),
    Target(Links("idle-cpu", "ipoibd", "previous"), AtMost(1.0)),
    Target(Links("memory", "ipoibd", "previous"), AtMost(1.0)),
    Target(Links("tcp-forwarder", "ipoibd", "bare-loop"), AtLeast(0.7)),
    Target(Links("tcp-8", "ipoibd-2-workers", "ipoibd"), AtLeast(0.85)),
    Target(Value("serial-share", "ipoibd"), AtMost(15.0)),
    Target(Value("serial-share", "ipoibd@4092"), AtMost(15.0)),
    Target(Metrics("ipoibd", "tcp-8", "tcp"), AtLeast(0.9)),
    Target(Metrics("ipoibd", "tcp-ipv6", "tcp"), AtLeast(0.9)),
    Target(Links("udp-64", "ipoibd", "veth-per-packet"), AtLeast(0.6)),
    Target(Links("rtt", "ipoibd", "socat"), AtMost(1.0)),
    Target(Links("tcp", "crowded", "ipoibd"), AtLeast(0.95)),
    Target(Links("tcp-back", "crowded", "ipoibd"), AtLeast(0.95)),
    Target(Value("memory", "crowded"), AtMost(64.0)),
    Target(Value("idle-cpu", "ipoibd"), AtMost(0.5)),
    Target(Value("memory", "ipoibd"), AtMost(32.0)),
    Target(Links("tcp", "veth-guest", "ipoibd"), AtLeast(0.8)),
    Target(Links("tcp-back", "veth-guest", "ipoibd"), AtLeast(0.8)),
    Target(Links("tcp", "macvlan-guest", "ipoibd"), AtLeast(0.8)),
    Target(Links("tcp-back", "macvlan-guest", "ipoibd"), AtLeast(0.8)),
];

pub const LAB: &[Target] = &[
    Target(Links("tcp", "ipoibd", "kernel"), AtLeast(1.5)),
    Target(Links("tcp", "ipoibd-to-kernel", "kernel"), AtLeast(1.2)),
    Target(Links("tcp", "kernel-to-ipoibd", "kernel"), AtLeast(1.0)),
    Target(Links("udp", "ipoibd", "kernel"), AtLeast(1.0)),
    Target(Links("udp-64", "ipoibd", "kernel"), AtLeast(1.0)),
    Target(Links("multicast", "ipoibd", "kernel"), AtLeast(1.0)),
    Target(Links("rtt", "ipoibd", "kernel"), AtMost(2.5)),
    Target(Links("rtt-loaded", "ipoibd", "kernel"), AtMost(2.0)),
];

type Name = &'static str;

pub struct Target(Quantity, Bound);

#[derive(Clone, Copy)]
enum Quantity {
    /// A metric of a link.
    Value(Name, Name),
    /// A metric of one link, over that of another.
    Links(Name, Name, Name),
    /// For a link, one metric over another.
    Metrics(Name, Name, Name),
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// `value` and `met` are absent if the run did not measure what they need.
#[derive(Serialize)]
pub struct Verdict {
    pub name: String,
    #[serde(flatten)]
    pub bound: Bound,
    pub value: Option<f64>,
    pub met: Option<bool>,
}

impl Target {
    pub(super) fn judge(&self, median: impl Fn(&str, &str) -> Option<f64>) -> Verdict {
        let Self(quantity, bound) = *self;
        let ratio = |over: Option<f64>, under: Option<f64>| Some(over? / under?);
        let (name, value) = match quantity {
            Value(metric, link) => (format!("{metric}: {link}"), median(metric, link)),
            Links(metric, over, under) => (
                format!("{metric}: {over} / {under}"),
                ratio(median(metric, over), median(metric, under)),
            ),
            Metrics(link, over, under) => (
                format!("{link}: {over} / {under}"),
                ratio(median(over, link), median(under, link)),
            ),
        };
        let met = value.map(|value| match bound {
            AtLeast(limit) => value >= limit,
            AtMost(limit) => value <= limit,
        });
        Verdict { name, bound, value, met }
    }
}
