//! What the daemon is told, and how it prints as a file.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use datapath::PacketOptions;
use netlink::{Cidr, Route};
use wire::PKey;

use super::device::DeviceChoice;
use super::dhcp::DhcpClientId;
use super::template::RouteTemplate;

/// Where the control socket is, unless the settings say otherwise.
pub const DEFAULT_SOCKET: &str = "/run/ipoibd/control.sock";
/// A kernel driver moves packets ahead of every process, and this comes nearest to that.
pub(super) const DEFAULT_NICE: i8 = -20;
/// Eight ports with 128 partitions each.
pub const MOST_INTERFACES: usize = 1024;

/// All that one daemon is told. It prints as a file that reads back as itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub socket: PathBuf,
    /// The name or number of the group that may use the socket; else the daemon's own.
    pub socket_group: Option<String>,
    pub metrics: Option<SocketAddr>,
    /// Zero turns the audit off, and `None` leaves the interval to the join engine.
    pub audit_interval: Option<Duration>,
    pub interfaces: Vec<InterfaceConfig>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: DEFAULT_SOCKET.into(),
            socket_group: None,
            metrics: None,
            audit_interval: None,
            interfaces: Vec::new(),
        }
    }
}

/// An `[[interface]]` table. It may hold a pattern, placeholders and host names, which
/// `crate::plan` replaces before the daemon makes an interface from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceConfig {
    pub name: String,
    pub device: Option<DeviceChoice>,
    pub port: Option<u8>,
    /// Always has the membership bit, however it was written. `None` follows index 0.
    pub pkey: Option<PKey>,
    pub addresses: Vec<Cidr>,
    pub routes: Vec<Route>,
    /// The whole list in place of `addresses`, if an entry has a placeholder or a host name.
    pub address_templates: Vec<String>,
    /// The same for `routes`.
    pub route_templates: Vec<RouteTemplate>,
    pub mtu: Option<u16>,
    pub offload: bool,
    pub persist: bool,
    pub wait_for_device: bool,
    /// Whether `ipoibd wait` passes over the interface while its device is absent.
    pub optional: bool,
    /// Whether the host keeps off the link, which then serves only containers and VMs.
    pub guests_only: bool,
    pub shared: bool,
    pub workers: usize,
    /// The processor of each worker. A shorter list is used again from its start.
    pub cpu: Vec<usize>,
    pub nice: i8,
    pub rx_buffers: Option<u32>,
    pub tx_buffers: Option<u32>,
    pub dhcp_client_id: DhcpClientId,
    /// The longest that the packet thread stays awake for a packet that it expects.
    pub busy_poll: Option<Duration>,
    pub nap: bool,
    pub drop_superseded_acks: bool,
    /// The included file that has the table, unless the main file does.
    pub included_from: Option<PathBuf>,
}

impl Default for InterfaceConfig {
    fn default() -> Self {
        Self {
            name: "ipoib0".into(),
            device: None,
            port: None,
            pkey: None,
            addresses: Vec::new(),
            routes: Vec::new(),
            address_templates: Vec::new(),
            route_templates: Vec::new(),
            mtu: None,
            offload: true,
            persist: false,
            wait_for_device: false,
            optional: false,
            guests_only: false,
            shared: false,
            workers: 1,
            cpu: Vec::new(),
            nice: DEFAULT_NICE,
            rx_buffers: None,
            tx_buffers: None,
            dhcp_client_id: DhcpClientId::Default,
            busy_poll: None,
            nap: true,
            drop_superseded_acks: true,
            included_from: None,
        }
    }
}

impl InterfaceConfig {
    /// The name of a table that gives none.
    pub(super) fn default_name(device: Option<&DeviceChoice>) -> String {
        if device.is_some_and(DeviceChoice::is_pattern) { "ipoib{n}" } else { "ipoib0" }.into()
    }

    /// Whether the table stands for every port that matches, and not for one.
    pub fn has_pattern(&self) -> bool {
        self.device.as_ref().is_some_and(DeviceChoice::is_pattern)
    }

    /// The keys that shape its threads and rings.
    pub fn packet_options(&self) -> PacketOptions {
        PacketOptions {
            workers: self.workers,
            cpus: self.cpu.clone(),
            nice: Some(self.nice),
            busy_poll: self.busy_poll,
            naps: self.nap,
            drops_superseded_acks: self.drop_superseded_acks,
            rx_buffers: self.rx_buffers,
            tx_buffers: self.tx_buffers,
        }
    }

