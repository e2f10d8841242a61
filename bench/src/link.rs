//! Two hosts and what joins them.

use std::any::Any;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::{GRACE_TIME, Process, wait_for, words};

/// A place to run commands: here, in a namespace or on another machine.
#[derive(Clone)]
pub struct Host {
    /// The words before each command.
    prefix: Vec<String>,
    /// Where this program is, there.
    pub program: String,
    /// Whether the benchmark made this host, and so may change its settings.
    is_ours: bool,
}

impl Host {
    pub fn with_prefix(prefix: &str) -> Result<Self> {
        let program = std::env::current_exe()?.display().to_string();
        Ok(Self { prefix: words(prefix), program, is_ours: false })
    }

    fn namespace(name: &str) -> Result<Self> {
        Ok(Self { is_ours: true, ..Self::with_prefix(&format!("ip netns exec {name}"))? })
    }

    pub fn spawn_words(&self, command: &[String]) -> Result<Process> {
        Process::spawn(&[&self.prefix, command].concat())
    }

    /// Starts a command of space-separated words.
    pub fn spawn(&self, command: &str) -> Result<Process> {
        self.spawn_words(&words(command))
    }

    pub fn spawn_probe(&self, arguments: &str) -> Result<Process> {
        self.spawn_words(&[vec![self.program.clone(), "probe".into()], words(arguments)].concat())
    }

    /// Runs a short command, and returns its output.
    pub fn run(&self, command: &str) -> Result<String> {
        self.spawn(command)?.output(Duration::ZERO)
    }

    /// Sets a sysctl in a namespace of the benchmark's. A user's own host stays as it is.
    pub fn tune(&self, setting: &str) -> Result<()> {
        if self.is_ours { self.run_all(&[&format!("sysctl -q {setting}")]) } else { Ok(()) }
    }

    pub fn run_all(&self, commands: &[&str]) -> Result<()> {
        commands.iter().try_for_each(|command| self.run(command).map(drop))
    }
}

/// One end of a link.
#[derive(Clone)]
pub struct End {
    pub host: Host,
    pub ipv4: Ipv4Addr,
    pub ipv6: Option<Ipv6Addr>,
}

impl End {
    /// Host `number` of a subnet that the benchmark makes. Subnet 0 is that of `ipoibd demo`.
    pub fn numbered(namespace: &str, subnet: u8, number: u8) -> Result<Self> {
        Ok(Self {
            host: Host::namespace(namespace)?,
            ipv4: Ipv4Addr::new(10, 77, subnet, number),
            ipv6: Some(Ipv6Addr::new(0xfd77, 0, 0, subnet.into(), 0, 0, 0, number.into())),
        })
    }

    /// The addresses of a numbered end, with their prefix lengths.
    pub fn prefixes(&self) -> impl Iterator<Item = String> {
        let ipv6 = self.ipv6.map(|address| format!("{address}/64"));
        [format!("{}/24", self.ipv4)].into_iter().chain(ipv6)
    }

    /// Gives `interface` this end's addresses, and sets it up.
    pub fn configure(&self, interface: &str, mtu: usize) -> Result<()> {
        for prefix in self.prefixes() {
            let flags = if prefix.contains(':') { "nodad" } else { "" };
            self.host.run(&format!("ip address add {prefix} dev {interface} {flags}"))?;
        }
        self.host.run_all(&[&format!("ip link set {interface} mtu {mtu} up")])
    }
}

pub struct MeasuredLink {
    pub sender: End,
    pub receiver: End,
    pub mtu: usize,
    /// The processes that forward the packets, if any do.
    pub forwarders: Vec<u32>,
    /// The processes and namespaces that last as long as the link. They end in this order.
    parts: Vec<Box<dyn Any>>,
}

impl MeasuredLink {
    pub fn new([sender, receiver]: [End; 2], mtu: usize) -> Self {
        Self { sender, receiver, mtu, forwarders: Vec::new(), parts: Vec::new() }
    }

    /// Keeps `part`, which will end before those kept earlier.
    pub fn keep(&mut self, part: impl Any) {
        self.parts.insert(0, Box::new(part));
    }

    pub fn keep_forwarder(&mut self, process: Process) {
        self.forwarders.push(process.id());
        self.keep(process);
    }

    /// Waits until a ping of the full MTU crosses, with each IP version.
    pub fn wait_until_usable(&self) -> Result<()> {
        let ipv4 = (self.receiver.ipv4.to_string(), self.mtu - 28);
        let ipv6 = self.receiver.ipv6.map(|address| (address.to_string(), self.mtu - 48));
        for (address, size) in [ipv4].into_iter().chain(ipv6) {
            let ping = format!("ping -n -c 1 -W 1 -M do -s {size} {address}");
            wait_for(GRACE_TIME / 2, || Ok(self.sender.host.run(&ping).ok()))
                .with_context(|| format!("no answer to `{ping}`"))?;
        }
        Ok(())
    }
}
