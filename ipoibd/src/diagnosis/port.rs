//! Why a port cannot carry a partition, or join its broadcast group.

use fabric::{PortInfo, PortState};
use wire::PKey;
use wire::sa::{McMemberRecord, Status};

use super::Diagnosis;

/// The P_Key index and entry with which the port carries `pkey`'s partition (that at index 0,
/// for `None`), or the first reason why it cannot.
pub fn usable_pkey(port: &PortInfo, pkey: Option<PKey>) -> Result<(u16, PKey), Diagnosis> {
    port_active(port)?;
    let Some(pkey) = pkey.or(port.pkeys.first().copied()).filter(|pkey| pkey.is_valid()) else {
        let cure = format!("name a partition with `pkey` ({})", partitions(port));
        return Err(Diagnosis::new("the port has no P_Key at index 0", cure));
    };
    port.find_pkey(pkey).ok_or_else(|| {
        Diagnosis::new(
            format!("P_Key {} is not in the port's table ({})", pkey.full(), partitions(port)),
            format!(
                "add port {} to that partition in the subnet manager's partitions.conf",
                port.gid.guid()
            ),
        )
    })
}

/// Whether the port is active and knows its subnet manager.
pub fn port_active(port: &PortInfo) -> Result<(), Diagnosis> {
    match port.state {
        PortState::Down if port.gid.guid().0 == 0 => Err(Diagnosis::new(
            "the port has no GUID, as a new virtual function has none",
            "give it one on its physical function, with `ip link set ib0 vf N port_guid GUID`",
        )),
        PortState::Down => Err(Diagnosis::new(
            "the port is down, with no physical link",
            "check the cable and the switch's port",
        )),
        PortState::Armed => Err(Diagnosis::new(
            "the subnet manager has not finished activating the port",
            "if this lasts, read the subnet manager's log",
        )),
        PortState::Active if port.sa_address().is_some() => Ok(()),
        PortState::Init | PortState::Active => Err(Diagnosis::new(
            "the port has a link, but no subnet manager has configured it",
            "start one, such as opensm, on a host or switch of this fabric",
        )),
    }
}

fn partitions(port: &PortInfo) -> String {
    let valid = port.pkeys.iter().filter(|pkey| pkey.is_valid());
    let keys: Vec<_> = valid.map(PKey::to_string).collect();
    if keys.is_empty() { "it is empty".into() } else { format!("it has {}", keys.join(", ")) }
}

/// Explains requests that time out. The port stays active when its subnet manager dies.
pub fn sa_silent(port: &PortInfo) -> Diagnosis {
    Diagnosis::new(
        format!("the subnet manager at LID {} does not answer", port.sm_lid),
        "check with `sminfo` that one is running, and start opensm if not",
    )
}

/// Why the SA answered a broadcast join, or a query of that group, with `status`. `group` is
/// what that query found, if anything.
pub fn broadcast_refused(
    status: Status,
    port: &PortInfo,
    pkey: PKey,
    group: Option<&McMemberRecord>,
) -> Diagnosis {
    if let Some(Err(misfit)) = group.map(|group| group_fits(port, group)) {
        return misfit;
    }
    let refusal = format!("the subnet administrator refused the broadcast group with {status}");
    match status {
        // A join that cannot create the group lacks the components to do so.
        Status::INSUFFICIENT_COMPONENTS | Status::NO_RECORDS if group.is_none() => Diagnosis::new(
            format!("partition {} has no broadcast group", pkey.full()),
            "add `ipoib` to it in the subnet manager's partitions.conf",
        ),
        // The kernel on the subnet manager's port answers so once the manager has gone.
        Status::BAD_ATTRIBUTE => sa_silent(port),
        Status::BUSY | Status::NO_RESOURCES => {
            Diagnosis::new(refusal, "if this lasts, read the subnet manager's log")
        }
        _ => Diagnosis::new(
            refusal,
            "check the partition's members, MTU and rate, and read the subnet manager's log",
        ),
    }
}

/// Whether the port is large and fast enough for the group.
pub fn group_fits(port: &PortInfo, group: &McMemberRecord) -> Result<(), Diagnosis> {
    let (mtu, ours) = (group.mtu.value.clamped(), port.active_mtu.min(port.max_mtu));
    if mtu > ours {
        return Err(Diagnosis::new(
            format!("the group's MTU is {mtu} and this port's is {ours}"),
            format!(
                "set mtu={} on partition {} in partitions.conf, or raise the port's MTU",
                ours.0,
                group.pkey.full()
            ),
        ));
    }
    let rate = group.rate.value;
    if port.mbps != 0 && rate.mbps().is_some_and(|mbps| mbps > port.mbps) {
        let ours = f64::from(port.mbps) / 1000.0;
        return Err(Diagnosis::new(
            format!("the group's rate is {rate} and this port's is {ours} Gb/s"),
            format!(
                "check the link's width and speed with `ibstat`, or lower rate= on partition {} \
                 in partitions.conf",
                group.pkey.full()
            ),
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use fabric_soft::{AdapterConfig, Subnet};
    use wire::{Gid, Guid};

    use super::*;

    #[test]
    fn a_virtual_function_without_a_guid_is_not_blamed_on_the_cable() {
        let active = Subnet::default().add_adapter(AdapterConfig::default()).info();
        let down = PortInfo { state: PortState::Down, ..active };
        assert!(port_active(&down).unwrap_err().cure.contains("cable"));
        let unnamed = PortInfo { gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(0)), ..down };
        assert!(port_active(&unnamed).unwrap_err().cure.contains("port_guid"));
    }
}
