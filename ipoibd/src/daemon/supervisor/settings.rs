//! Where a reload finds the daemon's settings.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::config::{Config, Source};
use crate::diagnosis::no_thread;
use crate::service::last_settings;

const LONGEST_READ: Duration = Duration::from_secs(30);

pub enum Settings {
    Read(Box<Source>),
    /// The program that embeds the daemon gives them.
    Given(watch::Receiver<Config>),
}

impl Settings {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Read(source) => source.file(),
            Self::Given(_) => None,
        }
    }

    /// The files may be on a slow file system, so a thread reads them.
    pub async fn load(&self) -> Result<Config> {
        let source = match self {
            Self::Read(source) => source.clone(),
            Self::Given(config) => return Ok(config.borrow().clone()),
        };
        let (done, config) = oneshot::channel();
        let spawned = std::thread::Builder::new()
            .name("reload".into())
            .spawn(move || done.send(source.load()).ok());
        spawned.map_err(no_thread).context("cannot start a thread to read the files")?;
        let config = timeout(LONGEST_READ, config).await.ok().and_then(Result::ok);
        config
            .with_context(|| format!("the files were not read in {} s", LONGEST_READ.as_secs()))?
    }

    /// Keeps `config` for a restart that cannot read the files.
    pub fn keep_copy(&self, config: &Config) {
        if let Self::Read(source) = self {
            last_settings::save(source, config);
        }
    }
}
