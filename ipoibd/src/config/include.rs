//! Finds the files that an entry of `include` names.
//!
//! A file that is missed takes its interfaces with it at the next reload. So the only thing that
//! may match nothing in silence is a path that does not exist. The search of the `glob` crate
//! would also pass over a directory that it may not enter, a broken link, and a name that is not
//! UTF-8.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use glob::Pattern;
use rustix::io::Errno;

use super::value::invalid;
use crate::diagnosis::Diagnosis;

/// Bounds the search of a pattern such as `/*/*/*/*/*`.
const MOST_MATCHES: usize = 65_536;

/// The files that `pattern` matches from `directory`, in name order.
pub fn find(directory: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    // A file that is named outright must exist, which reading it shows.
    if is_literal(pattern) {
        return Ok(vec![directory.join(pattern)]);
    }
    let start = if pattern.starts_with('/') { Path::new("/") } else { directory };
    let mut paths = vec![start.to_owned()];
    let mut components = pattern.split('/').peekable();
    while let Some(component) = components.next() {
        let is_last = components.peek().is_none();
        let mut next = Vec::new();
        for directory in paths {
            for path in matches(&directory, component, is_last)? {
                let Some(target) = look_at(&path)? else { continue };
                let is_wanted = if is_last { target.is_file() } else { target.is_dir() };
                if is_wanted {
                    next.push(path);
                } else if !is_last && is_literal(component) {
                    return Err(explain(Errno::NOTDIR.into(), "search", &path));
                }
            }
            let cause = format!("the pattern goes through more than {MOST_MATCHES} paths");
            ensure!(next.len() <= MOST_MATCHES, Diagnosis::new(cause, "make it narrower"));
        }
        paths = next;
    }
    Ok(paths)
}

fn is_literal(text: &str) -> bool {
    !text.contains(['*', '?', '['])
}

/// The paths in `directory` that one component of a pattern stands for, in name order.
fn matches(directory: &Path, component: &str, is_last: bool) -> Result<Vec<PathBuf>> {
    if is_literal(component) {
        return Ok(vec![directory.join(component)]);
    }
    let pattern = Pattern::new(component).map_err(|_| {
        invalid(component, "a pattern of names", "close each `[` before the next `/`")
    })?;
    // A wildcard matches no hidden file. Nor does it match the broken link, named `.#FILE`, with
    // which Emacs locks a file.
    let hidden = if is_last && !component.starts_with('.') { "." } else { ".#" };
    let listed = if directory.as_os_str().is_empty() { Path::new(".") } else { directory };
    let mut paths = Vec::new();
    for entry in fs::read_dir(listed).map_err(|error| explain(error, "list", listed))? {
        let name = entry.map_err(|error| explain(error, "list", listed))?.file_name();
        let text = name.to_string_lossy();
        if pattern.matches(&text) && !text.starts_with(hidden) {
            paths.push(directory.join(name));
        }
    }
    paths.sort();
    Ok(paths)
}

/// What `path` is or links to; `None` if there is nothing of that name.
fn look_at(path: &Path) -> Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        _ => fs::metadata(path).map(Some).map_err(|error| explain(error, "reach", path)),
    }
}

/// Says that `action` failed on `path`, with the cure if the fault lies in the files. Any other
/// error stays the root cause, because a restart then goes on from its copy of the settings.
pub fn explain(error: io::Error, action: &str, path: &Path) -> anyhow::Error {
    let cure = match Errno::from_io_error(&error) {
        Some(Errno::ACCESS | Errno::PERM) => Some(
            "let the daemon's user read the configuration files, and read and enter every \
             directory on the way to them",
        ),
        Some(Errno::NOENT | Errno::LOOP) if path.is_symlink() => {
            Some("it is a broken link: restore what it points to, or remove it")
        }
        Some(Errno::NOTDIR) => Some("make it a directory, or correct the path"),
        _ => None,
    };
    let error = match cure {
        Some(cure) => Diagnosis::new(error.to_string(), cure).into(),
        None => anyhow::Error::new(error),
    };
    error.context(format!("cannot {action} {}", path.display()))
}
