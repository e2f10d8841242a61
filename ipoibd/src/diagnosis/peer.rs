//! What the SA's records say of a peer that does not answer.

use std::net::IpAddr;

use fabric::PortInfo;
use wire::Guid;
use wire::sa::{McMemberRecord, NodeRecord, PathRecord, PortInfoRecord};

use super::Diagnosis;
use crate::report::{Finding, Reachability, Verdict};

/// The port and the broadcast group through which a peer is asked for.
pub struct LocalEnd {
    pub port: PortInfo,
    pub group: McMemberRecord,
    pub is_limited: bool,
}

/// What came of one query.
#[derive(Clone, Debug, PartialEq)]
pub enum Record<T> {
    Found(T),
    Absent,
    /// The SA refused or ignored it, as some do for an untrusted port.
    Withheld,
}

pub struct PeerRecords {
    pub node: Record<NodeRecord>,
    pub port: Record<PortInfoRecord>,
    /// The path from our port, in our partition.
    pub path: Record<PathRecord>,
    /// The peer's membership of our broadcast group.
    pub membership: Record<McMemberRecord>,
}

/// The findings so far, which each way of ending turns into a report.
#[derive(Default)]
pub struct Steps(Vec<Finding>);

impl Steps {
    pub fn push(&mut self, step: Finding) {
        self.0.push(step);
    }

    pub fn end(mut self, verdict: Verdict, step: &str, fault: Diagnosis) -> Reachability {
        self.push(Finding::fault(step, fault));
        Reachability { verdict, steps: self.0 }
    }

    pub fn unanswered(&mut self, addresses: &[IpAddr]) {
        for ip in addresses {
            let protocol = if ip.is_ipv4() { "ARP" } else { "neighbour discovery" };
            let cause = format!("{protocol} for {ip} gets no answer");
            self.push(Finding::fault("address", Diagnosis::new(cause, "")));
        }
    }

    pub fn reachable(mut self, path: Record<PathRecord>) -> Reachability {
        self.push(match path {
            Record::Found(path) => describe_path(&path),
            _ => Finding::note(
                "path",
                "the SA gives none now, so only one that is known can be used",
            ),
        });
        Reachability { verdict: Verdict::Reachable, steps: self.0 }
    }

    pub fn unknown_port(self, link: &LocalEnd) -> Reachability {
        let cause = "no port has been heard with that address, so it is not known whether its \
                     port is up or in the broadcast group";
        let limited = if link.is_limited { ", as a full member since we are limited" } else { "" };
        let cure = format!(
            "check the address, and that its node is in partition {}{limited}; give `ipoibd \
             diagnose` its port's GUID, from `ibstat` there, to learn more",
            link.group.pkey.full()
        );
        self.end(Verdict::NoAnswer, "peer's port", Diagnosis::new(cause, cure))
    }

    pub fn judge(mut self, link: &LocalEnd, guid: Guid, records: &PeerRecords) -> Reachability {
        if let Err(fault) = self.judge_port(guid, records) {
            return self.end(Verdict::PortDown, "peer's port", fault);
        }
        match &records.path {
            Record::Found(path) => self.push(describe_path(path)),
            Record::Withheld => self.push(Finding::note("path", "the SA does not say")),
            Record::Absent => {
                let (verdict, fault) = without_a_path(link, guid, &records.membership);
                return self.end(verdict, "partition", fault);
            }
        }
        self.end(Verdict::NoAnswer, "broadcast group", with_a_path(link, records))
    }

    /// A virtual function has no NodeRecord of its own, so any record shows that a port is there.
    fn judge_port(&mut self, guid: Guid, records: &PeerRecords) -> Result<(), Diagnosis> {
        const STEP: &str = "peer's port";
        let step = match (&records.node, &records.path, &records.membership) {
            (Record::Found(NodeRecord { description, lid, .. }), ..) => {
                if matches!(records.port, Record::Found(port) if port.state != PortInfoRecord::ACTIVE)
                {
                    let cause = format!("port {guid} ({description:?}) is not active");
                    return Err(Diagnosis::new(cause, "read the subnet manager's log"));
                }
                Finding::ok(STEP, format!("port {guid} ({description:?}) is up, with LID {lid}"))
            }
            (_, Record::Found(_), _) | (.., Record::Found(_)) => {
                Finding::ok(STEP, format!("port {guid} is up"))
            }
            (Record::Withheld, Record::Withheld, _) => {
                Finding::note(STEP, format!("the SA does not say whether port {guid} is up"))
            }
            _ => {
                return Err(Diagnosis::new(
                    format!("port {guid} is not on the fabric"),
                    "check that its node runs, and its cable, with `ibstat` there; if it is \
                     active, the SA hides it because we share no partition with it",
                ));
            }
        };
        self.push(step);
        Ok(())
    }
}

fn describe_path(path: &PathRecord) -> Finding {
    let (mtu, rate) = (path.mtu.value.clamped(), path.rate.value);
    Finding::ok(
        "path",
        format!("it leads to LID {}, with SL {}, MTU {mtu} and {rate}", path.dlid, path.sl),
    )
}

