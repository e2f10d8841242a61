//! Asks the link who has an address, and the SA what it knows of that port.

use std::net::IpAddr;
use std::time::Duration;

use datapath::{Command, Neighbour, NeighbourKind, ProbeError};
use mcast_core::{Query, QueryError};
use tokio::time::timeout;
use wire::sa::{McMemberRecord, NodeRecord, PathRecord, PortInfoRecord, Status};
use wire::{Gid, Guid, LinkAddr, ParseError};

use crate::control::{Code, Refusal};
use crate::daemon::ids::InterfaceId;
use crate::daemon::inbox::Inbox;
use crate::daemon::links::interface::Identity;
use crate::daemon::links::sa_reader::SaReader;
use crate::diagnosis::peer::{LocalEnd, PeerRecords, Record, Steps};
use crate::diagnosis::{self, Diagnosis};
use crate::report::{Finding, Reachability, Target, Verdict};

/// An SA that has answered nothing for this long is not about to.
const SA_PATIENCE: Duration = Duration::from_secs(5);
/// The wait for what only adds to a verdict that is already known.
const DETAIL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Inquiry {
    pub interface: InterfaceId,
    pub link: LocalEnd,
    pub inbox: Inbox,
    pub sa: SaReader,
}

impl Inquiry {
    pub async fn run(self, target: Target, mut steps: Steps) -> Result<Reachability, Refusal> {
        // Before the probe, whose answers would replace what was known.
        let neighbours = self.ask_packet_thread(Command::Neighbours).await?;
        let earlier = last_heard(&neighbours, target);
        let addresses = match target {
            Target::Address(ip) => vec![ip],
            Target::Port(guid) => addresses_of(guid, earlier),
        };
        for &ip in &addresses {
            let mut answers = match self.ask_packet_thread(|done| Command::Probe(ip, done)).await? {
                Ok(answers) => answers,
                Err(ProbeError::LinkDown) => {
                    let fault = Diagnosis::new("it has just gone down", "see `ipoibd status`");
                    return Ok(steps.end(Verdict::LinkDown, "interface", fault));
                }
                Err(error) => return Err(Refusal::new(Code::Quota, error)),
            };
            // The address may have passed to another port.
            if let Target::Port(guid) = target
                && answers.iter().all(|answer| answer.gid.guid() != guid)
            {
                answers.clear();
            }
            match answers[..] {
                [] => {}
                [answer] => return Ok(self.reachable(ip, answer, earlier, steps).await),
                _ => return Ok(self.duplicate(ip, &answers, steps).await),
            }
        }
        if let Target::Address(ip) = target
            && is_guest(&neighbours, ip)
        {
            let cause = format!("{ip} is a guest of this host, and is not reached over the fabric");
            return Ok(steps.end(Verdict::NoRoute, "route", Diagnosis::new(cause, "")));
        }
        steps.unanswered(&addresses);
        Ok(self.explain_silence(target, earlier, steps).await)
    }

    async fn reachable(
        &self,
        ip: IpAddr,
        answer: LinkAddr,
        earlier: Option<&Neighbour>,
        mut steps: Steps,
    ) -> Reachability {
        let path = timeout(DETAIL_PATIENCE, self.path(answer.gid));
        let (name, path) = tokio::join!(self.name_of(answer), path);
        steps.push(Finding::ok("address", format!("{name} answers for {ip}")));
        if let Some(before) = earlier.and_then(port_of).filter(|guid| *guid != answer.gid.guid()) {
            steps.push(Finding::note("address", format!("port {before} had it before")));
        }
        steps.reachable(path.unwrap_or(Record::Withheld))
    }

    async fn duplicate(&self, ip: IpAddr, answers: &[LinkAddr], steps: Steps) -> Reachability {
        let mut names = Vec::new();
        for answer in answers {
            names.push(self.name_of(*answer).await);
        }
        let cause = format!("{} answer for {ip}", names.join(" and "));
        let cure = "give each node its own address; if these are ports of one host, set \
                    net.ipv4.conf.all.arp_ignore=1 there";
        steps.end(Verdict::DuplicateAddress, "address", Diagnosis::new(cause, cure))
    }

