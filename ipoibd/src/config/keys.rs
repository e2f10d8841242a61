//! The keys of the TOML tables, and how each value is read.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::settings::{Config, InterfaceConfig};
use super::template::{self, RouteTemplate};
use super::value::{self, excerpt};
use crate::diagnosis::Diagnosis;

/// For the addresses or the routes of one interface, and for the patterns of `include`.
const LONGEST_LIST: usize = 4096;

/// What is wrong, and at which byte of the text.
pub struct Fault {
    pub offset: usize,
    pub diagnosis: Diagnosis,
}

impl Fault {
    pub fn at<T>(place: &Spanned<T>, diagnosis: Diagnosis) -> Self {
        Self { offset: place.span().start, diagnosis }
    }
}

/// The keys at the top of a file, other than `interface`.
#[derive(Default)]
pub struct Top {
    pub config: Config,
    pub include: Vec<Spanned<String>>,
}

pub type Value<'a> = Spanned<DeValue<'a>>;
type Parser<T> = fn(&str) -> Result<T, Diagnosis>;
/// A key's name, and how its value is stored.
type Key<T> = (&'static str, fn(&mut T, &Value) -> Result<(), Fault>);

const TOP_KEYS: &[Key<Top>] = &[
    ("socket", |to, v| one(v, value::socket_path).map(|x| to.config.socket = x)),
    ("socket_group", |to, v| one(v, value::group_name).map(|x| to.config.socket_group = Some(x))),
    ("metrics", |to, v| one(v, value::listen_address).map(|x| to.config.metrics = Some(x))),
    ("audit_interval", |to, v| {
        one(v, value::audit_interval).map(|x| to.config.audit_interval = Some(x))
    }),
    ("include", |to, v| {
        let pattern = |v: &Value| Ok(Spanned::new(v.span(), one(v, value::file_pattern)?));
        many(v, pattern).map(|x| to.include = x)
    }),
    // The reader of the files takes these tables, because it compares them across files.
    ("interface", |_, _| Ok(())),
];

const INTERFACE_KEYS: &[Key<InterfaceConfig>] = &[
    ("name", |to, v| one(v, template::name).map(|x| to.name = x)),
    ("device", |to, v| one(v, value::device).map(|x| to.device = Some(x))),
    ("port", |to, v| one(v, value::port).map(|x| to.port = Some(x))),
    ("pkey", |to, v| one(v, value::pkey).map(|x| to.pkey = Some(x))),
    ("addresses", |to, v| many(v, |v| one(v, template::address)).map(|x| to.set_addresses(x))),
    ("routes", |to, v| many(v, route).map(|x| to.set_routes(x))),
    ("mtu", |to, v| one(v, value::mtu).map(|x| to.mtu = Some(x))),
    ("offload", |to, v| one(v, value::switch).map(|x| to.offload = x)),
    ("persist", |to, v| one(v, value::switch).map(|x| to.persist = x)),
    ("wait_for_device", |to, v| one(v, value::switch).map(|x| to.wait_for_device = x)),
    ("optional", |to, v| one(v, value::switch).map(|x| to.optional = x)),
    ("guests_only", |to, v| one(v, value::switch).map(|x| to.guests_only = x)),
    ("shared", |to, v| one(v, value::switch).map(|x| to.shared = x)),
    ("workers", |to, v| one(v, value::workers).map(|x| to.workers = x)),
    ("cpu", |to, v| many(v, |v| one(v, value::cpu)).map(|x| to.cpu = x)),
    ("nice", |to, v| one(v, value::nice).map(|x| to.nice = x)),
    ("rx_buffers", |to, v| one(v, value::rx_buffers).map(|x| to.rx_buffers = Some(x))),
    ("tx_buffers", |to, v| one(v, value::tx_buffers).map(|x| to.tx_buffers = Some(x))),
    ("dhcp_client_id", |to, v| one(v, value::dhcp_client_id).map(|x| to.dhcp_client_id = x)),
    ("busy_poll", |to, v| one(v, value::busy_poll).map(|x| to.busy_poll = Some(x))),
    ("nap", |to, v| one(v, value::switch).map(|x| to.nap = x)),
    ("drop_superseded_acks", |to, v| one(v, value::switch).map(|x| to.drop_superseded_acks = x)),
];

const ROUTE_KEYS: &[Key<RouteTemplate>] = &[
    ("to", |to, v| one(v, template::destination).map(|x| to.to = x)),
    ("via", |to, v| one(v, template::gateway).map(|x| to.via = Some(x))),
    ("metric", |to, v| one(v, value::metric).map(|x| to.metric = Some(x))),
];

const ROUTE_EXAMPLE: &str = r#"write routes = [{ to = "default", via = "10.0.0.1" }]"#;

pub fn top(table: &DeTable) -> Result<Top, Fault> {
    fill(table, TOP_KEYS, |key| unknown_key(key, names(TOP_KEYS)))
}

pub fn interface(table: &DeTable) -> Result<InterfaceConfig, Fault> {
    let mut interface = fill(table, INTERFACE_KEYS, |key| unknown_key(key, names(INTERFACE_KEYS)))?;
    if !table.contains_key("name") {
        interface.name = InterfaceConfig::default_name(interface.device.as_ref());
    }
    let is_filled = |value: &&Value| value.get_ref().as_array().is_none_or(|list| !list.is_empty());
    let of_the_host = ["addresses", "routes"].iter().find_map(|&k| table.get(k).filter(is_filled));
    if let Some(value) = of_the_host.filter(|_| interface.guests_only) {
        let cause = "with `guests_only`, the host has no addresses or routes on the interface";
        return Err(Fault::at(value, Diagnosis::new(cause, "remove one key or the other")));
    }
    Ok(interface)
}

fn route(value: &Value) -> Result<RouteTemplate, Fault> {
    let fault = |cause| Fault::at(value, Diagnosis::new(cause, ROUTE_EXAMPLE));
    let table = value.get_ref().as_table().ok_or_else(|| fault("a route is a table"))?;
    let route = fill(table, ROUTE_KEYS, |key| {
        let cause = format!("a route has no key `{}`", excerpt(key));
        Diagnosis::new(cause, "its keys are `to`, `via` and `metric`")
    })?;
    if route.to.is_empty() {
        return Err(fault("the route has no `to`"));
    }
    route.check().map_err(|diagnosis| Fault::at(value, diagnosis))?;
    Ok(route)
}

/// Goes in the order of the text, so that the first fault is the one reported.
fn fill<T: Default>(
    table: &DeTable,
    keys: &[Key<T>],
    unknown: impl Fn(&str) -> Diagnosis,
) -> Result<T, Fault> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut settings = T::default();
    for (key, value) in entries {
        let known = keys.iter().find(|(name, _)| name == key.get_ref());
        let (_, store) = known.ok_or_else(|| Fault::at(key, unknown(key.get_ref())))?;
        store(&mut settings, value)?;
    }
    Ok(settings)
}

