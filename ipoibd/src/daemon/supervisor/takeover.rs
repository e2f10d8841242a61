//! `ipoibd takeover`: a TAP joins beside the kernel's interface, takes its place, and must then be
//! heard by the neighbours. After any failure, [`handback::undo`] puts all back.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use datapath::{Command, macs};
use fabric::PortName;
use netlink::{KernelIpoib, Link, LinkKind, NeighbourKind, Netlink, SavedNeighbour};
use tokio::time::sleep;
use tracing::info;
use wire::LinkAddr;
use wire::ipoib::Partition;

use super::handback::{self, ANNOUNCEMENTS};
use super::handle::Joined;
use super::{Supervisor, added, failed, transfers};
use crate::config::{DeviceChoice, InterfaceConfig, InterfaceTable};
use crate::control::{Code, Refusal, Transferred};
use crate::daemon::links::interface::Identity;
use crate::daemon::links::kernel_names;
use crate::daemon::transfer::journal::{Entry, Stage};
use crate::daemon::transfer::swap::{self, Belongings, Move};
use crate::daemon::transfer::witnesses::{Hearing, Witnesses};
use crate::daemon::transfer::{doubts, objections};
use crate::diagnosis::Diagnosis;
use crate::plan::takeover::{OWNER, trial_name};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The kernel's leave ends the port's memberships, and by then we have them again.
const REJOINED: Duration = Duration::from_millis(350);

/// One of the kernel's interfaces.
struct Candidate {
    kernel: KernelIpoib,
    entry: Entry,
    /// Its TAP's settings, under the trial name.
    config: InterfaceConfig,
}

pub async fn run(
    supervisor: &mut Supervisor,
    name: &str,
    patience: Duration,
    force: bool,
) -> Result<Transferred, Refusal> {
    if is_done(supervisor, name).await.map_err(failed)? {
        return Ok(Transferred { interfaces: vec![name.into()], ..Transferred::default() });
    }
    let mut takeover = Takeover { supervisor, patience, force, warnings: Vec::new() };
    let mut candidates = takeover.examine(name).await?;
    let outcome = takeover.attempt(&mut candidates).await;
    let Takeover { supervisor, warnings, .. } = takeover;
    let names = candidates.into_iter().map(|own| own.entry.name).collect();
    match outcome {
        Ok(answered) => {
            Ok(transfers::outcome(names, "taken over from the kernel", answered, warnings))
        }
        Err(why) => Err(failed(handback::undo_failed(supervisor, name, Diagnosis::of(&why)).await)),
    }
}

/// An operator whose session has died asks again. A child that is asked for by name then stays when
/// its parent is handed back.
async fn is_done(supervisor: &mut Supervisor, name: &str) -> Result<bool> {
    let Some(entry) = supervisor.transfers.journal.find(name).cloned() else { return Ok(false) };
    let netlink = supervisor.transfers.netlink();
    let Some(link) = netlink.link_by_name(name)? else { return Ok(false) };
    if entry.tap == Some(link.index) {
        supervisor.transfers.journal.record(&[Entry { came_with: None, ..entry }])?;
        return Ok(true);
    }
    // The TAP has been deleted, and the kernel's interface has been given its name back.
    if netlink.kernel_ipoib_by_index(link.index)?.is_some() {
        supervisor.transfers.journal.forget(|own| own.name == name)?;
        supervisor.planning.withdraw(&[name.into()]);
        supervisor.enforce(false).await?;
    }
    Ok(false)
}

struct Takeover<'a> {
    supervisor: &'a mut Supervisor,
    patience: Duration,
    force: bool,
    warnings: Vec<Diagnosis>,
}