    /// Stores the entries of `addresses`, in their order.
    pub(super) fn set_addresses(&mut self, entries: Vec<String>) {
        match entries.iter().map(|entry| entry.parse()).collect() {
            Ok(addresses) => self.addresses = addresses,
            Err(_) => self.address_templates = entries,
        }
    }

    /// Stores the entries of `routes`, in their order.
    pub(super) fn set_routes(&mut self, entries: Vec<RouteTemplate>) {
        match entries.iter().map(RouteTemplate::literal).collect() {
            Some(routes) => self.routes = routes,
            None => self.route_templates = entries,
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "socket = {}", quoted(self.socket.display()))?;
        optional(f, "socket_group", self.socket_group.as_ref().map(quoted))?;
        optional(f, "metrics", self.metrics.map(quoted))?;
        optional(f, "audit_interval", self.audit_interval.map(|interval| interval.as_secs()))?;
        optional(f, "interface", self.interfaces.is_empty().then_some("[]"))?;
        self.interfaces.iter().try_for_each(|interface| write!(f, "\n{interface}"))
    }
}

impl fmt::Display for InterfaceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = self.addresses.iter().map(quoted);
        let addresses: Vec<_> =
            addresses.chain(self.address_templates.iter().map(quoted)).collect();
        let routes = self.routes.iter().map(|&route| inline_table(&route.into()));
        let routes: Vec<_> = routes.chain(self.route_templates.iter().map(inline_table)).collect();
        if let Some(file) = &self.included_from {
            writeln!(f, "# From {}", quoted(file.display()))?;
        }
        writeln!(f, "[[interface]]\nname = {}", quoted(&self.name))?;
        optional(f, "device", self.device.as_ref().map(quoted))?;
        optional(f, "port", self.port)?;
        optional(f, "pkey", self.pkey.map(quoted))?;
        writeln!(f, "addresses = [{}]", addresses.join(", "))?;
        optional(f, "routes", (!routes.is_empty()).then(|| format!("[{}]", routes.join(", "))))?;
        optional(f, "mtu", self.mtu)?;
        writeln!(f, "offload = {}", self.offload)?;
        writeln!(f, "persist = {}", self.persist)?;
        writeln!(f, "wait_for_device = {}", self.wait_for_device)?;
        optional(f, "optional", self.optional.then_some(true))?;
        optional(f, "guests_only", self.guests_only.then_some(true))?;
        writeln!(f, "shared = {}", self.shared)?;
        optional(f, "workers", Some(self.workers).filter(|&workers| workers != 1))?;
        match &self.cpu[..] {
            [] | [_] => optional(f, "cpu", self.cpu.first())?,
            list => writeln!(f, "cpu = {list:?}")?,
        }
        optional(f, "nice", Some(self.nice).filter(|&nice| nice != DEFAULT_NICE))?;
        optional(f, "rx_buffers", self.rx_buffers)?;
        optional(f, "tx_buffers", self.tx_buffers)?;
        optional(f, "nap", (!self.nap).then_some(false))?;
        optional(f, "drop_superseded_acks", (!self.drop_superseded_acks).then_some(false))?;
        writeln!(f, "dhcp_client_id = {}", quoted(&self.dhcp_client_id))?;
        optional(f, "busy_poll", self.busy_poll.map(|time| time.as_micros()))
    }
}

fn optional(
    f: &mut fmt::Formatter<'_>,
    key: &str,
    value: Option<impl fmt::Display>,
) -> fmt::Result {
    value.map_or(Ok(()), |value| writeln!(f, "{key} = {value}"))
}

fn inline_table(RouteTemplate { to, via, metric }: &RouteTemplate) -> String {
    let via = via.as_ref().map(|via| format!(", via = {}", quoted(via))).unwrap_or_default();
    let metric = metric.map(|metric| format!(", metric = {metric}")).unwrap_or_default();
    format!("{{ to = {}{via}{metric} }}", quoted(to))
}

/// A JSON string is also a TOML one, but for the character DEL.
pub(super) fn quoted(value: impl fmt::Display) -> String {
    serde_json::Value::from(value.to_string()).to_string().replace('\x7f', r"\u007f")
}
