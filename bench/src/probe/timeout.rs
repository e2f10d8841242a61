//! Sockets that stop waiting.

use std::io::{self, ErrorKind};

/// Turns the end of a socket's time-out into `None`.
pub fn unless_timed_out<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
