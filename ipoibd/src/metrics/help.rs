//! What each metric means.

/// Each line has a metric's name, a space and its explanation. The packet path's counters
/// have theirs in their own table.
const TEXTS: &str = include_str!("help.txt");

/// A metric that has no explanation gets no HELP line, which `promtool` reports in the tests.
pub fn help(metric: &str) -> &'static str {
    let mut texts = TEXTS.lines().filter_map(|line| line.split_once(' '));
    let listed = texts.find(|&(name, _)| name == metric).map(|(_, text)| text);
    let of_packet_path =
        || datapath::Counter::help(metric.strip_prefix("ipoibd_")?.strip_suffix("_total")?);
    listed.or_else(of_packet_path).unwrap_or_default()
}
