//! What ipoibd is meant to reach, as its median over that of the mode's baseline in the same run.

use serde::Serialize;

use Bound::{AtLeast, AtMost};

pub const HOST: &[Target] = &[
    Target("redis", AtLeast(0.8)),
    Target("http", AtLeast(0.8)),
    Target("exchange", AtLeast(0.6)),
];

pub const LAB: &[Target] = &[
    Target("redis", AtLeast(1.0)),
    Target("http", AtLeast(1.0)),
    Target("exchange", AtLeast(0.5)),
    Target("exchange-1m", AtLeast(1.5)),
    Target("tcp", AtLeast(1.8)),
    Target("udp", AtLeast(1.0)),
    Target("multicast", AtLeast(1.0)),
    Target("rtt", AtMost(2.0)),
    Target("rtt-loaded", AtMost(2.0)),
    Target("rtt-flooded", AtMost(4.0)),
];

/// A metric, and the bound on its ratio.
pub struct Target(&'static str, Bound);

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
    pub(super) fn judge(
        &self,
        baseline: &str,
        median: impl Fn(&str, &str) -> Option<f64>,
    ) -> Verdict {
        let Self(metric, bound) = *self;
        let name = format!("{metric}: ipoibd / {baseline}");
        let medians = median(metric, "ipoibd").zip(median(metric, baseline));
        let value = medians.map(|(ours, theirs)| ours / theirs);
        let met = value.map(|value| match bound {
            AtLeast(limit) => value >= limit,
            AtMost(limit) => value <= limit,
        });
        Verdict { name, bound, value, met }
    }
}
