//! The TOML file. Every fault names its line.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Context;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Config, InterfaceConfig, value};
use crate::diagnosis::Diagnosis;

const LARGEST_FILE: u64 = 1 << 20;

/// What is wrong, and at which byte of the text.
struct Fault {
    offset: usize,
    diagnosis: Diagnosis,
}

impl Fault {
    fn at<T>(place: &Spanned<T>, diagnosis: Diagnosis) -> Self {
        Self { offset: place.span().start, diagnosis }
    }
}

type Value<'a> = Spanned<DeValue<'a>>;
type Parser<T> = fn(&str) -> Result<T, Diagnosis>;
/// A key's name, and how its value is stored.
type Key<T> = (&'static str, fn(&mut T, &Value) -> Result<(), Fault>);

const TOP_KEYS: &[Key<Config>] = &[
    ("socket", |to, v| one(v, value::socket_path).map(|x| to.socket = x)),
    ("socket_group", |to, v| one(v, value::group_name).map(|x| to.socket_group = Some(x))),
    ("metrics", |to, v| one(v, value::listen_address).map(|x| to.metrics = Some(x))),
    ("audit_interval", |to, v| one(v, value::audit_interval).map(|x| to.audit_interval = Some(x))),
    ("interface", |to, v| interfaces(v).map(|x| to.interfaces = x)),
];

const INTERFACE_KEYS: &[Key<InterfaceConfig>] = &[
    ("name", |to, v| one(v, value::interface_name).map(|x| to.name = x)),
    ("device", |to, v| one(v, value::device).map(|x| to.device = Some(x))),
    ("port", |to, v| one(v, value::port).map(|x| to.port = Some(x))),
    ("pkey", |to, v| one(v, value::pkey).map(|x| to.pkey = Some(x))),
    ("addresses", |to, v| many(v, value::address).map(|x| to.addresses = x)),
    ("mtu", |to, v| one(v, value::mtu).map(|x| to.mtu = Some(x))),
    ("offload", |to, v| one(v, value::switch).map(|x| to.offload = x)),
    ("persist", |to, v| one(v, value::switch).map(|x| to.persist = x)),
    ("wait_for_device", |to, v| one(v, value::switch).map(|x| to.wait_for_device = x)),
    ("shared", |to, v| one(v, value::switch).map(|x| to.shared = x)),
    ("cpu", |to, v| one(v, value::cpu).map(|x| to.cpu = Some(x))),
    ("dhcp_client_id", |to, v| one(v, value::dhcp_client_id).map(|x| to.dhcp_client_id = x)),
    ("busy_poll", |to, v| one(v, value::busy_poll).map(|x| to.busy_poll = x)),
];

/// Reads and checks a configuration file. It looks at no device.
pub fn read(path: &Path) -> anyhow::Result<Config> {
    let bytes = read_bounded(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = decode(&bytes);
    parse(&text).map_err(|Fault { offset, diagnosis }| {
        let number = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        let line = text.lines().nth(number - 1).unwrap_or_default().trim();
        let line: String = line.chars().take(100).collect();
        let colon = if line.is_empty() { "" } else { ": " };
        anyhow::Error::new(diagnosis)
            .context(format!("{}, line {number}{colon}{line}", path.display()))
    })
}

fn read_bounded(path: &Path) -> anyhow::Result<Vec<u8>> {
    let too_large =
        || Diagnosis::new("it is larger than 1 MiB", "check that this is the configuration file");
    let file = File::open(path)?;
    anyhow::ensure!(file.metadata()?.len() <= LARGEST_FILE, too_large());
    // A pipe or a device has no length to go by.
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() as u64 <= LARGEST_FILE, too_large());
    Ok(bytes)
}

/// The text as any editor saves it. Bytes that do not decode are harmless in a comment, and
/// [`one`] refuses them in a value.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // Text copied from a web page has no-break spaces, which no error message could show.
    text.replace('\u{a0}', " ")
}

fn parse(text: &str) -> Result<Config, Fault> {
    let table = DeTable::parse(text).map_err(|error| Fault {
        offset: error.span().map_or(0, |span| span.start),
        diagnosis: Diagnosis::new(
            error.message(),
            "the file is TOML: each key once, as key = value, with text in straight \"quotes\"",
        ),
    })?;
    let config: Config = fill(table.get_ref(), TOP_KEYS)?;
    if config.interfaces.is_empty() {
        let cure = "add an [[interface]] table; an empty one is ipoib0 on the first port";
        return Err(Fault::at(&table, Diagnosis::new("the file has no interface", cure)));
    }
    Ok(config)
}

