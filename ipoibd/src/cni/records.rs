//! Which pods are on which of a daemon's interfaces. The kernel cannot tell: it hides a macvlan
//! that is down, or not made yet, and shows one whose namespace is still being destroyed.
//!
//! The file lies beside the daemon's socket, and so lasts as long as the daemon's own record of
//! added interfaces. That folder belongs to the daemon's user, so no write follows a link.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::error::{Code, Error, Result};
use super::request::Attachment;
use crate::diagnosis::Diagnosis;
use crate::state_file::{Format, StateFile, with_suffix};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub network: String,
    #[serde(flatten)]
    pub attachment: Attachment,
    /// The daemon's interface.
    pub parent: String,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    pods: Vec<Record>,
}

impl Format for Contents {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = false;
}

/// The records, and the only right to change them or to add and remove the plugin's interfaces.
pub struct Records {
    pub pods: Vec<Record>,
    file: StateFile<Contents>,
    _lock: File,
}

impl Records {
    /// Waits for the lock. `None` if the socket's folder is missing, as before any daemon has run.
    pub fn lock(socket: &Path) -> Result<Option<Self>> {
        let lock_path = with_suffix(socket, ".cni.lock");
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
        let lock = match options.open(&lock_path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.and_then(|file| file.lock().map(|()| file)),
        };
        let lock = lock
            .with_context(|| format!("cannot lock {}", lock_path.display()))
            .map_err(failure)?;
        let file = StateFile::<Contents>::beside(socket, ".cni");
        let pods = file.load().map_err(failure)?.map(|contents| contents.pods).unwrap_or_default();
        Ok(Some(Self { pods, file, _lock: lock }))
    }

    pub fn save(&self) -> Result<()> {
        self.file.save(&Contents { pods: self.pods.clone() }).map_err(failure)
    }
}

fn failure(why: anyhow::Error) -> Error {
    let cure = match why.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::PermissionDenied) => "run the plugin as root",
        Some(ErrorKind::StorageFull) => "make room in that file system",
        _ => "delete that file, and remove unused interfaces with `ipoibd remove`",
    };
    Code::IO_FAILURE.diagnosed(Diagnosis::of(&why).or_cure(cure))
}
