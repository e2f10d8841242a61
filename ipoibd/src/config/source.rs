//! The flags of `ipoibd run`, and how they combine with a file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args};
use wire::PKey;

use super::device::DeviceChoice;
use super::dhcp::DhcpClientId;
use super::settings::{Config, DEFAULT_NICE, InterfaceConfig};
use super::{file, template, value};

/// Where the settings come from: a file, flags, or both.
#[derive(Args, Clone, Debug)]
pub struct Source {
    /// Read the interfaces from this TOML file, and again at each reload
    #[arg(long, value_name = "FILE", conflicts_with = "InterfaceFlags")]
    config: Option<PathBuf>,
    /// Keep every interface, with its addresses, when the daemon stops
    #[arg(long)]
    persist: bool,
    /// Wait for a device that is absent at the start, instead of failing
    #[arg(long)]
    wait_for_device: bool,
    /// The control socket [default: /run/ipoibd/control.sock]
    #[arg(long, value_name = "PATH", value_parser = value::socket_path)]
    socket: Option<PathBuf>,
    /// The group that may use the control socket [default: the daemon's own]
    #[arg(long, value_name = "GROUP", value_parser = value::group_name)]
    socket_group: Option<String>,
    /// Serve Prometheus metrics here, under /metrics
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = value::listen_address)]
    metrics: Option<SocketAddr>,
    /// How often to check our memberships at the subnet administrator; 0 for never
    #[arg(long, value_name = "SECONDS", value_parser = value::audit_interval)]
    audit_interval: Option<Duration>,
    #[command(flatten, next_help_heading = "The interface, without --config")]
    interface: InterfaceFlags,
}

/// The keys of an `[[interface]]` table as flags, for `ipoibd run` and `ipoibd add`.
#[derive(Args, Clone, Debug)]
pub struct InterfaceFlags {
    /// The interface's name [default: ipoib0]
    #[arg(long, value_parser = template::name)]
    name: Option<String>,
    /// The adapter's name, PCI address or GUID, or a port's GUID [default: the first InfiniBand
    /// port]
    #[arg(long, value_name = "DEVICE", value_parser = value::device)]
    device: Option<DeviceChoice>,
    /// The adapter's port, from 1 [default: its first InfiniBand port]
    #[arg(long, value_name = "N", value_parser = value::port)]
    port: Option<u8>,
    /// The partition, such as 0x8001 [default: the one at index 0]
    #[arg(long, value_name = "KEY", value_parser = value::pkey)]
    pkey: Option<PKey>,
    /// An address to give the interface, such as 10.0.0.2/24 or node7-ib/24; may be repeated
    #[arg(long = "address", value_name = "CIDR", value_parser = template::address)]
    addresses: Vec<String>,
    /// Keep the host off the link, which then serves only containers and virtual machines
    #[arg(long, conflicts_with = "addresses")]
    guests_only: bool,
    /// An MTU below the link's [default: the broadcast group's, less 4]
    #[arg(long, value_name = "N", value_parser = value::mtu)]
    mtu: Option<u16>,
    /// Segment and coalesce TCP in the daemon
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = value::switch)]
    offload: bool,
    /// Always act as if the kernel's ib0 were up on this port and partition
    #[arg(long)]
    shared: bool,
    /// How many threads move the interface's packets
    #[arg(long, value_name = "N", default_value = "1", value_parser = value::workers)]
    workers: usize,
    /// Pin the packet threads to these CPUs, one for each, such as 2,3
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = value::cpu)]
    cpu: Vec<usize>,
    /// The packet threads' nice value, where the process may take it
    #[arg(long, value_name = "N", default_value_t = DEFAULT_NICE)]
    #[arg(allow_negative_numbers = true, value_parser = value::nice)]
    nice: i8,
    /// The datagrams that can wait to be received [default: 1024, or what fits the locked memory]
    #[arg(long, value_name = "N", value_parser = value::rx_buffers)]
    rx_buffers: Option<u32>,
    /// The datagrams that each thread can queue to send [default: 512, or what fits]
    #[arg(long, value_name = "N", value_parser = value::tx_buffers)]
    tx_buffers: Option<u32>,
    /// The DHCP client identifier: default, guid, client, or bytes such as 20:00:02:c9
    #[arg(long, value_name = "ID", default_value = "default")]
    #[arg(value_parser = value::dhcp_client_id)]
    dhcp_client_id: DhcpClientId,
    /// Stay awake for up to this long when a reply is expected; 0 to sleep at once
    /// [default: by the processor's speed]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value::busy_poll)]
    busy_poll: Option<Duration>,
    /// Under load, wait for moments so as to work in batches
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = value::switch)]
    nap: bool,
    /// Leave out a received TCP acknowledgement when the next one says more
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = value::switch)]
    drop_superseded_acks: bool,
}

impl Source {
    /// The main file, unless the flags give the interface.
    pub fn file(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    pub fn socket_flag(&self) -> Option<&Path> {
        self.socket.as_deref()
    }

    /// Whether nobody is there to mend a failed start, so that what can wait should.
    pub fn is_unattended(&self) -> bool {
        self.wait_for_device
    }

    /// Reads the file afresh, if there is one, and applies the flags over it.
    pub fn load(&self) -> anyhow::Result<Config> {
        Ok(self.apply_flags(match &self.config {
            Some(path) => file::read(path)?,
            None => Config { interfaces: vec![self.interface.clone().into()], ..Config::default() },
        }))
    }

    pub fn apply_flags(&self, mut config: Config) -> Config {
        let flags = self.clone();
        for interface in &mut config.interfaces {
            interface.persist |= flags.persist;
            interface.wait_for_device |= flags.wait_for_device;
        }
        Config {
            socket: flags.socket.unwrap_or(config.socket),
            socket_group: flags.socket_group.or(config.socket_group),
            metrics: flags.metrics.or(config.metrics),
            audit_interval: flags.audit_interval.or(config.audit_interval),
            interfaces: config.interfaces,
        }
    }
}

impl From<InterfaceFlags> for InterfaceConfig {
    fn from(flags: InterfaceFlags) -> Self {
        let mut table = Self {
            name: flags.name.unwrap_or_else(|| Self::default_name(flags.device.as_ref())),
            device: flags.device,
            port: flags.port,
            pkey: flags.pkey,
            guests_only: flags.guests_only,
            mtu: flags.mtu,
            offload: flags.offload,
            shared: flags.shared,
            workers: flags.workers,
            cpu: flags.cpu,
            nice: flags.nice,
            rx_buffers: flags.rx_buffers,
            tx_buffers: flags.tx_buffers,
            dhcp_client_id: flags.dhcp_client_id,
            busy_poll: flags.busy_poll,
            nap: flags.nap,
            drop_superseded_acks: flags.drop_superseded_acks,
            ..Self::default()
        };
        table.set_addresses(flags.addresses);
        table
    }
}
