//! Gives all back to the kernel's interface: for `ipoibd handback`, after a takeover that has
//! failed, and after a stop or a crash in the middle of either.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use datapath::{Command, NeighbourKind as Side};
use netlink::{KernelIpoib, LinkKind, NeighbourKind, Netlink, SavedNeighbour};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{error, info, warn};
use wire::ipoib::Partition;

use super::survey::in_words;
use super::{Supervisor, failed, transfers};
use crate::control::{Code, Refusal, Transferred};
use crate::daemon::links::interface::is_mtu_of_a_link;
use crate::daemon::links::kernel_names;
use crate::daemon::links::taps::Existing;
use crate::daemon::transfer::doubts;
use crate::daemon::transfer::journal::{Entry, Stage};
use crate::daemon::transfer::swap::{self, Belongings, Move};
use crate::diagnosis::Diagnosis;
use crate::plan::Origin;
use crate::plan::takeover::trial_name;

/// When a new QPN is announced, since a switch learns of a join only after the SA has confirmed it.
pub const ANNOUNCEMENTS: [Duration; 6] = {
    let ms = Duration::from_millis;
    [ms(0), ms(50), ms(150), ms(300), ms(550), ms(1000)]
};
const THREAD_PATIENCE: Duration = Duration::from_secs(1);
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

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
    if let Some(master) =
        link.master.map(|index| netlink.link_by_index(index)).transpose()?.flatten()
    {
        let why = Diagnosis::new(
            format!("{name} is a port of {}", master.name),
            "take it out of that first",
        );
        ensure!(matches!(master.kind, LinkKind::Vrf { .. }), why);
    }
    // Renaming it would set it down, and its children with it.
    let why = Diagnosis::new(
        format!("the kernel's interface {} is up", kernel.name),
        "set it down first",
    );
    ensure!(!kernel.up, why);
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
    let asked =
        tap.interface().map(|id| timeout(THREAD_PATIENCE, links.0.ask(id, Command::Neighbours)));
    let peers = if let Some(asked) = asked { asked.await.ok().flatten() } else { None };
    translate_neighbours(&mut belongings.ip.neighbours, &peers.unwrap_or_default());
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

/// Puts all back after a takeover has failed, and says how that went.
pub async fn undo_failed(supervisor: &mut Supervisor, name: &str, why: Diagnosis) -> Diagnosis {
    let failures = undo(supervisor).await;
    supervisor.enforce(false).await.ok();
    let outcome = match failures.first() {
        None => format!("the kernel keeps {name}"),
        Some(failure) => format!("the kernel has {name} again, though {}", failure.cause),
    };
    let why = Diagnosis { cause: format!("{}; {outcome}", why.cause), ..why };
    error!("cannot take {name} over: {why}");
    why
}

/// Ends every move that is under way, in the kernel's favour. Returns what could not be put back.
pub async fn undo(supervisor: &mut Supervisor) -> Vec<Diagnosis> {
    let entries = supervisor.transfers.journal.entries().iter().filter(|own| own.is_under_way());
    let entries: Vec<_> = entries.cloned().collect();
    if entries.is_empty() {
        return Vec::new();
    }
    let mut failures = move_back(supervisor, &entries).await.unwrap_or_else(|why| vec![why.into()]);
    // The TAP goes last. By then the port is known to be shared, so none of its groups is left.
    let is_ours = |tap: &Existing| {
        entries
            .iter()
            .any(|own| own.tap == Some(tap.index) || tap.link_name == trial_name(own.kernel))
    };
    for tap in
        supervisor.links.existing().await.unwrap_or_default().iter().filter(|tap| is_ours(tap))
    {
        supervisor.links.remove(tap).await;
    }
    let tables: Vec<_> =
        entries.iter().flat_map(|own| [own.name.clone(), trial_name(own.kernel)]).collect();
    supervisor.planning.withdraw(&tables);
    supervisor.rollout.forget(|name| tables.iter().any(|own| own == name));
    failures.extend(supervisor.transfers.journal.forget(Entry::is_under_way).err().map(Into::into));
    failures.extend(supervisor.transfers.follow_listeners().err());
    failures.iter().for_each(|why| warn!("{why}"));
    failures
}

