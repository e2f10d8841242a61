//! Text for people: errors, tables, and names made safe for a terminal.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use crate::diagnosis::Diagnosis;

/// Writes to standard output. A closed pipe is an error here, where `print!` would panic.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.to_string().as_bytes())?;
    out.flush()
}

/// Writes a line to standard error. If that is closed, there is nowhere to say so.
pub fn remark(text: impl Display) {
    writeln!(io::stderr(), "{text}").ok();
}

/// Escapes what could forge a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// The value, or a dash.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Prints the error, if there is one. A reader that stops early, as `head` does, is no failure.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(ErrorKind::BrokenPipe) => {
            remark(describe(&error));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Makes an error that prints `summary`, and below it each of `causes`.
pub fn with_causes(summary: impl Display, causes: Vec<String>) -> anyhow::Error {
    const MOST_CAUSES: usize = 50;
    let left_out = causes.len().saturating_sub(MOST_CAUSES);
    let rest = (left_out > 0).then(|| format!("and {left_out} more"));
    let lines: Vec<_> = causes.into_iter().take(MOST_CAUSES).chain(rest).collect();
    let mut lines = lines.into_iter().rev().chain([summary.to_string()]);
    let root = anyhow::Error::msg(lines.next().unwrap_or_default());
    lines.fold(root, anyhow::Error::context)
}

pub fn warn(text: &str) {
    remark(format_args!("warning: {}", printable(text)));
}

/// Lays an error out in lines: what failed, each cause below it, and the cure.
pub fn describe(error: &anyhow::Error) -> String {
    let (causes, cure) = Diagnosis::causes_and_cure(error.as_ref());
    let labels = ["error"].into_iter().chain(std::iter::repeat("cause"));
    let hint = (!cure.is_empty()).then_some((" hint", cure));
    let lines = labels.zip(causes).chain(hint);
    let lines: Vec<_> =
        lines.map(|(label, text)| format!("{label}: {}", printable(&text))).collect();
    lines.join("\n")
}

/// Columns aligned with spaces.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
        Self([header.map(String::from)].into_iter().chain(rows).collect())
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// A longer cell pushes its own row out, and not the whole column.
        const WIDEST: usize = 60;
        let widths: [usize; N] = std::array::from_fn(|column| {
            let widths = self.0.iter().map(|row| row[column].chars().count());
            widths.filter(|&width| width <= WIDEST).max().unwrap_or(0)
        });
        for row in &self.0 {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            writeln!(f, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_s_cure_becomes_the_hint() {
        let error = anyhow::Error::new(fabric::Error::AttachmentsExhausted)
            .context("cannot attach")
            .context("cannot start ib\n0");
        assert_eq!(
            describe(&error),
            "error: cannot start ib\\n0\ncause: cannot attach\n\
             cause: the adapter has no multicast attachments left\n hint: leave some groups"
        );
    }
}
