//! Failures of an adapter, its device files or its libraries.

use std::io;

/// The result of a call to an adapter.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong. The message is the cause alone, and [`Error::cure`] says what to do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No device has this name.
    #[error("there is no RDMA device named {0:?}")]
    NoDevice(String),
    /// The device has fewer ports.
    #[error("{device} has no port {port}")]
    NoPort {
        /// The device's name.
        device: String,
        /// The port asked for.
        port: u8,
        /// How many it has.
        ports: u8,
    },
    /// A device file cannot be opened.
    #[error("cannot open {path}: {cause}")]
    DeviceFile {
        /// The file, or a pattern for it.
        path: String,
        /// The system's answer.
        cause: io::Error,
        /// What to do about it.
        cure: &'static str,
    },
    /// The rings do not fit within the limit on locked memory.
    #[error("cannot lock {} KiB of memory for the rings", needed / 1024)]
    LockedMemory {
        /// The size of the rings in bytes.
        needed: usize,
    },
    /// The adapter makes no work queue of the size asked for.
    #[error("the adapter's queues hold at most {most} requests")]
    QueueTooLong {
        /// The size to try next.
        most: u32,
    },
    /// The process may not use a controlled Q_Key.
    #[error("Q_Key {0} is a controlled one (bit 31)")]
    ControlledQKey(wire::QKey),
    /// The adapter attaches no more groups.
    #[error("the adapter has no multicast attachments left")]
    AttachmentsExhausted,
    /// The work queue has no free entry.
    #[error("the work queue is full")]
    QueueFull,
    /// The adapter has been removed or reset. Everything opened on it is useless.
    #[error("the adapter is gone")]
    DeviceGone,
    /// Any other refusal.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried, to follow "cannot".
        action: &'static str,
        /// The system's answer.
        cause: io::Error,
    },
}

impl Error {
    /// A failure to do `action`.
    pub fn system(action: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::System { action, cause: cause.into() }
    }

    /// What the operator can do about it.
    pub fn cure(&self) -> Option<String> {
        Some(match self {
            Self::NoDevice(_) => "`ibv_devices` lists those present".into(),
            Self::NoPort { ports, .. } => format!("its ports are numbered from 1 to {ports}"),
            Self::DeviceFile { cure, .. } => (*cure).into(),
            Self::LockedMemory { .. } => {
                "raise the limit with `ulimit -l` or LimitMEMLOCK=, or grant CAP_IPC_LOCK".into()
            }
            Self::QueueTooLong { .. } => "lower `workers`, since each needs 256 or more".into(),
            Self::ControlledQKey(_) => "grant CAP_NET_RAW".into(),
            Self::AttachmentsExhausted => "leave some groups".into(),
            Self::QueueFull | Self::DeviceGone | Self::System { .. } => return None,
        })
    }

    /// The system's answer, which the message ends with.
    pub fn io_error(&self) -> Option<&io::Error> {
        match self {
            Self::DeviceFile { cause, .. } | Self::System { cause, .. } => Some(cause),
            _ => None,
        }
    }
}