async fn move_back(supervisor: &Supervisor, entries: &[Entry]) -> Result<Vec<Diagnosis>> {
    let netlink = supervisor.transfers.netlink();
    let all = netlink.kernel_ipoib()?;
    let (mut moves, mut returning) = (Vec::new(), Vec::new());
    // Without the kernel's interface, the host would have lost its addresses anyway.
    for (entry, kernel) in entries
        .iter()
        .filter(|own| own.stage == Stage::Moving)
        .filter_map(|own| Some((own, own.find_kernel(&all)?)))
    {
        let tap = entry.tap.map(|index| netlink.link_by_index(index)).transpose()?.flatten();
        let from = tap
            .filter(|link| link.kind == LinkKind::Tun)
            .map(|link| (link.index, trial_name(entry.kernel)));
        info!("{}: moving back to the kernel's interface", entry.name);
        moves.push(Move {
            name: entry.name.clone(),
            from,
            to: kernel.index,
            belongings: entry.belongings.clone(),
        });
        returning.push((entry, KernelIpoib { name: entry.name.clone(), ..kernel.clone() }));
    }
    let is_raised = |index| {
        returning.iter().any(|(own, ib)| ib.index == index && !ib.up && own.belongings.ip.was_up)
    };
    let is_bystander =
        |ib: &&KernelIpoib| !ib.up && ib.parent.is_some_and(is_raised) && !is_raised(ib.index);
    let children: Vec<_> = all.iter().filter(is_bystander).map(|ib| ib.index).collect();
    let to_make = moves.clone();
    let failures = supervisor.links.change_host(move |netlink| {
        let mut failures = swap::prepare(&to_make, netlink);
        failures.extend(swap::complete(&to_make, netlink));
        failures.extend(swap::lower_children(&children, netlink));
        failures
    });
    let mut failures: Vec<_> = failures.await.into_iter().map(Diagnosis::from).collect();
    let with_link = returning.iter().zip(&moves).filter(|((entry, _), _)| entry.expects_link);
    let announcing: Vec<_> = with_link
        .map(|((_, kernel), own)| {
            tokio::spawn(announce(kernel.clone(), own.clone(), netlink.clone()))
        })
        .collect();
    for task in announcing {
        failures.extend(task.await?.err().map(Diagnosis::from));
    }
    failures.extend(swap::finish(&moves, &netlink).into_iter().map(Diagnosis::from));
    Ok(failures)
}

/// Waits for the kernel's interface to join, and tells the peers its QPN.
async fn announce(kernel: KernelIpoib, own: Move, netlink: Arc<Netlink>) -> Result<()> {
    let start = Instant::now();
    let link = loop {
        let link =
            netlink.link_by_index(kernel.index)?.context("the kernel's interface has gone")?;
        if link.carrier {
            break link;
        }
        let cause = format!("{} has no link yet", kernel.name);
        ensure!(start.elapsed() < CARRIER_PATIENCE, Diagnosis::new(cause, "run `ipoibd doctor`"));
        sleep(POLL_INTERVAL).await;
    };
    // What the host asked before was lost, and the entries of a link without carrier may be flushed.
    swap::give_neighbours(&own, &netlink);
    netlink.abandon_resolutions(kernel.index)?;
    let (start, addresses): (_, Vec<IpAddr>) = (Instant::now(), own.belongings.claimed());
    let mut outcome = Ok(());
    for round in ANNOUNCEMENTS {
        sleep_until((start + round).into()).await;
        // The first may fail, since the carrier comes a moment before the link can send.
        outcome = kernel.announce(&addresses, link.ipv6.is_some_and(|ipv6| ipv6.forwarding));
    }
    Ok(outcome?)
}
