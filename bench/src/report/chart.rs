//! The main figures as an SVG bar chart: bars are medians, and lines run from least to most.

use std::fmt::{Error, Write};

use super::figures::{Report, Series, figure};

const PANELS: [(&str, &str); 7] = [
    ("tcp", "One TCP stream"),
    ("tcp-cpu", "CPU time for that stream, less is better"),
    ("redis", "Redis GETs on 50 connections"),
    ("http", "HTTP requests, each on a new connection"),
    ("udp-64", "64-byte UDP received"),
    ("rtt", "Idle round trip, less is better"),
    ("rtt-loaded", "Round trip beside a TCP stream, less is better"),
];
const WIDTH: u32 = 760;
const ROW: u32 = 20;
const BARS_START: f64 = 220.0;
const BARS_WIDTH: f64 = 470.0;
const STYLE: &str = "text{font:13px sans-serif;fill:#222}.title{font-weight:bold}\
    .ours{fill:#2a6fb0}.baseline{fill:#b4b8bd}line{stroke:#222}";

pub fn render(report: &Report) -> Result<String, Error> {
    let mut chart = Chart { body: String::new(), y: 4 };
    let [title, machine] = report.heading();
    chart.caption(&title, "title")?;
    chart.caption(&machine, "")?;
    let title_of = |group: &[Series]| PANELS.iter().find(|(metric, _)| *metric == group[0].metric);
    let has_main_figures = report.by_metric().any(|group| title_of(group).is_some());
    for group in report.by_metric() {
        match title_of(group) {
            Some((_, title)) => chart.panel(title, group)?,
            None if !has_main_figures => chart.panel(&group[0].metric, group)?,
            None => {}
        }
    }
    let body = chart.body;
    let height = chart.y + ROW;
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">
<style>{STYLE}</style>
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#
    ))
}

struct Chart {
    body: String,
    /// The baseline of the last row's text.
    y: u32,
}

impl Chart {
    fn caption(&mut self, text: &str, class: &str) -> Result<(), Error> {
        self.y += ROW;
        self.text(12.0, &format!(r#"class="{class}""#), text)
    }

    fn panel(&mut self, title: &str, group: &[Series]) -> Result<(), Error> {
        self.y += ROW / 2;
        self.caption(&format!("{title} ({})", group[0].unit), "title")?;
        let largest = group.iter().map(|series| series.max).fold(f64::MIN_POSITIVE, f64::max);
        group.iter().try_for_each(|series| self.bar(series, largest))
    }

    fn bar(&mut self, series: &Series, largest: f64) -> Result<(), Error> {
        self.y += ROW;
        let top = self.y - 12;
        let middle = self.y - 4;
        let length = |value: f64| (value / largest * BARS_WIDTH).round();
        let width = length(series.median);
        let least = BARS_START + length(series.min);
        let most = BARS_START + length(series.max);
        let is_ours = ["ipoibd", "guest", "crowded"].iter().any(|word| series.link.contains(word));
        let class = if is_ours { "ours" } else { "baseline" };
        self.text(BARS_START - 8.0, r#"text-anchor="end""#, &series.link)?;
        writeln!(
            self.body,
            r#"<rect class="{class}" x="{BARS_START}" y="{top}" width="{width}" height="16"/>
<line x1="{least}" x2="{most}" y1="{middle}" y2="{middle}"/>"#
        )?;
        self.text(most + 6.0, "", &figure(series.median))
    }

    fn text(&mut self, x: f64, attributes: &str, text: &str) -> Result<(), Error> {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        writeln!(self.body, r#"<text x="{x}" y="{}" {attributes}>{text}</text>"#, self.y)
    }
}
