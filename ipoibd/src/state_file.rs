//! The one way to keep a record for the next run: a versioned JSON file beside the control socket.
//!
//! A record describes what the kernel holds, so it need not outlast a reboot and is never synced.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Full tables of peers and guests make a record of under 10 MiB.
const LARGEST_FILE: u64 = 32 << 20;

/// What a file holds, apart from its version.
pub trait Format: Serialize + DeserializeOwned {
    /// Changes only when a program of the version before would be misled.
    const VERSION: u32;
    /// Whether all users may read it, as they may the configuration. The service can then go on
    /// from a record that root has written.
    const IS_PUBLIC: bool;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

pub struct StateFile<T> {
    path: PathBuf,
    format: PhantomData<fn() -> T>,
}

impl<T: Format> StateFile<T> {
    pub fn beside(socket: &Path, suffix: &str) -> Self {
        Self { path: with_suffix(socket, suffix), format: PhantomData }
    }

    pub fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    /// `None` if there is no such file.
    pub fn load(&self) -> Result<Option<T>> {
        self.read().with_context(|| format!("cannot use the record {}", self.path.display()))
    }

    fn read(&self) -> Result<Option<T>> {
        let opened =
            File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&self.path);
        let Some(file) = unless_absent(opened)? else { return Ok(None) };
        let metadata = file.metadata()?;
        // In a folder such as /tmp, anyone could have left a file of this name.
        let trusted = [0, rustix::process::geteuid().as_raw(), fs::metadata(self.folder())?.uid()];
        ensure!(metadata.is_file(), "it is not a plain file");
        ensure!(trusted.contains(&metadata.uid()), "it belongs to another user");
        ensure!(metadata.len() <= LARGEST_FILE, "it is larger than {} MiB", LARGEST_FILE >> 20);
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE).read_to_end(&mut bytes)?;
        let Version { version } = serde_json::from_slice(&bytes)?;
        ensure!(
            version == T::VERSION,
            "it has version {version}, and this release reads {}",
            T::VERSION
        );
        Ok(Some(serde_json::from_slice(&bytes)?))
    }

    /// Replaces the file in one step, so that a failure or a crash leaves the old record whole.
    pub fn save(&self, contents: &T) -> Result<()> {
        let mode = if T::IS_PUBLIC { 0o644 } else { 0o600 };
        let create =
            |path: &Path| File::options().write(true).create_new(true).mode(mode).open(path);
        let write = || {
            let mut draft = tempfile::Builder::new().make_in(self.folder(), create)?;
            let bytes = serde_json::to_vec(&Versioned { version: T::VERSION, contents })?;
            draft.as_file_mut().write_all(&bytes)?;
            draft.persist(&self.path).map(drop).map_err(io::Error::from)
        };
        write().with_context(|| format!("cannot write the record {}", self.path.display()))
    }

    pub fn remove(&self) -> Result<()> {
        let removed = unless_absent(fs::remove_file(&self.path)).map(drop);
        removed.with_context(|| format!("cannot remove the record {}", self.path.display()))
    }

    /// Gives the record the other's place. That needs no room, even on a full file system.
    pub fn move_to(&self, other: &Self) -> Result<()> {
        let moved = unless_absent(fs::rename(&self.path, &other.path)).map(drop);
        moved.with_context(|| format!("cannot move the record {}", self.path.display()))
    }

    fn folder(&self) -> PathBuf {
        self.path.with_file_name(".")
    }
}

/// For a record that must not outlast a reboot, even where the socket is not in /run.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    ID.trim()
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Count {
        count: u8,
    }

    impl Format for Count {
        const VERSION: u32 = 1;
        const IS_PUBLIC: bool = false;
    }

    #[test]
    fn a_record_is_saved_with_its_version_for_its_owner_alone() {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::beside(&folder.path().join("sock"), ".count");
        assert_eq!(file.load().unwrap(), None);
        file.save(&Count { count: 7 }).unwrap();
        assert_eq!(fs::read_to_string(&file.path).unwrap(), r#"{"version":1,"count":7}"#);
        assert_eq!(file.path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(file.load().unwrap(), Some(Count { count: 7 }));
        file.remove().and_then(|()| file.remove()).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_record_that_cannot_be_trusted_is_refused_with_its_cause() {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| StateFile::<Count>::beside(&folder.path().join("sock"), name);
        fs::write(file("later").path, r#"{"version": 2, "count": []}"#).unwrap();
        fs::write(file("cut").path, r#"{"version": 1, "cou"#).unwrap();
        File::create(file("huge").path).unwrap().set_len(LARGEST_FILE + 1).unwrap();
        std::os::unix::fs::symlink(file("cut").path, file("link").path).unwrap();
        mknodat(CWD, file("pipe").path, FileType::Fifo, Mode::RWXU, 0).unwrap();
        for (name, cause) in [
            ("later", "version 2"),
            ("cut", "EOF"),
            ("huge", "larger than 32 MiB"),
            ("link", "symbolic link"),
            ("pipe", "plain file"),
        ] {
            let message = format!("{:#}", file(name).load().unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
