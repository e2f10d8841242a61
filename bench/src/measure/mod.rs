//! The tests: traffic over a link, and the figures that it gives.

mod datagrams;
mod idle;
mod iperf;
mod requests;
mod round_trips;
mod streams;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::link::MeasuredLink;
use crate::process::Process;

const UDP_IPV4_HEADERS: usize = 28;
const SMALL_PAYLOAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Test {
    /// 64 MiB of TCP each way, compared byte for byte
    Intact,
    /// One IPv4 stream, and the CPU time that it takes
    Tcp,
    /// One stream in the other direction
    TcpBack,
    /// Eight streams
    #[value(name = "tcp-8")]
    Tcp8,
    /// One stream each way at once, added up
    TcpBoth,
    /// One IPv6 stream
    TcpIpv6,
    /// One stream while an ordinary process computes on every core
    TcpBusy,
    /// The segments that one BBR stream sends again
    Retransmits,
    /// The CPU time of each stage of one stream, and the ceiling that it projects for many workers
    Stages,
    /// Datagrams of the full MTU, as received
    Udp,
    /// Datagrams of 64 bytes, as received
    #[value(name = "udp-64")]
    Udp64,
    /// Multicast datagrams of the full MTU, as received
    Multicast,
    /// Round trips of a small datagram, a millisecond apart
    Rtt,
    /// The same beside one TCP stream
    RttLoaded,
    /// Pings beside a flood of 30,000-byte datagrams, and what arrives of that
    RttFlooded,
    /// Redis GETs on 50 connections, and the context switches that each takes
    Redis,
    /// Small requests to nginx, each on a new connection
    Http,
    /// 64 bytes there and back on one TCP connection
    Exchange,
    /// The same with 1 MiB
    #[value(name = "exchange-1m")]
    Exchange1m,
    /// The forwarding process's CPU time and memory with no traffic
    Idle,
}

pub struct Sample {
    pub metric: &'static str,
    pub unit: &'static str,
    pub value: f64,
}

type Samples = Vec<Sample>;

fn sample(metric: &'static str, unit: &'static str, value: f64) -> Sample {
    Sample { metric, unit, value }
}

impl Test {
    /// The tests that suit any link.
    pub const TRAFFIC: &[Self] = &[
        Self::Tcp,
        Self::Tcp8,
        Self::TcpBoth,
        Self::TcpIpv6,
        Self::Udp,
        Self::Udp64,
        Self::Multicast,
        Self::Rtt,
        Self::RttLoaded,
    ];

    /// These suit any link too. Only the main links run them, to keep a full run short.
    pub const APPLICATIONS: &[Self] =
        &[Self::RttFlooded, Self::Redis, Self::Http, Self::Exchange, Self::Exchange1m];

    /// The tests that show what a second worker changes.
    pub const WORKERS: &[Self] = &[Self::Tcp, Self::Tcp8, Self::Udp, Self::RttFlooded, Self::Redis];

    fn default_seconds(self) -> u32 {
        match self {
            Self::Retransmits => 4,
            // The TCP tests are compared with each other, so slow start must weigh the same in each.
            Self::Tcp | Self::TcpBack | Self::Tcp8 | Self::TcpBoth | Self::TcpIpv6 => 2,
            Self::TcpBusy | Self::Stages | Self::Idle => 2,
            // In the lab, one second holds too few pings, connections or large messages.
            Self::RttFlooded | Self::Redis | Self::Http | Self::Exchange1m => 2,
            _ => 1,
        }
    }

    pub fn measure(
        self,
        link: &MeasuredLink,
        seconds: Option<u32>,
        congestion: Option<&str>,
    ) -> Result<Samples> {
        let trial = &Trial { link, seconds: seconds.unwrap_or(self.default_seconds()), congestion };
        let rate = |name, bits: f64| vec![sample(name, "Gbit/s", bits / 1e9)];
        let thousands = |name, unit, count: f64| vec![sample(name, unit, count / 1e3)];
        let full_size = link.mtu - UDP_IPV4_HEADERS;
        Ok(match self {
            Self::Intact => streams::intact(trial)?,
            Self::Tcp => streams::tcp_with_cpu(trial)?,
            Self::TcpBack => rate("tcp-back", streams::tcp(trial, "--reverse")?),
            Self::Tcp8 => rate("tcp-8", streams::tcp(trial, "--parallel 8")?),
            Self::TcpBoth => rate("tcp-both", streams::tcp(trial, "--bidir")?),
            Self::TcpIpv6 => rate("tcp-ipv6", streams::tcp_ipv6(trial)?),
            Self::TcpBusy => rate("tcp-busy", streams::tcp_on_busy_host(trial)?),
            Self::Retransmits => streams::retransmits(trial)?,
            Self::Stages => streams::stages(trial)?,
            Self::Udp => rate("udp", datagrams::udp(trial, full_size)?),
            Self::Udp64 => {
                let packets = datagrams::udp(trial, SMALL_PAYLOAD)? / (8 * SMALL_PAYLOAD) as f64;
                thousands("udp-64", "kpacket/s", packets)
            }
            Self::Multicast => rate("multicast", datagrams::multicast(trial, full_size)?),
            Self::Rtt => round_trips::beside(trial, ["rtt", "rtt-p99"], || Ok(None))?,
            Self::RttLoaded => {
                round_trips::beside(trial, ["rtt-loaded", "rtt-loaded-p99"], || {
                    iperf::start_tcp(trial, link.receiver.ipv4.into(), "").map(Some)
                })?
            }
            Self::RttFlooded => round_trips::beside_flood(trial)?,
            Self::Redis => requests::redis(trial)?,
            Self::Http => thousands("http", "krequest/s", requests::http(trial)?),
            Self::Exchange => {
                thousands("exchange", "kexchange/s", requests::exchanges(trial, "64")?)
            }
            Self::Exchange1m => {
                thousands("exchange-1m", "kexchange/s", requests::exchanges(trial, "1M")?)
            }
            Self::Idle => idle::cost(trial)?,
        })
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One run of a test.
struct Trial<'a> {
    link: &'a MeasuredLink,
    seconds: u32,
    congestion: Option<&'a str>,
}

impl Trial<'_> {
    fn time(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }
}

/// The numbers on a probe's last line.
fn results<const N: usize>(probe: Process, time: Duration) -> Result<[f64; N]> {
    let output = probe.output(time)?;
    let words = output.lines().last().unwrap_or_default().split(' ');
    let numbers: Vec<_> = words.map(str::parse).collect::<Result<_, _>>()?;
    numbers.try_into().ok().with_context(|| format!("a probe printed {output:?}"))
}
