//! Failures as they are reported to the runtime (CNI specification, section 5, "Error").

use serde::{Deserialize, Serialize};

use crate::diagnosis::Diagnosis;
use crate::output::remark;

pub type Result<T> = std::result::Result<T, Error>;

/// An error code. It is a number and not an enum, because a delegate's own codes are passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(u32);

impl Code {
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    pub const UNSUPPORTED_FIELD: Self = Self(2);
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    pub const INVALID_ENVIRONMENT: Self = Self(4);
    pub const IO_FAILURE: Self = Self(5);
    pub const UNDECODABLE: Self = Self(6);
    pub const INVALID_CONFIGURATION: Self = Self(7);
    pub const TRY_AGAIN_LATER: Self = Self(11);
    pub const NOT_AVAILABLE: Self = Self(50);
    pub const LIMITED_CONNECTIVITY: Self = Self(51);
    // Codes from 100 are each plugin's own.
    pub const NO_MACVLAN: Self = Self(100);
    pub const POD_LINK: Self = Self(101);

    pub fn error(self, cause: impl Into<String>, cure: impl Into<String>) -> Error {
        Error { code: self, cause: cause.into(), cure: cure.into() }
    }

    pub fn diagnosed(self, why: impl Into<Diagnosis>) -> Error {
        let Diagnosis { cause, cure } = why.into();
        self.error(cause, cure)
    }
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}", Diagnosis::new(cause, cure))]
pub struct Error {
    pub code: Code,
    #[serde(rename = "msg")]
    pub cause: String,
    #[serde(rename = "details", default)]
    pub cure: String,
}

impl From<netlink::Error> for Error {
    fn from(cause: netlink::Error) -> Self {
        Code::IO_FAILURE.diagnosed(cause)
    }
}

impl From<Error> for Diagnosis {
    fn from(error: Error) -> Self {
        Self::new(error.cause, error.cure)
    }
}

/// Writes a failure that does not decide the operation's outcome to the runtime's log.
pub fn log_failure<T>(outcome: std::result::Result<T, impl Into<Diagnosis>>) {
    if let Err(why) = outcome {
        remark(format_args!("ipoibd: going on, though {}", why.into()));
    }
}
