//! What a takeover would cut off. Each of these refuses it, unless it is forced.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use anyhow::Result;
use fabric::PortName;
use netlink::{CmId, IpSocket, KernelIpoib, Link, Netlink, NextHop, RdmaDevice};

use super::Remarks;
use crate::diagnosis::Diagnosis;

pub fn to_takeover(
    kernel: &KernelIpoib,
    link: &Link,
    port: &PortName,
    netlink: &Netlink,
) -> Result<Vec<Diagnosis>> {
    let name = &link.name;
    let addresses = netlink.addresses(link.index)?;
    let addresses: Vec<_> = addresses.iter().map(|own| own.cidr.address).collect();
    let mut remarks = Remarks::default();

    let cm_ids = RdmaDevice::open(&port.device)?.map(|mut device| device.cm_ids()).transpose()?;
    let dependent = cm_ids.iter().flatten().filter(|id| depends_on(id, port.port, &addresses));
    remarks.about(
        dependent.map(user_of).collect::<BTreeSet<_>>(),
        |users| format!("rdma_cm is in use on {port} by {users}, and it cannot use a TAP"),
        "keep the kernel's interface, and run ipoibd beside it",
    );
    // An idle mount has no id, and makes one at the next access.
    let mounts = fs::read("/proc/thread-self/mounts").unwrap_or_default();
    let is_reached_here = |server| {
        let next_hop = netlink.next_hop(server, None);
        matches!(next_hop, Ok(Some(NextHop::Link { index, .. })) if index == link.index)
    };
    let mounts = String::from_utf8_lossy(&mounts);
    remarks.about(
        mounts.lines().filter_map(rdma_mount).filter(|own| is_reached_here(own.1)).map(|own| own.0),
        |all| format!("NFS/RDMA needs rdma_cm on {name} for {all}, and that cannot use a TAP"),
        "mount with proto=tcp, or run ipoibd beside the kernel's interface",
    );
    let is_cut_off = |ib: &KernelIpoib| {
        kernel.parent.is_none() && link.up && ib.guid == kernel.guid && ib.parent.is_some() && ib.up
    };
    let foreign = netlink.foreign_kernel_ipoib()?.into_iter().map(|(_, ib)| ib);
    remarks.about(
        foreign.filter(is_cut_off).map(|ib| ib.name),
        |all| format!("{name} would take down its children in other namespaces: {all}"),
        "stop their containers first",
    );
    remarks.about(
        netlink.links_over(link.index)?,
        |all| format!("{all} would go on sending through the kernel's interface"),
        "delete those links, and make them again afterwards",
    );
    remarks.about(
        netlink::chains_tied_to(link)?.iter().map(|(table, chain)| format!("{table} {chain}")),
        |all| format!("nftables knows {name} by its index, which changes, in the chains {all}"),
        "write `iifname` and `oifname` for `iif` and `oif`, or load the rules again afterwards",
    );
    let is_tied = |own: &IpSocket| own.is_tcp && own.interface == Some(link.index);
    remarks.about(
        IpSocket::list()?.into_iter().filter(is_tied).filter_map(|own| own.peer),
        |all| format!("the connections to {all} would hang, being bound to the index of {name}"),
        "close them, or connect to an address that is not link-local",
    );
    remarks.when(
        netlink.hides_routes(link.index)?,
        format!("the routes that use the nexthop objects of {name} would be lost"),
        "set the sysctl net.ipv4.nexthop_compat_mode to 1",
    );
    remarks.when(
        !link.up && !addresses.is_empty(),
        format!("{name} is down, and its addresses would come into use"),
        "set it up, or remove them",
    );
    Ok(remarks.0)
}

/// The folder and the server of a mount of NFS over RDMA, from its line in the table of mounts.
fn rdma_mount(line: &str) -> Option<(&str, IpAddr)> {
    let [_, folder, _, options, ..] = *line.split(' ').collect::<Vec<_>>() else { return None };
    let option = |key| options.split(',').find_map(|option| option.strip_prefix(key));
    option("proto=").filter(|protocol| protocol.starts_with("rdma"))?;
    Some((folder, option("addr=")?.split('%').next()?.parse().ok()?))
}

/// A listener on every address would lose this interface's too.
fn depends_on(id: &CmId, port: u8, addresses: &[IpAddr]) -> bool {
    id.port.is_none_or(|own| own == u32::from(port))
        && (addresses.contains(&id.source) || (id.source.is_unspecified() && !addresses.is_empty()))
}

fn user_of(id: &CmId) -> String {
    // The service cannot see other users' processes.
    let process = |pid| match fs::read_to_string(format!("/proc/{pid}/comm")) {
        Ok(name) => format!("process {pid} ({:?})", name.trim()),
        Err(_) => format!("process {pid}"),
    };
    let module = id.module.as_ref().map(|name| format!("the module {name}"));
    module.or(id.pid.map(process)).unwrap_or_else(|| "a process".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_counts_if_its_own_transport_is_rdma() {
        for (options, server) in [
            (
                "rw,vers=3,proto=rdma,port=20049,mountaddr=10.9.0.1,mountproto=tcp,addr=10.0.0.1",
                Some("10.0.0.1"),
            ),
            ("rw,vers=4.2,proto=rdma6,clientaddr=fd00::2,addr=fd00::1", Some("fd00::1")),
            ("rw,vers=4.2,proto=tcp,addr=10.0.0.1", None),
        ] {
            let line = format!("server:/ /home nfs {options} 0 0");
            assert_eq!(rdma_mount(&line), server.map(|ip| ("/home", ip.parse().unwrap())));
        }
    }

    #[test]
    fn an_id_depends_on_the_interface_that_has_its_address_and_a_listener_on_all() {
        let own = ["10.0.0.2".parse().unwrap()];
        for (port, source, depends) in [
            (Some(1), "10.0.0.2", true),
            (None, "0.0.0.0", true),
            (None, "::", true),
            (Some(1), "10.0.1.2", false),
            (Some(2), "10.0.0.2", false),
        ] {
            let id = CmId {
                module: Some("ko2iblnd".into()),
                pid: None,
                port,
                source: source.parse().unwrap(),
            };
            assert_eq!(
                (depends_on(&id, 1, &own), depends_on(&id, 1, &[])),
                (depends, false),
                "{id:?}"
            );
        }
    }
}
