//! A copy of the settings in force, for a restart while their files lie beyond the link.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;

use crate::config::{self, Config, Source};
use crate::diagnosis::no_thread;
use crate::files::{replace, with_suffix};

/// A reload follows, so little is lost if the files were only slow.
const PATIENCE: Duration = Duration::from_millis(300);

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
    let Some((path, heading)) = place(source) else { return };
    replace(&path, format!("{heading}{config}").as_bytes()).ok();
}

/// The copy's path, and the first line that says whose copy it is.
fn place(source: &Source) -> Option<(PathBuf, String)> {
    let file = source.file().filter(|_| source.is_unattended())?;
    Some((with_suffix(source.socket(), ".settings"), format!("# A copy of {file:?}\n")))
}

fn read_copy(source: &Source) -> Option<Config> {
    let (path, heading) = place(source)?;
    let file = fs::symlink_metadata(&path).ok()?;
    (file.is_file() && file.uid() == rustix::process::geteuid().as_raw()).then_some(())?;
    fs::read_to_string(&path).ok().filter(|text| text.starts_with(&heading))?;
    config::read(&path).ok()
}

#[cfg(test)]
mod tests {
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
