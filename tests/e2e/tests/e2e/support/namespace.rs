//! A nameless network namespace, and the programs and sockets in it.

use std::fs::{self, File};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::{Command, Output};
use std::sync::Arc;
use std::{env, io, thread};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    /// Duplicate address detection is off, which saves each test a second or two.
    pub fn new() -> Self {
        super::process::become_privileged();
        let make = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("cannot make a network namespace");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let namespace = Self(Arc::new(make.join().unwrap()));
        namespace.sysctl("ipv6/conf/default/accept_dad", "0");
        namespace.sysctl("ipv6/conf/default/router_solicitations", "0");
        namespace.ip("link set lo up");
        namespace
    }

    pub fn enter(&self) -> io::Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// Calls `body` on a thread that is in the namespace.
    pub fn inside<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        let entered = || self.enter().map(|()| body()).unwrap();
        thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }

    /// What `ip` takes in place of a name.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn sysctl(&self, name: &str, value: &str) {
        self.inside(|| fs::write(format!("/proc/sys/net/{name}"), value)).unwrap();
    }

    /// How many datagrams its UDP sockets have had no room for.
    pub fn udp_overflows(&self) -> u64 {
        let table = self.inside(|| fs::read_to_string("/proc/thread-self/net/udp")).unwrap();
        let drops = table.lines().skip(1).map(|row| row.split_whitespace().last().unwrap());
        drops.map(|count| count.parse::<u64>().unwrap()).sum()
    }

    /// Runs a program, and gives its standard output and error together.
    pub fn run(&self, line: &str) -> (bool, String) {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        command.args(words).env("PATH", path).env("LC_ALL", "C");
        let outcome = self.inside(|| command.output());
        let Output { status, stdout, stderr } =
            outcome.unwrap_or_else(|error| panic!("these tests need to run `{line}`: {error}"));
        (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into())
    }

    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        let (succeeded, output) = self.run(&format!("ip {arguments}"));
        assert!(succeeded, "ip {arguments}: {output}");
        output
    }

    /// The kernel's view of an interface with its addresses; null if there is none.
    pub fn link(&self, name: &str) -> Value {
        let mut links: Vec<Value> = serde_json::from_str(&self.ip("-j -d -s -s address")).unwrap();
        links.retain(|link| link["ifname"] == name);
        links.pop().unwrap_or_default()
    }

    /// An interface's addresses, in order.
    pub fn addresses(&self, name: &str) -> Vec<IpAddr> {
        let link = self.link(name);
        let entries = link["addr_info"].as_array().into_iter().flatten();
        let mut all: Vec<_> = entries.map(|it| super::ip(it["local"].as_str().unwrap())).collect();
        all.sort();
        all
    }

    /// Every one of three pings must be answered, the first too.
    #[track_caller]
    pub fn ping(&self, arguments: &str) {
        let (_, output) = self.run(&format!("ping -n -c 3 -i 0.01 -w 20 {arguments}"));
        let is_answered = |number| output.contains(&format!("icmp_seq={number} ttl"));
        let is_faulty = output.contains("DUP") || output.contains("wrong data");
        assert!((1..=3).all(is_answered) && !is_faulty, "ping {arguments}: {output}");
    }

    /// A socket that does not block.
    pub fn udp(&self, address: IpAddr) -> UdpSocket {
        let socket = self.inside(|| UdpSocket::bind((address, 0))).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    }
}
