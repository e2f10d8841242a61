//! Single values as people type them. Flags, the file and the control socket share these parsers.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use datapath::PacketOptions;
use netlink::{Cidr, Route};
use wire::{Gid, Guid, LinkAddr, Mtu, PKey, QKey, Rate};

use super::device::{DeviceChoice, PciAddress};
use super::dhcp::DhcpClientId;
use crate::diagnosis::Diagnosis;

type Result<T> = std::result::Result<T, Diagnosis>;

const LONGEST_INTERFACE_NAME: usize = 15;
const LONGEST_DEVICE_NAME: usize = 63;
const LONGEST_SOCKET_PATH: usize = 107;
const LONGEST_GROUP_NAME: usize = 255;
const LONGEST_PATH: usize = 4095;
const SECONDS_A_DAY: u32 = 86_400;

pub(crate) fn invalid(text: &str, what: &str, cure: impl Into<String>) -> Diagnosis {
    Diagnosis::new(format!("{:?} is not {what}", excerpt(text)), cure)
}

/// As much of a user's text as a message may repeat.
pub(crate) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

fn after_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// Unlike `from_str_radix`, accepts no sign.
fn digits<T: TryFrom<u64>>(text: &str, radix: u32) -> Option<T> {
    let number = u64::from_str_radix(text, radix).ok().filter(|_| !text.starts_with('+'))?;
    number.try_into().ok()
}

fn number<T>(text: &str, what: &str, range: RangeInclusive<T>) -> Result<T>
where
    T: TryFrom<u64> + PartialOrd + Display,
{
    let number = after_0x(text).map_or_else(|| digits(text, 10), |hex| digits(hex, 16));
    number.filter(|number| range.contains(number)).ok_or_else(|| {
        invalid(
            text,
            what,
            format!("give a whole number from {} to {}", range.start(), range.end()),
        )
    })
}

/// A key in hex or in decimal. The tools print both, so bare digits are never guessed at.
fn key<T: TryFrom<u64> + Into<u64> + Copy>(text: &str, what: &str) -> Result<Option<T>> {
    if let Some(hex) = after_0x(text) {
        return Ok(digits(hex, 16));
    }
    match (digits::<T>(text, 16), digits::<T>(text, 10)) {
        (Some(hex), Some(decimal)) if hex.into() != decimal.into() => Err(Diagnosis::new(
            format!("the {what} {} could be hexadecimal or decimal", excerpt(text)),
            format!(
                "write {:#06x} if it is hexadecimal, or {:#06x} if it is decimal",
                hex.into(),
                decimal.into()
            ),
        )),
        (hex, decimal) => Ok(hex.or(decimal)),
    }
}

/// A P_Key. Its membership bit is set, whether or not it was written.
pub fn pkey(text: &str) -> Result<PKey> {
    let cure = "give one from 0x0001 to 0x7fff, or with the membership bit from 0x8001 to 0xffff";
    let pkey = key(text, "P_Key")?.map(PKey).filter(|pkey| pkey.is_valid());
    pkey.map(PKey::full).ok_or_else(|| invalid(text, "a P_Key", cure))
}

pub fn qkey(text: &str) -> Result<QKey> {
    let qkey = key(text, "Q_Key")?;
    qkey.map(QKey).ok_or_else(|| invalid(text, "a Q_Key", "give 32 bits, such as 0x0b1b"))
}

/// Bytes in hex, in colon-separated groups of `width` digits.
pub(crate) fn hex_groups(text: &str, width: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for group in text.split(':') {
        let value: u64 = digits(group, 16).filter(|_| group.len() == width)?;
        bytes.extend_from_slice(&value.to_be_bytes()[8 - width / 2..]);
    }
    Some(bytes)
}

/// A GUID as `ibstat`, `ibv_devices` or sysfs print it, or at the end of a GID or link address.
pub(crate) fn guid(text: &str) -> Option<Guid> {
    if let Some(hex) = after_0x(text) {
        return digits(hex, 16).map(Guid);
    }
    let bytes = [2, 4, 16].into_iter().find_map(|width| hex_groups(text, width));
    match bytes {
        Some(bytes) if matches!(bytes.len(), 8 | 16 | LinkAddr::LEN) => {
            bytes.last_chunk().map(|guid| Guid(u64::from_be_bytes(*guid)))
        }
        _ => text.parse().ok().map(Gid::guid),
    }
}