    async fn explain_silence(
        &self,
        target: Target,
        earlier: Option<&Neighbour>,
        mut steps: Steps,
    ) -> Reachability {
        let port = match (target, earlier) {
            (Target::Port(guid), _) => Some(guid),
            (Target::Address(_), None) => None,
            (Target::Address(ip), Some(entry)) => port_of(entry).inspect(|guid| {
                let seconds = entry.silence.as_secs();
                let text = format!("port {guid} had {ip}, and was last heard {seconds} s ago");
                steps.push(Finding::note("address", text));
            }),
        };
        let answer = timeout(SA_PATIENCE, self.sa.read(Query::class_port_info())).await;
        if let Err(_) | Ok(Err(QueryError::NoAnswer | QueryError::PortDown)) = answer {
            let fault = diagnosis::sa_silent(&self.link.port);
            return steps.end(Verdict::SmUnreachable, "subnet manager", fault);
        }
        let text = format!("it answers at LID {}", self.link.port.sm_lid);
        steps.push(Finding::ok("subnet manager", text));
        match port {
            Some(guid) => steps.judge(&self.link, guid, &self.records_of(guid).await),
            None => steps.unknown_port(&self.link),
        }
    }

    async fn records_of(&self, guid: Guid) -> PeerRecords {
        let gid = Gid::new(self.link.port.gid.prefix(), guid);
        let membership = Query::membership(self.link.group.mgid, gid);
        let membership = self.read(membership, McMemberRecord::parse);
        let (node, path, membership) = tokio::join!(self.node(guid), self.path(gid), membership);
        let port = match &node {
            Record::Found(node) => {
                self.read(Query::port_info(node.lid, node.port), PortInfoRecord::parse).await
            }
            _ => Record::Withheld,
        };
        PeerRecords { node, port, path, membership }
    }

    async fn name_of(&self, address: LinkAddr) -> String {
        let (guid, qpn) = (address.gid.guid(), address.qpn);
        match timeout(DETAIL_PATIENCE, self.node(guid)).await {
            Ok(Record::Found(node)) => format!("port {guid} ({:?}, QPN {qpn})", node.description),
            _ => format!("port {guid} (QPN {qpn})"),
        }
    }

    async fn node(&self, guid: Guid) -> Record<NodeRecord> {
        self.read(Query::node(guid), NodeRecord::parse).await
    }

    async fn path(&self, to: Gid) -> Record<PathRecord> {
        let LocalEnd { port, group, .. } = &self.link;
        self.read(Query::path(port.gid, to, group.pkey), PathRecord::parse).await
    }

    async fn read<T>(&self, query: Query, parse: fn(&[u8]) -> Result<T, ParseError>) -> Record<T> {
        match self.sa.read(query).await.as_deref() {
            Ok([]) | Err(QueryError::Refused(Status::INVALID_GID)) => Record::Absent,
            Ok([first, ..]) => parse(first).map_or(Record::Withheld, Record::Found),
            Err(_) => Record::Withheld,
        }
    }

    async fn ask_packet_thread<T: Send + 'static>(
        &self,
        request: impl FnOnce(Box<dyn FnOnce(T) + Send>) -> Command,
    ) -> Result<T, Refusal> {
        let answer = self.inbox.ask(self.interface, request).await;
        answer.ok_or_else(|| Refusal::new(Code::Unavailable, "the interface has been removed"))
    }
}

/// The peer that last had this address, or that was last heard from this port.
fn last_heard(neighbours: &[Neighbour], target: Target) -> Option<&Neighbour> {
    let fitting = neighbours.iter().filter(|entry| match target {
        Target::Address(ip) => port_of(entry).is_some() && entry.ips.contains(&ip),
        Target::Port(guid) => port_of(entry) == Some(guid),
    });
    fitting.min_by_key(|entry| entry.silence)
}

fn port_of(entry: &Neighbour) -> Option<Guid> {
    match entry.kind {
        NeighbourKind::Peer { address, .. } => Some(address.gid.guid()),
        NeighbourKind::Guest { .. } => None,
    }
}

fn is_guest(neighbours: &[Neighbour], address: IpAddr) -> bool {
    neighbours.iter().any(|entry| port_of(entry).is_none() && entry.ips.contains(&address))
}

/// The last address that a port claimed, and the one that its GUID gives it (RFC 4391, 8).
fn addresses_of(guid: Guid, earlier: Option<&Neighbour>) -> Vec<IpAddr> {
    let link_local = Identity::Port(guid).link_local();
    let claimed = earlier.and_then(|entry| entry.ips.iter().copied().find(|ip| *ip != link_local));
    claimed.into_iter().chain([link_local.into()]).collect()
}
