//! One daemon for each port and partition: the SA cannot tell two apart, so either's leave would
//! cut the other off.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use fabric::PortName;
use rustix::fs::OFlags;
use wire::PKey;

use crate::diagnosis::Diagnosis;

/// Held until it is dropped or the process ends. A file reaches across network namespaces.
pub struct PartitionLock {
    _file: Option<File>,
}

impl PartitionLock {
    /// Always succeeds without a directory, which is for a fabric inside this process.
    pub fn take(directory: Option<&Path>, port: &PortName, pkey: PKey) -> Result<Self, Diagnosis> {
        let Some(directory) = directory else { return Ok(Self { _file: None }) };
        let path =
            directory.join(format!("ipoibd-{:016x}-{:04x}.lock", port.guid.0, pkey.full().0));
        let unusable = |cause: io::Error| {
            let cure = format!("make {} writable for the daemon", directory.display());
            Diagnosis::new(format!("cannot lock {}: {cause}", path.display()), cure)
        };
        let file = open(&path).map_err(unusable)?;
        match file.try_lock() {
            Ok(()) => Ok(Self { _file: Some(file) }),
            Err(TryLockError::Error(cause)) => Err(unusable(cause)),
            Err(TryLockError::WouldBlock) => Err(Diagnosis::new(
                format!(
                    "another ipoibd interface already runs on {port}, partition {}",
                    pkey.full()
                ),
                "stop that one, or choose another port or --pkey",
            )),
        }
    }
}

/// Reading is enough to lock a file, and is all that another user's file allows.
fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    match options.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            let file = options.write(true).create(true).truncate(false).open(path)?;
            // Whatever the umask, the next daemon may run as another user.
            rustix::fs::fchmod(&file, 0o644.into())?;
            Ok(file)
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use fabric::LinkLayer;
    use wire::Guid;

    use super::*;

    #[test]
    fn a_partition_has_one_holder_at_a_time() {
        let directory = tempfile::tempdir().unwrap();
        let (guid, link_layer) = (Guid(1), LinkLayer::InfiniBand);
        let port = PortName { device: "soft0".into(), port: 1, guid, node_guid: guid, link_layer };
        let take = |pkey| PartitionLock::take(Some(directory.path()), &port, PKey(pkey));
        let first = take(0x8001).unwrap();
        assert!(take(0x0001).is_err_and(|why| why.cause.contains("already runs on soft0 port 1")));
        assert!(take(0x8002).is_ok());
        drop(first);
        assert!(take(0x8001).is_ok());
    }
}
