//! `ipoibd demo`, as a user runs it. These tests need root, `ip`, `ping` and `iperf3`.

use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;

const IPOIBD: &str = env!("CARGO_BIN_EXE_ipoibd");

/// A running demo, which is stopped if its test fails.
struct Demo {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    prefix: String,
}

fn prefix(test: &str) -> String {
    assert!(geteuid().is_root(), "this test looks at named namespaces, which needs root");
    format!("test{}{test}", std::process::id())
}

impl Demo {
    fn start(test: &str, arguments: &[&str]) -> Self {
        let prefix = prefix(test);
        let mut command = Command::new(IPOIBD);
        command.args(["demo", "--prefix", &prefix]).args(arguments).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, prefix }
    }

    /// The lines before the first that starts with `word`.
    fn read_until(&mut self, word: &str) -> Vec<String> {
        let mut seen = Vec::new();
        for line in self.lines.by_ref().map(Result::unwrap) {
            if line.starts_with(word) {
                return seen;
            }
            seen.push(line);
        }
        panic!("the demo ended without `{word}`: {seen:#?}");
    }

    fn on_host(&self, number: u8, line: &str) -> String {
        succeed(&format!("ip netns exec {}{number} {line}", self.prefix))
    }

    fn stop(&mut self, signal: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        self.stop(Signal::TERM);
    }
}

fn run(line: &str) -> Output {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap().replace("ipoibd", IPOIBD));
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    command.args(words).env("PATH", path).output().expect(line)
}

#[track_caller]
fn succeed(line: &str) -> String {
    let output = run(line);
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn namespaces(prefix: &str) -> Vec<String> {
    let entries = fs::read_dir("/run/netns").into_iter().flatten();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with(prefix)).collect()
}

#[test]
fn the_tour_shows_every_step() {
    let output = succeed("ipoibd demo");
    for (text, times) in [
        ("hosts on the software fabric", 1),
        ("IP MTU 2044", 1),
        ("20 of 20 received", 6),
        ("Gbit/s", 2),
        ("ff12:401b:ffff::f4d:1", 1),
        ("200 of 200 received", 1),
    ] {
        assert_eq!(output.matches(text).count(), times, "`{text}` in {output}");
    }
}

#[test]
fn kept_hosts_work_as_soon_as_it_is_ready() {
    let options = ["--keep", "--hosts", "12", "--ib-mtu", "2048", "--offload", "off"];
    let mut demo = Demo::start("keep", &options);
    let lines = demo.read_until("ready");
    assert_eq!(demo.on_host(12, "ip address show tentative"), "");
    demo.on_host(1, "ping -c 1 -W 20 fd77::12");
    demo.on_host(12, "ping -c 1 -W 20 10.77.0.2");
    assert_eq!(namespaces(&demo.prefix).len(), 12);

    let last = format!("/{}12.sock", demo.prefix);
    let socket = lines.iter().flat_map(|line| line.split(' ')).find(|word| word.ends_with(&last));
    let socket = Path::new(socket.unwrap());
    let status = succeed(&format!("ipoibd status --json --socket {}", socket.display()));
    let interface = &serde_json::from_str::<Value>(&status).unwrap()["interfaces"][0];
    assert_eq!(interface["state"], "up");
    assert_eq!((&interface["mtu"], &interface["offload"]), (&2044.into(), &false.into()));

    assert!(demo.stop(Signal::TERM).success());
    assert_eq!(namespaces(&demo.prefix), [""; 0]);
    assert!(!socket.parent().unwrap().exists());
}

#[test]
fn an_interrupt_during_iperf3_leaves_nothing() {
    let mut demo = Demo::start("int", &[]);
    demo.read_until("iperf3");
    let tools = || -> Vec<PathBuf> {
        let pids = [1, 2].map(|host| succeed(&format!("ip netns pids {}{host}", demo.prefix)));
        pids.concat().lines().map(|pid| Path::new("/proc").join(pid)).collect()
    };
    let start = Instant::now();
    let running = loop {
        match tools() {
            running if running.len() >= 2 => break running,
            _ => assert!(start.elapsed() < Duration::from_secs(20), "iperf3 never ran"),
        }
        thread::sleep(Duration::from_millis(10));
    };
    assert_eq!(demo.stop(Signal::INT).code(), Some(1));
    assert_eq!(namespaces(&demo.prefix), [""; 0]);
    assert!(running.iter().all(|process| !process.exists()), "{running:?}");
}

#[test]
fn a_name_in_use_is_refused_and_left_alone() {
    let prefix = prefix("taken");
    succeed(&format!("ip netns add {prefix}2"));
    let output = run(&format!("ipoibd demo --keep --prefix {prefix}"));
    let left = namespaces(&prefix);
    succeed(&format!("ip netns delete {prefix}2"));
    assert_eq!((output.status.code(), left), (Some(1), vec![format!("{prefix}2")]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("another --prefix"), "{output:?}");
}

#[test]
fn missing_tools_are_named_with_their_packages() {
    let empty = tempfile::tempdir().unwrap();
    let output = Command::new(IPOIBD).arg("demo").env("PATH", empty.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("iputils-ping iperf3"), "{output:?}");
}
