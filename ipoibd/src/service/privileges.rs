//! Gives up all that the program does not need. Capabilities belong to threads, so this comes
//! before any lasting thread is started.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, lchown};

use anyhow::Context;
use caps::{CapSet, Capability, CapsHashSet};
use nix::unistd::{Gid, Uid, getgroups, setgroups, setresgid, setresuid};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::RUNTIME_DIRECTORY;
use super::accounts::Account;

/// The daemon needs CAP_NET_ADMIN for the TAP, CAP_NET_RAW for a controlled Q_Key, which any rejoin
/// may bring, and for each interface's packet socket, and CAP_IPC_LOCK for the rings.
const NEEDED: [Capability; 3] =
    [Capability::CAP_NET_ADMIN, Capability::CAP_NET_RAW, Capability::CAP_IPC_LOCK];

/// Whether root is to stay the real user, which only the end of a shutdown needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RealUser {
    Account,
    Root,
}

/// Changes a client to the service's user, with no capability.
pub fn become_wanted_user() -> anyhow::Result<()> {
    Account::wanted()?.map_or(Ok(()), |account| change_user(&account, RealUser::Account))
}

/// Makes the service's folder, and goes on as its user with the daemon's capabilities.
pub fn become_service(account: &Account, real: RealUser) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o755).create(RUNTIME_DIRECTORY);
    made.and_then(|()| lchown(RUNTIME_DIRECTORY, Some(account.uid), Some(account.gid)))
        .with_context(|| format!("cannot make {RUNTIME_DIRECTORY}"))?;
    forbid_new_privileges()?;
    rustix::thread::set_keep_capabilities(true)?;
    change_user(account, real)?;
    drop_capabilities()
}

fn change_user(account: &Account, real: RealUser) -> anyhow::Result<()> {
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let change = || {
        // The unit may have given groups with SupplementaryGroups=.
        let given = getgroups()?.into_iter().filter(|group| group.as_raw() != 0);
        setgroups(
            &given.chain(account.groups.iter().copied().map(Gid::from_raw)).collect::<Vec<_>>(),
        )?;
        setresgid(gid, gid, gid)?;
        setresuid(if real == RealUser::Root { Uid::from_raw(0) } else { uid }, uid, uid)
    };
    change().with_context(|| format!("cannot become user {uid}"))
}

fn forbid_new_privileges() -> anyhow::Result<()> {
    // With this limit the packet threads can take any nice value, and no capability has to stay.
    // Only root may raise it; the unit has LimitNICE= too.
    let _ = setrlimit(Resource::Nice, Rlimit { current: Some(40), maximum: Some(40) });
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        for &capability in
            caps::read(None, CapSet::Bounding)?.difference(&CapsHashSet::from(NEEDED))
        {
            caps::drop(None, CapSet::Bounding, capability)?;
        }
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Goes on as the service's user if there is one, and with no capability.
pub fn drop_all(account: Option<&Account>) -> anyhow::Result<()> {
    forbid_new_privileges()?;
    account.map_or(Ok(()), |account| change_user(account, RealUser::Account))?;
    let sets = [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted];
    Ok(sets.into_iter().try_for_each(|set| caps::clear(None, set))?)
}

pub fn drop_capabilities() -> anyhow::Result<()> {
    forbid_new_privileges()?;
    let kept = &caps::read(None, CapSet::Permitted)? & &CapsHashSet::from(NEEDED);
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    Ok(caps::set(None, CapSet::Permitted, &kept)?)
}
