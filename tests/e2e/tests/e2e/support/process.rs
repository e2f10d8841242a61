//! The test process: its privileges, and what it consumes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use caps::{CapSet, Capability};

const ALONE: &str = "IPOIBD_E2E_ALONE";

/// Without privileges, starts the whole run again in a user namespace.
pub fn become_privileged() {
    static CHECK: Once = Once::new();
    CHECK.call_once(|| {
        let tun = fs::File::options().read(true).write(true).open("/dev/net/tun");
        tun.expect("these tests need access to /dev/net/tun");
        if caps::has_cap(None, CapSet::Effective, Capability::CAP_SYS_ADMIN).unwrap() {
            return;
        }
        let unshare = || {
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--net"]);
            command
        };
        let is_allowed = unshare().arg("true").status().is_ok_and(|status| status.success());
        assert!(is_allowed, "these tests need root, or `unshare` and user namespaces");
        let error = unshare().arg(env::current_exe().unwrap()).args(env::args_os().skip(1)).exec();
        panic!("cannot start again in a user namespace: {error}");
    });
}

/// Runs `body`, a closure written in a test, in a process that runs no other test.
pub fn alone<F: FnOnce()>(body: F) {
    become_privileged();
    if env::var_os(ALONE).is_some() {
        return body();
    }
    let path: Vec<_> = std::any::type_name::<F>().split("::").collect();
    let test = path[1..path.len() - 1].join("::");
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture", "--color=never"]).env(ALONE, "1");
    // How many dead threads' stacks glibc keeps depends on scheduling, and would look like a leak.
    command.env("GLIBC_TUNABLES", "glibc.pthread.stack_cache_size=0");
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{report}");
    assert!(report.contains("ok. 1 passed"), "it failed in its own process");
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// A field of `/proc/self/status`, such as `VmRSS`.
pub fn memory_kib(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
