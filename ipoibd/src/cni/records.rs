//! Which pods are on which of a daemon's interfaces. The kernel cannot tell: it hides a macvlan
//! that is down, or not made yet, and shows one whose namespace is still being destroyed.
//!
//! The file lies beside the daemon's socket, and so lasts as long as the daemon's own record of
//! added interfaces. That folder belongs to the daemon's user, so no write follows a link.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::{Code, Error, Result};
use super::request::Attachment;
use crate::files::{replace_with_json, with_suffix};

const FORMAT_VERSION: u32 = 1;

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
    version: u32,
    pods: Vec<Record>,
}

/// The records, and the only right to change them or to add and remove the plugin's interfaces.
pub struct Records {
    pub pods: Vec<Record>,
    path: PathBuf,
    _lock: File,
}

impl Records {
    /// Waits for the lock. `None` if the socket's folder is missing, as before any daemon has run.
    pub fn lock(socket: &Path) -> Result<Option<Self>> {
        let (path, lock_path) = (with_suffix(socket, ".cni"), with_suffix(socket, ".cni.lock"));
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
        let lock = match options.open(&lock_path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.and_then(|file| file.lock().map(|()| file)),
        };
        let lock = lock.map_err(|cause| failure("lock", &lock_path, &cause))?;
        let pods = read(&path).map_err(|cause| failure("read", &path, &cause))?;
        Ok(Some(Self { pods, path, _lock: lock }))
    }

    pub fn save(&self) -> Result<()> {
        let contents = Contents { version: FORMAT_VERSION, pods: self.pods.clone() };
        replace_with_json(&self.path, &contents)
            .map_err(|cause| failure("write", &self.path, &cause))
    }
}

fn read(path: &Path) -> io::Result<Vec<Record>> {
    let contents: Contents = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => serde_json::from_slice(&bytes?)?,
    };
    if contents.version != FORMAT_VERSION {
        return Err(io::Error::other(format!("it has version {}", contents.version)));
    }
    Ok(contents.pods)
}

fn failure(action: &str, path: &Path, cause: &io::Error) -> Error {
    let cure = match cause.kind() {
        ErrorKind::PermissionDenied => "run the plugin as root",
        ErrorKind::StorageFull => "make room in that file system",
        _ => "delete that file, and remove unused interfaces with `ipoibd remove`",
    };
    Code::IO_FAILURE.error(format!("cannot {action} {}: {cause}", path.display()), cure)
}
