//! The keys of `macvlan` that shape the pod's link. Those that would leave the pod cut off are
//! refused before anything is made.

use datapath::macs;
use netlink::{Link, Netlink};
use serde_json::Value;
use wire::{LinkAddr, Mac};

use super::daemon::Daemon;
use super::error::{Code, Result};
use super::request::{Network, arguments, go_setting, unsupported, variable};
use crate::config::value;
use crate::diagnosis::Diagnosis;
use crate::report::{InterfaceStatus, NeighbourKind};

pub struct LinkSettings {
    pub mtu: Option<u16>,
    /// `macvlan` ignores this key before its release 1.6, so we apply it ourselves.
    pub broadcast_queue: Option<u32>,
    mac: Option<Mac>,
}

impl LinkSettings {
    pub fn parse(network: &Network) -> Result<Self> {
        let fields = &network.fields;
        go_setting(fields, "mode", check_mode)?;
        let in_container = fields.get("linkInContainer").unwrap_or(&Value::Null);
        if !matches!(in_container, Value::Null | Value::Bool(false)) {
            let cure = "leave it out, or use the macvlan plugin itself for a master in the pod";
            return Err(unsupported("linkInContainer", in_container, cure));
        }
        let frames = |text: &str| {
            text.parse()
                .map_err(|_| value::invalid(text, "a queue's length", "give a whole number"))
        };
        Ok(Self {
            mtu: go_setting(fields, "mtu", value::mtu)?,
            broadcast_queue: go_setting(fields, "bcqueuelen", frames)?,
            mac: wanted_mac(network)?,
        })
    }

    /// Checks the settings against the link that the macvlan goes on, and the interface below that.
    pub fn check(
        &self,
        parent: &Link,
        interface: &InterfaceStatus,
        host: &Netlink,
        daemon: &Daemon<'_>,
    ) -> Result<()> {
        let most = parent.mtu.min(interface.mtu.unwrap_or(u32::MAX));
        if let Some(mtu) = self.mtu.filter(|&mtu| u32::from(mtu) > most) {
            return Err(Code::INVALID_CONFIGURATION.error(
                format!("`mtu` is {mtu}, and {} carries at most {most}", parent.name),
                "lower it, or raise the partition's MTU in the subnet manager's partitions.conf",
            ));
        }
        let Some(mac) = self.mac else { return Ok(()) };
        let address = interface.qpn.zip(interface.gid).map(|(qpn, gid)| LinkAddr { qpn, gid });
        let is_a_peers = || -> Result<bool> {
            let mut all = daemon.neighbours()?.into_iter();
            Ok(all.any(|own| own.kind == NeighbourKind::Peer && own.mac == mac))
        };
        let user = if mac == parent.mac || Some(mac) == interface.mac {
            "the host"
        } else if mac == macs::UNKNOWN_SENDER || Some(mac) == address.map(macs::daemon) {
            "the daemon"
        } else if host.secondary_macs(parent.index)?.contains(&mac) {
            "another guest"
        } else if macs::is_peer_kind(mac) && is_a_peers()? {
            "a peer"
        } else {
            return Ok(());
        };
        let cause = format!("{user} already has the MAC {mac} on {}", parent.name);
        Err(Code::INVALID_CONFIGURATION.error(cause, "give the pod another MAC, or none"))
    }
}

fn check_mode(mode: &str) -> std::result::Result<(), Diagnosis> {
    match mode {
        "bridge" | "private" | "vepa" => Ok(()),
        "passthru" => Err(Diagnosis::new(
            "passthru gives the pod the host's own MAC, so the daemon could not tell the two apart",
            "use the mode bridge",
        )),
        _ => Err(value::invalid(mode, "a macvlan's mode", "give bridge, private or vepa")),
    }
}

/// The MAC that `macvlan` will choose: the runtime's, or else that of CNI_ARGS, or the network's.
fn wanted_mac(network: &Network) -> Result<Option<Mac>> {
    let runtime = network.fields.get("runtimeConfig").and_then(Value::as_object);
    if let Some(mac) = runtime.map(|own| go_setting(own, "mac", mac)).transpose()?.flatten() {
        return Ok(Some(mac));
    }
    let all = variable("CNI_ARGS").unwrap_or_default();
    match arguments(&all).filter(|&(key, _)| key == "MAC").last() {
        None | Some((_, "")) => go_setting(&network.fields, "mac", mac),
        Some((_, text)) => mac(text)
            .map(Some)
            .map_err(|why| Code::INVALID_ENVIRONMENT.diagnosed(why.context("CNI_ARGS"))),
    }
}

/// Reads the forms that Go does: `02:00:00:00:00:01`, `02-00-00-00-00-01` and `0200.0000.0001`.
fn mac(text: &str) -> std::result::Result<Mac, Diagnosis> {
    let forms = [("-", 2), (".", 4)].into_iter();
    let mut bytes =
        forms.filter_map(|(mark, width)| value::hex_groups(&text.replace(mark, ":"), width));
    let mac = bytes.find_map(|bytes| bytes.try_into().ok()).map(Mac);
    mac.filter(|&mac| !mac.is_multicast() && mac != Mac::default()).ok_or_else(|| {
        let cure = "give six bytes of which the first is even, such as 02:00:00:00:00:01";
        value::invalid(text, "a unicast Ethernet address", cure)
    })
}
