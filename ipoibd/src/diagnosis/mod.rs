//! Why something does not work, and what to do. `doctor`, `diagnose`, `status`, the log and every
//! error share these words.

pub(crate) mod doctor;
mod errors;
pub(crate) mod findings;
mod host;
pub(crate) mod inventory;
pub(crate) mod peer;
mod port;
pub(crate) mod preflight;
pub(crate) mod selftest;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use host::{STEERING_CURE, duplicate_address, identity_changed, no_thread};
pub(crate) use port::{broadcast_refused, group_fits, port_active, sa_silent, usable_pkey};

/// A fault and its cure. It prints as one line, "cause; cure", which nothing takes apart again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub cause: String,
    /// Empty if none is known.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cure: String,
}

impl Diagnosis {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { cause: cause.into(), cure: cure.into() }
    }

    /// Puts what failed in front of the cause.
    #[must_use]
    pub fn context(self, what: impl fmt::Display) -> Self {
        Self { cause: format!("{what}: {}", self.cause), ..self }
    }

    /// Gives a cure to a fault that has none of its own.
    #[must_use]
    pub fn or_cure(self, cure: impl Into<String>) -> Self {
        if self.cure.is_empty() { Self::new(self.cause, cure) } else { self }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.cure.is_empty() { "" } else { "; " };
        write!(f, "{}{separator}{}", self.cause, self.cure)
    }
}

impl std::error::Error for Diagnosis {}

/// A cause with no cure.
impl From<String> for Diagnosis {
    fn from(cause: String) -> Self {
        Self::new(cause, "")
    }
}

/// A cause with no cure.
impl From<&str> for Diagnosis {
    fn from(cause: &str) -> Self {
        Self::new(cause, "")
    }
}
