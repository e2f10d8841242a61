//! Faults on the host's side of an interface.

use std::io;
use std::net::IpAddr;

use super::Diagnosis;

/// What lets the daemon load the program that steers flows to the TAP's queues.
pub const STEERING_CURE: &str =
    "start the daemon with CAP_BPF, or with CAP_SYS_ADMIN before Linux 5.8";

pub const THREAD_CURE: &str =
    "raise the limit on threads with `ulimit -u` or TasksMax=, or free memory";

/// Explains why a thread was not started. Only here does `EAGAIN` stand for a limit.
pub fn no_thread(error: io::Error) -> Diagnosis {
    let cure = if error.kind() == io::ErrorKind::WouldBlock { THREAD_CURE } else { "" };
    Diagnosis::from(error).or_cure(cure)
}

pub fn duplicate_address(address: IpAddr) -> Diagnosis {
    Diagnosis::new(
        format!("another node has the address {address}, so it is not usable here"),
        "take it off one of the two, and it works within seconds",
    )
}

/// Warns of a kernel interface, such as ib0, that is up on our port and partition.
pub fn identity_changed(kernel_interface: &str) -> Diagnosis {
    Diagnosis::new(
        format!(
            "{kernel_interface} is up on this port and partition, so meanwhile ipoibd makes its \
             DHCP identifier and IPv6 addresses from its MAC, and a reservation for the port's \
             GUID is missed"
        ),
        "set the kernel's interface down (for NetworkManager, set \
         `unmanaged-devices=type:infiniband`), or set `shared` if both are meant to run",
    )
}
