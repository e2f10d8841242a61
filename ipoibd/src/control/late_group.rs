//! Opens the control socket to a group that only a directory server knows, once that answers.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{XattrFlags, lsetxattr};
use tracing::warn;

use super::listener::find_group;
use crate::diagnosis::Diagnosis;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The thread is never joined, because a stop must not wait for the name service.
pub fn admit_when_known(socket: PathBuf, group: String) -> io::Result<()> {
    let await_group = move || {
        let mut has_warned = false;
        let gid = loop {
            match find_group(&group) {
                Ok(gid) => break gid,
                Err(why) if !std::mem::replace(&mut has_warned, true) => {
                    warn!("{}; trying again", Diagnosis::of(&why))
                }
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        };
        if let Err(error) = admit(&socket, gid) {
            warn!(
                "cannot open {} to the group {group}: {error}; put that in /etc/group",
                socket.display()
            );
        }
    };
    std::thread::Builder::new().name("resolver".into()).spawn(await_group).map(drop)
}

/// Only a member may give a file to a group, but its owner may name any in its access list
/// (`linux/posix_acl_xattr.h`).
fn admit(socket: &Path, gid: u32) -> io::Result<()> {
    const VERSION: u32 = 2;
    const READ_WRITE: u16 = 6;
    let [owner, own_group, named_group, mask, others] = [0x01_u16, 0x04, 0x08, 0x10, 0x20];
    let mut list = VERSION.to_le_bytes().to_vec();
    for tag in [owner, own_group, named_group, mask, others] {
        let rights = if tag == others || tag == own_group { 0 } else { READ_WRITE };
        list.extend([tag, rights].map(u16::to_le_bytes).concat());
        list.extend(gid.to_le_bytes());
    }
    Ok(lsetxattr(socket, "system.posix_acl_access", &list, XattrFlags::empty())?)
}
