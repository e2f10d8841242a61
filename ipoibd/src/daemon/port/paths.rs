//! Path queries on behalf of the packet threads.

use std::time::Instant;

use datapath::{Command, PathOutcome};
use mcast_core::{PathError, PathId};
use wire::LinkAddr;
use wire::sa::{McMemberRecord, PathRecord};

use super::state::Port;
use super::tallies::count;
use crate::daemon::ids::InterfaceId;

impl Port {
    /// The path takes its partition and traffic class from the broadcast group (RFC 4391, 9.1.2).
    pub fn resolve_path(
        &mut self,
        now: Instant,
        asker: InterfaceId,
        peer: LinkAddr,
        broadcast: &McMemberRecord,
    ) {
        let _span = self.span.enter();
        let id = self.engine.resolve_path(now, peer.gid, broadcast.pkey.full(), broadcast.tclass);
        self.path_askers.insert(id, (asker, peer));
    }

    /// Who asked, and what to tell its packet thread.
    pub(super) fn finish_path(
        &mut self,
        id: PathId,
        result: Result<PathRecord, PathError>,
    ) -> Option<(InterfaceId, Command)> {
        let (asker, peer) = self.path_askers.remove(&id)?;
        let (name, outcome) = match (result, self.info()) {
            (Ok(path), Some(info)) => {
                ("found", PathOutcome::Found(path.address_vector(info.lmc, info.grh_required)))
            }
            (Err(PathError::NotFound | PathError::Refused(_)), _) => {
                ("refused", PathOutcome::Refused)
            }
            _ => ("unanswered", PathOutcome::Unanswered),
        };
        count(&mut self.tallies.paths, name);
        Some((asker, Command::Path(peer, outcome)))
    }
}
