//! The keys of the configuration file. To add one, give it a line here, and use its field.
//!
//! The line gives the key its place in the file, on the control socket, in the record, in the
//! normal form, among the flags and in the man page. [`keys!`] explains its parts.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use datapath::PacketOptions;
use netlink::{Cidr, Route};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use wire::PKey;

use super::device::DeviceChoice;
use super::dhcp::DhcpClientId;
use super::key::{Key, Table, keys};
use super::node::{Fault, Node, Value};
use super::route::RouteTemplate;
use super::template::{self, AddressTemplate, EXAMPLE};
use super::{misspelling, print, value};
use crate::diagnosis::Diagnosis;

/// Where the control socket is, unless the settings say otherwise.
pub const DEFAULT_SOCKET: &str = "/run/ipoibd/control.sock";
/// Eight ports with 128 partitions each.
pub const MOST_INTERFACES: usize = 1024;

keys! {
    pub const DAEMON_KEYS: &[Key<Config>];

    /// All that one daemon is told. It prints as a file that reads back as itself.
    pub struct Config {
        /// The control socket
        socket: PathBuf = DEFAULT_SOCKET.into() => one(value::socket_path),
            flag("socket", "PATH"), always_shown(),
            details("The daemon keeps its records beside it.");

        /// The group that may use the control socket
        socket_group: Option<String> = None => optional(value::group_name),
            flag("socket-group", "GROUP"), default_help("the daemon's own"),
            details("It is a name or a number. Its members may read the daemon's state, capture \
                packets and join groups. If it is in /etc/group, the daemon's user must \
                belong to it.");

        /// Serve Prometheus metrics here, under /metrics
        metrics: Option<SocketAddr> = None => optional(value::listen_address),
            flag("metrics", "ADDRESS:PORT"),
            details("It is an address and a port, such as `\"127.0.0.1:9750\"`. There is no \
                authentication.");

        /// How often to check our memberships at the subnet administrator; 0 for never
        audit_interval: Option<Duration> = None
            => optional(value::audit_interval) as print::seconds,
            flag("audit-interval", "SECONDS"),
            default_help("45"),
            details("From 0 to 86400 seconds.");

        // This is empty once the files have been read, because `interfaces` then has their tables.
        /// Paths or patterns of more files with interfaces, relative to this one
        include: Vec<String> = Vec::new() => list(value::file_pattern),
            details("Those files may hold only `[[interface]]` tables. A pattern may match \
                nothing.");
    }

    not keys {
        interfaces: Vec<InterfaceTable>;
    }
}

/// An `[[interface]]` table as it was written. It may hold a pattern, placeholders and host names,
/// which `crate::plan` replaces to make an [`InterfaceConfig`] for each of its ports.
pub type InterfaceTable = InterfaceConfig<AddressTemplate, RouteTemplate>;

