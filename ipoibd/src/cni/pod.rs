//! The inside of a pod's network namespace.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;
use std::time::{Duration, Instant};

use netlink::{Link, Netlink};
use nix::sched::{CloneFlags, setns};

use super::error::{Code, Result};
use super::request::{Attachment, Network, variable};
use crate::diagnosis::Diagnosis;

/// The start of the alias that says whose a pod's link is. Unlike the record, it cannot be lost.
const MARK: &str = "ipoibd pod ";
const LONGEST_ALIAS: usize = 255;
/// Duplicate address detection takes up to 2 s with the kernel's defaults.
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Pod {
    pub namespace: String,
    file: File,
    netlink: Netlink,
}

impl Pod {
    pub fn from_environment() -> Result<Self> {
        let namespace = variable("CNI_NETNS")?;
        let enter = || -> io::Result<_> {
            let file =
                File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(&namespace)?;
            setns(&file, CloneFlags::CLONE_NEWNET)?;
            Ok((file, Netlink::open().map_err(io::Error::other)?))
        };
        // A socket stays in the namespace of the thread that made it.
        let entered = thread::scope(|scope| scope.spawn(enter).join());
        let entered = entered.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let (file, netlink) = entered.map_err(|cause| {
            let why = Diagnosis::from(cause).or_cure("give a network namespace, and run as root");
            Code::INVALID_ENVIRONMENT
                .diagnosed(why.context(format!("CNI_NETNS: cannot enter {namespace}")))
        })?;
        Ok(Self { namespace, file, netlink })
    }

    /// Lets the host list the pod's links. Without that, the daemon would overlook one that is down
    /// in a namespace that has no name.
    pub fn show_to(&self, host: &Netlink) {
        host.assign_id(&self.file);
    }

    pub fn link(&self, ifname: &str) -> Result<Option<Link>> {
        Ok(self.netlink.link_by_name(ifname)?)
    }

    fn own_link(&self, ifname: &str) -> Result<Link> {
        self.link(ifname)?.ok_or_else(|| {
            Code::POD_LINK.error(format!("the pod's {ifname} has gone"), "see the daemon's log")
        })
    }

    pub fn check_name_is_free(&self, ifname: &str) -> Result<()> {
        if self.link(ifname)?.is_none() {
            return Ok(());
        }
        let cause = format!("CNI_IFNAME: {} already has an interface {ifname}", self.namespace);
        Err(Code::INVALID_ENVIRONMENT.error(cause, "choose another name, or delete that one"))
    }

    pub fn mark_link(&self, network: &Network, attachment: &Attachment) -> Result<()> {
        let link = self.own_link(&attachment.ifname)?;
        Ok(self.netlink.set_alias(link.index, &mark(network, attachment))?)
    }

    pub fn set_broadcast_queue(&self, ifname: &str, frames: u32) -> Result<()> {
        Ok(self.netlink.set_broadcast_queue(self.own_link(ifname)?.index, frames)?)
    }

    /// Waits while the link lacks carrier, which follows its parent's a moment later.
    pub fn await_carrier(&self, ifname: &str) -> Result<()> {
        wait_while(|| {
            Ok((!self.own_link(ifname)?.carrier).then(|| format!("{ifname} has no carrier")))
        })
    }

    /// Waits until the link's IPv6 addresses can be used (RFC 4862, 5.4).
    pub fn await_addresses(&self, ifname: &str) -> Result<()> {
        let link = self.own_link(ifname)?;
        wait_while(|| {
            let addresses = self.netlink.addresses(link.index)?;
            if let Some(taken) = addresses.iter().find(|address| address.dad_failed) {
                let cause = format!("another node of the partition has {}", taken.cidr.address);
                return Err(Code::POD_LINK.error(cause, "give each host a range of its own"));
            }
            let tentative = addresses.iter().find(|address| address.tentative);
            Ok(tentative.map(|address| format!("address {} is still tentative", address.cidr)))
        })
    }
}

/// Whether the link was made for this attachment. `None` if it has no mark.
pub fn is_marked_for(link: &Link, network: &Network, attachment: &Attachment) -> Option<bool> {
    let alias = link.alias.as_ref().filter(|alias| alias.starts_with(MARK))?;
    Some(*alias == mark(network, attachment))
}

fn mark(network: &Network, attachment: &Attachment) -> String {
    let text = format!("{MARK}{} on {}", attachment.container, network.name);
    text.chars().take(LONGEST_ALIAS).collect()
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
