//! Reading the SA's records on behalf of tasks.

use std::time::Instant;

use mcast_core::Query;

use super::descriptions::NodeDescriptions;
use super::state::Port;
use crate::daemon::inbox::QueryReply;

impl Port {
    pub fn query(&mut self, now: Instant, query: Query, reply: QueryReply) {
        let id = self.span.in_scope(|| self.engine.query(now, query));
        self.query_replies.insert(id, reply);
    }

    pub fn node_descriptions(&self) -> NodeDescriptions {
        self.descriptions.clone()
    }
}
