//! Servers, and traffic that no common program makes. Each probe is a process on one end of a link.
//!
//! A probe that listens prints `ready ADDRESS` first, and ends by itself when nothing comes.
//! Results are the numbers on its last line, after a word if the probe goes on running.

mod bare_loop;
mod flood;
mod greeting;
mod multicast;
mod round_trip;
mod server;
mod stream;
mod timeout;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use server::Server;

#[derive(Subcommand)]
pub enum Probe {
    BareLoop,
    Echo {
        local: Ipv4Addr,
    },
    RoundTrips {
        echo: SocketAddr,
        seconds: u64,
    },
    MulticastReceive {
        local: Ipv4Addr,
        size: usize,
        seconds: u64,
    },
    MulticastSend {
        local: Ipv4Addr,
        group: SocketAddr,
        size: usize,
        seconds: u64,
    },
    FloodReceive {
        local: Ipv4Addr,
        size: usize,
        seconds: u64,
    },
    FloodSend {
        sink: SocketAddr,
        size: usize,
        seconds: u64,
    },
    Serve {
        local: Ipv4Addr,
        seconds: u64,
        #[command(subcommand)]
        server: Server,
    },
    StreamCheck {
        local: Ipv4Addr,
    },
    StreamSend {
        checker: SocketAddr,
    },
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
            Self::FloodReceive { local, size, seconds } => {
                flood::receive(local, size, time(seconds))
            }
            Self::FloodSend { sink, size, seconds } => flood::send(sink, size, time(seconds)),
            Self::Serve { local, seconds, server } => server.run(local, time(seconds)),
            Self::StreamCheck { local } => stream::check(local),
            Self::StreamSend { checker } => stream::send(checker),
        }
    }
}
