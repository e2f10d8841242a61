//! The TOML file and the files that it includes. Every fault names its file and line.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::include;
use super::key::Table;
use super::node::{Fault, Node, Value};
use super::settings::{Config, InterfaceTable, MOST_INTERFACES};
use super::value::excerpt;
use crate::diagnosis::Diagnosis;

const LARGEST_FILE: u64 = 1 << 20;
const MOST_INCLUDED_FILES: usize = 1024;
const MOST_INCLUDED_BYTES: usize = 8 << 20;

/// Reads and checks a configuration file and those that it includes. It looks at no device.
pub fn read(path: &Path) -> Result<Config> {
    let main = File::read(path)?;
    let mut config = Config::read(&main.top).map_err(|fault| main.blame(fault))?;
    let include = main.top.get("include");
    if main.interfaces.is_none() && include.is_none() {
        let cure = "add an [[interface]] table (an empty one is ipoib0 on the first port), or \
                    write interface = [] for none";
        let diagnosis = Diagnosis::new("the file has no interface", cure);
        return Err(main.blame(Fault { offset: 0, diagnosis }));
    }
    add_interfaces(&mut config.interfaces, &main, None).map_err(|fault| main.blame(fault))?;

    let directory = path.parent().unwrap_or(Path::new(""));
    // A pattern such as `*.toml` matches the main file too.
    let mut seen: HashSet<_> = path.canonicalize().into_iter().collect();
    let mut files = 0;
    let mut bytes = 0;
    let patterns = std::mem::take(&mut config.include);
    for (pattern, node) in patterns.iter().zip(include.map_or(&[][..], Node::items)) {
        let found = include::find(directory, pattern);
        for path in found.map_err(|error| error.context(main.place(node.offset)))? {
            if path.canonicalize().is_ok_and(|real| !seen.insert(real)) {
                continue;
            }
            let file = File::read(&path)?;
            files += 1;
            bytes += file.text.len();
            if files > MOST_INCLUDED_FILES || bytes > MOST_INCLUDED_BYTES {
                let cause = format!("more than {MOST_INCLUDED_FILES} files or 8 MiB are included");
                let cure = "check that the pattern matches only configuration files";
                return Err(main.blame(node.fault(Diagnosis::new(cause, cure))));
            }
            refuse_daemon_keys(&file.top)
                .and_then(|()| add_interfaces(&mut config.interfaces, &file, Some(&path)))
                .map_err(|fault| file.blame(fault))?;
        }
    }
    Ok(config)
}

/// One file that is valid TOML.
struct File<'a> {
    path: &'a Path,
    text: String,
    /// All but the `[[interface]]` tables.
    top: Node,
    interfaces: Option<Node>,
}

impl<'a> File<'a> {
    fn read(path: &'a Path) -> Result<Self> {
        let text = decode(&read_bounded(path)?);
        let parsed = parse(&text);
        let mut file = Self { path, text, top: Value::Table(Vec::new()).into(), interfaces: None };
        file.top = parsed.map_err(|fault| file.blame(fault))?;
        if let Value::Table(entries) = &mut file.top.value {
            let place = entries.iter().position(|(key, _)| key == "interface");
            file.interfaces = place.map(|place| entries.remove(place).1);
        }
        Ok(file)
    }

    fn blame(&self, Fault { offset, diagnosis }: Fault) -> anyhow::Error {
        anyhow::Error::new(diagnosis).context(self.place(offset))
    }

    /// Names the line that has the byte at `offset`, and quotes it.
    fn place(&self, offset: usize) -> String {
        let number = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        let line = excerpt(self.text.lines().nth(number - 1).unwrap_or_default().trim());
        let colon = if line.is_empty() { "" } else { ": " };
        format!("{}, line {number}{colon}{line}", self.path.display())
    }
}

fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| include::explain(error, "read", path))?;
    if bytes.len() as u64 > LARGEST_FILE {
        let why =
            Diagnosis::new("it is larger than 1 MiB", "check that this is the configuration file");
        return Err(anyhow::Error::new(why).context(format!("cannot read {}", path.display())));
    }
    Ok(bytes)
}

/// Bytes that do not decode are harmless in a comment, and are refused in a value.
fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // A one-byte line end that was appended to UTF-16 does not decode.
    let text = text.trim_end_matches('\u{fffd}').replace("\r\n", "\n").replace('\r', "\n");
    // Copied text brings invisible characters, which no error message could show.
    text.replace('\u{a0}', " ").replace(['\u{feff}', '\u{200b}'], "")
}

fn parse(text: &str) -> Result<Node, Fault> {
    let table = DeTable::parse(text).map_err(|error| {
        let cure =
            "the file is TOML: each key once, as key = value, with text in straight \"quotes\"";
        Fault {
            offset: error.span().map_or(0, |span| span.start),
            diagnosis: Diagnosis::new(excerpt(error.message()), cure),
        }
    })?;
    Ok(Node::from_toml(&Spanned::new(table.span(), DeValue::Table(table.into_inner()))))
}

fn refuse_daemon_keys(top: &Node) -> Result<(), Fault> {
    // A misspelt key is reported as such.
    Config::read(top)?;
    top.entries().first().map_or(Ok(()), |(key, node)| {
        let cause = "an included file may hold only [[interface]] tables";
        Err(node.fault(Diagnosis::new(cause, format!("move `{key}` to the main file"))))
    })
}

fn add_interfaces(
    interfaces: &mut Vec<InterfaceTable>,
    file: &File,
    included_from: Option<&Path>,
) -> Result<(), Fault> {
    let Some(list) = &file.interfaces else { return Ok(()) };
    let not_tables = || {
        let cure = "start each interface with [[interface]], in double brackets";
        list.fault(Diagnosis::new("`interface` is not a list of tables", cure))
    };
    let Value::List(items) = &list.value else { return Err(not_tables()) };
    if let Some(excess) = items.get(MOST_INTERFACES - interfaces.len()) {
        let cause = format!("there are {} interfaces", interfaces.len() + items.len());
        let cure = format!("one daemon serves at most {MOST_INTERFACES}");
        return Err(excess.fault(Diagnosis::new(cause, cure)));
    }
    for item in items {
        if !matches!(item.value, Value::Table(_)) {
            return Err(not_tables());
        }
        let included_from = included_from.map(PathBuf::from);
        let interface = InterfaceTable { included_from, ..InterfaceTable::read(item)? };
        if let Some((key, clash)) = interfaces.iter().find_map(|other| clash(other, &interface)) {
            return Err(item.get(key).unwrap_or(item).fault(clash));
        }
        interfaces.push(interface);
    }
    Ok(())
}

/// Why two tables cannot both hold on any host, and the key to blame. Two spellings of one port,
/// and names with placeholders, can be compared only on the host.
fn clash(first: &InterfaceTable, second: &InterfaceTable) -> Option<(&'static str, Diagnosis)> {
    let link = |of: &InterfaceTable| (of.port.unwrap_or(1), of.pkey);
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
