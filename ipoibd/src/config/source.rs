//! The flags of `ipoibd run` and `ipoibd add`, and how they combine with a file.

use std::path::{Path, PathBuf};

use clap::{Arg, Args};

use super::file;
use super::flags::Flags;
use super::settings::{Config, INTERFACE_KEYS, InterfaceTable};

/// Where the settings come from: a file, flags, or both.
#[derive(Args, Clone, Debug)]
#[command(mut_args(beside_a_file))]
#[command(mut_arg("persist", |flag| {
    flag.help("Keep every interface, with its addresses, when the daemon stops")
}))]
pub struct Source {
    /// Read the interfaces from this TOML file, and again at each reload
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    daemon: Flags<Config>,
    #[command(flatten)]
    interface: InterfaceFlags,
}

/// Has an interface's flag refused with `--config`, unless it is one that overrides the file.
fn beside_a_file(flag: Arg) -> Arg {
    if INTERFACE_KEYS.iter().any(|key| flag.get_id() == key.name && !key.overrides_file) {
        flag.conflicts_with("config").help_heading("The interface, without --config")
    } else {
        flag
    }
}

/// The keys of an `[[interface]]` table as flags.
#[derive(Args, Clone, Debug)]
#[command(mut_arg("guests_only", |flag| flag.conflicts_with("addresses")))]
pub struct InterfaceFlags {
    #[command(flatten)]
    keys: Flags<InterfaceTable>,
}

impl InterfaceFlags {
    pub fn table(&self) -> &InterfaceTable {
        self.keys.table()
    }
}

impl Source {
    /// The main file, unless the flags give the interface.
    pub fn file(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// The control socket, as far as it can be known without the file.
    pub fn socket(&self) -> &Path {
        &self.daemon.table().socket
    }

    /// Whether `--wait-for-device` was given, as the service does. Nobody is then there to mend a
    /// failed start, so the daemon waits for what is missing.
    pub fn is_unattended(&self) -> bool {
        self.interface.table().wait_for_device
    }

    /// Reads the file afresh, if there is one, and applies the flags over it.
    pub fn load(&self) -> anyhow::Result<Config> {
        Ok(self.apply_flags(match &self.config {
            Some(path) => file::read(path)?,
            None => {
                Config { interfaces: vec![self.interface.table().clone()], ..Config::default() }
            }
        }))
    }

    pub fn apply_flags(&self, mut config: Config) -> Config {
        self.daemon.apply(&mut config);
        config.interfaces.iter_mut().for_each(|table| self.interface.keys.apply(table));
        config
    }
}