/// Explains a missing path. Only a trusted port may read P_Key tables, so the broadcast group tells
/// the cases apart: a limited member can join it, and a port outside the partition cannot.
fn without_a_path(
    link: &LocalEnd,
    guid: Guid,
    membership: &Record<McMemberRecord>,
) -> (Verdict, Diagnosis) {
    let pkey = link.group.pkey.full();
    let (verdict, cause, cure) = match (link.is_limited, membership) {
        (false, _) => (
            Verdict::OtherPartition,
            format!("port {guid} is not in partition {pkey}"),
            "add it to that partition",
        ),
        (true, Record::Found(_)) => (
            Verdict::BothLimited,
            format!("port {guid} and ours are both limited members of partition {pkey}"),
            "make one of them a full member",
        ),
        (true, _) => (
            Verdict::OtherPartition,
            format!("port {guid} is not in partition {pkey}, or is limited there as we are"),
            "make it a full member",
        ),
    };
    (verdict, Diagnosis::new(cause, format!("{cure} in the subnet manager's partitions.conf")))
}

fn with_a_path(link: &LocalEnd, records: &PeerRecords) -> Diagnosis {
    let group_mtu = link.group.mtu.value.clamped();
    match (&records.membership, &records.port) {
        (Record::Found(_), _) => Diagnosis::new(
            "its port is up and in the broadcast group, and still nothing answers",
            "on that node, check the interface's addresses and firewall, and that its ipoibd \
             has not crashed or hung",
        ),
        (Record::Absent, Record::Found(port)) if port.mtu < group_mtu => Diagnosis::new(
            format!(
                "its port is up, and not in the broadcast group: its MTU is {} and the group's is \
                 {group_mtu}",
                port.mtu
            ),
            "raise that port's MTU, or lower mtu= on the partition in partitions.conf",
        ),
        (Record::Absent, _) => Diagnosis::new(
            "its port is up, and not in the broadcast group, so no IPoIB runs there on our partition",
            "on that node, start ipoibd or raise ib0 with our P_Key; `ipoibd doctor` there says \
             what stops it",
        ),
        (Record::Withheld, _) => Diagnosis::new(
            "the SA does not say whether its port is in the broadcast group",
            "run `ipoibd doctor` on that node",
        ),
    }
}

#[cfg(test)]
mod tests {
    use fabric_soft::{AdapterConfig, Subnet};
    use wire::sa::Selected;
    use wire::{Lid, Mtu};

    use super::*;

    /// One letter for each of the node, port, path and member records: `+` is found, `-` absent
    /// and `?` withheld. The port may also be `i` for initializing, or `m` for a small MTU.
    fn judge(is_limited: bool, letters: &str) -> Reachability {
        fn record<T>(letter: u8, found: T) -> Record<T> {
            match letter {
                b'-' => Record::Absent,
                b'?' => Record::Withheld,
                _ => Record::Found(found),
            }
        }
        let letters = letters.as_bytes();
        let state = if letters[1] == b'i' { 2 } else { PortInfoRecord::ACTIVE };
        let mtu = if letters[1] == b'm' { Mtu::B2048 } else { Mtu::B4096 };
        let records = PeerRecords {
            node: record(letters[0], NodeRecord::default()),
            port: record(letters[1], PortInfoRecord::new(Lid(3), 1, state, mtu)),
            path: record(letters[2], PathRecord::default()),
            membership: record(letters[3], McMemberRecord::default()),
        };
        let port = Subnet::default().add_adapter(AdapterConfig::default()).info();
        let group = McMemberRecord { mtu: Selected::exactly(Mtu::B4096), ..Default::default() };
        Steps::default().judge(&LocalEnd { port, group, is_limited }, Guid(1), &records)
    }

    #[test]
    fn each_set_of_records_has_its_verdict() {
        use Verdict::{BothLimited, NoAnswer, OtherPartition, PortDown};
        for (is_limited, letters, verdict, words) in [
            (false, "-?--", PortDown, "not on the fabric"),
            (false, "??-?", PortDown, "not on the fabric"),
            (false, "+i--", PortDown, "not active"),
            (false, "++--", OtherPartition, "not in partition"),
            (false, "++-+", OtherPartition, "not in partition"),
            (true, "++--", OtherPartition, "or is limited"),
            (true, "++-+", BothLimited, "both limited"),
            // They can talk in no partition, so OpenSM hides the node.
            (true, "-?-+", BothLimited, "both limited"),
            (false, "++++", NoAnswer, "up and in the broadcast group"),
            (false, "+++-", NoAnswer, "not in the broadcast group"),
            (false, "+m+-", NoAnswer, "its MTU is 2048"),
            // A virtual function.
            (false, "-?+-", NoAnswer, "not in the broadcast group"),
            (false, "????", NoAnswer, "does not say"),
        ] {
            let report = judge(is_limited, letters);
            let last = &report.steps.last().unwrap().text;
            assert!(report.verdict == verdict && last.contains(words), "{letters}: {report:?}");
        }
    }
}