impl Takeover<'_> {
    /// All that can refuse before anything has changed. A parent cannot go down without its
    /// children, so those that are up come along.
    async fn examine(&mut self, name: &str) -> Result<Vec<Candidate>, Refusal> {
        let netlink = self.supervisor.transfers.netlink();
        let all = netlink.kernel_ipoib().map_err(failed)?;
        let Some(first) = all.iter().find(|ib| ib.name == name) else {
            let cause = format!("the kernel has no IPoIB interface named {name:?}");
            return Err(Refusal::new(
                Code::NotFound,
                Diagnosis::new(cause, "`ip link show type ipoib` lists them"),
            ));
        };
        let children = all.iter().filter(|ib| first.up && ib.up && ib.parent == Some(first.index));
        let (mut candidates, mut objections) = (Vec::new(), Vec::new());
        let conflict = |why| Refusal::new(Code::Conflict, why);
        for kernel in [first].into_iter().chain(children) {
            let port = self.supervisor.links.port_name(kernel.guid).await.map_err(failed)?;
            let link = link_of(kernel.index, &netlink).map_err(failed)?;
            check_can_move(kernel, &link, &all, &netlink).map_err(conflict)?;
            objections
                .extend(objections::to_takeover(kernel, &link, &port, &netlink).map_err(failed)?);
            let config = self.settings_for(kernel, &port).await.map_err(conflict)?;
            let came_with = (kernel.index != first.index).then(|| name.into());
            let entry = Entry { came_with, ..Entry::new(&kernel.name, kernel) };
            candidates.push(Candidate { kernel: kernel.clone(), entry, config });
        }
        self.weigh(objections).map_err(|why| Refusal::new(Code::Conflict, why))?;
        Ok(candidates)
    }

    fn weigh(&mut self, objections: Vec<Diagnosis>) -> Result<(), Diagnosis> {
        if self.force || objections.is_empty() {
            self.warnings.extend(objections);
            return Ok(());
        }
        let (causes, cures): (Vec<_>, Vec<_>) =
            objections.into_iter().map(|own| (own.cause, own.cure)).unzip();
        Err(Diagnosis::new(
            causes.join("; also, "),
            format!("{}; or use --force", cures.join("; ")),
        ))
    }

    /// An interface of the settings on that link makes way if nothing uses it.
    async fn settings_for(
        &mut self,
        kernel: &KernelIpoib,
        port: &PortName,
    ) -> Result<InterfaceConfig> {
        let Supervisor { links, planning, transfers, .. } = &*self.supervisor;
        let seat = (Some(kernel.guid), Some(Partition::new(kernel.pkey)));
        let mut pkey = kernel.parent.map(|_| kernel.pkey);
        for planned in &planning.plan().interfaces {
            let (other, place) = (&planned.config.name, links.locate(&planned.config).await.0);
            let cure = format!("correct or remove {other} in {}", planned.origin.source());
            if (place.port, place.partition) != seat {
                let cause = format!(
                    "the daemon's {other} is for another port or partition than the kernel's"
                );
                ensure!(*other != kernel.name, Diagnosis::new(cause, cure));
                continue;
            }
            ensure!(
                !planned.origin.is_added(),
                in_use(other, port, format!("run `ipoibd remove {other}` first"))
            );
            // Spelt alike, the two tables can be matched while the port is down.
            pkey = planned.config.pkey;
            if *other != kernel.name {
                self.warnings.push(
                    format!(
                        "{other}, from {}, is not made while {} has its link",
                        planned.origin.source(),
                        kernel.name
                    )
                    .into(),
                );
            }
        }
        for tap in
            links.running().await.iter().filter(|tap| (tap.record.port, tap.partition) == seat)
        {
            let netlink = transfers.netlink();
            let is_given = |own: &netlink::Address| match own.cidr.address {
                IpAddr::V4(_) => true,
                IpAddr::V6(ip) => own.permanent && !ip.is_unicast_link_local(),
            };
            let is_idle =
                netlink.link_by_index(tap.index)?.is_none_or(|link| link.master.is_none())
                    && links.count_guests([tap]).await.is_empty()
                    && !links.has_clients(tap).await
                    && !netlink.addresses(tap.index)?.iter().any(is_given);
            ensure!(
                is_idle,
                in_use(
                    &tap.link_name,
                    port,
                    "take it out of the settings and reload, or keep both".into()
                )
            );
        }
        let (name, device) = (trial_name(kernel.index), Some(DeviceChoice::Guid(port.guid)));
        Ok(InterfaceConfig { name, device, pkey, ..InterfaceConfig::default() })
    }

    /// Returns the neighbours that have answered.
    async fn attempt(&mut self, candidates: &mut [Candidate]) -> Result<Vec<IpAddr>> {
        let netlink = self.supervisor.transfers.netlink();
        let start = Instant::now();
        self.record(candidates, Stage::Joining)?;
        let taps = self.join(candidates, start + self.patience).await?;
        let left = self.patience.saturating_sub(start.elapsed());
        for (own, tap) in candidates.iter_mut().zip(&taps) {
            own.entry.tap = Some(tap.index);
        }
        self.record(candidates, Stage::Joining)?;
        self.supervisor.transfers.follow_listeners()?;
        let mut witnesses = Vec::new();
        for own in &*candidates {
            witnesses.push(Witnesses::find(&link_of(own.kernel.index, &netlink)?, &netlink).await?);
        }

        // Without the SA the TAP would get no path, and the kernel's interface could not come back.
        self.supervisor.links.check_sa(candidates[0].kernel.guid).await?;
        let mut moves = Vec::new();
        for ((own, &tap), witnesses) in candidates.iter_mut().zip(&taps).zip(&witnesses) {
            moves.push(self.plan_move(own, tap, witnesses)?);
        }
        self.record(candidates, Stage::Moving)?;
        let failures = self.supervisor.links.change_host(move |netlink| {
            let failures = swap::prepare(&moves, netlink);
            if !failures.is_empty() {
                return failures;
            }
            let mut failures = swap::complete(&moves, netlink);
            failures.extend(swap::finish(&moves, netlink));
            failures
        });
        failures.await.into_iter().next().map_or(Ok(()), Err)?;

        let each = witnesses.into_iter().zip(&*candidates).zip(&taps);
        let hearings =
            each.map(|((witnesses, own), tap)| witnesses.summon(&own.entry.name, tap.index));
        let answered = self.confirm(&taps, hearings.collect(), left).await?;
        for (own, tap) in candidates.iter().zip(&taps) {
            self.warnings.extend(doubts::of_outcome(&own.entry.belongings.ip, tap.index, &netlink));
        }
        self.commit(candidates).await?;
        Ok(answered)
    }

    fn record(&mut self, candidates: &[Candidate], stage: Stage) -> Result<()> {
        let entries = candidates.iter().map(|own| Entry { stage, ..own.entry.clone() });
        self.supervisor.transfers.journal.record(&entries.collect::<Vec<_>>())
    }

    /// Makes the TAPs, keeps the host off them, and waits for their links.
    async fn join(&mut self, candidates: &[Candidate], deadline: Instant) -> Result<Vec<Joined>> {
        let supervisor = &mut *self.supervisor;
        let netlink = supervisor.transfers.netlink();
        let draft = supervisor.planning.draft(|draft| {
            candidates.iter().for_each(|own| draft.add(table(&own.config), Some(OWNER.into())));
        })?;
        candidates
            .iter()
            .try_for_each(|own| added::check_is_planned(&own.config.name, draft.plan()))?;
        supervisor.planning.commit(draft)?;
        supervisor.enforce(false).await?;
        for Candidate { config, .. } in candidates {
            supervisor.progress.borrow().failures.get(&config.name).cloned().map_or(Ok(()), Err)?;
            // The firewall does not know it under this name.
            netlink.set_isolated(
                &netlink.link_by_name(&config.name)?.context("the TAP has gone")?,
                true,
            )?;
        }
        let mut taps = Vec::new();
        for Candidate { kernel, config, .. } in candidates {
            taps.push(loop {
                match supervisor.links.link_of(&config.name).await {
                    Ok(joined) => break joined,
                    Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                    Err(why) => bail!(
                        "the link of {} did not come in {} s: {why}",
                        kernel.name,
                        self.patience.as_secs_f64()
                    ),
                }
            });
        }
        let first = &candidates[0].kernel;
        if first.parent.is_none()
            && first.up
            && supervisor.links.suspects_hidden_kernel(first.guid).await
        {
            let cause = format!(
                "{} may have children in namespaces that cannot be listed, and would take them down",
                first.name
            );
            self.weigh(vec![Diagnosis::new(cause, "stop their containers first")])?;
        }
        Ok(taps)
    }

    /// Notes what the kernel's interface has, and puts that into the form that a TAP takes.
    fn plan_move(
        &mut self,
        own: &mut Candidate,
        tap: Joined,
        witnesses: &Witnesses,
    ) -> Result<Move> {
        let netlink = self.supervisor.transfers.netlink();
        let link = link_of(own.kernel.index, &netlink)?;
        own.entry.belongings = Belongings::of(&link, &netlink)?;
        own.entry.expects_link = link.carrier;
        // The TAP must resolve these itself. After a rollback, one that is dead then counts no more.
        own.entry.belongings.ip.neighbours.retain(|own| {
            !matches!(own.kind, NeighbourKind::Learned { .. })
                || !witnesses.needs_resolution_of(own.ip)
        });
        let mut belongings = own.entry.belongings.clone();
        self.warnings.extend(doubts::of_takeover(&link, &belongings.ip, tap.link_mtu, &netlink));
        belongings.ip.was_up = true;
        belongings.ip.limit_mtu(tap.link_mtu);
        let of_port = Identity::Port(own.kernel.guid).link_local();
        belongings.token = link.ipv6.and_then(|ipv6| ipv6.token).or(Some(of_port));
        belongings.mtu = Some(link.mtu.min(tap.link_mtu));
        own.config.mtu = u16::try_from(link.mtu).ok().filter(|_| link.mtu < tap.link_mtu);

        // With its neighbours known, the host needs no broadcast while the port rejoins its groups.
        let mut peers = Vec::new();
        belongings.ip.neighbours.retain_mut(|SavedNeighbour { ip, address, kind, .. }| {
            let peer = LinkAddr::parse(address)
                .ok()
                .filter(|peer| peer.is_unicast() && !witnesses.needs_resolution_of(*ip));
            if let Some(peer) = peer {
                (*address, *kind) = (
                    macs::peer(peer).0.into(),
                    NeighbourKind::Learned { age: 0, is_reachable: false },
                );
                peers.push((*ip, peer));
            }
            peer.is_some() || *kind == NeighbourKind::Proxy
        });
        self.supervisor.links.0.command(tap.id, Command::RestorePeers(peers));
        let from = Some((link.index, kernel_names::spare(&link.name, link.index)));
        info!("{}: moving from the kernel's interface", link.name);
        Ok(Move { name: link.name, from, to: tap.index, belongings })
    }

    /// Announces the new QPN until the groups are back, and waits for the witnesses.
    async fn confirm(
        &self,
        taps: &[Joined],
        mut hearings: Vec<Hearing>,
        patience: Duration,
    ) -> Result<Vec<IpAddr>> {
        let (Supervisor { links, transfers, .. }, start) = (&*self.supervisor, Instant::now());
        let netlink = transfers.netlink();
        let mut rounds = BTreeSet::from_iter(ANNOUNCEMENTS.into_iter().chain([REJOINED]));
        loop {
            if let Some(round) = rounds.first().copied().filter(|&round| round <= start.elapsed()) {
                rounds.remove(&round);
                for tap in taps {
                    links.0.command(tap.id, Command::Announce);
                    // The host would wait a second to repeat a request that was lost.
                    if round == REJOINED {
                        netlink.abandon_resolutions(tap.index)?;
                    }
                }
            }
            hearings.iter_mut().for_each(|hearing| hearing.poll(&netlink));
            match hearings.iter().find_map(Hearing::silent) {
                None if rounds.is_empty() => {
                    return Ok(hearings.into_iter().flat_map(|own| own.answered).collect());
                }
                Some(silent) if start.elapsed() >= patience => {
                    let cause = format!("{silent} answered before, and not through ipoibd");
                    let cure = "run `ipoibd selftest --peer` with such an address, and look for a \
                                static neighbour entry for this host there";
                    bail!(Diagnosis::new(cause, cure))
                }
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Gives the tables their final names. Until the journal says so, a restart undoes all.
    async fn commit(&mut self, candidates: &[Candidate]) -> Result<()> {
        let supervisor = &mut *self.supervisor;
        let draft = supervisor.planning.draft(|draft| {
            for Candidate { config, entry, .. } in candidates {
                draft.remove(&config.name);
                let config = InterfaceConfig { name: entry.name.clone(), ..config.clone() };
                draft.add(table(&config), Some(OWNER.into()));
            }
        })?;
        let draft = transfers::yield_to_settings(draft, &supervisor.links).await?;
        supervisor.planning.commit(draft)?;
        self.record(candidates, Stage::Taken)?;
        self.supervisor.rollout.forget(|name| candidates.iter().any(|own| own.entry.name == name));
        // The takeover stands now, and `status` shows whatever is amiss.
        self.supervisor.follow_plan(false).await.ok();
        Ok(())
    }
}

fn table(config: &InterfaceConfig) -> InterfaceTable {
    added::persistent(config.clone().into())
}

fn link_of(index: u32, netlink: &Netlink) -> Result<Link> {
    netlink.link_by_index(index)?.context("the kernel's interface has gone")
}

fn in_use(name: &str, port: &PortName, cure: String) -> Diagnosis {
    Diagnosis::new(
        format!(
            "{name} is in use on {port}, in that partition, where the daemon can have only \
             one interface"
        ),
        cure,
    )
}

/// What not even `--force` can get past.
fn check_can_move(
    kernel: &KernelIpoib,
    link: &Link,
    all: &[KernelIpoib],
    netlink: &Netlink,
) -> Result<()> {
    let name = &link.name;
    if let Some(master) =
        link.master.map(|index| netlink.link_by_index(index)).transpose()?.flatten()
    {
        let kind = if matches!(master.kind, LinkKind::Bond { .. }) { "the bond " } else { "" };
        let cause = format!(
            "{name} is a port of {kind}{}, which cannot take an Ethernet port in its place",
            master.name
        );
        let cure = "make a new bond of ipoibd's interfaces, from a console";
        ensure!(matches!(master.kind, LinkKind::Vrf { .. }), Diagnosis::new(cause, cure));
    }
    let is_twin = |ib: &&KernelIpoib| {
        ib.up && ib.index != kernel.index && (ib.guid, ib.pkey) == (kernel.guid, kernel.pkey)
    };
    if let Some(twin) = all.iter().find(is_twin) {
        let cause = format!(
            "{name} and {} are on one port and partition, where the daemon can have only one interface",
            twin.name
        );
        bail!(Diagnosis::new(cause, "delete the child, or set it down"));
    }
    for needed in [kernel_names::spare(name, kernel.index), trial_name(kernel.index)] {
        let cause = format!("the name {needed}, which the takeover needs, is in use");
        ensure!(
            netlink.link_by_name(&needed)?.is_none(),
            Diagnosis::new(cause, "rename that interface")
        );
    }
    Ok(())
}