pub fn device(text: &str) -> Result<DeviceChoice> {
    if let Some(guid) = guid(text).filter(|guid| guid.0 != 0) {
        Ok(DeviceChoice::Guid(guid))
    } else if let Some(address) = PciAddress::parse(text) {
        Ok(DeviceChoice::Pci(address))
    } else if text.contains(['*', '?', '[']) {
        let is_plain = is_kernel_name(&text.replace(':', "_"), LONGEST_DEVICE_NAME);
        let pattern = is_plain.then(|| shell_pattern(text)).flatten();
        let cure = "give one such as mlx5_*, mlx5_[0-3] or 0000:3b:*";
        pattern.map(DeviceChoice::Pattern).ok_or_else(|| invalid(text, "a pattern", cure))
    } else if after_0x(text).is_none() && is_kernel_name(text, LONGEST_DEVICE_NAME) {
        Ok(DeviceChoice::Name(text.into()))
    } else {
        let cure = "give a name such as mlx5_0, a pattern such as mlx5_*, a PCI address such as \
                    0000:3b:00.0, or a GUID such as 0x0002c90300a1b2c3";
        Err(invalid(text, "a device's name, PCI address or GUID", cure))
    }
}

/// Shells negate a set with either `!` or `^`, and `glob` only with the first.
fn shell_pattern(text: &str) -> Option<glob::Pattern> {
    glob::Pattern::new(&text.replace("[^", "[!")).ok()
}

fn is_kernel_name(text: &str, longest: usize) -> bool {
    // The kernel takes byte 0xa0 for a space, even inside a UTF-8 sequence.
    (1..=longest).contains(&text.len())
        && !matches!(text, "." | "..")
        && !text.bytes().any(|byte| byte == 0xa0)
        && !text.contains(|c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c))
}

pub fn interface_name(text: &str) -> Result<String> {
    let cure = "give 1 to 15 bytes, with no space, `/`, `:` or `%`";
    is_kernel_name(text, LONGEST_INTERFACE_NAME)
        .then(|| text.into())
        .ok_or_else(|| invalid(text, "an interface name", cure))
}

pub fn address(text: &str) -> Result<Cidr> {
    excerpt(text).parse().map_err(|error: netlink::CidrError| error.into())
}

pub fn metric(text: &str) -> Result<u32> {
    number(text, "a route's metric", 0..=u32::MAX)
}

/// The names in iproute2's `rt_tables` may differ from host to host, and are not read.
pub fn routing_table(text: &str) -> Result<u32> {
    let cure = "give main, local, default, or a number from 1 to 4294967295; for another name, \
                give the number that it has in iproute2's rt_tables";
    match text.to_ascii_lowercase().as_str() {
        "default" => Ok(Route::DEFAULT_TABLE),
        "main" => Ok(Route::MAIN_TABLE),
        "local" => Ok(Route::LOCAL_TABLE),
        _ => number(text, "", 1..=u32::MAX).map_err(|_| invalid(text, "a routing table", cure)),
    }
}

pub fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err(invalid(text, "on or off", "give on, off, true or false")),
    }
}

pub fn port(text: &str) -> Result<u8> {
    number(text, "a port's number", 1..=254)
}

pub fn mtu(text: &str) -> Result<u16> {
    number(text, "a datagram-mode MTU", 68..=4092)
}

pub fn cpu(text: &str) -> Result<usize> {
    number(text, "a CPU's number", 0..=rustix::thread::CpuSet::MAX_CPU - 1)
}

pub fn workers(text: &str) -> Result<usize> {
    number(text, "a number of packet threads", PacketOptions::WORKERS)
}

pub fn rx_buffers(text: &str) -> Result<u32> {
    number(text, "a number of receive buffers", PacketOptions::RX_BUFFERS)
}

pub fn tx_buffers(text: &str) -> Result<u32> {
    number(text, "a number of send buffers", PacketOptions::TX_BUFFERS)
}

pub fn nice(text: &str) -> Result<i8> {
    let nice = text.parse().ok().filter(|nice| (-20..=19).contains(nice));
    nice.ok_or_else(|| invalid(text, "a nice value", "give a whole number from -20 to 19"))
}

