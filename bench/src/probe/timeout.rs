//! Sockets that stop waiting.

use std::io::{self, ErrorKind};

/// Turns the end of a socket's time-out into `None`.
pub fn in_time<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
