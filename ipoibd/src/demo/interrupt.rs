//! Signals become errors at the places where the demo waits, so that it unwinds and cleans up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const SIGNALS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];
const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let caught = Arc::default();
        for signal in SIGNALS {
            signal_hook::flag::register(signal, Arc::clone(&caught))?;
        }
        Ok(Self(caught))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.0.load(Ordering::SeqCst),
            "interrupted, and all that the demo made is removed"
        );
        Ok(())
    }

    /// Sleeps until a signal has come.
    pub fn wait(&self) -> Result<()> {
        let mut signals = Signals::new(SIGNALS)?;
        self.check()?;
        signals.forever().next();
        Ok(())
    }

    pub fn wait_for(&self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !holds()? {
            self.check()?;
            ensure!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
            std::thread::sleep(POLL);
        }
        self.check()
    }
}
