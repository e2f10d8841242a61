//! A copy of the settings in force, for a restart while their files lie beyond the link.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use anyhow::Context;

use crate::config::{Config, InterfaceTable, Source};
use crate::diagnosis::no_thread;
use crate::state_file::{Format, StateFile};

/// A reload follows, so little is lost if the files were only slow.
const PATIENCE: Duration = Duration::from_millis(300);

#[derive(Serialize, Deserialize)]
struct Stored {
    file: PathBuf,
    daemon: Config,
    interfaces: Vec<InterfaceTable>,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = false;
}

/// Where the settings of a start have come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Files,
    Copy,
}

/// Reads the files, or the copy if they do not answer.
pub fn load(source: &Source) -> anyhow::Result<(Config, Origin)> {
    let Some(copy) = read_copy(source) else { return Ok((source.load()?, Origin::Files)) };
    let ((done, outcome), own) = (mpsc::channel(), source.clone());
    let reader =
        thread::Builder::new().name("reload".into()).spawn(move || done.send(own.load()).ok());
    let reader = reader.map_err(no_thread).context("cannot start a thread to read the files")?;
    match outcome.recv_timeout(PATIENCE) {
        Ok(outcome) if !outcome.as_ref().is_err_and(is_out_of_reach) => {
            // No thread may outlast the capabilities that it was started with.
            reader.join().ok();
            Ok((outcome?, Origin::Files))
        }
        _ => Ok((source.apply_flags(copy), Origin::Copy)),
    }
}

/// A soft mount fails where a hard one waits.
pub fn is_out_of_reach(error: &anyhow::Error) -> bool {
    let kind = error.root_cause().downcast_ref().map(io::Error::kind);
    kind.is_some_and(|kind| !matches!(kind, ErrorKind::NotFound | ErrorKind::PermissionDenied))
}

/// A failure costs only a restart that has to wait for the files.
pub fn save(source: &Source, config: &Config) {
    if let Some((record, file)) = place(source) {
        let interfaces = config.interfaces.clone();
        record.save(&Stored { file: file.into(), daemon: config.clone(), interfaces }).ok();
    }
}

/// The record, and the file that it must be a copy of.
fn place(source: &Source) -> Option<(StateFile<Stored>, &Path)> {
    let file = source.file().filter(|_| source.is_unattended())?;
    Some((StateFile::beside(source.socket(), ".settings"), file))
}

fn read_copy(source: &Source) -> Option<Config> {
    let (record, file) = place(source)?;
    let copy = record.load().ok()?.filter(|copy| copy.file == file)?;
    Some(Config { interfaces: copy.interfaces, ..copy.daemon })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::Parser;
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;

    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        source: Source,
    }

    #[test]
    fn the_copy_stands_in_for_a_file_that_does_not_answer_and_not_for_one_that_is_wrong() {
        let folder = tempfile::tempdir().unwrap();
        let [file, socket] =
            ["a.toml", "sock"].map(|name| folder.path().join(name).display().to_string());
        let flags = ["run", "--wait-for-device", "--config", &file, "--socket", &socket];
        let Run { source } = Run::parse_from(flags);
        fs::write(&file, "[[interface]]\naddresses = [\"{hostname}-ib/24\"]\n").unwrap();
        let (first, _) = load(&source).unwrap();
        save(&source, &first);

        fs::write(&file, "wrong").unwrap();
        // On a busy machine even this file may be too slow.
        assert!((0..100).any(|_| load(&source).is_err()));
        // Opening a pipe waits, as opening a file on a hard mount does.
        fs::remove_file(&file).unwrap();
        mknodat(CWD, &file, FileType::Fifo, Mode::RWXU, 0).unwrap();
        assert!(load(&source).unwrap() == (first, Origin::Copy));
    }
}
