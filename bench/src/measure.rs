//! The tests: traffic over a link, and the figures that it gives.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::link::{End, Link};
use crate::process::{PATIENCE, Process, sleep};
use crate::stages::Stages;
use crate::system::{CpuClock, process_cpu_seconds, resident_mebibytes};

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

    fn default_seconds(self) -> u32 {
        match self {
            Self::Retransmits => 4,
            // The TCP tests are compared with each other, so slow start must weigh the same in each.
            Self::Tcp | Self::TcpBack | Self::Tcp8 | Self::TcpBoth | Self::TcpIpv6 => 2,
            Self::TcpBusy | Self::Stages | Self::Idle => 2,
            _ => 1,
        }
    }

    pub fn measure(
        self,
        link: &Link,
        seconds: Option<u32>,
        congestion: Option<&str>,
    ) -> Result<Samples> {
        let trial = Trial { link, seconds: seconds.unwrap_or(self.default_seconds()), congestion };
        let rate = |name, bits: f64| vec![sample(name, "Gbit/s", bits / 1e9)];
        let full_size = link.mtu - UDP_IPV4_HEADERS;
        Ok(match self {
            Self::Intact => trial.intact()?,
            Self::Tcp => trial.tcp_with_cpu()?,
            Self::TcpBack => rate("tcp-back", trial.tcp("--reverse")?),
            Self::Tcp8 => rate("tcp-8", trial.tcp("--parallel 8")?),
            Self::TcpBoth => rate("tcp-both", trial.tcp("--bidir")?),
            Self::TcpIpv6 => rate("tcp-ipv6", trial.tcp_ipv6()?),
            Self::TcpBusy => rate("tcp-busy", trial.tcp_on_busy_host()?),
            Self::Retransmits => trial.retransmits()?,
            Self::Stages => trial.stages()?,
            Self::Udp => rate("udp", trial.udp(full_size)?),
            Self::Udp64 => {
                let packets = trial.udp(SMALL_PAYLOAD)? / (8 * SMALL_PAYLOAD) as f64;
                vec![sample("udp-64", "kpacket/s", packets / 1e3)]
            }
            Self::Multicast => rate("multicast", trial.multicast(full_size)?),
            Self::Rtt => trial.round_trips(["rtt", "rtt-p99"], || Ok(None))?,
            Self::RttLoaded => trial.round_trips(["rtt-loaded", "rtt-loaded-p99"], || {
                trial.start_tcp(link.receiver.ipv4.into(), "").map(Some)
            })?,
            Self::Idle => trial.idle()?,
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
    link: &'a Link,
    seconds: u32,
    congestion: Option<&'a str>,
}

impl Trial<'_> {
    fn time(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }

    fn start_iperf(&self, to: IpAddr, arguments: &str) -> Result<Iperf> {
        let (Link { sender, receiver, .. }, seconds) = (self.link, self.seconds);
        // Ending ssh does not end its command, so a server must end by itself.
        let limit = (self.time() + PATIENCE).as_secs();
        let command = format!("timeout {limit} iperf3 --server --one-off --forceflush --bind {to}");
        let mut server = receiver.host.spawn(&command)?;
        server.line("Server listening")?;
        let command =
            format!("iperf3 --client {to} --json --interval 0 --time {seconds} {arguments}");
        Ok(Iperf { client: sender.host.spawn(&command)?, server, time: self.time() })
    }

    fn start_tcp(&self, to: IpAddr, arguments: &str) -> Result<Iperf> {
        match self.congestion {
            Some(name) => self.start_iperf(to, &format!("{arguments} --congestion {name}")),
            None => self.start_iperf(to, arguments),
        }
    }

    fn tcp(&self, arguments: &str) -> Result<f64> {
        Ok(self.start_tcp(self.link.receiver.ipv4.into(), arguments)?.finish()?.bits_per_second)
    }

    fn tcp_ipv6(&self) -> Result<f64> {
        let address = self.link.receiver.ipv6.context("the link has no IPv6 addresses")?;
        Ok(self.start_tcp(address.into(), "")?.finish()?.bits_per_second)
    }

    fn tcp_on_busy_host(&self) -> Result<f64> {
        let cores = std::thread::available_parallelism()?.get();
        let compute = |_| self.link.sender.host.spawn("sha256sum /dev/zero");
        let _jobs: Vec<_> = (0..cores).map(compute).collect::<Result<_>>()?;
        self.tcp("")
    }

    fn tcp_with_cpu(&self) -> Result<Samples> {
        let iperf = self.start_tcp(self.link.receiver.ipv4.into(), "")?;
        let clock = CpuClock::start()?;
        let (received, forwarding) = self.finish_with_forwarder_time(iperf)?;
        let gigabytes = received.bytes / 1e9;
        let mut samples = vec![
            sample("tcp", "Gbit/s", received.bits_per_second / 1e9),
            sample("tcp-cpu", "CPU s/GB", clock.busy_seconds()? / gigabytes),
        ];
        if !self.link.forwarders.is_empty() {
            samples.push(sample("tcp-forwarder", "GB/CPU s", gigabytes / forwarding));
        }
        Ok(samples)
    }

    /// Also returns the CPU seconds that the link's forwarding processes take until then.
    fn finish_with_forwarder_time(&self, iperf: Iperf) -> Result<(Received, f64)> {
        let forwarders = || self.link.forwarders.iter().copied();
        let seconds = || forwarders().map(process_cpu_seconds).sum::<Result<f64>>();
        let before = seconds()?;
        Ok((iperf.finish()?, seconds()? - before))
    }

    fn retransmits(&self) -> Result<Samples> {
        let iperf = self.start_iperf(self.link.receiver.ipv4.into(), "--congestion bbr")?;
        Ok(vec![sample("retransmits", "segments", iperf.finish()?.retransmits)])
    }

    fn stages(&self) -> Result<Samples> {
        let iperf = self.start_tcp(self.link.receiver.ipv4.into(), "")?;
        let (received, forwarding) = self.finish_with_forwarder_time(iperf)?;
        let total = forwarding / (received.bytes / 1e9);
        let stages @ Stages { segment, post, copy, poll, coalesce } =
            Stages::measure(self.link.mtu)?;
        let times = [
            ("stage-taps-and-rest", total - (segment + post + copy + poll + coalesce)),
            ("stage-segment", segment),
            ("stage-post", post),
            ("stage-fabric-copy", copy),
            ("stage-poll", poll),
            ("stage-coalesce", coalesce),
        ];
        let mut samples =
            Vec::from(times.map(|(name, time)| sample(name, "CPU ms/GB", time * 1e3)));
        samples.push(sample("serial-share", "%", stages.serial_share(total) * 1e2));
        let cores =
            [("projected-4-cores", 4), ("projected-8-cores", 8), ("projected-16-cores", 16)];
        let project = |(name, cores)| sample(name, "Gbit/s", stages.projection(total, cores));
        samples.extend(cores.map(project));
        Ok(samples)
    }

    fn udp(&self, size: usize) -> Result<f64> {
        let arguments = format!("--udp --bitrate 0 --length {size}");
        Ok(self.start_iperf(self.link.receiver.ipv4.into(), &arguments)?.finish()?.bits_per_second)
    }

    fn multicast(&self, size: usize) -> Result<f64> {
        let (Link { sender, receiver, .. }, seconds) = (self.link, self.seconds);
        let command = format!("multicast-receive {} {size} {seconds}", receiver.ipv4);
        let mut listener = receiver.host.spawn_probe(&command)?;
        let group = listener.line("ready")?;
        let command = format!("multicast-send {} {group} {size} {seconds}", sender.ipv4);
        sender.host.spawn_probe(&command)?.output(self.time())?;
        let [bits_per_second] = results(listener, Duration::ZERO)?;
        Ok(bits_per_second)
    }

    fn round_trips(
        &self,
        names: [&'static str; 2],
        start_load: impl FnOnce() -> Result<Option<Iperf>>,
    ) -> Result<Samples> {
        let Link { sender, receiver, .. } = self.link;
        let mut echo = receiver.host.spawn_probe(&format!("echo {}", receiver.ipv4))?;
        let command = format!("round-trips {} {}", echo.line("ready")?, self.seconds);
        let load = start_load()?;
        let [median, p99] = results(sender.host.spawn_probe(&command)?, self.time())?;
        load.map(Iperf::finish).transpose()?;
        Ok(vec![sample(names[0], "µs", median * 1e6), sample(names[1], "µs", p99 * 1e6)])
    }

    fn intact(&self) -> Result<Samples> {
        let transfer = |from: &End, to: &End| {
            let mut checker = to.host.spawn_probe(&format!("stream-check {}", to.ipv4))?;
            let _sender =
                from.host.spawn_probe(&format!("stream-send {}", checker.line("ready")?))?;
            results(checker, PATIENCE).map(|[bytes]| bytes)
        };
        let Link { sender, receiver, .. } = self.link;
        let bytes = transfer(sender, receiver)? + transfer(receiver, sender)?;
        Ok(vec![sample("intact", "MiB", bytes / f64::from(1 << 20))])
    }

    fn idle(&self) -> Result<Samples> {
        let &pid = self.link.forwarders.last().context("no process forwards for this link")?;
        let (before, start) = (process_cpu_seconds(pid)?, Instant::now());
        sleep(self.time())?;
        let share = (process_cpu_seconds(pid)? - before) / start.elapsed().as_secs_f64();
        Ok(vec![
            sample("idle-cpu", "% of a core", share * 100.0),
            sample("memory", "MiB", resident_mebibytes(pid)?),
        ])
    }
}

/// The numbers on a probe's last line.
fn results<const N: usize>(probe: Process, time: Duration) -> Result<[f64; N]> {
    let output = probe.output(time)?;
    let words = output.lines().last().unwrap_or_default().split(' ');
    let numbers: Vec<_> = words.map(str::parse).collect::<Result<_, _>>()?;
    numbers.try_into().ok().with_context(|| format!("a probe printed {output:?}"))
}

struct Iperf {
    client: Process,
    server: Process,
    time: Duration,
}

impl Iperf {
    fn finish(self) -> Result<Received> {
        let received = Received::parse(&self.client.output(self.time)?)?;
        self.server.output(Duration::ZERO)?;
        Ok(received)
    }
}

/// What iperf3's receivers counted in both directions, and what its sender had to send again.
#[derive(Debug, PartialEq)]
struct Received {
    bytes: f64,
    bits_per_second: f64,
    retransmits: f64,
}

impl Received {
    fn parse(json: &str) -> Result<Self> {
        let report: Value = serde_json::from_str(json).context("iperf3's report")?;
        ensure!(report["error"].is_null(), "iperf3: {}", report["error"]);
        let total = |field: &str| {
            let sums = ["sum_received", "sum_received_bidir_reverse"];
            sums.iter().filter_map(|sum| report["end"][sum][field].as_f64()).sum()
        };
        let received = Self {
            bytes: total("bytes"),
            bits_per_second: total("bits_per_second"),
            retransmits: report["end"]["sum_sent"]["retransmits"].as_f64().unwrap_or_default(),
        };
        ensure!(received.bytes > 0.0, "iperf3 reports nothing received, or is older than 3.11");
        Ok(received)
    }
}

#[cfg(test)]
mod tests {
    use super::Received;

    #[test]
    fn only_what_was_received_counts() {
        let json = r#"{"end": {
            "sum_sent": {"bytes": 900, "bits_per_second": 7200, "retransmits": 3},
            "sum_received": {"bytes": 10, "bits_per_second": 80.5},
            "sum_received_bidir_reverse": {"bytes": 20, "bits_per_second": 160}}}"#;
        let expected = Received { bytes: 30.0, bits_per_second: 240.5, retransmits: 3.0 };
        assert_eq!(Received::parse(json).unwrap(), expected);
    }

    #[test]
    fn a_failed_run_is_not_a_figure() {
        let error = Received::parse(r#"{"end": {}, "error": "unable to connect"}"#).unwrap_err();
        assert!(error.to_string().contains("unable to connect"));
        assert!(Received::parse(r#"{"end": {"sum": {"bytes": 900}}}"#).is_err());
    }
}
