//! Borrows the name of the kernel's interface for a TAP on the same link, and gives it back.

use anyhow::Result;
use netlink::KernelIpoib;
use tracing::{info, warn};
use wire::{Guid, PKey};

use crate::daemon::environment::Environment;
use crate::diagnosis::Diagnosis;

const LONGEST_NAME: usize = 15;

/// Marks a start that can succeed once the kernel's interface is down and the port is open.
#[derive(Debug, thiserror::Error)]
#[error("the kernel's interface has that name")]
pub struct NameHeld;

/// The link that a TAP is for, as far as that is known.
#[derive(Clone, Copy)]
pub struct Seat {
    pub port: Option<Guid>,
    pub is_port_open: bool,
    pub pkey: Option<PKey>,
    /// Whether it is, or may turn out to be, the partition at index 0, which a parent follows.
    pub may_be_first: bool,
}

impl Seat {
    fn is_that_of(self, ib: &KernelIpoib) -> bool {
        self.port == Some(ib.guid)
            && (self.pkey == Some(ib.pkey) || (self.may_be_first && ib.parent.is_none()))
    }
}

/// What the kernel's interface with this index is called while a TAP has its name.
pub fn spare(name: &str, index: u32) -> String {
    // Long names of children differ only at their end, so they cannot be cut.
    if name.len() < LONGEST_NAME { format!("k{name}") } else { format!("kib.{index}") }
}

pub fn is_spare(ib: &KernelIpoib, name: &str) -> bool {
    ib.name == spare(name, ib.index)
}

/// Whether a TAP with this name, on the link of `ib`, stands in for it. If the TAP was there before
/// the driver, as it may be at a boot, the kernel's interface has taken whichever name was free.
pub fn is_replaced_by(ib: &KernelIpoib, name: &str) -> bool {
    // The kernel's own names are such as ib0, and udev's such as ibp1s0.
    let number = name.strip_prefix("ib").map(|rest| rest.trim_start_matches(['o', 's', 'p', 'P']));
    let is_kernel_name = number.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    is_spare(ib, name) || (!ib.up && is_kernel_name)
}

/// Has `take` give a TAP the name, after renaming the kernel's interface on that link if it has it.
pub fn borrow<T>(
    name: &str,
    seat: Seat,
    Environment { netlink, .. }: &Environment,
    take: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(link) = netlink.link_by_name(name)? else { return take() };
    let Some(ib) = netlink.kernel_ipoib_by_index(link.index)? else { return take() };
    if !seat.is_that_of(&ib) {
        let cause = format!(
            "the kernel's interface on port {}, partition {} has that name",
            ib.guid, ib.pkey
        );
        let why = Diagnosis::new(cause, "name that port and partition, or choose another name");
        let why = anyhow::Error::new(why);
        return Err(if seat.is_port_open { why } else { why.context(NameHeld) });
    }
    if ib.up {
        let why =
            Diagnosis::new("it is up", format!("run `ipoibd takeover {name}`, or set it down"));
        return Err(anyhow::Error::new(why).context(NameHeld));
    }
    let spare = spare(name, ib.index);
    netlink.set_name(&link, &spare)?;
    let outcome = take();
    match outcome {
        Ok(_) => info!("{name}: the kernel's interface is now named {spare}"),
        Err(_) => drop(netlink.set_name(&link, name)),
    }
    outcome
}

/// Gives a name that a TAP on `port` no longer has to the kernel's interface that it came from.
pub fn give_back(
    name: &str,
    port: Option<Guid>,
    Environment { netlink, observer, .. }: &Environment,
) {
    let lender = observer.kernel_ipoib().find(|ib| Some(ib.guid) == port && is_spare(ib, name));
    let rename = |ib: &KernelIpoib| {
        // Renaming one that is up could cost it its routes.
        let link = netlink.link_by_index(ib.index)?.filter(|link| !link.up && link.name == ib.name);
        link.map(|link| netlink.set_name(&link, name)).transpose()
    };
    match lender.map(rename) {
        Some(Ok(Some(()))) => info!("{name}: the kernel's interface has its name back"),
        Some(Err(error)) => warn!("{name}: {}", Diagnosis::from(error)),
        Some(Ok(None)) | None => {}
    }
}
