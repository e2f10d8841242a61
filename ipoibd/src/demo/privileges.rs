//! The right to make namespaces and TAP interfaces: as root, or in a user namespace.

use std::fs::{self, File};

use anyhow::{Context, Result};
use caps::{CapSet, Capability};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use crate::diagnosis::Diagnosis;
use crate::service::raise_descriptor_limit;

const TUN: &str = "/dev/net/tun";

#[derive(Clone, Copy)]
pub enum Privileges {
    /// The process was started with the capabilities.
    Held,
    /// The process has a user namespace and a `/run` of its own, so others must enter them to see
    /// the network namespaces' names.
    UserNamespace,
}

/// Call this before any thread is started, since only a process of one thread may enter a new user
/// namespace.
pub fn acquire() -> Result<Privileges> {
    let cure = format!("run it with sudo, or give this user access to {TUN}");
    File::options()
        .read(true)
        .write(true)
        .open(TUN)
        .map_err(|error| Diagnosis::from(error).or_cure(cure))
        .with_context(|| format!("the demo cannot open {TUN}"))?;

    raise_descriptor_limit();

    let held = caps::read(None, CapSet::Effective)?;
    if held.contains(&Capability::CAP_SYS_ADMIN) && held.contains(&Capability::CAP_NET_ADMIN) {
        return Ok(Privileges::Held);
    }
    let cure = "run it with sudo (a container needs CAP_SYS_ADMIN and CAP_NET_ADMIN), or allow \
                unprivileged user namespaces";
    enter_user_namespace()
        .map_err(|error| Diagnosis::from(error).or_cure(cure))
        .context("the demo needs root or a user namespace, and cannot make one")?;
    Ok(Privileges::UserNamespace)
}

fn enter_user_namespace() -> std::io::Result<()> {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    Ok(mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), None::<&str>)?)
}
