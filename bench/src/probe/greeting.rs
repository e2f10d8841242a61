//! A flood starts once a greeting has been answered, so that joins and path queries are not timed.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::timeout::unless_timed_out;
use crate::process::GRACE_TIME;

pub const GREETING: &[u8] = b"?";
/// How long a read waits before its caller looks at the clock.
pub const READ_TIMEOUT: Duration = Duration::from_millis(50);

pub fn greet(socket: &UdpSocket, to: SocketAddr) -> Result<()> {
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    let start = Instant::now();
    while unless_timed_out(socket.send_to(GREETING, to).and_then(|_| socket.recv(&mut [0])))?
        .is_none()
    {
        ensure!(start.elapsed() < GRACE_TIME / 2, "nobody answers at {to}");
    }
    Ok(())
}
