//! One-shot queries, which share the scheduler with joins and paths.

use std::time::{Duration, Instant};

use wire::sa::Method;

use super::state::Engine;
use crate::scheduler::Job;
use crate::transaction::SaReply;
use crate::{Query, QueryError, QueryId, Records};

/// This is long enough to tell an SA that ignores a table from one that is silent.
const TIME_LIMIT: Duration = Duration::from_secs(8);

impl Engine {
    /// The most queries that may be pending.
    pub const MAX_QUERIES: usize = 64;

    /// Reads records of the SA. [`Engine::poll_query`] gives one result within eight seconds.
    pub fn query(&mut self, now: Instant, query: Query) -> QueryId {
        self.advance(now);
        let id = QueryId(self.next_id());
        if self.port.is_none() {
            self.finish_query(id, Err(QueryError::PortDown));
        } else if self.queries.pending.len() >= Self::MAX_QUERIES {
            self.finish_query(id, Err(QueryError::TooMany));
        } else {
            self.queries.pending.insert(id, (query, self.now + TIME_LIMIT));
            self.scheduler.enqueue(Job::Query(id));
        }
        id
    }

    /// The next result of a query that has not been cancelled. Call it after each input or command.
    pub fn poll_query(&mut self) -> Option<(QueryId, Result<Records, QueryError>)> {
        self.queries.results.pop_front()
    }

    /// Gives up a query. No result follows.
    pub fn cancel_query(&mut self, id: QueryId) {
        self.queries.results.retain(|(of, _)| *of != id);
        self.forget_query(id);
    }

    pub(super) fn query_answered(&mut self, id: QueryId, reply: SaReply) {
        let result = match reply {
            SaReply::Records(records) => Ok(records),
            SaReply::Refused(status) => Err(QueryError::Refused(status)),
            _ => return,
        };
        if self.queries.pending.contains_key(&id) {
            self.finish_query(id, result);
        }
    }

    pub(super) fn query_ignored(&mut self, id: QueryId) {
        match self.queries.pending.get_mut(&id) {
            Some((query, _)) if query.or_table => {
                query.method = Method::GET_TABLE;
                query.or_table = false;
                self.scheduler.enqueue(Job::Query(id));
            }
            Some(_) => self.finish_query(id, Err(QueryError::Ignored)),
            None => {}
        }
    }

    pub(super) fn expire_queries(&mut self) {
        while let Some((&id, &(_, deadline))) = self.queries.pending.first_key_value()
            && deadline <= self.now
        {
            self.finish_query(id, Err(QueryError::NoAnswer));
        }
    }

    /// Asks again, since an answer from before the port's change may be wrong.
    pub(super) fn restart_queries(&mut self) {
        for id in self.queries.pending.keys().copied().collect::<Vec<_>>() {
            match self.port {
                Some(_) => self.scheduler.enqueue(Job::Query(id)),
                None => self.finish_query(id, Err(QueryError::PortDown)),
            }
        }
    }

    fn finish_query(&mut self, id: QueryId, result: Result<Records, QueryError>) {
        self.forget_query(id);
        self.queries.results.push_back((id, result));
    }

    fn forget_query(&mut self, id: QueryId) {
        self.queries.pending.remove(&id);
        self.scheduler.withdraw(Job::Query(id));
    }
}
