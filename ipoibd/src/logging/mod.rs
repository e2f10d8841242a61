//! The daemon's log: one line for each event, on standard error.
//!
//! Standard error may be a pipe that nobody reads, or a journal that has stalled. So a thread of
//! its own writes the lines, and those for which there is no room are dropped and counted.

mod line;
mod queue;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::fmt::format::Writer;

use crate::output;
use line::Line;
use queue::Queue;

/// How long an exit waits for the last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Queue = Queue::new();

pub fn init(level: Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(|| Log)
        // Reporting a closed standard error on standard error would panic.
        .log_internal_errors(false)
        .event_format(Line::for_stderr())
        .init();
    // The standard hook would wait for a full pipe, and the process would never end.
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let backtrace = std::backtrace::Backtrace::capture();
        let name = thread.name().unwrap_or("unnamed");
        send(format!("thread '{name}' {panic}\n{backtrace}\n").as_bytes());
        flush();
    }));
}

/// Reports how the daemon ended, behind the lines that are still waiting.
pub fn finish(outcome: anyhow::Result<()>) -> ExitCode {
    if let Err(error) = &outcome {
        send((output::describe(error) + "\n").as_bytes());
    }
    flush();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Call this before the process exits.
pub fn flush() {
    QUEUE.await_empty(FLUSH_TIMEOUT);
}

/// Counts the lines that were dropped since the start.
pub fn lost_lines() -> u64 {
    QUEUE.lost()
}

fn send(line: &[u8]) {
    // A thread inherits capabilities, so the log's thread starts with the first line, which the
    // daemon writes after it has dropped them.
    static HAS_THREAD: OnceLock<bool> = OnceLock::new();
    let spawn = || std::thread::Builder::new().name("log".into()).spawn(write_lines).is_ok();
    if *HAS_THREAD.get_or_init(spawn) {
        QUEUE.push(line);
    } else {
        // The daemon is about to fail for the same lack of threads, and must be able to say so.
        io::stderr().write_all(line).ok();
    }
}

fn write_lines() {
    let format = Line::for_stderr();
    let notice = |lost| {
        let text = format!("{lost} log lines were lost, because standard error was not being read");
        let mut line = String::new();
        format.write(&mut Writer::new(&mut line), Level::WARN, &text).ok();
        line
    };
    loop {
        QUEUE.write_next(&mut io::stderr(), notice);
    }
}

/// Takes one whole line in each write.
struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        send(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
