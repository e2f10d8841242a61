//! The TOML file and the files that it includes. Every fault names its file and line.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;
use toml::de::DeTable;

use super::keys::{self, Fault};
use super::settings::{Config, InterfaceConfig, MOST_INTERFACES};
use super::value::excerpt;
use crate::diagnosis::Diagnosis;

const LARGEST_FILE: u64 = 1 << 20;
const MOST_INCLUDED_FILES: usize = 1024;
const MOST_INCLUDED_BYTES: usize = 8 << 20;

/// Reads and checks a configuration file and those that it includes. It looks at no device.
pub fn read(path: &Path) -> Result<Config> {
    let main = Text::read(path)?;
    let table = main.parse()?;
    let keys::Top { mut config, include } = keys::top(&table).map_err(|fault| main.blame(fault))?;
    if !table.contains_key("interface") && !table.contains_key("include") {
        let cure = "add an [[interface]] table (an empty one is ipoib0 on the first port), or \
                    write interface = [] for none";
        let diagnosis = Diagnosis::new("the file has no interface", cure);
        return Err(main.blame(Fault { offset: 0, diagnosis }));
    }
    add_interfaces(&mut config.interfaces, &table, None).map_err(|fault| main.blame(fault))?;

    let mut included = Included::beside(path);
    for pattern in &include {
        let blame = |diagnosis| main.blame(Fault::at(pattern, diagnosis));
        for path in included.find(pattern.get_ref()).map_err(blame)? {
            let file = Text::read(&path)?;
            included.count(&file).map_err(blame)?;
            let table = file.parse()?;
            refuse_daemon_keys(&table)
                .and_then(|()| add_interfaces(&mut config.interfaces, &table, Some(&path)))
                .map_err(|fault| file.blame(fault))?;
        }
    }
    Ok(config)
}

/// One file's contents.
struct Text<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> Text<'a> {
    /// Bytes that do not decode are harmless in a comment, and are refused in a value.
    fn read(path: &'a Path) -> Result<Self> {
        let bytes =
            read_bounded(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        // A one-byte line end that was appended to UTF-16 does not decode.
        let text = text.trim_end_matches('\u{fffd}').replace("\r\n", "\n").replace('\r', "\n");
        // Copied text brings invisible characters, which no error message could show.
        let text = text.replace('\u{a0}', " ").replace(['\u{feff}', '\u{200b}'], "");
        Ok(Self { path, text })
    }

    fn parse(&self) -> Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(toml::Spanned::into_inner).map_err(|error| {
            let cure =
                "the file is TOML: each key once, as key = value, with text in straight \"quotes\"";
            self.blame(Fault {
                offset: error.span().map_or(0, |span| span.start),
                diagnosis: Diagnosis::new(excerpt(error.message()), cure),
            })
        })
    }

    fn blame(&self, Fault { offset, diagnosis }: Fault) -> anyhow::Error {
        let number = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        let line = excerpt(self.text.lines().nth(number - 1).unwrap_or_default().trim());
        let colon = if line.is_empty() { "" } else { ": " };
        let place = format!("{}, line {number}{colon}{line}", self.path.display());
        anyhow::Error::new(diagnosis).context(place)
    }
}

fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_FILE,
        Diagnosis::new("it is larger than 1 MiB", "check that this is the configuration file")
    );
    Ok(bytes)
}

/// The files that `include` has brought in so far.
struct Included<'a> {
    directory: &'a Path,
    /// Starts with the main file, which a pattern such as `*.toml` matches too.
    seen: HashSet<PathBuf>,
    files: usize,
    bytes: usize,
}

impl<'a> Included<'a> {
    fn beside(main: &'a Path) -> Self {
        let directory = main.parent().unwrap_or(Path::new(""));
        Self { directory, seen: main.canonicalize().into_iter().collect(), files: 0, bytes: 0 }
    }

