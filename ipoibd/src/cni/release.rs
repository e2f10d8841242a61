//! DEL and GC (CNI specification, section 2).

use std::collections::HashSet;
use std::time::{Duration, Instant};

use netlink::{Link, Netlink};
use serde_json::Value;

use super::daemon::{Daemon, is_ours};
use super::error::{Result, log_failure};
use super::macvlan::Macvlan;
use super::pod::{Pod, is_marked_for};
use super::records::{Record, Records};
use super::request::{Attachment, NEWEST_VERSION, Network, Object, variable};

/// The kernel destroys a deleted namespace in the background, and shows its macvlan until then.
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(3);
const FIRST_POLL: Duration = Duration::from_millis(50);

pub fn delete(config: Object) -> Result<()> {
    variable("CNI_CONTAINERID").and(variable("CNI_IFNAME"))?;
    match Network::parse(config).and_then(|own| Ok((own, Attachment::from_environment()?))) {
        Ok((network, attachment)) => delete_pod(&network, &attachment),
        // ADD was refused for the same reason, and so made nothing.
        refused => {
            log_failure(refused);
            Ok(())
        }
    }
}

fn delete_pod(network: &Network, attachment: &Attachment) -> Result<()> {
    let (daemon, records) = (Daemon::at(&network.socket), Records::beside(&network.socket));
    let pods = records.load();
    let is_known = pods.iter().flatten().any(|own| own.is_of(network, attachment))
        || network.fields.get("prevResult").is_some_and(Value::is_object);
    // After a refused ADD, a link of that name is another attachment's or another plugin's.
    let has_our_link = |pod: &Pod| {
        let Ok(Some(link)) = pod.link(&attachment.ifname) else { return false };
        is_marked_for(&link, network, attachment).unwrap_or_else(|| {
            is_known || (pods.is_none() && is_guest(&link, pod, &daemon).unwrap_or(false))
        })
    };
    let namespace = Pod::from_environment().ok().filter(has_our_link).map(|pod| pod.namespace);
    let deleted =
        Macvlan::find(network).and_then(|own| own.delete(attachment, namespace.as_deref()));
    if is_known || namespace.is_some() {
        // The record stays, so that the runtime's next DEL reports a failure too.
        deleted?;
    } else {
        // With no sign of a pod, this is most likely the mistake that made ADD fail.
        log_failure(deleted);
    }
    records.remove(|record| record.is_of(network, attachment));
    let patience = if namespace.is_some() { Duration::ZERO } else { NAMESPACE_PATIENCE };
    remove_idle_interfaces(&daemon, &records, patience);
    Ok(())
}

/// Whether the pod's link lies on one of the daemon's interfaces.
fn is_guest(link: &Link, pod: &Pod, daemon: &Daemon<'_>) -> Result<bool> {
    let host = Netlink::open()?;
    pod.show_to(&host);
    let mut children = host.foreign_children()?.into_iter();
    let same = children.find(|own| (own.index, own.mac) == (link.index, link.mac));
    let Some(parent) = same.and_then(|own| own.parent) else { return Ok(false) };
    Ok(daemon.interfaces()?.iter().any(|own| own.ifindex == Some(parent)))
}

/// Every step is tried, and the first failure is reported.
pub fn collect_garbage(network: &Network) -> Result<()> {
    network.require_version("GC", NEWEST_VERSION)?;
    let valid: HashSet<_> = network.valid_attachments()?.into_iter().collect();
    let (macvlan, records) = (Macvlan::find(network)?, Records::beside(&network.socket));
    let mut freed = HashSet::new();
    let mut outcome = Ok(());
    for Record { attachment, .. } in records.of(network) {
        // The reference plugins free no address at GC, so each stale attachment gets its DEL.
        // If that fails, the record stays for the next GC.
        if !valid.contains(&attachment) {
            let deleted = macvlan.delete(&attachment, None);
            freed.extend(deleted.is_ok().then_some(attachment));
            outcome = outcome.and(deleted);
        }
    }
    records.remove(|record| record.network == network.name && freed.contains(&record.attachment));
    remove_idle_interfaces(&Daemon::at(&network.socket), &records, NAMESPACE_PATIENCE);
    outcome.and(macvlan.forward("GC"))
}

/// Asks the daemon to remove the plugin's interfaces that have no recorded pod. It refuses where the
/// kernel shows a guest, and is then asked again for as long as `patience` lasts.
///
/// A daemon that is stopped must not keep a pod from being deleted. A later call tidies up.
pub fn remove_idle_interfaces(daemon: &Daemon<'_>, records: &Records, patience: Duration) {
    let interfaces = daemon.interfaces().unwrap_or_default();
    let mut ours: Vec<_> = interfaces.into_iter().filter(is_ours).map(|own| own.name).collect();
    let (deadline, mut pause) = (Instant::now() + patience, FIRST_POLL);
    loop {
        let used: HashSet<_> = records.load().into_iter().flatten().map(|own| own.parent).collect();
        ours.retain(|name| !used.contains(name));
        ours.retain(|name| {
            let outcome = daemon.remove_unless_used(name);
            let has_guests = matches!(outcome, Ok(false));
            log_failure(outcome);
            has_guests
        });
        let left = deadline.saturating_duration_since(Instant::now());
        if ours.is_empty() || left.is_zero() {
            return;
        }
        std::thread::sleep(pause.min(left));
        pause *= 2;
    }
}
