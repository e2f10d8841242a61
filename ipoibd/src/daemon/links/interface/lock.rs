//! One daemon for each port and partition: the SA cannot tell two apart, so either's leave would
//! cut the other off.
//!
//! The lock is on the port's umad file, at the byte whose offset is the P_Key. Every daemon can
//! open that file, whatever its user and network namespace, and whoever else can open it could
//! already leave the port's groups. A lock file would need a folder with just those rights.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use fabric::PortName;
use fabric_verbs::Verbs;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use wire::PKey;

use crate::diagnosis::Diagnosis;

/// Where the umad files are.
pub const LOCK_DIRECTORY: &str = "/dev/infiniband";

/// Held until it is dropped or the process ends. An adapter that is plugged in again has a new
/// umad file, so the lock must then be taken again.
pub struct PartitionLock {
    _file: Option<File>,
}

impl PartitionLock {
    /// Always succeeds without a directory, which is for a fabric inside this process.
    pub fn take(directory: Option<&Path>, port: &PortName, pkey: PKey) -> Result<Self, Diagnosis> {
        let Some(directory) = directory else { return Ok(Self { _file: None }) };
        let Some(name) = Verbs::default().umad_name(port) else {
            let cure = "load the kernel module with `modprobe ib_umad`";
            return Err(Diagnosis::new(format!("{port} has no umad file"), cure));
        };
        let path = directory.join(name);
        match lock_partition(&path, pkey) {
            Ok(file) => Ok(Self { _file: Some(file) }),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Err(Diagnosis::new(
                format!(
                    "another ipoibd interface already runs on {port}, partition {}",
                    pkey.full()
                ),
                "stop that one, or choose another port or --pkey",
            )),
            Err(cause) => Err(Diagnosis::from(cause)
                .context(format_args!("cannot lock {}", path.display()))
                .or_cure("run as root, or let this user read and write it")),
        }
    }
}

/// The lock belongs to the open file and not to the process, so it also keeps two interfaces of
/// one daemon apart, and outlasts libibumad's closing of the same device.
fn lock_partition(path: &Path, pkey: PKey) -> io::Result<File> {
    let file = File::options().write(true).open(path)?;
    let short = |constant| libc::c_short::try_from(constant).map_err(|_| Errno::EINVAL);
    let byte = libc::flock {
        l_type: short(libc::F_WRLCK)?,
        l_whence: short(libc::SEEK_SET)?,
        l_start: pkey.full().0.into(),
        l_len: 1,
        l_pid: 0,
    };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&byte))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_one_holder_at_a_time() {
        let umad = tempfile::NamedTempFile::new().unwrap();
        let take = |pkey| lock_partition(umad.path(), PKey(pkey)).map_err(|error| error.kind());
        let first = take(0x8001).unwrap();
        assert_eq!(take(0x0001).unwrap_err(), ErrorKind::WouldBlock);
        // Closing another descriptor of the file must not have released it.
        assert_eq!(take(0x8001).unwrap_err(), ErrorKind::WouldBlock);
        assert!(take(0x8002).is_ok());
        drop(first);
        assert!(take(0x8001).is_ok());
    }
}
