//! The daemon's settings, from a file or from flags.

mod file;
mod port;
mod source;
pub mod value;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use netlink::Cidr;
use wire::{Guid, PKey};

pub use file::read;
pub use port::{PickError, pick_port};
pub use source::Source;

/// Where the control socket is, unless the settings say otherwise.
pub const DEFAULT_SOCKET: &str = "/run/ipoibd/control.sock";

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

/// One interface's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceConfig {
    pub name: String,
    pub device: Option<DeviceChoice>,
    pub port: Option<u8>,
    /// Always has the membership bit, however it was written. `None` follows index 0.
    pub pkey: Option<PKey>,
    pub addresses: Vec<Cidr>,
    pub mtu: Option<u16>,
    pub offload: bool,
    pub persist: bool,
    pub wait_for_device: bool,
    pub shared: bool,
    pub cpu: Option<usize>,
    pub dhcp_client_id: DhcpClientId,
    /// The longest that the packet thread stays awake for a packet that it expects.
    pub busy_poll: Duration,
}

impl Default for InterfaceConfig {
    fn default() -> Self {
        Self {
            name: "ipoib0".into(),
            device: None,
            port: None,
            pkey: None,
            addresses: Vec::new(),
            mtu: None,
            offload: true,
            persist: false,
            wait_for_device: false,
            shared: false,
            cpu: None,
            dhcp_client_id: DhcpClientId::Default,
            busy_poll: Duration::from_micros(100),
        }
    }
}

/// How the settings name an adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Name(String),
    /// A port's GUID, or a device's.
    Guid(Guid),
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

/// What the host's DHCP requests carry as option 61.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DhcpClientId {
    /// `ff:00:00:00:00:00:02:00:00:02:c9:00:` and the port's GUID.
    Default,
    /// `20:` and the port's GUID.
    Guid,
    /// Whatever the DHCP client sent.
    Client,
    /// From 2 to 255 bytes.
    Literal(Vec<u8>),
}

impl fmt::Display for DhcpClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Guid => f.write_str("guid"),
            Self::Client => f.write_str("client"),
            Self::Literal(bytes) => {
                let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                f.write_str(&bytes.join(":"))
            }
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "socket = {}", quoted(self.socket.display()))?;
        optional(f, "socket_group", self.socket_group.as_ref().map(quoted))?;
        optional(f, "metrics", self.metrics.map(quoted))?;
        optional(f, "audit_interval", self.audit_interval.map(|interval| interval.as_secs()))?;
        self.interfaces.iter().try_for_each(|interface| write!(f, "\n{interface}"))
    }
}

impl fmt::Display for InterfaceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses.iter().map(quoted).collect();
        writeln!(f, "[[interface]]\nname = {}", quoted(&self.name))?;
        optional(f, "device", self.device.as_ref().map(quoted))?;
        optional(f, "port", self.port)?;
        optional(f, "pkey", self.pkey.map(quoted))?;
        writeln!(f, "addresses = [{}]", addresses.join(", "))?;
        optional(f, "mtu", self.mtu)?;
        writeln!(f, "offload = {}", self.offload)?;
        writeln!(f, "persist = {}", self.persist)?;
        writeln!(f, "wait_for_device = {}", self.wait_for_device)?;
        writeln!(f, "shared = {}", self.shared)?;
        optional(f, "cpu", self.cpu)?;
        writeln!(f, "dhcp_client_id = {}", quoted(&self.dhcp_client_id))?;
        writeln!(f, "busy_poll = {}", self.busy_poll.as_micros())
    }
}

fn optional(
    f: &mut fmt::Formatter<'_>,
    key: &str,
    value: Option<impl fmt::Display>,
) -> fmt::Result {
    value.map_or(Ok(()), |value| writeln!(f, "{key} = {value}"))
}

/// A JSON string is also a TOML one.
fn quoted(value: impl fmt::Display) -> String {
    serde_json::Value::from(value.to_string()).to_string()
}
