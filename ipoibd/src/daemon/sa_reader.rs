//! Lets a task read the SA's records through a port's engine, without holding up the control plane.

use mcast_core::{Query, QueryError, Records};
use tokio::sync::oneshot;
use wire::Guid;

use super::inbox::{Inbox, Input};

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
        let (reply, answer) = oneshot::channel();
        self.inbox.send(Input::Query(self.port, query, reply));
        async { answer.await.unwrap_or(Err(QueryError::PortDown)) }
    }
}
