//! What is in force follows from the settings, and not from how the daemon came to have them.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_soft::AdapterConfig;
use fastrand::Rng;
use ipoibd::config::InterfaceTable;
use serde_json::{Value, json};

use crate::support::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// Two adapters with two partitions each.
const LINKS: usize = 4;
const STEPS: usize = 12;

/// A host with two adapters. All such hosts have the same GUIDs, since each has its own subnet.
fn host(tables: Vec<InterfaceTable>) -> Host {
    let mut host = Host::new(&subnet_with(two_partitions()), 1);
    host.more_adapters.push(host.subnet.add_adapter(AdapterConfig::default()));
    host.sysctl("ipv4/conf/default/rp_filter", "2");
    host.config.interfaces = tables;
    host.start();
    host
}

/// A table's keys, and the link that they are for.
#[derive(Clone)]
struct Table {
    name: &'static str,
    link: usize,
    keys: Value,
}

fn random_keys(rng: &mut Rng, link: usize) -> Value {
    let mtu = rng.choice([None, None, Some(1500), Some(1020), Some(1000)]).unwrap();
    let guests_only = rng.u8(..6) == 0;
    let mut addresses: Vec<_> = (1..=3).map(|number| format!("10.{link}.0.{number}/24")).collect();
    if mtu.is_none_or(|mtu| mtu >= 1280) {
        addresses.push(format!("fd0{link}::1/{}", rng.choice([48, 64]).unwrap()));
    }
    rng.shuffle(&mut addresses);
    addresses.truncate(if guests_only { 0 } else { rng.usize(..5) });
    let source = addresses.iter().find_map(|address| address.strip_suffix("/24"));
    let route = |number| {
        json!({
            "to": format!("172.16.{}.0/24", 2 * link + number), "via": format!("10.{link}.0.254"),
            "src": source.filter(|_| rng.bool()), "table": rng.choice([None, Some(1000)]),
            "mtu": rng.choice([None, Some(900)]),
        })
    };
    let routes: Vec<_> =
        (0..if source.is_some() { addresses.len() % 3 } else { 0 }).map(route).collect();
    json!({
        "device": if link >= 2 { Some("soft1") } else { rng.choice([None, Some("soft0")]).unwrap() },
        "pkey": if link % 2 == 1 { Some(STORAGE.0) } else { rng.choice([None, Some(0xffff)]).unwrap() },
        "addresses": addresses, "routes": routes, "mtu": mtu, "guests_only": guests_only,
        "shared": rng.u8(..4) == 0, "offload": rng.u8(..4) > 0, "persist": rng.u8(..4) > 0,
    })
}

/// Adds, drops, renames, moves or rewrites a table, or swaps two names.
fn edit(rng: &mut Rng, tables: &mut Vec<Table>) {
    let unused = |name: &&str| tables.iter().all(|own| own.name != *name);
    let name = rng.choice(NAMES.into_iter().filter(unused).collect::<Vec<_>>()).unwrap();
    let free = (0..LINKS).filter(|&link| tables.iter().all(|own| own.link != link));
    let link = rng.choice(free.collect::<Vec<_>>()).unwrap();
    let at = rng.usize(..tables.len().max(1));
    match if tables.is_empty() { 0 } else { rng.u8(..9) } {
        0 | 1 if tables.len() < 3 => {
            tables.push(Table { name, link, keys: random_keys(rng, link) })
        }
        2 => drop(tables.remove(at)),
        3 => tables[at].name = name,
        4 => tables[at] = Table { link, keys: random_keys(rng, link), ..tables[at] },
        5 => {
            let other = tables[0].name;
            tables[0].name = std::mem::replace(&mut tables[at].name, other);
        }
        _ => tables[at].keys = random_keys(rng, tables[at].link),
    }
}

fn as_written(tables: &[Table]) -> Vec<InterfaceTable> {
    let named = |own: &Table| InterfaceTable { name: own.name.into(), ..table(own.keys.clone()) };
    tables.iter().map(named).collect()
}

/// All that the daemon has done to the host, one fact to a line, without the indices of links.
fn facts(host: &Host) -> BTreeSet<String> {
    let list = |command: &str| serde_json::from_str::<Vec<Value>>(&host.ip(command)).unwrap();
    let mut facts = BTreeSet::new();
    for link in list("-j link").iter().filter(|link| link["ifname"] != "lo") {
        let name = link["ifname"].as_str().unwrap();
        let mut fact = |key: &str, value: &Value| facts.insert(format!("{name} {key} {value}"));
        for key in ["address", "mtu", "ifalias", "flags"] {
            fact(key, &link[key]);
        }
        for key in ["arp_ignore", "rp_filter"] {
            let path = format!("/proc/sys/net/ipv4/conf/{name}/{key}");
            fact(key, &host.inside(|| std::fs::read_to_string(path).ok()).into());
        }
    }
    for link in list("-j address") {
        for own in link["addr_info"].as_array().unwrap() {
            facts.insert(format!(
                "{} {}/{} {}",
                link["ifname"], own["local"], own["prefixlen"], own["secondary"]
            ));
        }
    }
    facts.extend(list("-j route show table all").iter().map(Value::to_string));
    for own in host.daemon().status().unwrap().interfaces {
        facts.insert(format!(
            "{} {:?} {:?} {} {:?}",
            own.name, own.state, own.pkey, own.offload, own.problems
        ));
    }
    facts.insert(format!("{} records", host.records(".tap").len()));
    facts
}

