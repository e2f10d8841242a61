//! A flood of unicast datagrams. It outlasts its measured time, for what is measured beside it.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::greeting::{GREETING, READ_TIMEOUT, greet};
use super::timeout::unless_timed_out;
use crate::process::GRACE_TIME;

/// Prints `received` and the bits in each second of `time`, and goes on reading.
pub fn receive(local: Ipv4Addr, size: usize, time: Duration) -> Result<()> {
    let socket = UdpSocket::bind((local, 0))?;
    socket.set_read_timeout(Some(GRACE_TIME))?;
    println!("ready {}", socket.local_addr()?);
    let mut buffer = vec![0; size + 1];
    socket.peek_from(&mut buffer).context("no greeting came")?;

    // The clock runs from the greeting, since a lossy link may never deliver a whole datagram.
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    let mut start = Instant::now();
    let mut datagrams = 0;
    while start.elapsed() < time {
        let Some((len, sender)) = unless_timed_out(socket.recv_from(&mut buffer))? else {
            continue;
        };
        if buffer[..len] == *GREETING {
            socket.send_to(GREETING, sender)?;
            start = Instant::now();
            datagrams = 0;
        } else if len == size {
            datagrams += 1;
        }
    }
    println!("received {}", (datagrams * size * 8) as f64 / time.as_secs_f64());

    socket.set_read_timeout(Some(GRACE_TIME))?;
    while unless_timed_out(socket.recv(&mut buffer))?.is_some() {}
    Ok(())
}

/// Prints `flooding`, and sends until it is killed or well after `time`.
pub fn send(sink: SocketAddr, size: usize, time: Duration) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    greet(&socket, sink)?;
    println!("flooding");
    let payload = vec![0; size];
    let start = Instant::now();
    while start.elapsed() < time + GRACE_TIME {
        socket.send_to(&payload, sink)?;
    }
    Ok(())
}
