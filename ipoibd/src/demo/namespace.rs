//! A network namespace, and the name by which `ip netns` knows it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{panic, thread};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};

use crate::diagnosis::Diagnosis;

const NAMES: &str = "/run/netns";

/// A network namespace, which the kernel removes once nothing refers to it.
#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    pub fn new() -> Result<Self> {
        let file = on_a_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        });
        Ok(Self(Arc::new(file.context("cannot make a network namespace")?)))
    }

    /// Moves the calling thread into the namespace.
    pub fn enter(&self) -> io::Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// Sockets and processes that `make` creates stay here, whichever thread uses them later.
    pub fn inside<T: Send>(&self, make: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_a_thread(|| {
            self.enter()?;
            make()
        })
    }

    pub fn publish(&self, name: &str) -> Result<Name> {
        self.try_publish(name).with_context(|| format!("cannot make the namespace {name}"))
    }

    fn try_publish(&self, name: &str) -> Result<Name> {
        share_names()?;
        let path = Path::new(NAMES).join(name);
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(Diagnosis::new(
                "one of that name exists",
                format!("give another --prefix, or remove it with `ip netns delete {name}`"),
            )),
            outcome => drop(outcome?),
        }
        let name = Name(path);
        bind(&format!("/proc/self/fd/{}", self.0.as_raw_fd()), &name.0)?;
        Ok(name)
    }
}

/// A namespace's entry in `/run/netns`, which is removed when this is dropped.
pub struct Name(PathBuf);

impl Drop for Name {
    fn drop(&mut self) {
        // Either fails only if someone has removed the name before us.
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
        fs::remove_file(&self.0).ok();
    }
}

/// Makes the directory a shared mount, as `ip netns add` does. If `ip` did so later, its bind
/// mount would cover the demo's entries with copies, and they could not be removed.
fn share_names() -> io::Result<()> {
    let flags = MsFlags::MS_SHARED | MsFlags::MS_REC;
    let share = || mount(None::<&str>, NAMES, None::<&str>, flags, None::<&str>);
    fs::create_dir_all(NAMES)?;
    match share() {
        Err(Errno::EINVAL) => Ok(bind(NAMES, NAMES.as_ref()).and_then(|()| share())?),
        outcome => Ok(outcome?),
    }
}

fn bind(source: &str, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|p| panic::resume_unwind(p))
}
