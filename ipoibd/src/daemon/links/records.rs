//! What the next run needs to know of each TAP, and cannot learn from the kernel.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::Result;
use datapath::LocalAddresses;
use netlink::Cidr;
use serde::{Deserialize, Serialize};
use tracing::warn;
use wire::ipoib::Partition;
use wire::{Gid, Guid, LinkAddr, Mac, PKey, Qpn};

use super::absence::Absence;
use crate::config::InterfaceConfig;
use crate::diagnosis::Diagnosis;
use crate::plan::Origin;
use crate::report::plain;
use crate::service::holder;
use crate::state_file::{Format, StateFile, boot_id, with_suffix};

/// What was given to a TAP, so that later settings can take it back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TapRecord {
    /// After a reboot, another TAP may have the index that names the record.
    pub boot_id: String,
    pub settings: InterfaceConfig,
    pub origin: Origin,
    /// The port that the settings have stood for.
    #[serde(with = "plain")]
    pub port: Option<Guid>,
    /// These include what earlier settings gave, for as long as the TAP has it.
    #[serde(with = "plain")]
    pub addresses: BTreeSet<Cidr>,
    pub mtus: BTreeSet<u32>,
    /// These find a TAP that has been in another namespace, where anything may become of its alias.
    #[serde(default, with = "plain")]
    pub mac: Option<Mac>,
    #[serde(default, with = "plain")]
    pub pkey: Option<PKey>,
    #[serde(default)]
    pub absence: Option<Absence>,
}

impl TapRecord {
    pub fn new(settings: InterfaceConfig, origin: Origin, port: Option<Guid>) -> Self {
        Self {
            boot_id: boot_id().into(),
            settings,
            origin,
            port,
            addresses: BTreeSet::new(),
            mtus: BTreeSet::new(),
            mac: None,
            pkey: None,
            absence: None,
        }
    }

    /// The partition that the TAP was last in.
    pub fn partition(&self) -> Option<Partition> {
        self.pkey.map(Partition::new)
    }
}

impl Format for TapRecord {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = true;
}

/// The addresses behind a TAP. The next run tells peers where they are, and would otherwise not
/// know of a guest that only receives.
#[derive(Default, Serialize, Deserialize)]
struct GuestRecord {
    guests: Vec<Station<IpAddr>>,
    #[serde(default)]
    aliases: Vec<IpAddr>,
    #[serde(default)]
    peers: Vec<Station<Ipv4Addr>>,
    #[serde(default)]
    gateways: Vec<Gateway>,
}

#[derive(Serialize, Deserialize)]
struct Gateway {
    #[serde(with = "plain")]
    qpn: Qpn,
    #[serde(with = "plain")]
    gid: Gid,
}

#[derive(Serialize, Deserialize)]
struct Station<Ip> {
    ip: Ip,
    #[serde(with = "plain")]
    mac: Mac,
}

impl Format for GuestRecord {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = false;
}

/// The records beside the control socket.
pub struct Records {
    pub socket: PathBuf,
}

impl Records {
    /// A TAP's index lasts when its name changes.
    fn tap(&self, index: u32) -> StateFile<TapRecord> {
        StateFile::beside(&self.socket, &format!(".{index}.tap"))
    }

    fn guests(&self, name: &str) -> StateFile<GuestRecord> {
        StateFile::beside(&self.socket, &format!(".{name}.guests"))
    }

    pub fn load_tap(&self, index: u32) -> Result<Option<TapRecord>> {
        Ok(self.tap(index).load()?.filter(|record| record.boot_id == boot_id()))
    }

    pub fn save_tap(&self, index: u32, record: &TapRecord) -> Result<()> {
        self.tap(index).save(record)
    }

    /// Where the descriptors of a TAP in another namespace are held.
    pub fn holder_socket(&self, stand_in: u32) -> PathBuf {
        with_suffix(&self.socket, &format!(".{stand_in}.fds"))
    }

    /// Files a TAP under its new index. The old record stays if the new one cannot be written.
    pub fn move_tap(&self, old: u32, new: u32, record: &TapRecord) {
        match self.save_tap(new, record) {
            Ok(()) => self.forget_tap(old),
            Err(why) => warn!("{}", Diagnosis::of(&why)),
        }
    }

    pub fn forget(&self, index: u32, name: &str) {
        self.forget_tap(index);
        self.guests(name).remove().ok();
    }

    /// A record that cannot be removed is of a TAP that no later run will find.
    fn forget_tap(&self, index: u32) {
        holder::release(&self.holder_socket(index));
        self.tap(index).remove().ok();
    }

    /// The indices of the TAPs that have a record.
    pub fn indices(&self) -> BTreeSet<u32> {
        let files = fs::read_dir(self.socket.with_file_name(".")).into_iter().flatten().flatten();
        let index_in = |name: &str| name.strip_suffix(".tap")?.rsplit('.').next()?.parse().ok();
        let indices = files.filter_map(|file| index_in(file.file_name().to_str()?));
        // The folder may be another daemon's too.
        indices.filter(|&index| self.tap(index).exists()).collect()
    }

    /// Removes the records of TAPs that were deleted while no daemon ran.
    pub fn forget_taps(&self, is_gone: impl Fn(u32) -> bool) {
        self.indices().into_iter().filter(|&tap| is_gone(tap)).for_each(|tap| self.forget_tap(tap));
    }

    pub fn has_guests(&self, name: &str) -> bool {
        self.guests(name).exists()
    }