fn run(seed: u64) {
    let (mut rng, mut tables) = (Rng::with_seed(seed), Vec::new());
    let mut host = host(Vec::new());
    let mut story = String::new();
    for _ in 0..STEPS {
        let mut edit_file = |rng: &mut Rng, host: &mut Host| {
            (0..rng.usize(1..=3)).for_each(|_| edit(rng, &mut tables));
            host.config.interfaces = as_written(&tables);
            host.config.to_string()
        };
        story += &edit_file(&mut rng, &mut host);
        let event =
            rng.choice(["reload", "reload", "restart", "crash", "crash in a reload"]).unwrap();
        story += &format!("### {event}\n");
        match event {
            "reload" => host.reload(),
            "restart" => host.stop(),
            "crash" => host.kill(),
            _ => {
                let _unanswered = host.daemon().begin_reload(host.config.clone());
                // This only spreads the crashes over the reload's steps.
                std::thread::sleep(Duration::from_millis(rng.u64(..60)));
                host.kill();
                story += &edit_file(&mut rng, &mut host);
            }
        }
        if event != "reload" {
            host.start();
        }
        let fresh = self::host(host.config.interfaces.clone());
        let is_up =
            || fresh.daemon().status().unwrap().interfaces.iter().all(|own| own.reason.is_none());
        wait_for("the first start", is_up);
        if !eventually(|| facts(&host) == facts(&fresh)) {
            let (has, should) = (facts(&host), facts(&fresh));
            let (extra, missing) = (&has - &should, &should - &has);
            panic!("{story}\nseed {seed}: it has {extra:#?} and lacks {missing:#?}");
        }
    }
}

/// `IPOIBD_SEEDS=N` tries more.
#[test]
fn after_any_history_the_host_is_as_a_first_start_would_leave_it() {
    (0..std::env::var("IPOIBD_SEEDS").map_or(4, |count| count.parse().unwrap())).for_each(run);
}

#[test]
fn a_restart_takes_back_an_address_that_the_kernel_has_not_marked() {
    let [mut a] = hosts_with(&subnet_with(two_partitions()), |host| host.settings().persist = true);
    a.stop();
    // Linux before 5.18 shows ours as it does these.
    for command in ["delete 10.77.0.1/16", "add 10.77.0.1/16", "add 10.99.0.1/16"] {
        a.ip(&format!("address {command} dev ipoib0"));
    }
    a.settings().addresses.clear();
    a.start();
    let mut left = a.addresses("ipoib0");
    left.retain(|address| !address.to_string().starts_with("fe80"));
    assert_eq!(left, [ip("10.99.0.1")]);
}

#[test]
fn without_a_device_an_interface_keeps_its_port_while_that_adapter_resets() {
    let mut a = host(vec![table(json!({"persist": true}))]);
    a.await_up();
    a.adapter.unplug();
    for change in [Host::stop, Host::kill] {
        change(&mut a);
        a.start();
        a.await_down("is absent");
    }
    a.settings().offload = false;
    a.settings().name = "renamed".into();
    a.reload();
    a.await_down("is absent");
    a.adapter.plug();
    a.await_up();
    assert_eq!((a.status().guid, a.status().offload), (Some(a.adapter.guid()), false));
}

#[test]
fn an_interface_that_has_no_record_stays_on_the_port_that_its_alias_names() {
    let mut a = host(Vec::new());
    a.adapter.unplug();
    a.config.interfaces = vec![table(json!({"persist": true}))];
    a.reload();
    wait_for("the link", || a.status().reason.is_none());
    a.stop();
    // The released daemon wrote none.
    a.records(".tap").into_iter().for_each(|path| std::fs::remove_file(path).unwrap());
    a.adapter.plug();
    a.start();
    assert_eq!(a.status().guid, Some(a.more_adapters[0].guid()));
}

#[test]
fn a_start_that_fails_leaves_the_last_run_s_interface_alone() {
    let mut a = host(vec![table(json!({"persist": true, "addresses": "10.77.0.1/16"}))]);
    a.stop();
    let before = a.addresses("ipoib0");
    for keys in
        [json!({"name": "other", "device": "absent0"}), json!({"name": "lo", "pkey": STORAGE.0})]
    {
        a.config.interfaces = vec![table(keys)];
        assert!(a.try_start().is_err());
        assert_eq!(a.addresses("ipoib0"), before);
    }
}
