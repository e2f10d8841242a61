//! The traffic of the demo. Each step fails unless what it shows has really happened.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};
use wire::PKey;
use wire::ipoib::Partition;

use super::cluster::{Cluster, Host};
use super::interrupt::Interrupt;
use super::text::{heading, lines};
use super::tool::Tool;

const GROUPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(239, 77, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, 0x77)),
];
const GROUP_PORT: u16 = 7777;
const DATAGRAMS: usize = 20;
/// An IPv6 header and an ICMP header.
const PING6_OVERHEAD: u32 = 48;

pub fn run(cluster: &Cluster, interrupt: &Interrupt) -> Result<()> {
    let tour = Tour { cluster, interrupt, from: &cluster.hosts[0], to: &cluster.hosts[1] };
    tour.ping()?;
    tour.throughput()?;
    tour.multicast()?;
    tour.manager_restart()
}

struct Tour<'a> {
    cluster: &'a Cluster,
    interrupt: &'a Interrupt,
    from: &'a Host,
    to: &'a Host,
}

impl Tour<'_> {
    fn ping(&self) -> Result<()> {
        let Host { name, ipv4, ipv6, .. } = self.to;
        let full = self.from.status()?.mtu.context("the link has no MTU")? - PING6_OVERHEAD;
        heading(format_args!("ping, from {} to {name}", self.from.name))?;
        for (label, arguments) in [
            ("IPv4", format!("{ipv4}")),
            ("IPv6", format!("{ipv6}")),
            ("IPv6, full MTU", format!("-M do -s {full} {ipv6}")),
            ("IPv4, fragmented", format!("-s 20000 {ipv4}")),
        ] {
            result(label, self.finish_ping(self.start_ping(20, &arguments)?, 20)?)?;
        }
        Ok(())
    }

    fn start_ping(&self, count: usize, arguments: &str) -> Result<Tool> {
        // Without a deadline, ping gives its last reply only one interval.
        let line = format!("ping -n -i 0.01 -w 15 -c {count} {arguments}");
        Tool::spawn(self.cluster, self.from, &line)
    }

    /// Counts the replies, because with a deadline ping sends more requests in place of lost ones.
    fn finish_ping(&self, ping: Tool, count: usize) -> Result<String> {
        let output = ping.finish(self.interrupt)?;
        let is_answered = |number: &usize| output.contains(&format!("icmp_seq={number} ttl"));
        let received = (1..=count).filter(is_answered).count();
        ensure!(received == count, "only {received} of {count} pings were answered");
        let mean = mean_round_trip(&output).context("cannot read ping's summary")?;
        Ok(format!("{received} of {count} received, 0% packet loss, {mean} ms on average"))
    }

    fn throughput(&self) -> Result<()> {
        heading("iperf3, one TCP stream on the software fabric")?;
        for (option, sender, receiver) in [("", self.from, self.to), (" -R", self.to, self.from)] {
            let mut server = Tool::spawn(self.cluster, self.to, "iperf3 -s -1 --forceflush")?;
            server.await_text("listening", 1, self.interrupt)?;
            let line = format!("iperf3 -J -t 3 -c {}{option}", self.to.ipv4);
            let output = Tool::spawn(self.cluster, self.from, &line)?.finish(self.interrupt)?;
            let report: serde_json::Value = serde_json::from_str(&output)?;
            let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
            let rate = rate.with_context(|| format!("iperf3 failed: {}", report["error"]))?;
            let label = format!("{} to {}", sender.name, receiver.name);
            result(&label, format!("{:.2} Gbit/s", rate / 1e9))?;
        }
        Ok(())
    }

    fn multicast(&self) -> Result<()> {
        heading(format_args!("Multicast, from {} to {}", self.from.name, self.to.name))?;
        for group in GROUPS {
            let mgid = Partition::new(PKey::DEFAULT).group(group);
            let is_attached = || self.to.adapter.attachments().iter().any(|(to, ..)| *to == mgid);
            let listener = listen(self.to, group)?;
            self.interrupt.wait_for("the join", || Ok(is_attached()))?;
            let mlid = self.cluster.subnet.group(mgid).context("the SA has no such group")?.mlid;
            result(&group.to_string(), format!("a socket's join made {mgid}, MLID {mlid}"))?;

            let sender = sender(self.from, group)?;
            let mut received = 0;
            for _ in 0..DATAGRAMS {
                sender.send_to(b"ipoibd", (group, GROUP_PORT))?;
            }
            self.interrupt.wait_for("the multicast", || {
                received += std::iter::from_fn(|| listener.recv(&mut [0; 8]).ok()).count();
                Ok(received >= DATAGRAMS)
            })?;
            drop(listener);
            let has_left = || Ok(!self.to.adapter.memberships().contains_key(&mgid));
            self.interrupt.wait_for("the leave", has_left)?;
            result("", format!("{received} of {DATAGRAMS} received; closing it left the group"))?;
        }
        Ok(())
    }

    fn manager_restart(&self) -> Result<()> {
        const REPLY: &str = "bytes from";
        heading("The subnet manager restarts, under 100 pings a second")?;
        let hosts = &self.cluster.hosts;
        let mut ping = self.start_ping(200, &self.to.ipv4.to_string())?;
        ping.await_text(REPLY, 50, self.interrupt)?;
        let held: Vec<_> = hosts.iter().map(|host| host.adapter.attachments()).collect();
        self.cluster.subnet.stop_sm();
        result("stopped", "after 50 pings".into())?;

        ping.await_text(REPLY, 100, self.interrupt)?;
        let start = Instant::now();
        self.cluster.subnet.start_sm();
        for (host, groups) in hosts.iter().zip(&held) {
            self.interrupt.wait_for("the rejoins", || {
                let joined = host.adapter.memberships();
                Ok(groups.iter().all(|(mgid, ..)| joined.contains_key(mgid)))
            })?;
        }
        let took = start.elapsed().as_millis();
        let count = held.concat().len();
        result("started", "after 100 pings, knowing no member of any group".into())?;
        result("rejoined", format!("all {count} memberships, in {took} ms"))?;
        result("ping", self.finish_ping(ping, 200)?)
    }
}

fn result(label: &str, text: String) -> Result<()> {
    Ok(lines(format_args!("{label:17} {text}"))?)
}

fn mean_round_trip(ping_output: &str) -> Option<&str> {
    ping_output.rsplit_once(" = ")?.1.split('/').nth(1)
}

fn udp_socket(host: &Host, group: IpAddr) -> Result<Socket> {
    let domain = Domain::for_address(SocketAddr::new(group, GROUP_PORT));
    host.namespace.inside(|| Ok(Socket::new(domain, Type::DGRAM.nonblocking(), None)?))
}

fn listen(host: &Host, group: IpAddr) -> Result<UdpSocket> {
    let socket = udp_socket(host, group)?;
    socket.bind(&SocketAddr::new(group, GROUP_PORT).into())?;
    match group {
        IpAddr::V4(group) => socket.join_multicast_v4(&group, &host.ipv4)?,
        IpAddr::V6(group) => socket.join_multicast_v6(&group, host.index()?)?,
    }
    Ok(socket.into())
}

fn sender(host: &Host, group: IpAddr) -> Result<UdpSocket> {
    let socket = udp_socket(host, group)?;
    match group {
        IpAddr::V4(_) => socket.set_multicast_if_v4(&host.ipv4)?,
        IpAddr::V6(_) => socket.set_multicast_if_v6(host.index()?)?,
    }
    Ok(socket.into())
}
