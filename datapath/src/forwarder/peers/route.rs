//! The route to one peer or group: the SA's address vector, and the address handle made from it.

use std::time::{Duration, Instant};

use fabric::Address;
use wire::AddressVector;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
enum Handle {
    #[default]
    Absent,
    Requested,
    Refused {
        retry: Instant,
    },
    Ready(Address),
}

#[derive(Debug, Default)]
pub struct Route {
    vector: Option<AddressVector>,
    handle: Handle,
}

impl Route {
    pub fn vector(&self) -> Option<AddressVector> {
        self.vector
    }

    pub fn set(&mut self, vector: Option<AddressVector>) {
        if self.vector != vector {
            *self = Self { vector, handle: Handle::Absent };
        }
    }

    #[inline]
    pub fn handle(&self) -> Option<&Address> {
        match &self.handle {
            Handle::Ready(handle) => Some(handle),
            _ => None,
        }
    }

    pub fn awaits_handle(&self) -> bool {
        matches!(self.handle, Handle::Requested)
    }

    /// Gives the vector if a handle is to be made from it now.
    #[inline]
    pub fn request_handle(&mut self, now: Instant) -> Option<AddressVector> {
        let vector = match self.handle {
            Handle::Absent => self.vector?,
            Handle::Refused { retry } if now >= retry => self.vector?,
            _ => return None,
        };
        self.handle = Handle::Requested;
        Some(vector)
    }

    /// Takes the adapter's answer, unless the route has changed since the request.
    pub fn set_handle(
        &mut self,
        now: Instant,
        vector: AddressVector,
        handle: Option<Address>,
    ) -> bool {
        let is_awaited = self.awaits_handle() && self.vector == Some(vector);
        if is_awaited {
            let refused = Handle::Refused { retry: now + RETRY_INTERVAL };
            self.handle = handle.map_or(refused, Handle::Ready);
        }
        is_awaited
    }

    /// Frees the handle. The next send makes a new one from the vector, without asking the SA.
    pub fn release_handle(&mut self) {
        if !self.awaits_handle() {
            self.handle = Handle::Absent;
        }
    }
}

#[cfg(test)]
mod tests {
    use wire::Lid;

    use super::*;
    use crate::clock::at;
    use crate::forwarder::tests::any_handle;

    fn to(lid: u16) -> AddressVector {
        AddressVector { dlid: Lid(lid), ..Default::default() }
    }

    #[test]
    fn a_refused_handle_is_asked_for_again_after_half_a_second() {
        let mut route = Route::default();
        route.set(Some(to(4)));
        assert_eq!([0, 1].map(|time| route.request_handle(at(time))), [Some(to(4)), None]);
        assert!(route.set_handle(at(0), to(4), None));
        assert_eq!([499, 500].map(|time| route.request_handle(at(time))), [None, Some(to(4))]);
    }

    #[test]
    fn a_late_handle_for_an_earlier_path_is_not_used() {
        let mut route = Route::default();
        for lid in [4, 5] {
            route.set(Some(to(lid)));
            route.request_handle(at(0));
        }
        assert!(!route.set_handle(at(0), to(4), Some(any_handle())));
        assert!(route.handle().is_none());
        assert!(route.set_handle(at(0), to(5), Some(any_handle())));
        route.set(Some(to(5)));
        assert!(route.handle().is_some());
    }
}