keys! {
    pub const INTERFACE_KEYS: &[Key<InterfaceTable>];

    /// The settings of one interface, as resolved for this host.
    pub struct InterfaceConfig<A = Cidr, R = Route> {
        /// The interface's name
        name: String = "ipoib0".into() => one(template::name),
            flag("name", "NAME"), always_shown(),
            details("It has up to 15 bytes. It may be `\"ib0\"`: if the kernel's interface on that \
                port and partition has the name and is down, that is renamed `kib0`. \
                If `device` is a pattern, the default is \
                `\"ipoib{n}\"`.");

        /// The adapter's name, PCI address or GUID, or a port's GUID
        device: Option<DeviceChoice> = None => optional(value::device),
            flag("device", "DEVICE"), default_help("the first InfiniBand port"),
            details("With a pattern such as `\"mlx5_*\"`, the table stands for every InfiniBand \
                port that matches.");

        /// The adapter's port, from 1
        port: Option<u8> = None => optional(value::port),
            flag("port", "N"), default_help("its first InfiniBand port");

        // It always has the membership bit, however it was written.
        /// The partition, such as 0x8001
        pkey: Option<PKey> = None => optional(value::pkey),
            flag("pkey", "KEY"), default_help("the one at index 0"),
            details("The membership bit is optional. Bare digits that could be hexadecimal or \
                decimal are refused.");

        /// An address to give the interface, such as 10.0.0.2/24 or node7-ib/24
        addresses: Vec<A> = Vec::new() => list(str::parse),
            flag("address", "CIDR"), always_shown(),
            details("A host name gives its IPv4 address with a length up to 32, and its IPv6 \
                address with a longer one. Leave the key out if DHCP or a network manager \
                sets the addresses.");

        /// Routes through the interface
        routes: Vec<R> = Vec::new() => each(RouteTemplate::read);

        /// An MTU below the link's
        mtu: Option<u16> = None => optional(value::mtu),
            flag("mtu", "N"), default_help("the broadcast group's, less 4"),
            details("From 68 to 4092.");

        /// Segment and coalesce TCP in the daemon
        offload: bool = true => one(value::switch),
            flag("offload", "on|off"), always_shown(),
            details("With `false`, the adapter's checksum offload is not used either.");

        /// Keep the interface, with its addresses, when the daemon stops
        persist: bool = false => one(value::switch),
            switch("persist"), overrides_file(), always_shown(),
            details("The packaged service sets this for every interface.");

        /// Wait for a device that is absent at the start, instead of failing
        wait_for_device: bool = false => one(value::switch),
            switch("wait-for-device"), overrides_file(), always_shown(),
            details("The packaged service sets this for every interface.");

        /// Wait for a device that is absent, and let `ipoibd wait` pass over the interface meanwhile
        optional: bool = false => one(value::switch);

        /// Keep the host off the link, which then serves only containers and virtual machines
        guests_only: bool = false => one(value::switch),
            switch("guests-only"),
            details("It rules out `addresses` and `routes`.");

        /// Always act as if the kernel's ib0 were up on this port and partition
        shared: bool = false => one(value::switch),
            switch("shared"), always_shown(),
            details("The daemon then leaves no group, and makes its IPv6 addresses and DHCP \
                identifier from the MAC.");

        /// How many threads move the interface's packets
        workers: usize = 1 => one(value::workers),
            flag("workers", "N"),
            details("From 1 to 32.");

        /// Pin the packet threads to these CPUs, one for each, such as 2,3
        cpu: Vec<usize> = Vec::new() => list(value::cpu) as print::short_list,
            flag("cpu", "N,..."),
            details("In the file, that is `[2, 3]`. A shorter list is used again from its start.");

        // A kernel driver moves packets ahead of every process, and -20 comes nearest to that.
        /// The packet threads' nice value, where the process may take it
        nice: i8 = -20 => one(value::nice),
            flag("nice", "N"),
            details("From -20 to 19.");

        /// The datagrams that can wait to be received
        rx_buffers: Option<u32> = None => optional(value::rx_buffers),
            flag("rx-buffers", "N"), default_help("1024, or what fits the locked memory"),
            details("From 64 to 16384. Each locks about 4 KiB.");

        /// The datagrams that each thread can queue to send
        tx_buffers: Option<u32> = None => optional(value::tx_buffers),
            flag("tx-buffers", "N"), default_help("512, or what fits"),
            details("From 256 to 16384. Each locks 2 KiB.");

        /// Under load, wait for moments so as to work in batches
        nap: bool = true => one(value::switch),
            flag("nap", "on|off");

        /// Leave out a received TCP acknowledgement when the next one says more
        drop_superseded_acks: bool = true => one(value::switch),
            flag("drop-superseded-acks", "on|off");

        /// The DHCP client identifier: default, guid, client, or bytes such as 20:00:02:c9
        dhcp_client_id: DhcpClientId = DhcpClientId::Default => one(value::dhcp_client_id),
            flag("dhcp-client-id", "ID"), always_shown(),
            details("The first two are made from the port's GUID, and `client` keeps what the \
                DHCP client sends.");

        /// Stay awake for up to this long when a reply is expected; 0 to sleep at once
        busy_poll: Option<Duration> = None => optional(value::busy_poll) as print::microseconds,
            flag("busy-poll", "MICROSECONDS"), default_help("by the processor's speed"),
            details("From 0 to 1000000 microseconds.");
    }

    not keys {
        /// The included file that has the table, unless the main file does.
        included_from: Option<PathBuf>;
    }

    impl<A, R> {
        /// The same settings with other addresses and routes.
        pub fn with_entries<B, S>(self, addresses: Vec<B>, routes: Vec<S>);
    }
}