fn names<T>(keys: &[Key<T>]) -> impl Iterator<Item = &'static str> {
    keys.iter().map(|&(name, _)| name)
}

/// `here` has the keys of the table in which `key` stands.
fn unknown_key(key: &str, here: impl Iterator<Item = &'static str>) -> Diagnosis {
    let key = excerpt(key);
    let top = names(TOP_KEYS).map(|name| (name, "above the first [[interface]] line"));
    let inner = names(INTERFACE_KEYS).map(|name| (name, "below an [[interface]] line"));
    let plain = key.to_lowercase().replace('-', "_");
    let near = top.chain(inner).filter_map(|known| Some((distance(&plain, known.0)?, known)));
    let cure = match near.min().map(|(_, known)| known) {
        Some((name, place)) if name == key => {
            let cause = format!("the key `{key}` is out of place");
            return Diagnosis::new(cause, format!("move it {place}"));
        }
        Some((name, _)) => format!("the nearest known key is `{name}`"),
        None if plain.starts_with("gateway") => format!("for a gateway, {ROUTE_EXAMPLE}"),
        None => format!("the keys here are {}", here.collect::<Vec<_>>().join(", ")),
    };
    Diagnosis::new(format!("unknown key `{key}`"), cure)
}

/// The edits that turn `typed` into `known`, if it can be a slip or an abbreviation of that.
fn distance(typed: &str, known: &str) -> Option<usize> {
    let edits = strsim::damerau_levenshtein(typed, known);
    let is_abbreviation = typed.len() >= 3 && known.starts_with(typed);
    (edits <= (known.len() / 3).max(1) || is_abbreviation).then_some(edits)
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
fn many<T>(value: &Value, read: impl Fn(&Value) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
    match value.get_ref().as_array() {
        Some(items) if items.len() > LONGEST_LIST => {
            let cause = format!("the list has {} entries", items.len());
            Err(Fault::at(value, Diagnosis::new(cause, format!("give at most {LONGEST_LIST}"))))
        }
        Some(items) => items.iter().map(read).collect(),
        None => Ok(vec![read(value)?]),
    }
}
