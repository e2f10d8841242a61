//! ADD, DEL, CHECK, STATUS and GC (CNI specification, section 2).

use std::collections::HashSet;

use fabric_verbs::Verbs;
use netlink::{LinkKind, Netlink};
use serde_json::Value;
use wire::PKey;

use super::daemon::Daemon;
use super::error::{Code, Error, Result};
use super::macvlan::Macvlan;
use super::placement::{Parent, find_parent, is_ours};
use super::pod::Pod;
use super::records::{Record, Records};
use super::request::{Attachment, NEWEST_VERSION, Network, Object, Placement};
use super::result;
use crate::output::remark;
use crate::report::InterfaceStatus;

fn daemon(network: &Network) -> Daemon<'_> {
    Daemon { socket: &network.socket }
}

fn is_record_of(record: &Record, network: &Network, attachment: &Attachment) -> bool {
    record.network == network.name && record.attachment == *attachment
}

pub fn add(network: &Network) -> Result<Object> {
    let attachment = Attachment::from_environment()?;
    let placement = network.placement()?;
    let pod = Pod::from_environment()?;
    // This comes first, because undoing a failed ADD deletes whichever link has the name.
    pod.check_name_is_free(&attachment.ifname)?;
    let macvlan = Macvlan::find(network)?;

    let connect = || {
        let parent = claim_parent(network, &placement, &attachment)?;
        check_mtu(placement.mtu, &daemon(network).await_interface(&parent)?)?;
        check_not_enslaved(&parent)?;
        let make_link = || {
            let added = macvlan.add(&parent, placement.mtu)?;
            // The macvlan now holds its parent in the partition, which it may have left before.
            check_partition(&placement, &daemon(network).await_interface(&parent)?)?;
            pod.await_carrier(&attachment.ifname)?;
            if result::has_ipv6(&added) {
                pod.await_addresses(&attachment.ifname)?;
            }
            Ok(added)
        };
        make_link()
            .inspect_err(|_| log_cleanup_failure(macvlan.delete(&attachment, Some(&pod.namespace))))
    };
    let added = connect().inspect_err(|_| {
        log_cleanup_failure(release(network, |record| is_record_of(record, network, &attachment)));
    })?;
    Ok(match network.fields.get("prevResult") {
        Some(Value::Object(previous)) => result::chain(previous, added),
        _ => added,
    })
}

/// Records the pod on its interface, which is added if it is missing, and returns its name.
fn claim_parent(
    network: &Network,
    placement: &Placement,
    attachment: &Attachment,
) -> Result<String> {
    let records = Records::lock(&network.socket)?;
    let interfaces = daemon(network).interfaces()?;
    let mut records = records
        .ok_or_else(|| Code::TRY_AGAIN_LATER.error("the daemon has just started", "try again"))?;
    let parent = find_parent(placement, &interfaces, &Verbs::default())?;
    let name = match &parent {
        Parent::Existing(name) => name.clone(),
        Parent::Missing(_, pkey) => unused_name(*pkey, &interfaces),
    };
    // The record comes first: if we are killed, the runtime's DEL then finds the interface.
    records.pods.retain(|record| !is_record_of(record, network, attachment));
    records.pods.push(Record {
        network: network.name.clone(),
        attachment: attachment.clone(),
        parent: name.clone(),
    });
    records.save()?;
    if let Parent::Missing(port, pkey) = parent {
        daemon(network).add(&name, &port, pkey)?;
    }
    Ok(name)
}

/// Finds a free name, such as `ibcni0.8001`. The packages' udev rule covers the names that
/// start with `ib`.
fn unused_name(pkey: PKey, interfaces: &[InterfaceStatus]) -> String {
    let is_unused = |name: &String| {
        interfaces.iter().all(|interface| interface.name != *name)
            && nix::net::if_::if_nametoindex(name.as_str()).is_err()
    };
    (0_u32..).map(|n| format!("ibcni{n}.{:04x}", pkey.0)).find(is_unused).unwrap_or_default()
}

fn check_mtu(mtu: Option<u16>, parent: &InterfaceStatus) -> Result<()> {
    match (mtu, parent.mtu) {
        (Some(mtu), Some(most)) if u32::from(mtu) > most => Err(Code::INVALID_CONFIGURATION.error(
            format!("`mtu` is {mtu}, and {} carries at most {most}", parent.name),
            "lower it, or raise the partition's MTU in the subnet manager's partitions.conf",
        )),
        _ => Ok(()),
    }
}

fn check_partition(placement: &Placement, parent: &InterfaceStatus) -> Result<()> {
    match placement.pkey.zip(parent.pkey) {
        Some((wanted, present)) if !wanted.same_partition(present) => Err(Code::TRY_AGAIN_LATER
            .error(
                format!("{} has gone from partition {wanted} to {present}", parent.name),
                "create the pod again",
            )),
        _ => Ok(()),
    }
}

/// Linux refuses a macvlan on a port of a bond or a bridge, and its EBUSY would not say why.
fn check_not_enslaved(parent: &str) -> Result<()> {
    let master = || {
        let host = Netlink::open().ok()?;
        host.link_by_index(host.link_by_name(parent).ok()??.master?).ok()?
    };
    match master().filter(|master| matches!(master.kind, LinkKind::Bond { .. } | LinkKind::Bridge))
    {
        None => Ok(()),
        Some(master) => Err(Code::INVALID_CONFIGURATION.error(
            format!("{parent}, the interface on that partition, is a port of {}", master.name),
            format!("use the macvlan plugin itself, with {} as its master", master.name),
        )),
    }
}

