//! Finds the cause and the cure of any error, from the types in its chain.

use std::error::Error;
use std::io;

use datapath::{ProbeError, SpawnError, TapError};
use netlink::CidrError;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Diagnosis;
use super::host::THREAD_CURE;
use crate::control::Refusal;

impl Diagnosis {
    /// All the causes of `error` on one line, and the cure of the innermost that has one.
    pub fn of(error: &anyhow::Error) -> Self {
        Self::of_error(error.as_ref())
    }

    /// The same as [`Diagnosis::of`], for an error of any other type.
    pub fn of_error(error: &(dyn Error + 'static)) -> Self {
        let (causes, cure) = Self::causes_and_cure(error);
        Self::new(causes.join(": "), cure)
    }

    /// Lists the causes from the outermost to the innermost.
    pub(crate) fn causes_and_cure(error: &(dyn Error + 'static)) -> (Vec<String>, String) {
        let mut causes = Vec::new();
        let mut cure = None;
        for error in anyhow::Chain::new(error) {
            causes.push(diagnosed(error).map_or_else(|| error.to_string(), |own| own.cause));
            cure = cure_of(error).or(cure);
        }
        (causes, cure.unwrap_or_default())
    }
}

impl From<anyhow::Error> for Diagnosis {
    fn from(error: anyhow::Error) -> Self {
        Self::of(&error)
    }
}

macro_rules! diagnosis_from {
    ($($error:ty),*) => {$(
        impl From<$error> for Diagnosis {
            fn from(error: $error) -> Self {
                Self::of_error(&error)
            }
        }
    )*};
}

diagnosis_from!(io::Error, fabric::Error, netlink::Error, CidrError, TapError, ProbeError);

/// The program's own errors hold a diagnosis, and print all of it.
fn diagnosed(error: &(dyn Error + 'static)) -> Option<Diagnosis> {
    let refusal = error.downcast_ref::<Refusal>().map(|refusal| &refusal.diagnosis);
    error.downcast_ref::<Diagnosis>().or(refusal).cloned()
}

/// A library's error prints only its cause, which may be an error of the system's.
fn cure_of(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(own) = diagnosed(error) {
        Some(own.cure).filter(|cure| !cure.is_empty())
    } else if let Some(error) = error.downcast_ref::<fabric::Error>() {
        error.io_error().and_then(cure_of_io).or_else(|| error.cure())
    } else if let Some(error) = error.downcast_ref::<netlink::Error>() {
        error.errno().and_then(cure_of_errno).or_else(|| error.cure().map(Into::into))
    } else if let Some(error) = error.downcast_ref::<TapError>() {
        match error {
            TapError::System(cause) => cure_of_io(cause),
            _ => error.cure().map(Into::into),
        }
    } else if let Some(error) = error.downcast_ref::<SpawnError>() {
        match error {
            SpawnError::System(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Some(THREAD_CURE.into())
            }
            SpawnError::System(cause) => cure_of_io(cause),
            _ => error.cure().map(Into::into),
        }
    } else if let Some(error) = error.downcast_ref::<ProbeError>() {
        error.cure().map(Into::into)
    } else if let Some(error) = error.downcast_ref::<CidrError>() {
        Some(error.cure())
    } else if let Some(errno) = error.downcast_ref::<Errno>() {
        cure_of_errno(errno.raw_os_error())
    } else if let Some(&errno) = error.downcast_ref::<nix::errno::Errno>() {
        cure_of_errno(errno as i32)
    } else {
        error.downcast_ref().and_then(cure_of_io)
    }
}

/// An `io::Error` that wraps another error prints it, but leaves it out of the chain.
fn cure_of_io(error: &io::Error) -> Option<String> {
    match error.get_ref() {
        Some(wrapped) => cure_of(wrapped),
        None => cure_of_errno(error.raw_os_error()?),
    }
}

/// Names a limit that the system has enforced, whichever call came up against it.
fn cure_of_errno(errno: i32) -> Option<String> {
    match Errno::from_raw_os_error(errno) {
        Errno::MFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            Some(format!("raise the limit of {limit} open files with `ulimit -n` or LimitNOFILE="))
        }
        Errno::NFILE => Some("raise the whole system's limit on open files, fs.file-max".into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::control::Code;
    use crate::diagnosis::no_thread;

    fn of(error: impl Into<anyhow::Error>) -> Diagnosis {
        Diagnosis::of(&error.into().context("cannot start"))
    }

    #[test]
    fn a_name_cannot_change_how_a_message_is_divided() {
        let name = "a; raise the b (os error 24) thread (os error 11)";
        assert_eq!(
            of(fabric::Error::NoDevice(name.into())),
            Diagnosis::new(
                format!("cannot start: there is no RDMA device named {name:?}"),
                "`ibv_devices` lists those present"
            )
        );
        assert_eq!(of(anyhow!(name)), format!("cannot start: {name}").into());
        let refusal = Refusal::new(Code::Failed, Diagnosis::new(name, "one; two"));
        assert_eq!(of(refusal), Diagnosis::new(format!("cannot start: {name}"), "one; two"));
        assert!(of(anyhow!(Errno::MFILE).context(name)).cure.contains("open files"));
    }

    #[test]
    fn a_want_of_descriptors_is_named_whichever_error_holds_it() {
        let refusal = || io::Error::from(Errno::MFILE);
        let wrapped = io::Error::other(fabric::Error::system("read sysfs", refusal()));
        for diagnosis in [
            of(refusal()),
            of(nix::errno::Errno::EMFILE),
            of(fabric::Error::DeviceFile { path: "umad0".into(), cause: refusal(), cure: "no" }),
            of(fabric::Error::system("look", wrapped)),
            of(TapError::from(refusal())),
            of(SpawnError::System(refusal())),
            of(Diagnosis::from(refusal()).or_cure("see the log")),
        ] {
            assert!(diagnosis.cure.contains("LimitNOFILE="), "{diagnosis}");
            assert_eq!(diagnosis.cause.matches("Too many open files").count(), 1, "{diagnosis}");
        }
    }

    #[test]
    fn the_limit_on_threads_is_blamed_only_where_a_thread_was_refused() {
        let refusal = || io::Error::from(Errno::AGAIN);
        assert_eq!(of(SpawnError::System(refusal())).cure, THREAD_CURE);
        assert_eq!(of(no_thread(refusal())).cure, THREAD_CURE);
        assert_eq!(of(anyhow!(refusal()).context("cannot read thread.toml")).cure, "");
    }

    #[test]
    fn the_line_has_each_cure_once() {
        let no_port = Diagnosis::new("there is no port", "load a driver");
        assert_eq!(of(no_port).to_string(), "cannot start: there is no port; load a driver");
        assert_eq!(
            of(TapError::NameInUse).to_string(),
            "cannot start: the interface name is in use; choose another with --name"
        );
    }
}
