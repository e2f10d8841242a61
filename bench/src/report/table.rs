//! The report as text.

use std::fmt::{Error, Write};

use super::change::Change;
use super::figures::{Report, Series, figure};
use super::targets::{Bound, Verdict};

pub fn render(report: &Report) -> Result<String, Error> {
    let mut text = format!("\n{}\n{}\n\n", report.heading().join("\n"), report.command);
    let has_ratios = report.series.iter().any(|series| series.ratio.is_some());
    let ratio = if has_ratios { format!("/ {}", report.setting.baseline) } else { String::new() };
    row(&mut text, "", ["median", "min", "max", "spread"], &ratio)?;
    for group in report.by_metric() {
        writeln!(text, "{} ({})", group[0].metric, group[0].unit)?;
        for Series { link, median, min, max, ratio, .. } in group {
            let spread = Some((max - min) / median * 100.0).filter(|spread| spread.is_finite());
            let spread = spread.map(|spread| format!("{spread:.0}%")).unwrap_or_default();
            let cells = [figure(*median), figure(*min), figure(*max), spread];
            let ratio = ratio.map(figure).unwrap_or_default();
            row(&mut text, &format!("  {link}"), cells.each_ref().map(String::as_str), &ratio)?;
        }
    }
    changes(&mut text, &report.series)?;
    targets(&mut text, &report.targets)?;
    for failure in &report.failures {
        writeln!(text, "\nFAILED {failure}")?;
    }
    Ok(text)
}

fn changes(text: &mut String, series: &[Series]) -> Result<(), Error> {
    let changes = series.iter().filter_map(|series| Some((&series.metric, series.change?)));
    for (index, (metric, change @ Change { ratio, low, high })) in changes.enumerate() {
        if index == 0 {
            row(text, "", [""; 4], "")?;
            row(text, "ipoibd / previous, round by round", ["ratio", "95% from", "to", ""], "")?;
        }
        let [ratio, low, high] = [ratio, low, high].map(figure);
        row(text, &format!("  {metric}"), [&ratio, &low, &high, ""], change.verdict())?;
    }
    Ok(())
}

fn targets(text: &mut String, verdicts: &[Verdict]) -> Result<(), Error> {
    if !verdicts.is_empty() {
        row(text, "", [""; 4], "")?;
        row(text, "targets", ["reached", "target", "", ""], "")?;
    }
    let mut unmeasured = 0;
    for Verdict { name, bound, value, met } in verdicts {
        let (Some(value), Some(met)) = (value, met) else {
            unmeasured += 1;
            continue;
        };
        let bound = match bound {
            Bound::AtLeast(limit) => format!(">= {limit}"),
            Bound::AtMost(limit) => format!("<= {limit}"),
        };
        let verdict = if *met { "met" } else { "MISSED" };
        row(text, &format!("  {name}"), [&figure(*value), &bound, verdict, ""], "")?;
    }
    if unmeasured > 0 {
        writeln!(text, "  {unmeasured} of {} not measured", verdicts.len())?;
    }
    Ok(())
}

fn row(text: &mut String, name: &str, [a, b, c, d]: [&str; 4], note: &str) -> Result<(), Error> {
    writeln!(text, "{}", format!("{name:38}{a:>9}{b:>9}{c:>9}{d:>8}  {note}").trim_end())
}