fn fill<T: Default>(table: &DeTable, keys: &[Key<T>]) -> Result<T, Fault> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut settings = T::default();
    for (key, value) in entries {
        let known = keys.iter().find(|(name, _)| name == key.get_ref());
        let (_, store) = known.ok_or_else(|| Fault::at(key, unknown_key(key.get_ref())))?;
        store(&mut settings, value)?;
    }
    Ok(settings)
}

fn unknown_key(key: &str) -> Diagnosis {
    let key: String = key.chars().take(40).collect();
    let top = TOP_KEYS.iter().map(|(name, _)| (*name, "above the first [[interface]] line"));
    let inner = INTERFACE_KEYS.iter().map(|(name, _)| (*name, "below an [[interface]] line"));
    let likeness = |name| strsim::jaro_winkler(&key.to_lowercase(), name);
    let nearest = top.chain(inner).max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)));
    match nearest.unwrap_or_default() {
        (name, place) if name == key => {
            Diagnosis::new(format!("the key `{key}` is out of place"), format!("move it {place}"))
        }
        (name, _) => Diagnosis::new(
            format!("unknown key `{key}`"),
            format!("the nearest known key is `{name}`"),
        ),
    }
}

fn interfaces(value: &Value) -> Result<Vec<InterfaceConfig>, Fault> {
    let not_tables = || {
        let cure = "start each interface with [[interface]], in double brackets";
        Fault::at(value, Diagnosis::new("`interface` is not a list of tables", cure))
    };
    let mut interfaces = Vec::new();
    for item in value.get_ref().as_array().ok_or_else(not_tables)?.iter() {
        let table = item.get_ref().as_table().ok_or_else(not_tables)?;
        let interface = fill(table, INTERFACE_KEYS)?;
        if let Some((key, clash)) = interfaces.iter().find_map(|other| clash(other, &interface)) {
            return Err(Fault::at(table.get(key).unwrap_or(item), clash));
        }
        interfaces.push(interface);
    }
    Ok(interfaces)
}

/// Why two interfaces cannot both exist, and the key to blame. Two spellings of one port show
/// only when the daemon has found it.
fn clash(first: &InterfaceConfig, second: &InterfaceConfig) -> Option<(&'static str, Diagnosis)> {
    let link = |of: &InterfaceConfig| (of.port.unwrap_or(1), of.pkey);
    if first.name == second.name {
        let cause = format!("two interfaces are named {}", first.name);
        Some(("name", Diagnosis::new(cause, "give each its own `name`")))
    } else if link(first) == link(second) && first.device == second.device {
        let cause =
            format!("{} and {} are on the same port and partition", first.name, second.name);
        let cure = "give each its own `pkey`, `port` or `device`, or give one both `addresses`";
        Some(("pkey", Diagnosis::new(cause, cure)))
    } else {
        None
    }
}

/// Hands a value to its flag's parser as it was written, so that quotes change nothing.
fn one<T>(value: &Value, parse: Parser<T>) -> Result<T, Fault> {
    let parsed = match value.get_ref() {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err(Diagnosis::new("the value is not valid UTF-8", "save the file as UTF-8"))
        }
        DeValue::String(text) => parse(text.trim()),
        DeValue::Integer(number) => parse(number.to_string().trim_start_matches('+')),
        DeValue::Float(number) => parse(number.as_str()),
        DeValue::Boolean(flag) => parse(&flag.to_string()),
        other => Err(Diagnosis::new(
            format!("this key takes no {}", other.type_str()),
            "give one number, true, false, or text in quotes",
        )),
    };
    parsed.map_err(|diagnosis| Fault::at(value, diagnosis))
}

/// A list, or one value in place of a list of one.
fn many<T>(value: &Value, parse: Parser<T>) -> Result<Vec<T>, Fault> {
    match value.get_ref().as_array() {
        Some(items) => items.iter().map(|item| one(item, parse)).collect(),
        None => Ok(vec![one(value, parse)?]),
    }
}
