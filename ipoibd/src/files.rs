//! What the records beside the control socket have in common.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Replaces the file in one step, with one that only its owner may read. It need not outlast a
/// reboot, so it is not synced.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.with_file_name("."))?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

pub fn replace_with_json(path: &Path, contents: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(contents)?)
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    unless_absent(std::fs::remove_file(path)).map(drop)
}

pub fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
