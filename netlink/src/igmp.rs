//! `/proc/net/igmp`, the only place where Linux before 6.14 lists its IPv4 groups.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::{IpAddr, Ipv4Addr};

use crate::{Error, Result};

const PATH: &str = "/proc/thread-self/net/igmp";

/// The table of one namespace. Only older kernels need it, so a failure to open it is reported
/// when it is read.
#[derive(Debug)]
pub(crate) struct IgmpTable(io::Result<File>);

impl IgmpTable {
    /// Opens the table of the calling thread's namespace.
    pub fn open() -> Self {
        Self(File::open(PATH))
    }

    /// Every interface's index with each of its groups.
    pub fn read(&mut self) -> Result<Vec<(u32, IpAddr)>> {
        let table = self.contents().map_err(Error::during(format_args!("read {PATH}")))?;
        // An interface's name need not be UTF-8.
        Ok(parse(&String::from_utf8_lossy(&table)))
    }

    fn contents(&mut self) -> io::Result<Vec<u8>> {
        let file = self.0.as_mut().map_err(|error| {
            error.raw_os_error().map_or(error.kind().into(), io::Error::from_raw_os_error)
        })?;
        let mut table = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut table)?;
        Ok(table)
    }
}

/// A line that starts with an index opens an interface. The indented ones below it are its
/// groups, each printed as if its bytes were an integer in host order.
fn parse(table: &str) -> Vec<(u32, IpAddr)> {
    let mut groups = Vec::new();
    let mut interface = None;
    for line in table.lines() {
        let first = line.split_ascii_whitespace().next().unwrap_or_default();
        if !line.starts_with('\t') {
            interface = first.parse().ok();
        } else if let (Some(index), Ok(group)) = (interface, u32::from_str_radix(first, 16)) {
            groups.push((index, Ipv4Addr::from(group.to_ne_bytes()).into()));
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A long name runs into its colon, and an index may be the start of another.
    #[test]
    #[cfg(target_endian = "little")]
    fn igmp_table_is_read_by_interface() {
        let table = "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
            1\tlo        :     1      V3\n\
            \t\t\t\t010000E0     1 0:00000000\t\t0\n\
            12\tipoib0.8001:     2      V3\n\
            \t\t\t\tFAFFFFEF     1 0:00000000\t\t0\n\
            \t\t\t\tFB0000E0     2 0:00000000\t\t0\n";
        let expected = [(1, [224, 0, 0, 1]), (12, [239, 255, 255, 250]), (12, [224, 0, 0, 251])];
        assert_eq!(parse(table), expected.map(|(index, group)| (index, IpAddr::from(group))));
    }
}