    pub fn load_guests(&self, name: &str) -> LocalAddresses {
        let loaded = self.guests(name).load();
        let loaded = loaded.inspect_err(|why| warn!("{name}: {}", guests_unknown(why)));
        let GuestRecord { guests, aliases, peers, gateways } =
            loaded.ok().flatten().unwrap_or_default();
        LocalAddresses {
            guests: guests.into_iter().map(|Station { ip, mac }| (ip, mac)).collect(),
            aliases,
            peers: peers.into_iter().map(|Station { ip, mac }| (ip, mac)).collect(),
            gateways: gateways
                .into_iter()
                .map(|Gateway { qpn, gid }| LinkAddr { qpn, gid })
                .collect(),
        }
    }

    pub fn save_guests(&self, name: &str, known: LocalAddresses) -> Result<(), Diagnosis> {
        let file = self.guests(name);
        let outcome = if known == LocalAddresses::default() {
            file.remove()
        } else {
            file.save(&GuestRecord {
                guests: known.guests.into_iter().map(|(ip, mac)| Station { ip, mac }).collect(),
                aliases: known.aliases,
                peers: known.peers.into_iter().map(|(ip, mac)| Station { ip, mac }).collect(),
                gateways: known
                    .gateways
                    .into_iter()
                    .map(|LinkAddr { qpn, gid }| Gateway { qpn, gid })
                    .collect(),
            })
        };
        outcome.map_err(|why| guests_unknown(&why))
    }

    pub fn move_guests(&self, old: &str, new: &str) -> Result<()> {
        self.guests(old).move_to(&self.guests(new))
    }
}

fn guests_unknown(why: &anyhow::Error) -> Diagnosis {
    Diagnosis::of(why).context("after a restart, peers may need a minute to find the guests")
}

/// Keeps the record of one running interface up to date.
#[derive(Default)]
pub struct Recorder {
    /// What the file holds, and under which index.
    saved: Option<(u32, TapRecord)>,
    has_failed: bool,
}

impl Recorder {
    /// Returns the first of a series of failures.
    pub fn save(&mut self, index: u32, record: TapRecord, records: &Records) -> Option<Diagnosis> {
        let new = (index, record);
        if self.saved.as_ref() == Some(&new) {
            return None;
        }
        let failure = records.save_tap(index, &new.1).err();
        let had_failed = std::mem::replace(&mut self.has_failed, failure.is_some());
        // A TAP that leaves for another namespace, or comes back, has a new index.
        if failure.is_none()
            && let Some((old, _)) = self.saved.replace(new).filter(|&(old, _)| old != index)
        {
            records.tap(old).remove().ok();
        }
        failure.filter(|_| !had_failed).map(Diagnosis::from)
    }

    /// The index that the file has.
    pub fn index(&self) -> Option<u32> {
        self.saved.as_ref().map(|&(index, _)| index)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const GUEST: (IpAddr, Mac) = (IpAddr::V4(Ipv4Addr::new(10, 0, 0, 7)), Mac([2, 0, 0, 0, 0, 7]));

    fn with_records(test: impl FnOnce(Records, &Path)) {
        let folder = tempfile::tempdir().unwrap();
        test(Records { socket: folder.path().join("sock") }, folder.path());
    }

    #[test]
    fn a_record_of_guests_follows_its_interface_s_name_and_goes_with_the_last_guest() {
        with_records(|records, folder| {
            let peers = vec![([10, 0, 0, 1].into(), Mac([0xb6; 6]))];
            let gateways = vec![LinkAddr { qpn: Qpn(0x48), gid: "fe80::21".parse().unwrap() }];
            let all = LocalAddresses {
                guests: vec![GUEST],
                aliases: vec![[10, 0, 0, 9].into()],
                peers,
                gateways,
            };
            records.save_guests("old", all.clone()).unwrap();
            records.move_guests("old", "new").unwrap();
            assert_eq!(
                ["new", "old"].map(|name| records.load_guests(name)),
                [all, LocalAddresses::default()]
            );
            records.save_guests("new", LocalAddresses::default()).unwrap();
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        });
    }

    #[test]
    fn the_released_record_of_guests_opens() {
        with_records(|records, folder| {
            let record = r#"{"version":1,"guests":[{"ip":"10.0.0.7","mac":"02:00:00:00:00:07"}]}"#;
            fs::write(folder.join("sock.ipoib0.guests"), record).unwrap();
            assert_eq!(records.load_guests("ipoib0").guests, [GUEST]);
        });
    }

    #[test]
    fn a_tap_s_record_reads_back_and_moves_with_its_index() {
        with_records(|records, _| {
            let settings = serde_json::json!({
                "name": "a{", "nice": -5, "addresses": ["10.0.0.2/24", "fd00::2/64"],
                "routes": [{"to": "default", "via": "10.0.0.1", "table": 7}],
            });
            let origin = Origin::Added { owner: Some("cni".into()) };
            let mut record =
                TapRecord::new(serde_json::from_value(settings).unwrap(), origin, Some(Guid(7)));
            assert_eq!((record.settings.addresses.len(), record.settings.routes.len()), (2, 1));
            record.addresses.extend(&record.settings.addresses);
            let mut recorder = Recorder::default();
            assert_eq!(
                [4, 5].map(|index| recorder.save(index, record.clone(), &records)),
                [None, None]
            );
            assert_eq!([4, 5].map(|index| records.load_tap(index).unwrap()), [None, Some(record)]);
            records.forget_taps(|index| index == 5);
            assert_eq!(records.load_tap(5).unwrap(), None);
        });
    }
}
