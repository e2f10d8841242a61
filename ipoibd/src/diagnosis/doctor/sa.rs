//! Questions to the SA, each through a join engine of its own.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fabric::{PortInfo, SaChannel};
use mcast_core::{Config, Engine, Output, Query, QueryError, Records};
use rustix::event::{PollFd, PollFlags, Timespec};
use wire::ipoib::{self, Partition};
use wire::sa::McMemberRecord;
use wire::{Guid, PKey};

/// The SA is taken to be down if it has answered nothing for this long.
const SA_TIMEOUT: Duration = Duration::from_secs(4);

/// Asks for broadcast groups, and remembers whether each port's SA answers. Every node of a cluster
/// may be asking at once, so an SA that has been silent is left alone.
#[derive(Default)]
pub struct GroupQueries {
    answers: HashMap<Guid, bool>,
}

pub enum GroupAnswer {
    Found(McMemberRecord),
    Absent,
    /// The SA is there, and does not show the group to this port.
    Withheld,
    Silent,
}

impl GroupQueries {
    pub fn has_answered(&self, port: &PortInfo) -> bool {
        self.answers.get(&port.gid.guid()) == Some(&true)
    }

    pub fn broadcast_group(
        &mut self,
        sa: &mut dyn SaChannel,
        port: &PortInfo,
        pkey: PKey,
    ) -> fabric::Result<GroupAnswer> {
        if self.answers.get(&port.gid.guid()) == Some(&false) {
            return Ok(GroupAnswer::Silent);
        }
        let answer = match ask(sa, port, Query::group(Partition::new(pkey).broadcast()))? {
            Ok(records) => {
                let found = records.first().and_then(|bytes| McMemberRecord::parse(bytes).ok());
                found.map_or(GroupAnswer::Absent, GroupAnswer::Found)
            }
            Err(QueryError::NoAnswer | QueryError::PortDown) => GroupAnswer::Silent,
            Err(_) => GroupAnswer::Withheld,
        };
        self.answers.insert(port.gid.guid(), !matches!(answer, GroupAnswer::Silent));
        Ok(answer)
    }
}

/// The largest IP packet on the link that this broadcast group defines.
pub fn link_mtu(group: &McMemberRecord) -> Option<u32> {
    (group.mtu.value.clamped().bytes()? - ipoib::HEADER_LEN).try_into().ok()
}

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
