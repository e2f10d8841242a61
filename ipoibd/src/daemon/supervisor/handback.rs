//! `ipoibd handback`: notes what the TAP has, and has [`undo`] give that to the kernel's interface.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use datapath::{Command, NeighbourKind as Side};
use netlink::{KernelIpoib, NeighbourKind, SavedNeighbour};
use wire::ipoib::Partition;

use super::survey::in_words;
use super::undo::undo;
use super::{Supervisor, failed, transfers};
use crate::control::{Code, Refusal, Transferred};
use crate::daemon::links::interface::is_mtu_of_a_link;
use crate::daemon::links::kernel_names;
use crate::daemon::links::taps::Existing;
use crate::daemon::transfer::journal::{Entry, Stage};
use crate::daemon::transfer::swap::Belongings;
use crate::daemon::transfer::{doubts, master_but_vrf};
use crate::diagnosis::Diagnosis;
use crate::plan::Origin;

pub async fn run(supervisor: &mut Supervisor, name: &str) -> Result<Transferred, Refusal> {
    let (netlink, running) = (supervisor.transfers.netlink(), supervisor.links.running().await);
    let all = netlink.kernel_ipoib().map_err(failed)?;
    let journal = &supervisor.transfers.journal;
    let children = journal.entries().iter().filter(|own| own.came_with.as_deref() == Some(name));
    let names: Vec<_> =
        [name].into_iter().chain(children.map(|own| &*own.name)).map(String::from).collect();
    let (mut entries, mut warnings) = (Vec::new(), Vec::new());
    for name in &names {
        let tap = running.iter().find(|tap| tap.name() == name);
        let lender = |tap: &Existing| {
            let on_port = all.iter().filter(|ib| Some(ib.guid) == tap.record.port);
            let is_on_link = |ib: &KernelIpoib| tap.partition == Some(Partition::new(ib.pkey));
            let lenders = on_port.filter(|ib| {
                kernel_names::is_spare(ib, name)
                    || (is_on_link(ib) && kernel_names::is_replaced_by(ib, name))
            });
            lenders.max_by_key(|ib| kernel_names::is_spare(ib, name))
        };
        let entry = journal.find(name).cloned().or_else(|| Some(Entry::new(name, lender(tap?)?)));
        let Some((entry, tap)) = entry.zip(tap) else {
            let cause = format!("the daemon has not taken {name:?} from the kernel");
            return Err(Refusal::new(
                Code::NotFound,
                Diagnosis::new(cause, "`ipoibd status` lists its interfaces"),
            ));
        };
        let conflict = |why| Refusal::new(Code::Conflict, why);
        let entry = examine(supervisor, entry, tap, &all, &mut warnings).await.map_err(conflict)?;
        entries.push(entry);
    }
    supervisor.transfers.journal.record(&entries).context("nothing has changed").map_err(failed)?;
    let failures = undo(supervisor).await;
    supervisor.enforce(false).await.ok();
    for Entry { belongings, kernel, .. } in &entries {
        warnings.extend(doubts::of_outcome(&belongings.ip, *kernel, &netlink));
    }
    match failures.into_iter().next() {
        Some(why) => {
            Err(failed(why.context(format!("the kernel has {name} again, but not all is well"))))
        }
        None => Ok(transfers::outcome(names, "handed back to the kernel", Vec::new(), warnings)),
    }
}

/// Refuses what would cut the host or a guest off, and gives the entry that [`undo`] needs.
async fn examine(
    supervisor: &Supervisor,
    entry: Entry,
    tap: &Existing,
    all: &[KernelIpoib],
    warnings: &mut Vec<Diagnosis>,
) -> Result<Entry> {
    let (Supervisor { links, transfers, .. }, name) = (supervisor, &entry.name);
    let netlink = transfers.netlink();
    let Some(kernel) = entry.find_kernel(all) else {
        let cause = format!("the kernel has no interface on the port and partition of {name}");
        bail!(Diagnosis::new(cause, "load ib_ipoib, or make the child again"));
    };
    if let Some(&count) = links.count_guests([tap]).await.get(&tap.index) {
        bail!(Diagnosis::new(format!("{name} has {}", in_words(count)), "stop them first"));
    }
    let link = netlink.link_by_index(tap.index)?.context("its TAP has been deleted")?;
    if let Some(master) = master_but_vrf(&link, &netlink)? {
        bail!(Diagnosis::new(format!("{name} is a port of {}", master.name), "take it out first"));
    }
    // Renaming it would set it down, and its children with it.
    let cause = format!("the kernel's interface {} is up", kernel.name);
    ensure!(!kernel.up, Diagnosis::new(cause, "set it down first"));
    let has_link = links.link_of(name).await.is_ok();
    if has_link {
        links.check_sa(entry.port).await.context("the kernel's interface could not join")?;
    }

    let mut belongings = Belongings::of(&link, &netlink)?;
    warnings.extend(doubts::of_handback(&link, &belongings.ip, kernel.index, &netlink));
    if let Origin::Settings(source) = &tap.record.origin {
        let cause = format!(
            "{source} still asks for {name}, and gets it whenever the kernel's is down, as at a boot"
        );
        warnings.push(Diagnosis::new(cause, "take it out there, and reload"));
    }
    belongings.ip.disown();
    // The kernel's own MTU stays, as in connected mode, unless the TAP's has been changed.
    let kernel_mtu = netlink.link_by_index(kernel.index)?.map_or(0, |own| own.mtu);
    let is_limited = tap.record.settings.mtu.is_some() || !is_mtu_of_a_link(link.mtu);
    belongings.mtu = Some(link.mtu).filter(|&mtu| is_limited || kernel_mtu < mtu);
    let peers = links.ask(tap, Command::Neighbours).await.unwrap_or_default();
    translate_neighbours(&mut belongings.ip.neighbours, &peers);
    let earlier =
        entry.belongings.ip.neighbours.iter().filter(|own| own.kind == NeighbourKind::Permanent);
    belongings.ip.neighbours.extend(earlier.cloned());
    let (kernel, tap) = (kernel.index, Some(tap.index));
    Ok(Entry { stage: Stage::Moving, kernel, tap, belongings, expects_link: has_link, ..entry })
}

/// Puts each peer's link address in place of its MAC.
fn translate_neighbours(neighbours: &mut Vec<SavedNeighbour>, peers: &[datapath::Neighbour]) {
    let address_of = |peer: &datapath::Neighbour| match peer.kind {
        Side::Peer { address, .. } => Some((peer.mac.0.to_vec(), address.to_bytes())),
        Side::Guest { .. } => None,
    };
    let by_mac: HashMap<_, _> = peers.iter().filter_map(address_of).collect();
    neighbours.retain_mut(|own| {
        let found = by_mac.get(&own.address).map(|address| own.address = address.into());
        found.is_some() || own.kind == NeighbourKind::Proxy
    });
}
