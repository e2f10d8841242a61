//! What went wrong, in the kernel's own words where it has any.

use std::{fmt, io};

/// The result of a request.
pub type Result<T> = std::result::Result<T, Error>;

/// A request that failed. The message is the cause alone, and [`Error::cure`] says what to do.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {failure}")]
pub struct Error {
    action: String,
    failure: Failure,
}

impl Error {
    /// The `errno` value, if the kernel gave one.
    pub fn errno(&self) -> Option<i32> {
        self.failure.errno()
    }

    /// What the operator can do about it.
    pub fn cure(&self) -> Option<&'static str> {
        match self.errno() {
            Some(libc::EPERM) => Some("this needs CAP_NET_ADMIN"),
            _ => (self.failure.cause.kind() == io::ErrorKind::Interrupted).then_some("try again"),
        }
    }

    /// Whether the interface no longer exists in this namespace.
    pub fn is_gone(&self) -> bool {
        self.errno() == Some(libc::ENODEV)
    }

    /// For `map_err`. The action completes the words "cannot ...".
    pub(crate) fn during<F: Into<Failure>>(action: impl fmt::Display) -> impl FnOnce(F) -> Self {
        move |failure| Self { action: action.to_string(), failure: failure.into() }
    }
}

/// An error that does not yet say what was being done.
#[derive(Debug)]
pub(crate) struct Failure {
    pub cause: io::Error,
    /// The text of the extended acknowledgement.
    pub explanation: Option<String>,
}

impl Failure {
    pub fn errno(&self) -> Option<i32> {
        self.cause.raw_os_error()
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self { cause, explanation: None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(explanation) = &self.explanation {
            write!(f, "{explanation}: ")?;
        }
        write!(f, "{}", self.cause)
    }
}

/// Turns the failures that mean "there is nothing there" into an empty result.
pub(crate) fn empty_on<T: Default>(
    errnos: &[i32],
    result: std::result::Result<T, Failure>,
) -> std::result::Result<T, Failure> {
    match result {
        Err(failure) if failure.errno().is_some_and(|errno| errnos.contains(&errno)) => {
            Ok(T::default())
        }
        result => result,
    }
}
