//! The guests' addresses are kept in files beside the control socket, so that the next run can
//! tell peers where they are. A guest that only receives would otherwise stay unknown to it.

use std::fs;
use std::io::{self};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use datapath::LocalAddresses;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wire::Mac;

use crate::files::{remove_if_present, replace_with_json, unless_absent, with_suffix};
use crate::report::{NeighbourKind, Neighbours, plain};

const VERSION: u32 = 1;
/// Full tables of peers and guests make a listing of under 10 MiB.
const LARGEST_FILE: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    guests: Vec<Station<IpAddr>>,
    #[serde(default)]
    aliases: Vec<IpAddr>,
    #[serde(default)]
    peers: Vec<Station<Ipv4Addr>>,
}

#[derive(Serialize, Deserialize)]
struct Station<Ip> {
    ip: Ip,
    #[serde(with = "plain")]
    mac: Mac,
}

pub struct GuestRecords<'a> {
    pub socket: &'a Path,
}

impl GuestRecords<'_> {
    pub fn path(&self, interface: &str) -> PathBuf {
        with_suffix(self.socket, &format!(".{interface}.guests"))
    }

    /// The first release keeps no record, so the package saves its `neighbours --json` here before
    /// it restarts the service.
    fn listing(&self) -> PathBuf {
        with_suffix(self.socket, ".neighbours")
    }

    pub fn load(&self, interface: &str) -> io::Result<LocalAddresses> {
        match read::<Record>(&self.path(interface))? {
            Some(Record { version: VERSION, guests, aliases, peers }) => Ok(LocalAddresses {
                guests: guests.into_iter().map(|Station { ip, mac }| (ip, mac)).collect(),
                aliases,
                peers: peers.into_iter().map(|Station { ip, mac }| (ip, mac)).collect(),
            }),
            Some(Record { version, .. }) => Err(io::Error::other(format!(
                "it has version {version}, which a later release wrote"
            ))),
            None => {
                let rows = read::<Neighbours>(&self.listing())?.unwrap_or_default().neighbours;
                let rows = rows
                    .iter()
                    .filter(|row| row.kind == NeighbourKind::Guest && row.interface == interface);
                let guests = rows.flat_map(|row| row.ips.iter().map(|&ip| (ip, row.mac))).collect();
                Ok(LocalAddresses { guests, ..LocalAddresses::default() })
            }
        }
    }

    pub fn store(&self, interface: &str, residents: &LocalAddresses) -> io::Result<()> {
        let path = self.path(interface);
        if *residents == LocalAddresses::default() {
            return remove_if_present(&path);
        }
        let record = Record {
            version: VERSION,
            guests: residents.guests.iter().map(|&(ip, mac)| Station { ip, mac }).collect(),
            aliases: residents.aliases.clone(),
            peers: residents.peers.iter().map(|&(ip, mac)| Station { ip, mac }).collect(),
        };
        replace_with_json(&path, &record)
    }

    pub fn discard_listing(&self) {
        // One that cannot be removed only has some guests asked for in vain at the next start.
        let _ = fs::remove_file(self.listing());
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(file) = unless_absent(fs::symlink_metadata(path))? else { return Ok(None) };
    // The socket may be in a folder where anyone can make a file.
    if !file.is_file() || ![0, nix::unistd::geteuid().as_raw()].contains(&file.uid()) {
        return Err(io::Error::other("it is not a plain file of the daemon's user"));
    }
    if file.len() > LARGEST_FILE {
        return Err(io::Error::other(format!("it is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    Ok(Some(serde_json::from_slice(&fs::read(path)?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GUEST: (IpAddr, Mac) =
        (IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7)), Mac([2, 0, 0, 0, 0, 7]));

    fn with_records(test: impl FnOnce(GuestRecords<'_>, &Path)) {
        let folder = tempfile::tempdir().unwrap();
        test(GuestRecords { socket: &folder.path().join("ipoibd.sock") }, folder.path());
    }

    #[test]
    fn each_interface_has_a_record_that_goes_with_its_last_guest() {
        with_records(|records, folder| {
            let peers = vec![([10, 0, 0, 1].into(), Mac([0xb6; 6]))];
            let all =
                LocalAddresses { guests: vec![GUEST], aliases: vec![[10, 0, 0, 9].into()], peers };
            records.store("ipoib0", &all).unwrap();
            assert_eq!(
                ["ipoib0", "ipoib1"].map(|name| records.load(name).unwrap()),
                [all, LocalAddresses::default()]
            );
            records.store("ipoib0", &LocalAddresses::default()).unwrap();
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        });
    }

    #[test]
    fn a_record_with_only_guests_opens() {
        with_records(|records, _| {
            let record = r#"{"version":1,"guests":[{"ip":"10.0.0.7","mac":"02:00:00:00:00:07"}]}"#;
            fs::write(records.path("ipoib0"), record).unwrap();
            assert_eq!(records.load("ipoib0").unwrap().guests, [GUEST]);
        });
    }

    #[test]
    fn the_listing_of_the_first_release_stands_in_for_a_record() {
        with_records(|records, folder| {
            let listing = r#"{"neighbours": [
                {"interface": "ipoib0", "kind": "peer", "ips": ["10.0.0.1"], "mac": "b6:00:00:00:00:01"},
                {"interface": "ipoib1", "kind": "guest", "ips": ["10.1.0.7"], "mac": "02:00:00:00:01:07"},
                {"interface": "ipoib0", "kind": "guest", "ips": ["10.0.0.7"], "mac": "02:00:00:00:00:07",
                 "qpn": null, "gid": null, "lid": null, "state": "local"}]}"#;
            fs::write(folder.join("ipoibd.sock.neighbours"), listing).unwrap();
            assert_eq!(records.load("ipoib0").unwrap().guests, [GUEST]);
            records.discard_listing();
            assert_eq!(records.load("ipoib0").unwrap().guests, []);
        });
    }

    #[test]
    fn a_record_that_cannot_be_trusted_is_refused_with_its_cause() {
        with_records(|records, folder| {
            fs::write(records.path("later"), r#"{"version": 2, "guests": []}"#).unwrap();
            fs::write(records.path("cut"), r#"{"version": 1, "gue"#).unwrap();
            std::os::unix::fs::symlink(folder.join("other"), records.path("linked")).unwrap();
            for (name, cause) in [("later", "version 2"), ("cut", "EOF"), ("linked", "plain file")]
            {
                assert!(records.load(name).unwrap_err().to_string().contains(cause), "{name}");
            }
        });
    }
}
