//! The ways in which the settings name an adapter.

use std::fmt;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use wire::Guid;

/// How the settings name an adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Name(String),
    /// A port's GUID, or a device's.
    Guid(Guid),
    Pci(PciAddress),
    /// Matches devices' names or, if it has a colon, their PCI addresses.
    Pattern(Pattern),
}

impl DeviceChoice {
    pub fn is_pattern(&self) -> bool {
        matches!(self, Self::Pattern(_))
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
            Self::Pci(address) => address.fmt(f),
            Self::Pattern(pattern) => pattern.fmt(f),
        }
    }
}

/// A function on the PCI bus. Addresses are ordered as `lspci` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

impl PciAddress {
    /// Reads `0000:3b:00.0` as sysfs has it, `3b:00.0` as `lspci` does, or `pci/0000:3b:00.0` as
    /// `devlink` does.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |text: &str, largest| {
            let number = u32::from_str_radix(text, 16).ok()?;
            (number <= largest && !text.starts_with('+')).then_some(number)
        };
        let (rest, function) = text.strip_prefix("pci/").unwrap_or(text).rsplit_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: field(domain, u32::MAX)?,
            bus: field(bus, 0xff)?,
            slot: field(slot, 0x1f)?,
            function: field(function, 7)?,
        })
    }

    /// The address of one of this host's RDMA devices, unless it is on another bus or on none.
    pub fn of_device(device: &str) -> Option<Self> {
        let parent = Path::new("/sys/class/infiniband").join(device).join("device");
        Self::parse(parent.read_link().ok()?.file_name()?.to_str()?)
    }

    /// A pattern may leave out the domain 0, as `lspci` does.
    pub fn matches(self, pattern: &Pattern) -> bool {
        let any_case = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        let full = self.to_string();
        let mut spellings = [full.as_str()].into_iter().chain(full.strip_prefix("0000:"));
        spellings.any(|text| pattern.matches_with(text, any_case))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.slot, self.function)
    }
}
