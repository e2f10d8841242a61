//! Round trips of a small UDP datagram. Unlike ping at short intervals, this sleeps between them.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::timeout::in_time;
use crate::process::PATIENCE;
use crate::report::quantile;

const PAUSE: Duration = Duration::from_millis(1);
/// A lost datagram counts as a round trip of this length.
const TIMEOUT: Duration = Duration::from_millis(200);

pub fn echo(local: Ipv4Addr) -> Result<()> {
    let socket = UdpSocket::bind((local, 0))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    println!("ready {}", socket.local_addr()?);
    let mut buffer = [0; 64];
    while let Some((len, sender)) = in_time(socket.recv_from(&mut buffer))? {
        socket.send_to(&buffer[..len], sender)?;
    }
    Ok(())
}

/// Prints the median and the 99th percentile, in seconds.
pub fn measure(echo: SocketAddr, time: Duration) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(echo)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let (start, mut times, mut answers) = (Instant::now(), Vec::new(), 0);
    while start.elapsed() < time {
        thread::sleep(PAUSE);
        let (request, sent) = (times.len().to_be_bytes(), Instant::now());
        socket.send(&request)?;
        let mut reply = request;
        while in_time(socket.recv(&mut reply))?.is_some() {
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
