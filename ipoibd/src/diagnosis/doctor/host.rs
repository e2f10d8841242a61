//! What ipoibd needs of the kernel and of its own privileges.

use std::fs::File;

use caps::{CapSet, Capability};
use datapath::TapError;

use super::link::UsableLink;
use crate::diagnosis;
use crate::diagnosis::findings::{Findings, Stopped};

/// Checks that this process could make a TAP, without making one.
pub fn examine(findings: &mut Findings) -> Result<(), Stopped> {
    let outcome = match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) if has(Capability::CAP_NET_ADMIN) => Ok(()),
        Ok(_) => Err(TapError::NotPermitted),
        Err(error) => Err(error.into()),
    };
    findings.require("TAP", outcome)?;
    findings.ok("TAP", "/dev/net/tun opens, and we have CAP_NET_ADMIN");
    Ok(())
}

/// Checks that this process may use the link's Q_Key.
pub fn examine_qkey(link: &UsableLink, findings: &mut Findings) -> Result<(), Stopped> {
    match link.qkey.filter(|qkey| qkey.is_controlled() && !has(Capability::CAP_NET_RAW)) {
        Some(qkey) => findings.require("Q_Key", Err(fabric::Error::ControlledQKey(qkey))),
        None => Ok(()),
    }
}

/// Looks for the kernel's interfaces on the link. `is_known` leaves out the warning about the
/// link's identity, which a daemon gives for itself and `shared` has asked for.
pub fn examine_kernel(link: &UsableLink, is_known: bool, findings: &mut Findings) {
    let kernel = netlink::Netlink::open().and_then(|netlink| netlink.kernel_ipoib());
    for other in kernel.unwrap_or_default() {
        if other.up && other.guid == link.guid && other.pkey.same_partition(link.pkey) {
            let text = "is up on this port and partition; while it is, ipoibd leaves no group";
            findings.note("kernel", format!("{} {text}", other.name));
            if !is_known {
                findings.warn("kernel", &diagnosis::identity_changed(&other.name));
            }
        }
    }
}

fn has(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}
