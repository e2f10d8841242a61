//! The inside of a pod's network namespace.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;
use std::time::{Duration, Instant};

use netlink::Netlink;
use nix::sched::{CloneFlags, setns};

use super::error::{Code, Error, Result};
use super::request::variable;
use crate::diagnosis::Diagnosis;

/// Duplicate address detection takes up to 2 s with the kernel's defaults.
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Pod {
    pub namespace: String,
    netlink: Netlink,
}

impl Pod {
    pub fn from_environment() -> Result<Self> {
        let namespace = variable("CNI_NETNS")?;
        let enter = || {
            let file =
                File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(&namespace);
            setns(file?, CloneFlags::CLONE_NEWNET)?;
            Netlink::open().map_err(io::Error::other)
        };
        // A socket stays in the namespace of the thread that made it.
        let entered = thread::scope(|scope| scope.spawn(enter).join());
        let netlink = entered.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let netlink = netlink.map_err(|cause| {
            let why = Diagnosis::from(cause).or_cure("give a network namespace, and run as root");
            Code::INVALID_ENVIRONMENT
                .diagnosed(why.context(format!("CNI_NETNS: cannot enter {namespace}")))
        })?;
        Ok(Self { namespace, netlink })
    }

    pub fn check_name_is_free(&self, ifname: &str) -> Result<()> {
        if self.netlink.link_by_name(ifname).map_err(unreadable)?.is_none() {
            return Ok(());
        }
        let cause = format!("CNI_IFNAME: {} already has an interface {ifname}", self.namespace);
        Err(Code::INVALID_ENVIRONMENT.error(cause, "choose another name, or delete that one"))
    }

    /// Waits while the link lacks carrier, which follows its parent's a moment later.
    pub fn await_carrier(&self, ifname: &str) -> Result<()> {
        wait_while(|| {
            let link = self.netlink.link_by_name(ifname).map_err(unreadable)?;
            Ok(link.filter(|link| !link.carrier).map(|_| format!("{ifname} has no carrier")))
        })
    }

    /// Waits until the link's IPv6 addresses can be used (RFC 4862, 5.4).
    pub fn await_addresses(&self, ifname: &str) -> Result<()> {
        let link = self.netlink.link_by_name(ifname).map_err(unreadable)?.ok_or_else(|| {
            Code::POD_LINK.error(format!("the pod's {ifname} has gone"), "see the daemon's log")
        })?;
        wait_while(|| {
            let addresses = self.netlink.addresses(link.index).map_err(unreadable)?;
            if let Some(taken) = addresses.iter().find(|address| address.dad_failed) {
                let cause = format!("another node of the partition has {}", taken.cidr.address);
                return Err(Code::POD_LINK.error(cause, "give each host a range of its own"));
            }
            let tentative = addresses.iter().find(|address| address.tentative);
            Ok(tentative.map(|address| format!("address {} is still tentative", address.cidr)))
        })
    }
}

/// Waits for as long as `obstacle` names one.
fn wait_while(obstacle: impl Fn() -> Result<Option<String>>) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while let Some(obstacle) = obstacle()? {
        if Instant::now() >= deadline {
            let cause = format!("the pod's {obstacle}");
            return Err(Code::TRY_AGAIN_LATER.error(cause, "see `ipoibd status`"));
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn unreadable(cause: netlink::Error) -> Error {
    Code::IO_FAILURE
        .diagnosed(Diagnosis::from(cause).context("cannot look into the pod's namespace"))
}
