//! Which pods are on which of a daemon's interfaces. GC finds stale pods here, and DEL the interfaces
//! that are not worth a request to remove them. No operation fails for want of the record.
//!
//! The file lies beside the daemon's socket, and so lasts as long as the daemon's own record of
//! added interfaces. That folder belongs to the daemon's user, so no write follows a link.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::log_failure;
use super::request::{Attachment, Network};
use crate::state_file::{Format, StateFile, with_suffix};

/// The lock is held for one edit of the file, so a holder that takes this long is stuck.
const LOCK_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub network: String,
    #[serde(flatten)]
    pub attachment: Attachment,
    /// The daemon's interface, or the bond or the bridge above it.
    pub parent: String,
}

impl Record {
    pub fn is_of(&self, network: &Network, attachment: &Attachment) -> bool {
        self.network == network.name && self.attachment == *attachment
    }
}

#[derive(Serialize, Deserialize)]
struct Contents {
    pods: Vec<Record>,
}

impl Format for Contents {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = false;
}

pub struct Records {
    file: StateFile<Contents>,
    lock: PathBuf,
}

impl Records {
    pub fn beside(socket: &Path) -> Self {
        Self { file: StateFile::beside(socket, ".cni"), lock: with_suffix(socket, ".cni.lock") }
    }

    /// `None` if the record is missing or damaged.
    pub fn load(&self) -> Option<Vec<Record>> {
        Some(self.file.load().ok()??.pods)
    }

    pub fn of(&self, network: &Network) -> Vec<Record> {
        self.load().into_iter().flatten().filter(|own| own.network == network.name).collect()
    }

    /// A damaged record is begun anew.
    pub fn insert(&self, network: &Network, attachment: &Attachment, parent: &str) {
        let _lock = self.lock();
        let mut pods = self.load().unwrap_or_default();
        pods.retain(|own| !own.is_of(network, attachment));
        let (network, attachment) = (network.name.clone(), attachment.clone());
        pods.push(Record { network, attachment, parent: parent.into() });
        log_failure(self.file.save(&Contents { pods }));
    }

    pub fn remove(&self, is_stale: impl Fn(&Record) -> bool) {
        let _lock = self.lock();
        let Some(mut pods) = self.load().filter(|pods| pods.iter().any(&is_stale)) else { return };
        pods.retain(|own| !is_stale(own));
        let contents = Contents { pods };
        log_failure(self.file.save(&contents).or_else(|why| {
            match why.downcast_ref().map(io::Error::kind) {
                // The shorter record fits in the room that the old one frees.
                Some(ErrorKind::StorageFull) => {
                    self.file.remove().and_then(|()| self.file.save(&contents))
                }
                _ => Err(why),
            }
        }));
    }

    /// Keeps other operations from editing the file, if that can be done.
    fn lock(&self) -> Option<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
        let file = options.open(&self.lock).ok()?;
        // The kernel's wait for a lock has no time limit, so a thread of its own does the waiting.
        let (locked, lock) = mpsc::channel();
        std::thread::spawn(move || file.lock().map(|()| locked.send(file).ok()));
        lock.recv_timeout(LOCK_PATIENCE).ok()
    }
}
