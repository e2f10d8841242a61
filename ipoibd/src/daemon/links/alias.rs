//! The alias that marks a TAP as ours, such as `ipoibd (ipoib0) on mlx5_0 port 1, partition 0xffff`.

use std::fmt;

use fabric::PortName;
use netlink::{Link, LinkKind};
use wire::PKey;
use wire::ipoib::Partition;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alias {
    /// The name in the settings, which finds a TAP that an administrator has renamed.
    pub name: String,
    /// The device, the port and the partition that it was last in.
    pub place: Option<(String, u8, Partition)>,
}

impl Alias {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), place: None }
    }

    pub fn on(name: &str, port: &PortName, partition: Partition) -> Self {
        Self { name: name.into(), place: Some((port.device.clone(), port.port, partition)) }
    }

    /// `None` unless the link is a TAP with an alias of ours.
    pub fn of(link: &Link) -> Option<Self> {
        Self::parse(link.alias.as_ref().filter(|_| link.kind == LinkKind::Tun)?)
    }

    /// Whether the link is a TAP that is marked as ours, even if the rest of its alias has been changed.
    pub fn marks(link: &Link) -> bool {
        link.kind == LinkKind::Tun
            && link.alias.as_ref().is_some_and(|text| text.starts_with("ipoibd"))
    }

    /// An interface's name has no space, and a device's may have any character.
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("ipoibd (")?;
        let (name, rest) = text.split_once(' ').unwrap_or((text, ""));
        let place = || {
            let (port, pkey) = rest.strip_prefix("on ")?.rsplit_once(", partition 0x")?;
            let (device, number) = port.rsplit_once(" port ")?;
            let partition = Partition::new(PKey(u16::from_str_radix(pkey, 16).ok()?));
            Some((device.into(), number.parse().ok()?, partition))
        };
        Some(Self { name: name.strip_suffix(')')?.into(), place: place() })
    }
}

impl fmt::Display for Alias {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ipoibd ({})", self.name)?;
        self.place.iter().try_for_each(|(device, port, partition)| {
            write!(f, " on {device} port {port}, partition {}", partition.pkey())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_release_s_aliases_are_read_and_written_alike() {
        let place = Some(("mlx5_0".into(), 1, Partition::new(PKey(0x8001))));
        for (text, alias) in [
            ("ipoibd (ipoib0)", Alias::new("ipoib0")),
            (
                "ipoibd (a)b) on mlx5_0 port 1, partition 0x8001",
                Alias { name: "a)b".into(), place },
            ),
        ] {
            assert_eq!((Alias::parse(text), alias.to_string()), (Some(alias), text.into()));
        }
        assert_eq!(Alias::parse("ipoibd's uplink"), None);
    }
}
