//! What `ipoibd diagnose` asks, and its answer.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use wire::Guid;

use crate::config::value;
use crate::diagnosis::Diagnosis;

/// The peer to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    Address(IpAddr),
    Port(Guid),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reachability {
    pub verdict: Verdict,
    pub steps: Vec<Finding>,
}

/// The conclusion, which is the first of these that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The host routes the address through none of our interfaces.
    NoRoute,
    /// Our own interface is down.
    LinkDown,
    /// Two ports answer for it.
    DuplicateAddress,
    /// It answers.
    Reachable,
    /// The SA does not answer, so nothing more can be learnt.
    SmUnreachable,
    /// Its port is known, and is not on the fabric.
    PortDown,
    /// Its port is on the fabric, and not in our partition.
    OtherPartition,
    /// Both ports are limited members of the partition.
    BothLimited,
    /// Nothing answers.
    NoAnswer,
}

/// What one step of a diagnosis has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub step: String,
    pub outcome: Outcome,
    pub text: String,
    /// What to do about a fault.
    pub cure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Note,
    Fault,
}

impl Finding {
    pub fn ok(step: &str, text: impl Into<String>) -> Self {
        Self { step: step.into(), outcome: Outcome::Ok, text: text.into(), cure: None }
    }

    pub fn note(step: &str, text: impl Into<String>) -> Self {
        Self { outcome: Outcome::Note, ..Self::ok(step, text) }
    }

    pub fn fault(step: &str, Diagnosis { cause, cure }: Diagnosis) -> Self {
        let cure = Some(cure).filter(|cure| !cure.is_empty());
        Self { outcome: Outcome::Fault, cure, ..Self::ok(step, cause) }
    }
}

impl TryFrom<String> for Target {
    type Error = Diagnosis;

    fn try_from(text: String) -> Result<Self, Diagnosis> {
        // Eight pairs of digits would pass for an IPv6 address, but nobody means one by them.
        let is_eui64 = text.split(':').map(str::len).eq([2; 8]);
        let target = match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(ip) if !is_eui64 => {
                (!ip.is_multicast() && !ip.is_unspecified()).then_some(Self::Address(ip))
            }
            _ => value::guid(&text).filter(|guid| guid.0 != 0).map(Self::Port),
        };
        let cure = "give a unicast IP address, or a port GUID such as 0x0002c90300a1b2c1; for a \
                    multicast group, see `ipoibd groups`";
        target.ok_or_else(|| value::invalid(&text, "the address of one peer", cure))
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::Port(guid) => guid.fmt(f),
        }
    }
}

/// A verdict prints as it does in JSON.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
