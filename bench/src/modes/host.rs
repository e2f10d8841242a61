//! Links between namespaces of this machine: ipoibd on the software fabric, and its baselines.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::link::{End, Host, MeasuredLink};
use crate::measure::Test::{self, Idle, Retransmits, Stages, Tcp, TcpBack, TcpBusy, Udp};
use crate::options::{Daemon, Options};
use crate::process::Process;
use crate::report::{Setting, targets};
use crate::rounds::{self, Plan};

#[derive(Clone, Copy)]
enum Kind {
    Ipoibd,
    IpoibdPlain,
    TwoWorkers,
    Previous,
    BareLoop,
    VethPerPacket,
    VethOffload,
    Socat,
    Crowded,
    VethGuest,
    MacvlanGuest,
}

const SETTING: Setting = Setting {
    mode: "host",
    fabric: "the software fabric, not hardware",
    baseline: "veth-per-packet",
    targets: targets::HOST,
};

pub fn run(options: &Options, daemon: &Daemon) -> Result<()> {
    let compared = [Test::TRAFFIC, Test::APPLICATIONS, &[TcpBusy, Retransmits, Idle]].concat();
    let previous = daemon.previous();
    let mut plans = vec![
        Plan::new("ipoibd", (Kind::Ipoibd, 2044), &[&compared[..], &[TcpBack, Stages]].concat()),
        Plan::new("ipoibd-no-offload", (Kind::IpoibdPlain, 2044), Test::TRAFFIC),
        Plan::new("ipoibd-2-workers", (Kind::TwoWorkers, 2044), Test::WORKERS),
        Plan::new("bare-loop", (Kind::BareLoop, 2044), &[Tcp]),
        Plan::new(
            "veth-per-packet",
            (Kind::VethPerPacket, 2044),
            &[Test::TRAFFIC, Test::APPLICATIONS, &[Retransmits]].concat(),
        ),
        Plan::new("veth-offload", (Kind::VethOffload, 2044), Test::TRAFFIC),
        Plan::new("socat", (Kind::Socat, 2044), Test::TRAFFIC),
        Plan::new("crowded", (Kind::Crowded, 2044), &[Tcp, TcpBack, Idle]),
        Plan::new("veth-guest", (Kind::VethGuest, 2044), &[Tcp, TcpBack]),
        Plan::new("macvlan-guest", (Kind::MacvlanGuest, 2044), &[Tcp, TcpBack]),
        Plan::new("ipoibd@4092", (Kind::Ipoibd, 4092), &[Tcp, Stages, Udp]),
        Plan::new("ipoibd-no-offload@4092", (Kind::IpoibdPlain, 4092), &[Tcp]),
        Plan::new("veth-per-packet@4092", (Kind::VethPerPacket, 4092), &[Tcp, Udp]),
        Plan::new("veth-offload@4092", (Kind::VethOffload, 4092), &[Tcp]),
        Plan::new("socat@4092", (Kind::Socat, 4092), &[Tcp]),
    ];
    if previous.is_some() {
        plans.insert(1, Plan::new("previous", (Kind::Previous, 2044), &compared));
    }
    let plans = rounds::choose(plans, options)?;
    if options.list {
        return rounds::list(&plans);
    }
    ensure!(rustix::process::geteuid().is_root(), "making network namespaces needs root");
    rounds::run(&SETTING, options, &plans, |number, &(kind, mtu)| {
        let site = Site { prefix: format!("ipoibd-bench-{}-{number}-", std::process::id()), mtu };
        match kind {
            Kind::Ipoibd => site.demo(daemon, ""),
            Kind::IpoibdPlain => site.demo(daemon, "--offload off"),
            Kind::TwoWorkers => site.demo(daemon, "--workers 2"),
            Kind::Previous => site.demo(previous.as_ref().unwrap_or(daemon), ""),
            Kind::BareLoop => site.bare_loop(),
            Kind::VethPerPacket => site.veth(Some("tso off tx off rx off gro on")),
            Kind::VethOffload => site.veth(None),
            Kind::Socat => site.socat(),
            Kind::Crowded => site.crowded(),
            Kind::VethGuest => site.guest(daemon, Site::add_veth),
            Kind::MacvlanGuest => site.guest(daemon, Site::add_macvlan),
        }
    })
}

/// A network namespace, deleted on drop.
struct Namespace(String);

impl Namespace {
    fn add(name: String) -> Result<Self> {
        // Neither this nor the deletion may be cut short by a signal.
        let output = Command::new("ip").args(["netns", "add", &name]).process_group(0).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(Self(name))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        Command::new("ip").args(["netns", "delete", &self.0]).process_group(0).status().ok();
    }
}

/// The namespaces of one link: 1 sends, 2 receives, and 3 is a guest of 1.
struct Site {
    prefix: String,
    mtu: usize,
}

