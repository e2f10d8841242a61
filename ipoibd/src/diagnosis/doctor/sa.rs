//! Runs one query through a join engine of its own, and waits for the result.

use std::time::{Duration, Instant};

use fabric::{PortInfo, SaChannel};
use mcast_core::{Config, Engine, Output, Query, QueryError, Records};
use rustix::event::{PollFd, PollFlags, Timespec};

/// The SA is taken to be down if it has answered nothing for this long.
const SA_TIMEOUT: Duration = Duration::from_secs(4);

pub fn ask(
    sa: &mut dyn SaChannel,
    port: &PortInfo,
    query: Query,
) -> fabric::Result<Result<Records, QueryError>> {
    let Some(address) = port.sa_address() else { return Ok(Err(QueryError::PortDown)) };
    let start = Instant::now();
    let mut engine = Engine::new(start, fastrand::u64(..), Config::default());
    let PortInfo { gid, sm_lid, active_mtu, pkeys, .. } = port.clone();
    engine.set_port(start, Some(mcast_core::Port { gid, sm_lid, active_mtu, pkeys }));
    engine.query(start, query);
    loop {
        while let Some(output) = engine.poll_output() {
            if let Output::SendMad { mad, timeout } = output {
                sa.send(&address, &mad, timeout)?;
            }
        }
        let deadline = (engine.sa_reachable() != Some(true)).then_some(start + SA_TIMEOUT);
        if let Some((_, result)) = engine.poll_query() {
            // A query can run out of time while the SA answers the engine's probes.
            let is_ignored = result == Err(QueryError::NoAnswer) && deadline.is_none();
            return Ok(if is_ignored { Err(QueryError::Ignored) } else { result });
        } else if deadline.is_some_and(|at| at <= Instant::now()) {
            return Ok(Err(QueryError::NoAnswer));
        }
        wait(sa, engine.poll_timeout().into_iter().chain(deadline).min().unwrap_or(start));
        while let Some(receipt) = sa.receive()? {
            engine.handle_mad(Instant::now(), receipt.from, &receipt.message);
        }
        engine.handle_timeout(Instant::now());
    }
}

fn wait(sa: &dyn SaChannel, until: Instant) {
    let left = until.saturating_duration_since(Instant::now());
    let left = Timespec::try_from(left).unwrap_or_default();
    // If a signal cuts the wait short, the caller's loop waits again.
    rustix::event::poll(&mut [PollFd::new(&sa.fd(), PollFlags::IN)], Some(&left)).ok();
}
