//! What to say of a key that its table does not have.

use super::route::{ROUTE_EXAMPLE, ROUTE_KEYS};
use super::settings::{DAEMON_KEYS, INTERFACE_KEYS};
use super::value::excerpt;
use crate::diagnosis::Diagnosis;

pub fn at_the_top(key: &str) -> Diagnosis {
    unknown_key(key, top_keys())
}

pub fn in_an_interface(key: &str) -> Diagnosis {
    unknown_key(key, interface_keys())
}

pub fn in_a_route(key: &str) -> Diagnosis {
    let mut names: Vec<_> = ROUTE_KEYS.iter().map(|key| format!("`{}`", key.name)).collect();
    let last = names.pop().unwrap_or_default();
    let cure = format!("its keys are {} and {last}", names.join(", "));
    Diagnosis::new(format!("a route has no key `{}`", excerpt(key)), cure)
}

fn top_keys() -> impl Iterator<Item = &'static str> {
    DAEMON_KEYS.iter().map(|key| key.name).chain(["interface"])
}

fn interface_keys() -> impl Iterator<Item = &'static str> {
    INTERFACE_KEYS.iter().map(|key| key.name)
}

/// `here` has the keys of the table in which `key` stands.
fn unknown_key(key: &str, here: impl Iterator<Item = &'static str>) -> Diagnosis {
    let key = excerpt(key);
    let top = top_keys().map(|name| (name, "above the first [[interface]] line"));
    let inner = interface_keys().map(|name| (name, "below an [[interface]] line"));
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