    /// The new files that match, in name order. As in a shell, a wildcard matches no hidden file.
    fn find(&mut self, pattern: &str) -> Result<Vec<PathBuf>, Diagnosis> {
        let is_hidden = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        let wants_hidden = is_hidden(Path::new(pattern));
        let mut paths = Vec::new();
        if Pattern::escape(pattern) == pattern {
            // A file that is named outright must exist.
            paths.push(self.directory.join(pattern));
        } else {
            let base = PathBuf::from(Pattern::escape(&self.directory.to_string_lossy()));
            let found = glob::glob(&base.join(pattern).to_string_lossy());
            for path in found.map_err(|error| Diagnosis::of_error(&error))? {
                let path = path.map_err(|error| {
                    Diagnosis::of_error(error.error())
                        .context(format_args!("cannot list {}", error.path().display()))
                        .or_cure("let the daemon's user read that directory")
                })?;
                // A broken link stays in the list, so that reading it names the fault.
                let is_special = path.metadata().is_ok_and(|file| !file.is_file());
                if !is_special && (wants_hidden || !is_hidden(&path)) {
                    paths.push(path);
                }
            }
        }
        paths.retain(|path| path.canonicalize().map_or(true, |real| self.seen.insert(real)));
        Ok(paths)
    }

    fn count(&mut self, file: &Text) -> Result<(), Diagnosis> {
        self.files += 1;
        self.bytes += file.text.len();
        if self.files <= MOST_INCLUDED_FILES && self.bytes <= MOST_INCLUDED_BYTES {
            return Ok(());
        }
        let cause = format!("more than {MOST_INCLUDED_FILES} files or 8 MiB are included");
        Err(Diagnosis::new(cause, "check that the pattern matches only configuration files"))
    }
}

fn refuse_daemon_keys(table: &DeTable) -> Result<(), Fault> {
    keys::top(table)?;
    table.keys().find(|key| key.get_ref() != "interface").map_or(Ok(()), |key| {
        let cause = "an included file may hold only [[interface]] tables";
        let cure = format!("move `{}` to the main file", key.get_ref());
        Err(Fault::at(key, Diagnosis::new(cause, cure)))
    })
}

fn add_interfaces(
    interfaces: &mut Vec<InterfaceConfig>,
    file: &DeTable,
    included_from: Option<&Path>,
) -> Result<(), Fault> {
    let Some(value) = file.get("interface") else { return Ok(()) };
    let not_tables = || {
        let cure = "start each interface with [[interface]], in double brackets";
        Fault::at(value, Diagnosis::new("`interface` is not a list of tables", cure))
    };
    let items = value.get_ref().as_array().ok_or_else(not_tables)?;
    if let Some(excess) = items.get(MOST_INTERFACES - interfaces.len()) {
        let cause = format!("there are {} interfaces", interfaces.len() + items.len());
        let cure = format!("one daemon serves at most {MOST_INTERFACES}");
        return Err(Fault::at(excess, Diagnosis::new(cause, cure)));
    }
    for item in items.iter() {
        let table = item.get_ref().as_table().ok_or_else(not_tables)?;
        let included_from = included_from.map(PathBuf::from);
        let interface = InterfaceConfig { included_from, ..keys::interface(table)? };
        if let Some((key, clash)) = interfaces.iter().find_map(|other| clash(other, &interface)) {
            return Err(Fault::at(table.get(key).unwrap_or(item), clash));
        }
        interfaces.push(interface);
    }
    Ok(())
}

/// Why two tables cannot both hold on any host, and the key to blame. Two spellings of one port,
/// and names with placeholders, can be compared only on the host.
fn clash(first: &InterfaceConfig, second: &InterfaceConfig) -> Option<(&'static str, Diagnosis)> {
    let link = |of: &InterfaceConfig| (of.port.unwrap_or(1), of.pkey);
    let elsewhere = || match &first.included_from {
        file if *file == second.included_from => String::new(),
        Some(file) => format!(", here and in {}", file.display()),
        None => ", here and in the main file".into(),
    };
    if first.name == second.name && !first.name.contains('{') {
        let cause = format!("two interfaces are named {}{}", first.name, elsewhere());
        Some(("name", Diagnosis::new(cause, "give each its own `name`")))
    } else if link(first) == link(second) && first.device == second.device {
        let (first, second) = (&first.name, &second.name);
        let cause =
            format!("{first} and {second} are on the same port and partition{}", elsewhere());
        let cure = "give each its own `pkey`, `port` or `device`, or give one both `addresses`";
        Some(("pkey", Diagnosis::new(cause, cure)))
    } else {
        None
    }
}
