//! `ipoibd takeover`: a TAP joins beside the kernel's interface, takes its place, and must then be
//! heard by the neighbours. After any failure, [`undo`] puts all back.

mod candidates;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use datapath::{Command, LocalAddresses, macs};
use netlink::{NeighbourKind, Netlink, Prefix, SavedNeighbour};
use tokio::time::sleep;
use tracing::{error, info};
use wire::{LinkAddr, Mac};

use self::candidates::Candidate;
use super::handle::Joined;
use super::undo::{ANNOUNCEMENTS, undo};
use super::{Supervisor, added, failed, transfers};
use crate::config::{InterfaceConfig, InterfaceTable};
use crate::control::{Code, Refusal, Transferred};
use crate::daemon::links::interface::Identity;
use crate::daemon::links::kernel_names;
use crate::daemon::transfer::doubts;
use crate::daemon::transfer::journal::{Entry, Stage};
use crate::daemon::transfer::swap::{self, Belongings, Move};
use crate::daemon::transfer::witnesses::{Hearing, Witnesses};
use crate::diagnosis::Diagnosis;
use crate::plan::takeover::OWNER;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The kernel's leave ends the port's memberships, and by then we have them again.
const REJOINED: Duration = Duration::from_millis(350);

pub async fn run(
    supervisor: &mut Supervisor,
    name: &str,
    patience: Duration,
    force: bool,
) -> Result<Transferred, Refusal> {
    if is_done(supervisor, name).await.map_err(failed)? {
        return Ok(Transferred { interfaces: vec![name.into()], ..Transferred::default() });
    }
    let mut candidates = candidates::find(supervisor, name).await?;
    let warnings = candidates.iter().filter_map(|own| own.displacement.clone()).collect();
    let mut takeover = Takeover { supervisor, patience, force, warnings };
    let objections = candidates.iter().flat_map(|own| own.objections.clone()).collect();
    takeover.weigh(objections).map_err(|why| Refusal::new(Code::Conflict, why))?;
    let outcome = takeover.attempt(&mut candidates).await;
    let Takeover { supervisor, warnings, .. } = takeover;
    let names = candidates.into_iter().map(|own| own.entry.name).collect();
    match outcome {
        Ok(answered) => {
            Ok(transfers::outcome(names, "taken over from the kernel", answered, warnings))
        }
        Err(why) => Err(failed(roll_back(supervisor, name, Diagnosis::of(&why)).await)),
    }
}

/// Puts all back, and adds to `why` how that went.
async fn roll_back(supervisor: &mut Supervisor, name: &str, why: Diagnosis) -> Diagnosis {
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
        let mut searches = Vec::new();
        for own in &*candidates {
            let (link, netlink) = (own.link(&netlink)?, netlink.clone());
            searches.push(tokio::spawn(async move { Witnesses::find(&link, &netlink).await }));
        }
        let mut witnesses = Vec::new();
        for search in searches {
            witnesses.push(search.await??);
        }

        // Without the SA the TAP would get no path, and the kernel's interface could not come back.
        self.supervisor.links.check_sa(candidates[0].kernel.guid).await?;
        let mut moves = Vec::new();
        for ((own, &tap), witnesses) in candidates.iter_mut().zip(&taps).zip(&witnesses) {
            moves.push(self.plan_move(own, tap, witnesses)?);
        }
        let behind = moves.iter().map(|own| addresses_behind(&own.belongings, &netlink));
        let behind = behind.collect::<Result<Vec<_>>>()?;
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

        for (tap, known) in taps.iter().zip(behind) {
            self.supervisor.links.0.command(tap.id, Command::RestoreLocalAddresses(known));
        }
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
        let link = own.link(&netlink)?;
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

/// The addresses that peers may have resolved through the interface although it lacks them, such as
/// a service's on `lo`. The packet thread announces those for which the host answers.
fn addresses_behind(
    Belongings { ip, .. }: &Belongings,
    netlink: &Netlink,
) -> Result<LocalAddresses> {
    let own = ip.addresses.iter().filter_map(|own| own.summary());
    let subnets: BTreeSet<_> =
        own.map(|own| Prefix::of(own.cidr.address, own.cidr.prefix_len)).collect();
    let proxied = ip.neighbours.iter().filter(|own| own.kind == NeighbourKind::Proxy);
    let mut aliases: Vec<_> = proxied.map(|own| own.ip).collect();
    // Only ARP is answered for another interface's address.
    let others = netlink.ipv4_addresses_but(ip.index)?.into_iter();
    aliases.extend(others.filter(|&other| subnets.iter().any(|subnet| subnet.contains(other))));
    let peer = |own: &SavedNeighbour| match own.ip {
        IpAddr::V4(ip) => Some((ip, Mac(own.address[..].try_into().ok()?))),
        IpAddr::V6(_) => None,
    };
    let peers = ip.neighbours.iter().filter_map(peer).collect();
    Ok(LocalAddresses { aliases, peers, ..LocalAddresses::default() })
}
