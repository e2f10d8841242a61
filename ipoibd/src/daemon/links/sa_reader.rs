//! Lets a task read the SA's records through a port's engine, without holding up the control plane.

use mcast_core::{Query, QueryError, Records};
use wire::Guid;

use crate::daemon::inbox::Inbox;

#[derive(Clone)]
pub struct SaReader {
    inbox: Inbox,
    port: Guid,
}

impl SaReader {
    pub fn new(inbox: &Inbox, port: Guid) -> Self {
        Self { inbox: inbox.clone(), port }
    }

    /// Sends the query at once, so that several can be awaited in turn.
    pub fn read(&self, query: Query) -> impl Future<Output = Result<Records, QueryError>> + use<> {
        let port = self.port;
        let asked = self
            .inbox
            .call(move |links, now| Some(links.port_mut(port)?.sa_mut().query(now, query)));
        async {
            asked.await.ok_or(QueryError::PortDown)?.await.unwrap_or(Err(QueryError::PortDown))
        }
    }
}
