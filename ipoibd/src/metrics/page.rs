//! The `status` and `stats` snapshots as Prometheus's metrics.

use std::collections::BTreeMap;
use std::fmt::Display;

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::help::help;
use crate::report::{
    DaemonStats, Histogram, InterfaceStats, InterfaceStatus, LinkState, PortStats, Stats, Status,
};

const BYTES_IN_A_MEGABIT: u64 = 125_000;

type Labels<'a> = [(&'a str, &'a str)];

pub fn render(status: &Status, stats: &Stats) -> prometheus::Result<String> {
    let mut page = Page::default();
    page.daemon(&stats.daemon);
    status.interfaces.iter().for_each(|interface| page.status(interface));
    stats.interfaces.iter().for_each(|interface| page.interface(interface));
    stats.ports.iter().for_each(|port| page.port(port));
    TextEncoder::new().encode_to_string(&page.0.into_values().collect::<Vec<_>>())
}

/// Metrics by name, because the format wants all samples of one together.
#[derive(Default)]
struct Page(BTreeMap<String, MetricFamily>);

impl Page {
    fn daemon(&mut self, stats: &DaemonStats) {
        self.gauge("build_info", &[("version", env!("CARGO_PKG_VERSION"))], 1_u8);
        self.gauge("config_reload_success", &[], !stats.reload_failed);
        self.counter("log_lines_lost", &[], stats.log_lines_lost);
        let start = gauge(stats.start_time_seconds);
        self.add("process_start_time_seconds".into(), MetricType::GAUGE, &[], start);
    }

    fn status(&mut self, status: &InterfaceStatus) {
        fn known(value: Option<impl Display>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let interface = ("interface", status.name.as_str());
        self.gauge("interface_up", &[interface], status.state == LinkState::Up);
        self.gauge("interface_optional", &[interface], status.optional);
        self.gauge("interface_problems", &[interface], status.problems.len() as u64);
        self.gauge("interface_mtu_bytes", &[interface], status.mtu.unwrap_or(0));
        let labels = [
            interface,
            ("device", &known(status.device.as_ref())),
            ("port", &known(status.port)),
            ("guid", &known(status.guid)),
            ("pkey", &known(status.pkey)),
        ];
        self.gauge("interface_info", &labels, 1_u8);
    }

    fn interface(&mut self, stats: &InterfaceStats) {
        let interface = ("interface", stats.name.as_str());
        for (name, &count) in &stats.counters {
            self.counter(name, &[interface], count);
        }
        for (reason, &count) in &stats.drops {
            self.counter("drops", &[interface, ("reason", reason)], count);
        }
        for (name, &level) in &stats.gauges {
            self.gauge(name, &[interface], level);
        }
    }

    fn port(&mut self, stats: &PortStats) {
        let number = stats.port.to_string();
        let device = ("device", stats.device.as_str());
        let port = ("port", number.as_str());
        for (name, &level) in &stats.gauges {
            let (name, level) = match name.as_str() {
                "sm_reachable" => (name.clone(), level),
                "rate_mbps" => {
                    ("port_rate_bytes_per_second".into(), level.saturating_mul(BYTES_IN_A_MEGABIT))
                }
                _ => (format!("port_{name}"), level),
            };
            self.gauge(&name, &[device, port], level);
        }
        if let Some(count) = stats.out_of_buffer {
            self.counter("port_out_of_buffer", &[device, port], count);
        }
        for (name, &count) in &stats.sa {
            self.counter(&format!("sa_{name}"), &[device, port], count);
        }
        for (name, label, counts) in [
            ("joins", "outcome", &stats.joins),
            ("paths", "outcome", &stats.paths),
            ("port_events", "event", &stats.events),
        ] {
            for (value, &count) in counts {
                self.counter(name, &[device, port, (label, value)], count);
            }
        }
        let latency = histogram(&stats.sa_latency);
        self.add(
            "ipoibd_sa_latency_seconds".into(),
            MetricType::HISTOGRAM,
            &[device, port],
            latency,
        );
    }

    fn gauge(&mut self, name: &str, labels: &Labels, level: impl Into<u64>) {
        self.add(format!("ipoibd_{name}"), MetricType::GAUGE, labels, gauge(level.into() as f64));
    }

    fn counter(&mut self, name: &str, labels: &Labels, count: u64) {
        let mut counter = proto::Counter::default();
        counter.set_value(count as f64);
        let mut metric = Metric::default();
        metric.set_counter(counter);
        self.add(format!("ipoibd_{name}_total"), MetricType::COUNTER, labels, metric);
    }

    fn add(&mut self, name: String, kind: MetricType, labels: &Labels, mut metric: Metric) {
        let family = self.0.entry(name).or_insert_with_key(|name| {
            let mut family = MetricFamily::default();
            family.set_name(name.clone());
            family.set_help(help(name).into());
            family.set_field_type(kind);
            family
        });
        metric.set_label(labels.iter().map(|&(name, value)| label(name, value)).collect());
        family.mut_metric().push(metric);
    }
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.into());
    label
}

fn gauge(level: f64) -> Metric {
    let mut gauge = proto::Gauge::default();
    gauge.set_value(level);
    Metric::from_gauge(gauge)
}

fn histogram(times: &Histogram) -> Metric {
    let buckets = times.buckets.iter().map(|own| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(own.le_seconds);
        bucket.set_cumulative_count(own.count);
        bucket
    });
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(times.count);
    histogram.set_sample_sum(times.sum_seconds);
    let mut metric = Metric::default();
    metric.set_histogram(histogram);
    metric
}
