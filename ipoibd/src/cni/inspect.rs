//! CHECK and STATUS (CNI specification, section 2).

use fabric_verbs::Verbs;
use netlink::Netlink;

use super::daemon::Daemon;
use super::error::{Code, Error, Result};
use super::link_settings::LinkSettings;
use super::macvlan::Macvlan;
use super::parent::{Parent, working};
use super::placement::{Place, Placement};
use super::pod::{Pod, is_marked_for};
use super::records::Records;
use super::request::{Attachment, NEWEST_VERSION, Network};

pub fn check(network: &Network) -> Result<()> {
    network.require_version("CHECK", "0.4.0")?;
    let attachment = Attachment::from_environment()?;
    let link = Pod::from_environment()?.link(&attachment.ifname)?;
    let mut records = Records::beside(&network.socket).of(network).into_iter();
    let record = records.find(|record| record.attachment == attachment);
    let unknown = || {
        let Attachment { container, ifname } = &attachment;
        let cause = format!("{ifname} of {container} is not on the network {}", network.name);
        Code::UNKNOWN_CONTAINER.error(cause, "create the pod again")
    };
    let is_marked = link.and_then(|link| is_marked_for(&link, network, &attachment));
    if !is_marked.unwrap_or(record.is_some()) {
        return Err(unknown());
    }
    let placement = Placement::parse(network)?;
    let interfaces = Daemon::at(&network.socket).interfaces()?;
    let recorded = record.filter(|_| placement.master.is_none());
    let parent = match recorded.map(|record| Parent::interface(&record.parent, placement.pkey)) {
        Some(parent) if parent.interface_among(interfaces.clone()).is_ok() => parent,
        // The interface may have been renamed under the pod.
        recorded => {
            match (placement.find(&interfaces, &Netlink::open()?, &Verbs::default()), recorded) {
                (Ok(Place::Existing(parent)), _) | (_, Some(parent)) => parent,
                (place, None) => return Err(place.err().unwrap_or_else(unknown)),
            }
        }
    };
    working(parent.interface_among(interfaces)?)?;
    Macvlan::find(network)?.check(&parent.name, &attachment.ifname)
}

pub fn status(network: &Network) -> Result<()> {
    network.require_version("STATUS", NEWEST_VERSION)?;
    let placement = Placement::parse(network)?;
    LinkSettings::parse(network)?;
    let with = |code| move |error| Error { code, ..error };
    let no_new_pods = with(Code::NOT_AVAILABLE);
    let has_pods = !Records::beside(&network.socket).of(network).is_empty();
    let carries_traffic = || {
        let (interfaces, host) = (Daemon::at(&network.socket).interfaces()?, Netlink::open()?);
        match placement.find(&interfaces, &host, &Verbs::default())? {
            Place::Existing(parent) => {
                parent.usable_link(&working(parent.interface_among(interfaces)?)?, &host).map(drop)
            }
            Place::Missing(..) => Ok(()),
        }
    };
    carries_traffic().map_err(if has_pods {
        with(Code::LIMITED_CONNECTIVITY)
    } else {
        no_new_pods
    })?;
    Macvlan::find(network).map_err(no_new_pods)?.forward("STATUS")
}