impl Table for Config {
    const KEYS: &[Key<Self>] = DAEMON_KEYS;

    fn unknown_key(key: &str) -> Diagnosis {
        misspelling::at_the_top(key)
    }
}

impl Table for InterfaceTable {
    const KEYS: &[Key<Self>] = INTERFACE_KEYS;

    fn unknown_key(key: &str) -> Diagnosis {
        misspelling::in_an_interface(key)
    }

    fn finish(&mut self, node: &Node) -> Result<(), Fault> {
        if node.get("name").is_none() && self.has_pattern() {
            self.name = "ipoib{n}".into();
        }
        let [addresses, routes] =
            ["addresses", "routes"].map(|key| node.get(key).map_or(&[][..], Node::items));
        if let Some(entry) = addresses.first().or(routes.first()).filter(|_| self.guests_only) {
            let cause = "with `guests_only`, the host has no addresses or routes on the interface";
            return Err(entry.fault(Diagnosis::new(cause, "remove one key or the other")));
        }
        // A list that is the same on every host is spelt as `ip` prints it.
        if let Some(all) = self.addresses.iter().map(AddressTemplate::normalized).collect() {
            self.addresses = all;
        }
        if let Some(all) = self.routes.iter().map(RouteTemplate::normalized).collect() {
            self.routes = all;
        }
        let mut earlier = HashMap::new();
        for (route, place) in self.routes.iter().zip(routes) {
            let RouteTemplate { to, via, metric, table, src, mtu } = route;
            if *earlier.entry((to, via, metric, table)).or_insert((src, mtu)) != (src, mtu) {
                let cause =
                    format!("two routes to {} differ only in `src` or `mtu`", value::excerpt(to));
                return Err(
                    place.fault(Diagnosis::new(cause, "give each its own `table` or `metric`"))
                );
            }
        }
        Ok(())
    }
}

impl<A, R> InterfaceConfig<A, R> {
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
}

/// The table that gives these settings on any host.
impl From<InterfaceConfig> for InterfaceTable {
    fn from(config: InterfaceConfig) -> Self {
        let addresses = config.addresses.iter().copied().map(Into::into).collect();
        let routes = config.routes.iter().copied().map(Into::into).collect();
        config.with_entries(addresses, routes)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.normal_form().iter().try_for_each(|(key, node)| writeln!(f, "{key} = {node}"))?;
        if self.interfaces.is_empty() {
            writeln!(f, "interface = []")?;
        }
        self.interfaces.iter().try_for_each(|interface| write!(f, "\n{interface}"))
    }
}

impl fmt::Display for InterfaceTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.included_from {
            writeln!(f, "# From {}", Node::text(file.display()))?;
        }
        writeln!(f, "[[interface]]")?;
        self.normal_form().iter().try_for_each(|(key, node)| writeln!(f, "{key} = {node}"))
    }
}

/// On the control socket and in the record, a table is a JSON object with the same keys.
macro_rules! as_json {
    ($($table:ty),*) => {$(
        impl Serialize for $table {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Node::from(Value::Table(self.normal_form())).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $table {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let object = serde_json::Map::deserialize(deserializer)?;
                Self::read(&Node::from_json(&object.into()))
                    .map_err(|fault| de::Error::custom(fault.diagnosis))
            }
        }
    )*};
}

// A `Config` is written without its interfaces.
as_json!(Config, InterfaceTable);

impl Serialize for InterfaceConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        InterfaceTable::from(self.clone()).serialize(serializer)
    }
}

/// Resolved settings were written as a table with no placeholder or host name.
impl<'de> Deserialize<'de> for InterfaceConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = InterfaceTable::deserialize(deserializer)?;
        let addresses = table.addresses.iter().map(|own| own.resolve(&EXAMPLE, |_| None).ok()?);
        let routes = table.routes.iter().map(|own| own.resolve(&EXAMPLE, |_| None).ok()?);
        let entries = addresses.collect::<Option<_>>().zip(routes.collect::<Option<_>>());
        let (addresses, routes) = entries.ok_or(de::Error::custom("an entry is not resolved"))?;
        Ok(table.with_entries(addresses, routes))
    }
}
