//! What a run has measured.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use serde::Serialize;

use super::change::Change;
use super::targets::{Target, Verdict};
use crate::system::Machine;

/// What a mode says about its figures.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Setting {
    pub mode: &'static str,
    pub fabric: &'static str,
    /// The link that the others are divided by. A link named `NAME@MTU` is divided by its `@MTU`.
    pub baseline: &'static str,
    #[serde(skip)]
    pub targets: &'static [Target],
}

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub(super) setting: Setting,
    pub(super) version: &'static str,
    pub(super) command: String,
    pub machine: Machine,
    pub(super) series: Vec<Series>,
    pub(super) targets: Vec<Verdict>,
    pub(super) failures: Vec<String>,
    #[serde(skip)]
    pub(super) directory: PathBuf,
}

/// One metric of one link, with a sample for each round.
#[derive(Default, Serialize)]
pub struct Series {
    pub(super) metric: String,
    pub(super) link: String,
    pub(super) unit: &'static str,
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    /// The median, over that of the baseline.
    pub(super) ratio: Option<f64>,
    pub(super) samples: Vec<f64>,
    /// For the link `ipoibd`, how it compares with the link `previous`.
    pub(super) change: Option<Change>,
}

impl Report {
    pub fn new(setting: &Setting, directory: &Path) -> Result<Self> {
        let directory = directory.to_owned();
        fs::create_dir_all(&directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        let words: Vec<_> =
            ["bench/scripts/run".into()].into_iter().chain(std::env::args().skip(1)).collect();
        Ok(Self {
            setting: *setting,
            version: env!("CARGO_PKG_VERSION"),
            command: words.join(" "),
            machine: Machine::describe()?,
            directory,
            ..Self::default()
        })
    }

    pub fn add(&mut self, metric: &str, unit: &'static str, link: &str, sample: f64) {
        let index = self.position(metric, link).unwrap_or_else(|| {
            // The series of a metric stay together.
            let last = self.series.iter().rposition(|series| series.metric == metric);
            let index = last.map_or(self.series.len(), |last| last + 1);
            let metric = metric.into();
            let link = link.into();
            self.series.insert(index, Series { metric, link, unit, ..Series::default() });
            index
        });
        let series = &mut self.series[index];
        series.samples.push(sample);
        [series.min, series.median, series.max] =
            [0.0, 0.5, 1.0].map(|q| quantile(&series.samples, q));
    }

    pub fn fail(&mut self, what: &str, error: &Error) {
        let failure = format!("{what}: {error:#}");
        eprintln!("failed: {failure}");
        self.failures.push(failure);
    }

    pub(super) fn compare(&mut self) {
        for index in 0..self.series.len() {
            let Series { metric, link, median, .. } = &self.series[index];
            let mtu = link.find('@').map_or("", |at| &link[at..]);
            let baseline = self.median(metric, &format!("{}{mtu}", self.setting.baseline));
            let ratio = baseline.map(|baseline| median / baseline);
            let previous = self.position(metric, "previous").filter(|_| link == "ipoibd");
            let change = previous.and_then(|previous| {
                Change::between(&self.series[previous].samples, &self.series[index].samples)
            });
            let series = &mut self.series[index];
            series.ratio = ratio.filter(|ratio| ratio.is_finite());
            series.change = change;
        }
        let median = |metric: &str, link: &str| self.median(metric, link);
        let Setting { targets, baseline, .. } = self.setting;
        self.targets = targets.iter().map(|target| target.judge(baseline, median)).collect();
    }

    fn position(&self, metric: &str, link: &str) -> Option<usize> {
        self.series.iter().position(|series| series.metric == metric && series.link == link)
    }

    fn median(&self, metric: &str, link: &str) -> Option<f64> {
        self.position(metric, link).map(|index| self.series[index].median)
    }

    pub(super) fn by_metric(&self) -> impl Iterator<Item = &[Series]> {
        self.series.chunk_by(|left, right| left.metric == right.metric)
    }

    /// Where the figures come from, in two lines.
    pub(super) fn heading(&self) -> [String; 2] {
        let Machine { cpu, cores, kernel, congestion_control, .. } = &self.machine;
        let rounds = self.series.iter().map(|series| series.samples.len()).max().unwrap_or(0);
        [
            format!("ipoibd {} on {}", self.version, self.setting.fabric),
            format!(
                "{cpu}, {cores} cores, Linux {kernel}, TCP {congestion_control}; rounds: {rounds}"
            ),
        ]
    }
}

/// The value below which `share` of the samples lie, interpolated. There must be a sample.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a rank is an index")]
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = share * (sorted.len() - 1) as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    below + (above - below) * rank.fract()
}

/// A value to three significant digits, or all those before the point.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}
