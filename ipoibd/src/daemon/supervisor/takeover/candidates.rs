//! Which of the kernel's interfaces a takeover moves, and all that can refuse it before any change.

use anyhow::{Context, Result, bail, ensure};
use fabric::PortName;
use netlink::{Address, KernelIpoib, Link, LinkKind, Netlink};
use wire::ipoib::Partition;

use crate::config::{DeviceChoice, InterfaceConfig};
use crate::control::{Code, Refusal};
use crate::daemon::links::kernel_names;
use crate::daemon::links::taps::Existing;
use crate::daemon::supervisor::{Supervisor, failed};
use crate::daemon::transfer::journal::Entry;
use crate::daemon::transfer::{master_but_vrf, objections};
use crate::diagnosis::Diagnosis;
use crate::diagnosis::inventory::is_link_local;
use crate::plan::Planned;
use crate::plan::takeover::trial_name;

const ONLY_ONE: &str = "where the daemon can have only one interface";

/// One of the kernel's interfaces.
pub struct Candidate {
    pub kernel: KernelIpoib,
    pub entry: Entry,
    /// Its TAP's settings, under the trial name.
    pub config: InterfaceConfig,
    /// What only `--force` gets past.
    pub objections: Vec<Diagnosis>,
    /// Names the interface of the settings that makes way for it.
    pub displacement: Option<Diagnosis>,
}

impl Candidate {
    /// The interface as it is now.
    pub fn link(&self, netlink: &Netlink) -> Result<Link> {
        link_of(&self.kernel, netlink)
    }
}

/// A parent cannot go down without its children, so those that are up come along.
pub async fn find(supervisor: &Supervisor, name: &str) -> Result<Vec<Candidate>, Refusal> {
    let netlink = supervisor.transfers.netlink();
    let all = netlink.kernel_ipoib().map_err(failed)?;
    let Some(first) = all.iter().find(|ib| ib.name == name) else {
        let cause = format!("the kernel has no IPoIB interface named {name:?}");
        let why = Diagnosis::new(cause, "`ip link show type ipoib` lists them");
        return Err(Refusal::new(Code::NotFound, why));
    };
    let children = all.iter().filter(|ib| first.up && ib.up && ib.parent == Some(first.index));
    let port = supervisor.links.port_name(first.guid).await.map_err(failed)?;
    let conflict = |why| Refusal::new(Code::Conflict, why);
    let mut candidates = Vec::new();
    for kernel in [first].into_iter().chain(children) {
        let link = link_of(kernel, &netlink).map_err(failed)?;
        check_can_move(kernel, &link, &all, &netlink).map_err(conflict)?;
        let displaced = displaced(supervisor, kernel, &port).await.map_err(conflict)?;
        let displacement = displaced.filter(|own| own.config.name != kernel.name).map(|own| {
            let (other, source) = (&own.config.name, own.origin.source());
            format!("{other}, from {source}, is not made while {} has its link", kernel.name).into()
        });
        let config = InterfaceConfig {
            name: trial_name(kernel.index),
            device: Some(DeviceChoice::Guid(port.guid)),
            // Spelt alike, the two tables can be matched while the port is down.
            pkey: displaced.map_or(kernel.parent.map(|_| kernel.pkey), |own| own.config.pkey),
            ..InterfaceConfig::default()
        };
        let came_with = (kernel.index != first.index).then(|| name.into());
        candidates.push(Candidate {
            kernel: kernel.clone(),
            entry: Entry { came_with, ..Entry::new(&kernel.name, kernel) },
            config,
            objections: objections::to_takeover(kernel, &link, &port, &netlink).map_err(failed)?,
            displacement,
        });
    }
    Ok(candidates)
}

/// The interface of the settings that is on the same link. It makes way only if nothing uses it.
async fn displaced<'a>(
    supervisor: &'a Supervisor,
    kernel: &KernelIpoib,
    port: &PortName,
) -> Result<Option<&'a Planned>> {
    let Supervisor { links, planning, .. } = supervisor;
    let seat = (Some(kernel.guid), Some(Partition::new(kernel.pkey)));
    let in_use = |name: &str, cure: String| {
        Diagnosis::new(format!("{name} is in use on {port}, in that partition, {ONLY_ONE}"), cure)
    };
    let mut found = None;
    for planned in &planning.plan().interfaces {
        let (other, place) = (&planned.config.name, links.locate(&planned.config).await.0);
        if (place.port, place.partition) == seat {
            let cure = format!("run `ipoibd remove {other}` first");
            ensure!(!planned.origin.is_added(), in_use(other, cure));
            found = Some(planned);
        } else if *other == kernel.name {
            let cause = format!("the daemon's {other} is for another port or partition");
            bail!(Diagnosis::new(cause, format!("correct it in {}", planned.origin.source())));
        }
    }
    for tap in links.running().await.iter().filter(|tap| (tap.record.port, tap.partition) == seat) {
        let cure = "take it out of the settings and reload, or keep both";
        ensure!(is_idle(supervisor, tap).await?, in_use(&tap.link_name, cure.into()));
    }
    Ok(found)
}

async fn is_idle(Supervisor { links, transfers, .. }: &Supervisor, tap: &Existing) -> Result<bool> {
    let netlink = transfers.netlink();
    let is_given = |own: &Address| {
        own.cidr.address.is_ipv4() || (own.permanent && !is_link_local(own.cidr.address))
    };
    Ok(netlink.link_by_index(tap.index)?.is_none_or(|link| link.master.is_none())
        && links.count_guests([tap]).await.is_empty()
        && !links.has_clients(tap).await
        && !netlink.addresses(tap.index)?.iter().any(is_given))
}

fn link_of(kernel: &KernelIpoib, netlink: &Netlink) -> Result<Link> {
    netlink.link_by_index(kernel.index)?.context("the kernel's interface has gone")
}

/// What not even `--force` can get past.
fn check_can_move(
    kernel: &KernelIpoib,
    link: &Link,
    all: &[KernelIpoib],
    netlink: &Netlink,
) -> Result<()> {
    let name = &link.name;
    if let Some(Link { name: master, kind, .. }) = master_but_vrf(link, netlink)? {
        let kind = if matches!(kind, LinkKind::Bond { .. }) { "the bond " } else { "" };
        let cause = format!("{name} is a port of {kind}{master}, which cannot take a TAP instead");
        bail!(Diagnosis::new(cause, "make a new bond of ipoibd's interfaces, from a console"));
    }
    let is_twin = |ib: &&KernelIpoib| {
        ib.up && ib.index != kernel.index && (ib.guid, ib.pkey) == (kernel.guid, kernel.pkey)
    };
    if let Some(twin) = all.iter().find(is_twin) {
        let cause = format!("{name} and {} are on one port and partition, {ONLY_ONE}", twin.name);
        bail!(Diagnosis::new(cause, "delete the child, or set it down"));
    }
    for needed in [kernel_names::spare(name, kernel.index), trial_name(kernel.index)] {
        if netlink.link_by_name(&needed)?.is_some() {
            let cause = format!("the name {needed}, which the takeover needs, is in use");
            bail!(Diagnosis::new(cause, "rename that interface"));
        }
    }
    Ok(())
}