pub fn sl(text: &str) -> Result<u8> {
    number(text, "a service level", 0..=15)
}

pub fn busy_poll(text: &str) -> Result<Duration> {
    number(text, "a time in microseconds", 0..=1_000_000).map(Duration::from_micros)
}

pub fn audit_interval(text: &str) -> Result<Duration> {
    number(text, "a time in seconds", 0..=SECONDS_A_DAY.into()).map(Duration::from_secs)
}

/// Seconds, with or without a fraction.
pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|&seconds| seconds <= f64::from(u32::MAX));
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| invalid(text, "a time in seconds", "give a number such as 30 or 0.5"))
}

pub fn ib_mtu(text: &str) -> Result<Mtu> {
    digits(text, 10)
        .and_then(Mtu::from_bytes)
        .ok_or_else(|| invalid(text, "an InfiniBand MTU", "give 256, 512, 1024, 2048 or 4096"))
}

/// A rate in Gb/s.
pub fn rate(text: &str) -> Result<Rate> {
    let cure = "give Gb/s as `ibstat` prints them, such as 2.5, 10, 40, 56, 100 or 200";
    let mbps = text.parse::<f64>().ok().and_then(|gbps| digits(&(gbps * 1000.0).to_string(), 10));
    mbps.and_then(Rate::from_mbps).ok_or_else(|| invalid(text, "an InfiniBand rate", cure))
}

pub fn dhcp_client_id(text: &str) -> Result<DhcpClientId> {
    let cure = "give default, guid, client, or 2 to 255 bytes such as 20:00:02:c9:03:00:a1:b2:c3";
    match text.to_ascii_lowercase().as_str() {
        "default" => Ok(DhcpClientId::Default),
        "guid" => Ok(DhcpClientId::Guid),
        "client" => Ok(DhcpClientId::Client),
        // dhclient's lease files drop each byte's leading zero.
        literal => literal
            .split(':')
            .map(|byte| digits(byte, 16).filter(|_| byte.len() <= 2))
            .collect::<Option<Vec<u8>>>()
            .filter(|bytes| (2..=255).contains(&bytes.len()))
            .map(DhcpClientId::Literal)
            .ok_or_else(|| invalid(text, "a DHCP client identifier", cure)),
    }
}

pub fn listen_address(text: &str) -> Result<SocketAddr> {
    let cure = "give both, such as 127.0.0.1:9750, or [::]:9750 for every address";
    let address = match text.strip_prefix("localhost:") {
        Some(port) => digits::<u16>(port, 10).map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok(),
    };
    address.ok_or_else(|| invalid(text, "an IP address and a port", cure))
}

pub fn socket_path(text: &str) -> Result<PathBuf> {
    ((1..=LONGEST_SOCKET_PATH).contains(&text.len()) && !text.contains(char::is_control))
        .then(|| text.into())
        .ok_or_else(|| invalid(text, "a socket's path", "give a path of at most 107 bytes"))
}

/// A pattern of `include`. `**` is refused, because links can make that search endless.
pub fn file_pattern(text: &str) -> Result<String> {
    let is_plain = (1..=LONGEST_PATH).contains(&text.len()) && !text.contains("**");
    let pattern = (is_plain && !text.contains('{')).then(|| shell_pattern(text)).flatten();
    let cure = "give one such as conf.d/*.toml, without `**` or braces";
    pattern
        .map(|pattern| pattern.to_string())
        .ok_or_else(|| invalid(text, "a pattern of files", cure))
}

pub fn group_name(text: &str) -> Result<String> {
    let has_length = (1..=LONGEST_GROUP_NAME).contains(&text.len());
    (has_length && !text.contains(|c: char| c.is_control() || c == ':'))
        .then(|| text.into())
        .ok_or_else(|| invalid(text, "a group", "give a name or a number from `getent group`"))
}

pub fn namespace_prefix(text: &str) -> Result<String> {
    let cure = "give up to 32 characters, with no space, `/`, `:` or `%`";
    (is_kernel_name(text, 32) && !text.starts_with('-'))
        .then(|| text.into())
        .ok_or_else(|| invalid(text, "the start of a namespace's name", cure))
}
