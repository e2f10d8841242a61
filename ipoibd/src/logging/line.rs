//! How an event becomes one line of the log.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

use crate::output::printable;

/// A child inherits `JOURNAL_STREAM`, so it counts only if it describes our own standard error.
fn stderr_is_journal() -> bool {
    rustix::fs::fstat(std::io::stderr()).is_ok_and(|stream| {
        std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stream.st_dev, stream.st_ino))
    })
}

#[derive(Clone, Copy)]
pub struct Line {
    /// The journal adds the time, and reads the priority from a prefix.
    journal: bool,
}

impl Line {
    pub fn for_stderr() -> Self {
        Self { journal: stderr_is_journal() }
    }

    pub fn write(self, out: &mut Writer<'_>, level: Level, text: &str) -> fmt::Result {
        if self.journal {
            write!(out, "<{}>", syslog_priority(level))?;
        } else {
            SystemTime.format_time(out)?;
            write!(out, " {level:>5} ")?;
        }
        writeln!(out, "{}", printable(text))
    }
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(fields) = span.extensions().get::<FormattedFields<N>>() {
                text += &format!("{fields}: ");
            }
        }
        context.format_fields(Writer::new(&mut text), event)?;
        self.write(&mut out, *event.metadata().level(), &text)
    }
}

fn syslog_priority(level: Level) -> u8 {
    match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    }
}
