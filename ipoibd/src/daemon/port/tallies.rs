//! How often each thing has happened on a port. Every name exists from the start, so that an alert
//! on its increase sees the first time.

use fabric::Event;

use crate::report::Counts;

const EVENTS: [&str; 10] = [
    "port_active",
    "port_error",
    "lid_change",
    "gid_change",
    "pkey_change",
    "sm_change",
    "client_reregister",
    "qp_fatal",
    "cq_error",
    "device_fatal",
];

pub struct Tallies {
    pub events: Counts,
    pub joins: Counts,
    pub paths: Counts,
    pub mad_send_errors: u64,
    pub mad_receive_errors: u64,
}

impl Default for Tallies {
    fn default() -> Self {
        let zeros = |names: &[&str]| names.iter().map(|&name| (name.to_owned(), 0)).collect();
        Self {
            events: zeros(&EVENTS),
            joins: zeros(&["joined", "failed", "lost"]),
            paths: zeros(&["found", "refused", "unanswered"]),
            mad_send_errors: 0,
            mad_receive_errors: 0,
        }
    }
}

pub fn count(counts: &mut Counts, name: &str) {
    debug_assert!(counts.contains_key(name), "{name} must exist from the start");
    if let Some(count) = counts.get_mut(name) {
        *count += 1;
    }
}

pub fn event_name(event: Event) -> &'static str {
    match event {
        Event::PortActive => "port_active",
        Event::PortError => "port_error",
        Event::LidChange => "lid_change",
        Event::GidChange => "gid_change",
        Event::PKeyChange => "pkey_change",
        Event::SmChange => "sm_change",
        Event::ClientReregister => "client_reregister",
        Event::QpFatal(_) => "qp_fatal",
        Event::CqError(_) => "cq_error",
        Event::DeviceFatal => "device_fatal",
    }
}
