//! Every key, with values drawn at random, through every notation.

use std::collections::{BTreeMap, BTreeSet};

use clap::Parser;
use fastrand::Rng;
use serde_json::json;

use super::key::{Key, Table};
use super::node::{Node, Value};
use super::route::ROUTE_KEYS;
use super::{Config, InterfaceTable, RouteTemplate, Source};

const ROUNDS: u64 = 600;

/// A text that some key may take. Nothing here knows the keys, so a new key is tried as well.
fn any_text(rng: &mut Rng) -> String {
    const WORDS: &str = "on off true NO default guid client main local mlx5_0 mlx5_* mlx5_[^01] \
        3b:00.1 0000:3B:* ib{n} {device}p{port} a\"b a\\b a'b é#= /run/a.sock localhost:9750 \
        [::1]:1 [fe80::1%2]:80 node7 {hostname}-ib {hostname}-ib{n}/16 n7/64 10.{n}.0.1/24 \
        10.{n}.0.0/16 FD00:0::2/64 fd01::/64 fd00::1 ::/0 fe80::2:c903:a1:b2c3 20:0:2:C9";
    let bits = rng.u32(0..64);
    let number = rng.u64(..) >> bits;
    match rng.u8(..10) {
        0 => rng.i8(-21..21).to_string(),
        1 | 2 => number.to_string(),
        3 => format!("{number:#x}"),
        4 => format!("10.{}.{}.{}", rng.u8(..), rng.u8(..), rng.u8(..)),
        5 => format!("10.0.0.{}/{}", rng.u8(..), rng.u8(..33)),
        6 => (0..rng.u8(1..4)).map(|_| rng.char('\0'..'\u{180}')).collect::<String>().trim().into(),
        _ => rng.choice(WORDS.split(' ').collect::<Vec<_>>()).unwrap().into(),
    }
}

fn accepts<T: Table>(key: &Key<T>, node: &Node) -> bool {
    (key.read)(&mut T::default(), node).is_ok()
}

fn any_value<T: Table>(rng: &mut Rng, key: &Key<T>) -> Node {
    let mut texts = std::iter::repeat_with(|| Node::text(any_text(rng))).take(100_000);
    texts.find(|node| accepts(key, node)).unwrap_or_else(|| panic!("teach any_text `{}`", key.name))
}

fn any_route(rng: &mut Rng) -> Node {
    loop {
        let keys: Vec<_> = ROUTE_KEYS.iter().filter(|_| rng.bool()).collect();
        let entries = keys.iter().map(|key| (key.name.into(), any_value(rng, key)));
        let route = Value::Table(entries.collect()).into();
        if RouteTemplate::read(&route).is_ok() {
            return route;
        }
    }
}

/// Some of the keys of `T`, each with a value that it takes.
fn any_table<T: Table>(rng: &mut Rng) -> Vec<(&'static Key<T>, Node)> {
    let keys: Vec<_> = T::KEYS.iter().filter(|key| key.name != "include" && rng.bool()).collect();
    let entry = |key: &'static Key<T>| {
        let count = rng.usize(1..4);
        let node = if key.name == "routes" {
            Value::List((0..count).map(|_| any_route(rng)).collect()).into()
        } else if accepts(key, &Value::List(Vec::new()).into()) {
            Value::List((0..count).map(|_| any_value(rng, key)).collect()).into()
        } else if key.flag.is_some() && key.value_name.is_none() {
            Node::text("on")
        } else {
            any_value(rng, key)
        };
        (key, node)
    };
    keys.into_iter().map(entry).collect()
}

fn as_flags<T>(table: &[(&Key<T>, Node)]) -> Vec<String> {
    let mut flags = Vec::new();
    for (key, node) in table {
        let flag = key.flag.unwrap();
        for item in node.items() {
            let Value::Text(text) = &item.value else { panic!("{item} is not text") };
            let value = key.value_name.map(|_| format!("={text}")).unwrap_or_default();
            flags.push(format!("--{flag}{value}"));
        }
    }
    flags
}

fn as_lines<T>(table: &[(&Key<T>, Node)]) -> String {
    table.iter().map(|(key, node)| format!("{} = {node}\n", key.name)).collect()
}

fn from_flags(flags: impl IntoIterator<Item = String>) -> anyhow::Result<Config> {
    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        source: Source,
    }
    Run::try_parse_from(["run".into()].into_iter().chain(flags))?.source.load()
}

fn from_file(text: &str) -> anyhow::Result<Config> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    super::read(file.path())
}

fn through_json(table: &InterfaceTable) -> InterfaceTable {
    serde_json::from_str(&serde_json::to_string(table).unwrap()).unwrap()
}

#[test]
fn every_value_survives_flags_json_and_the_normal_form() {
    let mut seen = BTreeMap::<_, BTreeSet<_>>::new();
    for seed in 0..ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let daemon = any_table::<Config>(rng);
        let mut interface = any_table::<InterfaceTable>(rng);
        let has_only_flags = rng.bool();
        interface.retain(|(key, _)| key.flag.is_some() || !has_only_flags);

        let text = format!("{}[[interface]]\n{}", as_lines(&daemon), as_lines(&interface));
        let config = from_file(&text).ok();
        if has_only_flags {
            let flags = [as_flags(&daemon), as_flags(&interface)].concat();
            assert_eq!(from_flags(flags).ok(), config, "{text}");
        }
        // Some keys exclude others.
        let Some(config) = config else { continue };
        let table = &config.interfaces[0];
        assert_eq!(&through_json(table), table, "{text}");
        assert_eq!(from_file(&config.to_string()).unwrap(), config, "{text}");
        for (key, node) in config.normal_form().into_iter().chain(table.normal_form()) {
            seen.entry(key).or_default().insert(node.to_string());
        }
    }
    let names = InterfaceTable::KEYS.iter().map(|key| key.name);
    for name in names.chain(Config::KEYS.iter().map(|key| key.name)) {
        assert!(name == "include" || seen.contains_key(name), "`{name}` was never tried");
    }
    assert!(seen["nice"].len() > 30 && seen["routes"].len() > 30, "too few values were tried");
}

#[test]
fn every_nice_value_reaches_the_daemon() {
    for nice in -20..=19 {
        let config = from_flags(["--nice".into(), nice.to_string()]).unwrap();
        assert_eq!(through_json(&config.interfaces[0]).nice, nice);
    }
}

/// Version 0.1.0 wrote a negative nice value as null, and then used the default.
#[test]
fn a_table_in_a_record_of_version_1_is_read() {
    let mut stored = json!({
        "addresses": ["10.0.0.2/24", "{hostname}/64"], "busy_poll": 100, "cpu": [2, 3],
        "device": "0x0002c90300a1b2c3", "dhcp_client_id": "default", "name": "t", "nice": null,
        "offload": true, "persist": true, "pkey": "0x8001", "port": 1, "shared": false,
        "routes": [{"metric": 5, "to": "0.0.0.0/0", "via": "10.0.0.1"}], "wait_for_device": false,
    });
    let table: InterfaceTable = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(table.nice, -20);
    stored.as_object_mut().unwrap().remove("nice");
    assert_eq!(serde_json::to_value(table).unwrap(), stored);
}