pub fn delete(network: &Network) -> Result<()> {
    let attachment = Attachment::from_environment()?;
    let is_recorded = records_of(network)?.iter().any(|record| record.attachment == attachment);
    let was_added = is_recorded || network.fields.get("prevResult").is_some_and(Value::is_object);
    // After a failed ADD, a link of that name is another plugin's. A namespace that has gone took
    // its link with it.
    let namespace = Pod::from_environment().ok().filter(|_| was_added).map(|pod| pod.namespace);
    let deleted = match Macvlan::find(network) {
        Ok(macvlan) => macvlan.delete(&attachment, namespace.as_deref()),
        Err(missing) if was_added => Err(missing),
        Err(_) => Ok(()),
    };
    release(network, |record| is_record_of(record, network, &attachment)).and(deleted)
}

/// Drops some records, and removes the plugin's interfaces that then have no pod.
fn release(network: &Network, is_stale: impl Fn(&Record) -> bool) -> Result<()> {
    let Some(mut records) = Records::lock(&network.socket)? else { return Ok(()) };
    let released: Vec<_> = records.pods.extract_if(.., |record| is_stale(record)).collect();
    if !released.is_empty() {
        records.save()?;
    }
    // A daemon that is stopped must not keep a pod from being deleted. A later call tidies up.
    let interfaces = daemon(network).interfaces().unwrap_or_default();
    for interface in interfaces.iter().filter(|interface| is_ours(interface)) {
        let is_on_it = |record: &Record| record.parent == interface.name;
        if !records.pods.iter().any(is_on_it) {
            // The daemon remembers a guest for a while after it has gone, so the removal is forced
            // if we have just released a pod there. Otherwise its guests may be pods whose records
            // were lost.
            log_cleanup_failure(
                daemon(network).remove(&interface.name, released.iter().any(is_on_it)),
            );
        }
    }
    Ok(())
}

/// A failure to clean up must not take the place of the operation's own outcome.
fn log_cleanup_failure<T>(outcome: Result<T>) {
    if let Err(why) = outcome {
        remark(format_args!("ipoibd: while tidying up: {why}"));
    }
}

fn records_of(network: &Network) -> Result<Vec<Record>> {
    let mut pods = Records::lock(&network.socket)?.map(|records| records.pods).unwrap_or_default();
    pods.retain(|record| record.network == network.name);
    Ok(pods)
}

pub fn check(network: &Network) -> Result<()> {
    network.require_version("CHECK", "0.4.0")?;
    let attachment = Attachment::from_environment()?;
    Pod::from_environment()?;
    let record = records_of(network)?.into_iter().find(|record| record.attachment == attachment);
    let Some(Record { mut parent, .. }) = record else {
        let Attachment { container, ifname } = attachment;
        let cause = format!("{ifname} of {container} is not on the network {}", network.name);
        return Err(Code::UNKNOWN_CONTAINER.error(cause, "create the pod again"));
    };
    let (placement, interfaces) = (network.placement()?, daemon(network).interfaces()?);
    let is_as_recorded =
        |own: &InterfaceStatus| own.name == parent && check_partition(&placement, own).is_ok();
    // The interface may have been renamed under the pod. macvlan checks that it is the pod's.
    if !interfaces.iter().any(is_as_recorded)
        && let Ok(Parent::Existing(name)) = find_parent(&placement, &interfaces, &Verbs::default())
    {
        parent = name;
    }
    check_partition(&placement, &daemon(network).working_interface(&parent)?)?;
    Macvlan::find(network)?.check(&parent, &attachment.ifname)
}

pub fn status(network: &Network) -> Result<()> {
    network.require_version("STATUS", NEWEST_VERSION)?;
    let placement = network.placement()?;
    let with = |code| move |error| Error { code, ..error };
    let no_new_pods = with(Code::NOT_AVAILABLE);
    let has_pods = !records_of(network).map_err(no_new_pods)?.is_empty();
    let carries_traffic = || {
        let interfaces = daemon(network).interfaces()?;
        match find_parent(&placement, &interfaces, &Verbs::default())? {
            Parent::Existing(name) => daemon(network).working_interface(&name).map(drop),
            Parent::Missing(..) => Ok(()),
        }
    };
    carries_traffic().map_err(if has_pods {
        with(Code::LIMITED_CONNECTIVITY)
    } else {
        no_new_pods
    })?;
    Macvlan::find(network).map_err(no_new_pods)?.forward("STATUS")
}

/// Every step is tried, and the first failure is reported.
pub fn collect_garbage(network: &Network) -> Result<()> {
    network.require_version("GC", NEWEST_VERSION)?;
    let valid: HashSet<_> = network.valid_attachments()?.into_iter().collect();
    let macvlan = Macvlan::find(network)?;
    let mut freed = HashSet::new();
    let mut outcome = Ok(());
    for Record { attachment, .. } in records_of(network)? {
        // The reference plugins free no address at GC, so each stale attachment gets its DEL.
        // If that fails, the record stays for the next GC.
        if !valid.contains(&attachment) {
            let deleted = macvlan.delete(&attachment, None);
            freed.extend(deleted.is_ok().then_some(attachment));
            outcome = outcome.and(deleted);
        }
    }
    let is_freed =
        |record: &Record| record.network == network.name && freed.contains(&record.attachment);
    outcome.and(release(network, is_freed)).and(macvlan.forward("GC"))
}
