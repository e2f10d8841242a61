//! A flood of multicast.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use socket2::SockRef;

use super::greeting::{GREETING, READ_TIMEOUT, greet};
use super::timeout::unless_timed_out;
use crate::process::GRACE_TIME;

fn payload(size: usize) -> Vec<u8> {
    (0..251).cycle().take(size).collect()
}

/// Prints the bits received in each second.
pub fn receive(local: Ipv4Addr, size: usize, time: Duration) -> Result<()> {
    // Links that share a fabric get different groups.
    let [.., subnet, host] = local.octets();
    let group = Ipv4Addr::new(239, 77, subnet, host);
    let socket = UdpSocket::bind((group, 0))?;
    socket.join_multicast_v4(&group, &local)?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    println!("ready {}", socket.local_addr()?);

    let expected = payload(size);
    let mut buffer = vec![0; size + 1];
    let mut deadline = Instant::now() + GRACE_TIME;
    let mut start = None;
    let mut datagrams = 0;
    while Instant::now() < deadline {
        let Some((len, sender)) = unless_timed_out(socket.recv_from(&mut buffer))? else {
            continue;
        };
        if buffer[..len] == *GREETING {
            socket.send_to(GREETING, sender)?;
        } else {
            ensure!(buffer[..len] == expected, "a multicast datagram arrived damaged");
            deadline = *start.get_or_insert_with(Instant::now) + time;
            datagrams += 1;
        }
    }
    ensure!(datagrams > 0, "nothing arrived for {group}");
    println!("{}", (datagrams * size * 8) as f64 / time.as_secs_f64());
    Ok(())
}

pub fn send(local: Ipv4Addr, group: SocketAddr, size: usize, time: Duration) -> Result<()> {
    let socket = UdpSocket::bind((local, 0))?;
    SockRef::from(&socket).set_multicast_if_v4(&local)?;
    socket.set_multicast_loop_v4(false)?;
    greet(&socket, group)?;
    let payload = payload(size);
    let start = Instant::now();
    while start.elapsed() < time {
        socket.send_to(&payload, group)?;
    }
    Ok(())
}
