//! How the demo lays out what it prints.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use crate::output::print;

pub fn heading(text: impl Display) -> io::Result<()> {
    if io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        print(format_args!("\n\x1b[1m{text}\x1b[0m\n"))
    } else {
        print(format_args!("\n{text}\n"))
    }
}

/// Text under a heading.
pub fn lines(text: impl Display) -> io::Result<()> {
    let indent = |line| print(format_args!("{}\n", format!("  {line}").trim_end()));
    text.to_string().lines().try_for_each(indent)
}