impl Site {
    fn name(&self, number: u8) -> String {
        format!("{}{number}", self.prefix)
    }

    fn end(&self, number: u8) -> Result<End> {
        End::numbered(&self.name(number), 0, number)
    }

    fn link(&self) -> Result<MeasuredLink> {
        Ok(MeasuredLink::new([self.end(1)?, self.end(2)?], self.mtu))
    }

    fn link_with_namespaces(&self) -> Result<MeasuredLink> {
        let mut link = self.link()?;
        link.keep([Namespace::add(self.name(1))?, Namespace::add(self.name(2))?]);
        Ok(link)
    }

    fn demo(&self, daemon: &Daemon, more: &str) -> Result<MeasuredLink> {
        let prefix = &self.prefix;
        let ib_mtu = self.mtu + 4;
        let arguments = format!("demo --keep --hosts 2 --prefix {prefix} --ib-mtu {ib_mtu} {more}");
        let mut demo = Process::spawn(&daemon.command(&arguments)?)?;
        demo.line("ready")?;
        let mut link = self.link()?;
        link.keep_forwarder(demo);
        Ok(link)
    }

    fn crowded(&self) -> Result<MeasuredLink> {
        let mut link = self.link_with_namespaces()?;
        let program = std::env::current_exe()?.with_file_name("ipoibd-crowd");
        let mut crowd =
            Process::spawn(&[program.display().to_string(), self.name(1), self.name(2)])?;
        crowd.line("ready")?;
        link.keep_forwarder(crowd);
        Ok(link)
    }

    fn veth(&self, features: Option<&str>) -> Result<MeasuredLink> {
        let link = self.link_with_namespaces()?;
        let peer = self.name(2);
        link.sender.host.run(&format!("ip link add eth0 type veth peer name eth0 netns {peer}"))?;
        for end in [&link.sender, &link.receiver] {
            end.configure("eth0", self.mtu)?;
            if let Some(features) = features {
                end.host.run(&format!("ethtool -K eth0 {features}"))?;
            }
        }
        Ok(link)
    }

    fn socat(&self) -> Result<MeasuredLink> {
        let mut link = self.link_with_namespaces()?;
        let host = &link.sender.host;
        let tap = |name| format!("TUN,tun-type=tap,iff-no-pi,tun-name={name}");
        let mut socat = host.spawn(&format!("socat {} {}", tap("tap1"), tap("tap2")))?;
        socat.wait_until(|_| host.run("ip link show tap2").ok())?;
        // socat would exit on writing to a TAP that is still down.
        socat.signal(Signal::STOP)?;
        let configured = self.configure_taps(&link);
        socat.signal(Signal::CONT)?;
        link.keep_forwarder(socat);
        configured.map(|()| link)
    }

    fn bare_loop(&self) -> Result<MeasuredLink> {
        let mut link = self.link_with_namespaces()?;
        let mut bare_loop = link.sender.host.spawn_probe("bare-loop")?;
        bare_loop.line("ready")?;
        link.keep_forwarder(bare_loop);
        self.configure_taps(&link).map(|()| link)
    }

    /// Gives the sender's `tap1` its addresses, and moves its `tap2` to the receiver.
    fn configure_taps(&self, link: &MeasuredLink) -> Result<()> {
        link.sender.host.run(&format!("ip link set tap2 netns {}", self.name(2)))?;
        link.sender.configure("tap1", self.mtu)?;
        link.receiver.configure("tap2", self.mtu)
    }

    /// A link whose sender is a guest behind ipoibd. `attach` gives the guest its `eth0`.
    fn guest(
        &self,
        daemon: &Daemon,
        attach: fn(&Self, &Host) -> Result<()>,
    ) -> Result<MeasuredLink> {
        let mut link = self.demo(daemon, "")?;
        link.keep(Namespace::add(self.name(3))?);
        attach(self, &link.sender.host)?;
        link.sender = self.end(3)?;
        link.sender.configure("eth0", self.mtu)?;
        Ok(link)
    }

    fn add_macvlan(&self, host: &Host) -> Result<()> {
        let guest = self.name(3);
        host.run_all(&[&format!(
            "ip link add link ipoib0 eth0 netns {guest} type macvlan mode bridge"
        )])
    }

    fn add_veth(&self, host: &Host) -> Result<()> {
        host.run_all(&[
            // Where br_netfilter is loaded, it would be measured too.
            "sysctl -qe net.bridge.bridge-nf-call-iptables=0",
            "ip link add br0 type bridge",
            &format!("ip link add guest type veth peer name eth0 netns {}", self.name(3)),
            &format!("ip link set guest mtu {} master br0 up", self.mtu),
            "ip address flush dev ipoib0 scope global",
            "ip link set ipoib0 master br0",
        ])?;
        self.end(1)?.configure("br0", self.mtu)
    }
}
