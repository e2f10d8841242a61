//! Round trips of a small UDP datagram. Unlike ping at short intervals, this sleeps between them.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::timeout::unless_timed_out;
use crate::process::GRACE_TIME;
use crate::report::quantile;

const PAUSE: Duration = Duration::from_millis(1);
/// A lost datagram counts as a round trip of this length.
const TIMEOUT: Duration = Duration::from_millis(200);

pub fn echo(local: Ipv4Addr) -> Result<()> {
    let socket = UdpSocket::bind((local, 0))?;
    socket.set_read_timeout(Some(GRACE_TIME))?;
    println!("ready {}", socket.local_addr()?);
    let mut buffer = [0; 64];
    while let Some((len, sender)) = unless_timed_out(socket.recv_from(&mut buffer))? {
        socket.send_to(&buffer[..len], sender)?;
    }
    Ok(())
}

/// Prints the median and the 99th percentile, in seconds.
pub fn measure(echo: SocketAddr, time: Duration) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(echo)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let start = Instant::now();
    let mut times = Vec::new();
    let mut answers = 0;
    while start.elapsed() < time {
        thread::sleep(PAUSE);
        let request = times.len().to_be_bytes();
        let sent = Instant::now();
        socket.send(&request)?;
        let mut reply = request;
        while unless_timed_out(socket.recv(&mut reply))?.is_some() {
            // Any other is a late answer to an earlier request.
            if reply == request {
                answers += 1;
                break;
            }
        }
        times.push(sent.elapsed().as_secs_f64());
    }
    ensure!(answers > 0, "no answer from {echo}");
    println!("{} {}", quantile(&times, 0.5), quantile(&times, 0.99));
    Ok(())
}
