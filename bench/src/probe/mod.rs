//! The traffic that iperf3 cannot make. Each probe is a process on one end of a link.
//!
//! A probe that listens prints `ready ADDRESS` first, and ends by itself when nothing comes.
//! Results are the numbers on its last line.

mod bare_loop;
mod multicast;
mod round_trip;
mod stream;
mod timeout;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Probe {
    BareLoop,
    Echo { local: Ipv4Addr },
    RoundTrips { echo: SocketAddr, seconds: u64 },
    MulticastReceive { local: Ipv4Addr, size: usize, seconds: u64 },
    MulticastSend { local: Ipv4Addr, group: SocketAddr, size: usize, seconds: u64 },
    StreamCheck { local: Ipv4Addr },
    StreamSend { checker: SocketAddr },
}

impl Probe {
    pub fn run(self) -> Result<()> {
        let time = Duration::from_secs;
        match self {
            Self::BareLoop => bare_loop::run(),
            Self::Echo { local } => round_trip::echo(local),
            Self::RoundTrips { echo, seconds } => round_trip::measure(echo, time(seconds)),
            Self::MulticastReceive { local, size, seconds } => {
                multicast::receive(local, size, time(seconds))
            }
            Self::MulticastSend { local, group, size, seconds } => {
                multicast::send(local, group, size, time(seconds))
            }
            Self::StreamCheck { local } => stream::check(local),
            Self::StreamSend { checker } => stream::send(checker),
        }
    }
}
