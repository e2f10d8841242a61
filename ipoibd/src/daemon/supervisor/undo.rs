//! Gives all to the kernel's interface: for a handback, after a takeover that has failed, and after a
//! stop or a crash in the middle of either.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use datapath::Command;
use netlink::{KernelIpoib, LinkKind, Netlink};
use tokio::time::{sleep, sleep_until};
use tracing::{info, warn};

use super::Supervisor;
use crate::daemon::links::taps::Existing;
use crate::daemon::transfer::journal::{Entry, Stage};
use crate::daemon::transfer::swap::{self, Move};
use crate::diagnosis::Diagnosis;
use crate::plan::takeover::trial_name;

/// When a new QPN is announced, since a switch learns of a join only after the SA has confirmed it.
pub const ANNOUNCEMENTS: [Duration; 6] = {
    let ms = Duration::from_millis;
    [ms(0), ms(50), ms(150), ms(300), ms(550), ms(1000)]
};
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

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
    let running = supervisor.links.running().await;
    let (mut moves, mut returning, mut claims) = (Vec::new(), Vec::new(), Vec::new());
    for entry in entries.iter().filter(|own| own.stage == Stage::Moving) {
        // Without the kernel's interface, the host would have lost its addresses anyway.
        let Some(kernel) = entry.find_kernel(&all) else { continue };
        let (name, belongings) = (entry.name.clone(), entry.belongings.clone());
        info!("{name}: moving back to the kernel's interface");
        let mut claimed = belongings.claimed();
        if let Some(tap) = running.iter().find(|tap| entry.tap == Some(tap.index)) {
            let aliases = supervisor.links.ask(tap, Command::ConfirmedAliases).await;
            claimed.extend(aliases.unwrap_or_default());
        }
        let tap = entry.tap.map(|index| netlink.link_by_index(index)).transpose()?.flatten();
        let tap = tap.filter(|link| link.kind == LinkKind::Tun);
        let from = tap.map(|link| (link.index, trial_name(entry.kernel)));
        returning.push((entry, KernelIpoib { name: name.clone(), ..kernel.clone() }));
        moves.push(Move { name, from, to: kernel.index, belongings });
        claims.push(claimed);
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
    let mut announcing = Vec::new();
    for (((entry, kernel), own), claimed) in returning.into_iter().zip(&moves).zip(claims) {
        let task = announce(kernel, own.clone(), claimed, Arc::clone(&netlink));
        announcing.extend(entry.expects_link.then(|| tokio::spawn(task)));
    }
    for task in announcing {
        failures.extend(task.await?.err().map(Diagnosis::from));
    }
    failures.extend(swap::finish(&moves, &netlink).into_iter().map(Diagnosis::from));
    Ok(failures)
}

/// Waits for the kernel's interface to join, and tells the peers its QPN.
async fn announce(
    kernel: KernelIpoib,
    own: Move,
    addresses: Vec<IpAddr>,
    netlink: Arc<Netlink>,
) -> Result<()> {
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
    let start = Instant::now();
    let mut outcome = Ok(());
    for round in ANNOUNCEMENTS {
        sleep_until((start + round).into()).await;
        // The first may fail, since the carrier comes a moment before the link can send.
        outcome = kernel.announce(&addresses, link.ipv6.is_some_and(|ipv6| ipv6.forwarding));
    }
    Ok(outcome?)
}
