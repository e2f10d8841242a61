//! Namespaces, and iproute2.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use ipoib_netlink::{Cidr, Netlink, Observer, Stack};
use serde_json::Value;

const INSIDE: &str = "NETLINK_TEST_IS_ISOLATED";

/// Runs the calling test again in a new network namespace, where `body` is called.
pub fn isolated<F: FnOnce(Netlink)>(body: F) {
    if env::var_os(INSIDE).is_some() {
        return body(Netlink::open().unwrap());
    }
    let path = std::any::type_name::<F>();
    let test = path.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    let output = command
        .arg("--net")
        .arg(env::current_exe().unwrap())
        .args(["--exact", test, "--include-ignored", "--color=never"])
        .env(INSIDE, "1")
        .env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin")
        .output()
        .expect("these tests need unshare, from util-linux");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(!stdout.is_empty(), "these tests need root or user namespaces: {stderr}");
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
}

/// Runs `ip` commands, one a line.
pub fn ip(commands: &str) {
    let mut child = Command::new("ip")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("these tests need ip, from iproute2");
    writeln!(child.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(child.wait().unwrap().success(), "ip refused: {commands}");
}

/// What `ip -json -details` says.
pub fn ip_json(arguments: &str) -> Value {
    let output = Command::new("ip").args(["-j", "-d"]).args(arguments.split(' ')).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

pub fn ip_link(name: &str) -> Value {
    ip_json(&format!("link show dev {name}"))[0].take()
}

pub fn index_of(name: &str) -> u32 {
    ip_link(name)["ifindex"].as_u64().unwrap().try_into().unwrap()
}

/// Makes `near` and `far`, both up, and gives the index of `near`.
pub fn cable() -> u32 {
    ip("link add near type veth peer name far\nlink set near up\nlink set far up");
    index_of("near")
}

pub fn ipv6_sysctl(name: &str, value: &str) {
    fs::write(format!("/proc/sys/net/ipv6/conf/{name}"), value).unwrap();
}

pub fn cidr(text: &str) -> Cidr {
    text.parse().unwrap()
}

pub fn stack(netlink: &Netlink, index: u32) -> Option<Stack> {
    Observer::open(netlink).unwrap().stack(netlink, index).unwrap()
}

/// The groups that any of these interfaces has joined.
pub fn groups(netlink: &Netlink, indices: &[u32]) -> BTreeSet<IpAddr> {
    let found = netlink.memberships(&indices.iter().copied().collect()).unwrap();
    found.groups.into_iter().map(|(_, group)| group).collect()
}

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A second network namespace, held by a process that ends with its input.
pub struct Elsewhere(Child);

impl Elsewhere {
    pub fn new() -> Self {
        let mut child = Command::new("unshare")
            .args(["--net", "sh", "-c", "echo ready; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        Self(child)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Calls `body` on a thread that has entered the namespace.
    pub fn on_thread<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let enter = || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
            body()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }
}

impl Drop for Elsewhere {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}
