//! The snapshots in Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::report::{Histogram, InterfaceStats, InterfaceStatus, LinkState, PortStats};
use crate::report::{Stats, Status};

type Labels<'a> = [(&'a str, &'a str)];

pub fn render(status: &Status, stats: &Stats) -> String {
    let mut page = Page::default();
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    page.gauge("build_info", "The daemon's version.").add("", &version, 1);
    status.interfaces.iter().for_each(|interface| page.status(interface));
    stats.interfaces.iter().for_each(|interface| page.interface(interface));
    stats.ports.iter().for_each(|port| page.port(port));
    page.0.into_values().map(|family| family.text).collect()
}

/// Metrics by name, because the format wants all samples of one together.
#[derive(Default)]
struct Page(BTreeMap<String, Family>);

struct Family {
    name: String,
    text: String,
}

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) -> &mut Family {
        let name = format!("ipoibd_{}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        self.0.entry(name.clone()).or_insert_with(|| Family {
            text: format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"),
            name,
        })
    }

    fn gauge(&mut self, name: &str, help: &str) -> &mut Family {
        self.family(name, "gauge", help)
    }

    fn counter(&mut self, name: &str, help: &str) -> &mut Family {
        self.family(&format!("{name}_total"), "counter", help)
    }

    fn status(&mut self, status: &InterfaceStatus) {
        fn known(value: Option<impl Display>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let interface = ("interface", status.name.as_str());
        let up = u8::from(status.state == LinkState::Up);
        self.gauge("interface_up", "Whether the interface carries traffic.").add(
            "",
            &[interface],
            up,
        );
        if let Some(mtu) = status.mtu {
            self.gauge("interface_mtu_bytes", "The interface's MTU.").add("", &[interface], mtu);
        }
        let labels = [
            interface,
            ("device", &known(status.device.as_ref())),
            ("port", &known(status.port)),
            ("guid", &known(status.guid)),
            ("pkey", &known(status.pkey)),
        ];
        self.gauge("interface_info", "The interface's port and partition.").add("", &labels, 1);
    }

    fn interface(&mut self, stats: &InterfaceStats) {
        let interface = ("interface", stats.name.as_str());
        for (name, count) in &stats.counters {
            let help = format!("The interface's count of {}.", words(name));
            self.counter(name, &help).add("", &[interface], count);
        }
        for (reason, count) in &stats.drops {
            let labels = [interface, ("reason", reason)];
            self.counter("drops", "Packets dropped, by reason.").add("", &labels, count);
        }
        for (name, level) in &stats.gauges {
            let help = format!("The interface's present number of {}.", words(name));
            self.gauge(name, &help).add("", &[interface], level);
        }
    }

    fn port(&mut self, stats: &PortStats) {
        let number = stats.port.to_string();
        let (device, port) = (("device", stats.device.as_str()), ("port", number.as_str()));
        for (name, count) in &stats.sa {
            let help = format!("The port's count of subnet administration {}.", words(name));
            self.counter(&format!("sa_{name}"), &help).add("", &[device, port], count);
        }
        for (name, help, label, counts) in [
            ("joins", "Memberships joined, failed and lost.", "outcome", &stats.joins),
            ("paths", "Path queries, by outcome.", "outcome", &stats.paths),
            ("port_events", "Events from the adapter.", "event", &stats.events),
        ] {
            for (value, count) in counts {
                self.counter(name, help).add("", &[device, port, (label, value)], count);
            }
        }
        self.family("sa_latency_seconds", "histogram", "Time to the subnet administrator's reply.")
            .add_histogram(&[device, port], &stats.sa_latency);
    }
}

impl Family {
    fn add(&mut self, suffix: &str, labels: &Labels, value: impl Display) {
        let labels: Vec<_> =
            labels.iter().map(|(label, value)| format!("{label}=\"{}\"", escape(value))).collect();
        self.text += &format!("{}{suffix}{{{}}} {value}\n", self.name, labels.join(","));
    }

    fn add_histogram(&mut self, labels: &Labels, histogram: &Histogram) {
        let buckets = histogram.buckets.iter().map(|own| (own.le_seconds.to_string(), own.count));
        for (bound, count) in buckets.chain([("+Inf".into(), histogram.count)]) {
            self.add("_bucket", &[labels, &[("le", &bound)]].concat(), count);
        }
        self.add("_sum", labels, histogram.sum_seconds);
        self.add("_count", labels, histogram.count);
    }
}

fn words(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), " ")
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
