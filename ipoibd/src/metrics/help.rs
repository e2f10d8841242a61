//! What each metric means.

/// Each line has a metric's name, a space and its explanation.
const TEXTS: &str = include_str!("help.txt");

/// A metric that has no explanation gets no HELP line, which `promtool` reports in the tests.
pub fn help(metric: &str) -> &'static str {
    let mut texts = TEXTS.lines().filter_map(|line| line.split_once(' '));
    texts.find(|&(name, _)| name == metric).map_or("", |(_, text)| text)
}
