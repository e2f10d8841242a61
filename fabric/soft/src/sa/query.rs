//! What every kind of request has.

use wire::Gid;

use crate::switch::Switch;

/// One request's record, the fields of it that count, and the switch port that it came from.
pub(super) struct Query<T> {
    pub record: T,
    pub mask: u64,
    pub requester: usize,
}

impl<T> Query<T> {
    pub fn names(&self, fields: u64) -> bool {
        self.mask & fields == fields
    }
}

pub(super) fn port_with_gid(switch: &Switch, gid: Gid) -> Option<usize> {
    switch.hcas.iter().position(|hca| hca.is_active() && hca.has_gid(gid))
}
