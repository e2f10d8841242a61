//! The CNI plugin's side of the specification, with a script in place of `macvlan`. The lab's
//! `containers.sh` has the real plugins and real traffic.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use ipoibd::config::value;
use serde_json::{Value, json};
use tempfile::TempDir;

const NAMESPACE: &str = "/proc/self/ns/net";
const GUID: &str = "0x0002c90300a1b2c3";

/// A plugins' folder, and a daemon that has `ipoib0` on the default partition.
struct Host {
    folder: TempDir,
    interfaces: Arc<Mutex<Vec<Value>>>,
}

fn interface(name: &Value, pkey: &Value, owner: &Value) -> Value {
    json!({ "name": name, "pkey": pkey, "owner": owner, "state": "up", "mtu": 2044,
            "device": "mock0", "port": 1, "guid": GUID })
}

fn answer(request: &Value, interfaces: &mut Vec<Value>) -> Value {
    match request["op"].as_str().unwrap() {
        "status" => json!({ "type": "status", "interfaces": interfaces }),
        "add" => {
            let wanted = &request["interface"];
            assert_eq!((&wanted["device"], &wanted["guests_only"]), (&json!(GUID), &json!(true)));
            let pkey = value::pkey(wanted["pkey"].as_str().unwrap()).unwrap();
            interfaces.push(interface(&wanted["name"], &json!(pkey.0), &request["owner"]));
            json!({ "type": "added", "name": wanted["name"] })
        }
        "remove" => {
            interfaces.retain(|interface| interface["name"] != request["name"]);
            json!({ "type": "ok" })
        }
        other => panic!("the plugin asked for {other}"),
    }
}

impl Host {
    fn new() -> Self {
        let first = interface(&json!("ipoib0"), &json!(0xffff), &Value::Null);
        let host =
            Self { folder: TempDir::new().unwrap(), interfaces: Arc::new(Mutex::new(vec![first])) };
        symlink(env!("CARGO_BIN_EXE_ipoibd"), host.path("ipoibd")).unwrap();
        symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/macvlan"), host.path("macvlan"))
            .unwrap();
        host.macvlan_says("VERSION", &json!({ "supportedVersions": ["1.0.0", "1.1.0"] }));
        let added = json!({ "cniVersion": "1.0.0", "interfaces": [{ "name": "net1" }], "dns": {},
                            "ips": [{ "address": "10.1.0.2/16", "interface": 0 }] });
        host.macvlan_says("ADD", &added);

        let listener = UnixListener::bind(host.path("control.sock")).unwrap();
        let interfaces = Arc::clone(&host.interfaces);
        std::thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let line = BufReader::new(&client).lines().next().unwrap().unwrap();
                let request = serde_json::from_str(&line).unwrap();
                writeln!(&client, "{}", answer(&request, &mut interfaces.lock().unwrap())).unwrap();
            }
        });
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Sets what `macvlan` answers to `command`. An answer with a `code` is a failure.
    fn macvlan_says(&self, command: &str, answer: &Value) {
        fs::write(self.path(command), answer.to_string()).unwrap();
    }

    /// What `macvlan` was asked since the last look, apart from its version.
    fn delegated(&self) -> Vec<Value> {
        let calls = fs::read_to_string(self.path("calls")).unwrap_or_default();
        fs::write(self.path("calls"), "").unwrap();
        let calls = calls.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        calls.filter(|call| call["command"] != "VERSION").collect()
    }

    /// The same calls, each as its command, container and namespace.
    fn delegated_in_short(&self) -> Vec<String> {
        let words = |call: &Value| {
            ["command", "container", "netns"].map(|key| call[key].as_str().unwrap()).join(" ")
        };
        self.delegated().iter().map(|call| words(call).trim().into()).collect()
    }

    fn names(&self) -> Vec<String> {
        let interfaces = self.interfaces.lock().unwrap();
        interfaces.iter().map(|interface| interface["name"].as_str().unwrap().into()).collect()
    }

    fn network(&self, changes: Value) -> String {
        let mut network = json!({ "cniVersion": "1.1.0", "name": "tenant", "type": "ipoibd",
                                  "pkey": "0x8001", "socket": self.path("control.sock") });
        network.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        network.to_string()
    }

    fn cni(&self, command: &str, container: &str, changes: Value) -> Result<Value, Value> {
        self.run(command, &[("CNI_CONTAINERID", container)], self.network(changes).as_bytes())
    }

    /// Runs the plugin in a network namespace of its own, which is also the pod's.
    fn run(&self, command: &str, variables: &[(&str, &str)], input: &[u8]) -> Result<Value, Value> {
        let mut plugin = Command::new("unshare");
        plugin.args(["--map-root-user", "--net"]).arg(self.path("ipoibd"));
        plugin.env("CNI_COMMAND", command).env("CNI_PATH", self.folder.path());
        plugin.envs([("CNI_CONTAINERID", "a"), ("CNI_NETNS", NAMESPACE), ("CNI_IFNAME", "net1")]);
        plugin.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut plugin = plugin.spawn().unwrap();
        plugin.stdin.take().unwrap().write_all(input).unwrap();
        let output = plugin.wait_with_output().unwrap();
        let answer = match &output.stdout[..] {
            [] => Value::Null,
            text => serde_json::from_slice(text).unwrap(),
        };
        if output.status.success() { Ok(answer) } else { Err(answer) }
    }
}

#[track_caller]
fn assert_refused(outcome: Result<Value, Value>, code: u32, words: &str) {
    let error = outcome.unwrap_err();
    let text =
        format!("{}: {}", error["msg"].as_str().unwrap(), error["details"].as_str().unwrap());
    assert!(error["code"] == code && text.contains(words) && text.len() < 400, "{error}");
    assert!(error["cniVersion"].is_string(), "{error}");
}

#[test]
fn version_repeats_the_runtime_s_own() {
    let supported = ["0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    assert_eq!(
        Host::new().run("VERSION", &[], br#"{"cniVersion": "0.4.0"}"#),
        Ok(json!({ "cniVersion": "0.4.0", "supportedVersions": supported }))
    );
}

#[test]
fn an_added_interface_goes_with_its_last_pod_and_another_stays() {
    let host = Host::new();
    host.cni("ADD", "a", json!({ "mtu": 1500, "ipam": { "type": "static" } })).unwrap();
    let config = &host.delegated()[0]["config"];
    assert_eq!(
        [&config["type"], &config["master"], &config["mtu"], &config["ipam"]["type"]],
        [&json!("macvlan"), &json!("ibcni0.8001"), &json!(1500), &json!("static")]
    );
    // The second pod is on another network, which spells the same partition differently.
    let other = json!({ "name": "other", "pkey": 1 });
    host.cni("ADD", "b", other.clone()).unwrap();
    host.cni("ADD", "c", json!({ "pkey": null })).unwrap();
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001"]);

    for _ in 0..2 {
        assert_eq!(host.cni("DEL", "a", json!({})), Ok(Value::Null));
    }
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001"]);
    let gone = [("CNI_CONTAINERID", "b"), ("CNI_NETNS", "/nonexistent")];
    host.run("DEL", &gone, host.network(other).as_bytes()).unwrap();
    host.cni("DEL", "c", json!({ "pkey": null })).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn a_failed_add_is_undone_and_keeps_the_delegate_s_error() {
    let host = Host::new();
    host.macvlan_says("ADD", &json!({ "code": 999, "msg": "no addresses are left" }));
    assert_refused(host.cni("ADD", "a", json!({})), 999, "no addresses are left");
    assert_eq!(host.delegated_in_short(), ["ADD", "DEL"].map(|op| format!("{op} a {NAMESPACE}")));
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn a_link_that_was_there_before_is_left_alone() {
    let host = Host::new();
    let (taken, network) = ([("CNI_IFNAME", "lo")], host.network(json!({})));
    assert_refused(host.run("ADD", &taken, network.as_bytes()), 4, "CNI_IFNAME");
    host.run("DEL", &taken, network.as_bytes()).unwrap();
    assert_eq!(host.delegated_in_short(), ["DEL a"]);
}

#[test]
fn the_result_extends_the_previous_one_in_the_runtime_s_version() {
    let host = Host::new();
    host.macvlan_says("VERSION", &json!({ "supportedVersions": ["1.0.0"] }));
    let (first, dns) =
        (json!({ "address": "10.9.0.2/24", "interface": 0 }), json!({ "domain": "x" }));
    let second = json!({ "address": "10.1.0.2/16", "interface": 1 });
    let previous = json!({ "interfaces": [{ "name": "eth0" }], "ips": [first], "dns": dns });
    let result = host.cni("ADD", "a", json!({ "prevResult": previous })).unwrap();
    assert_eq!(
        result,
        json!({ "cniVersion": "1.1.0", "interfaces": [{ "name": "eth0" }, { "name": "net1" }],
                "ips": [first, second], "dns": dns })
    );
    assert_eq!(host.delegated()[0]["config"]["cniVersion"], "1.0.0");

    host.cni("CHECK", "a", json!({ "prevResult": result })).unwrap();
    assert_eq!(host.delegated()[0]["config"]["prevResult"]["ips"], json!([second]));
}

#[test]
fn check_and_status_follow_the_interface_and_the_delegate() {
    let host = Host::new();
    assert_refused(host.cni("CHECK", "a", json!({})), 3, "not on the network");
    assert_eq!(host.cni("STATUS", "", json!({})), Ok(Value::Null));
    host.macvlan_says("STATUS", &json!({ "code": 50, "msg": "the pool is empty" }));
    assert_refused(host.cni("STATUS", "", json!({})), 50, "the pool is empty");

    host.cni("ADD", "a", json!({})).unwrap();
    host.interfaces.lock().unwrap()[1]["state"] = "down".into();
    host.interfaces.lock().unwrap()[1]["reason"] = "no cable".into();
    assert_refused(host.cni("CHECK", "a", json!({})), 11, "no cable");
    assert_refused(host.cni("STATUS", "", json!({})), 51, "no cable");
}

#[test]
fn gc_frees_only_its_own_network_s_stale_pods_and_tries_again() {
    let host = Host::new();
    host.cni("ADD", "a", json!({})).unwrap();
    host.cni("ADD", "b", json!({})).unwrap();
    host.cni("ADD", "c", json!({ "name": "other", "pkey": "0x8002" })).unwrap();
    host.delegated();
    let keep_a = json!({ "cni.dev/valid-attachments": [{ "containerID": "a", "ifname": "net1" }] });
    host.macvlan_says("DEL", &json!({ "code": 5, "msg": "the disk is full" }));
    assert_refused(host.cni("GC", "", keep_a.clone()), 5, "the disk is full");
    fs::remove_file(host.path("DEL")).unwrap();
    host.cni("GC", "", keep_a).unwrap();
    let once = ["DEL b".into(), format!("GC  {NAMESPACE}")];
    assert_eq!(host.delegated_in_short(), [once.clone(), once].concat());
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001", "ibcni0.8002"]);

    host.cni("GC", "", json!({ "cni.dev/valid-attachments": [] })).unwrap();
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8002"]);
}

#[test]
fn what_is_missing_is_named_and_keeps_no_pod_from_being_deleted() {
    let host = Host::new();
    let no_daemon = json!({ "socket": host.path("nowhere/control.sock") });
    assert_refused(host.cni("ADD", "a", no_daemon.clone()), 11, "systemctl start ipoibd");
    assert_refused(host.cni("STATUS", "", no_daemon.clone()), 50, "no daemon is running");
    host.cni("DEL", "a", no_daemon).unwrap();

    // Without CNI_PATH, the delegate is beside the plugin.
    host.run("STATUS", &[("CNI_PATH", "")], host.network(json!({})).as_bytes()).unwrap();
    fs::remove_file(host.path("macvlan")).unwrap();
    assert_refused(host.cni("ADD", "a", json!({})), 100, "containernetworking-plugins");
    assert_refused(host.cni("STATUS", "", json!({})), 50, "no macvlan plugin");
    host.cni("DEL", "a", json!({ "pkey": "wrong" })).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn mistakes_get_the_specification_s_codes() {
    let host = Host::new();
    for (command, changes, code, words) in [
        ("ADD", json!({ "cniVersion": "0.2.0" }), 1, "0.3.1"),
        ("CHECK", json!({ "cniVersion": "0.3.1" }), 1, "0.4.0 or later"),
        ("GC", json!({ "cniVersion": "1.0.0" }), 1, "1.1.0 or later"),
        ("ADD", json!({ "pKey": "0x8002" }), 2, r#""pKey": "0x8002""#),
        ("ADD", json!({ "master": "x".repeat(100_000) }), 2, "`device`"),
        ("RENAME", json!({}), 4, "CNI_COMMAND"),
        ("GC", json!({ "cni.dev/valid-attachments": 1 }), 6, "valid-attachments"),
        ("ADD", json!({ "pkey": "8001" }), 7, "hexadecimal or decimal"),
        ("ADD", json!({ "pkey": [1] }), 7, "wrong type"),
        ("ADD", json!({ "name": "../x" }), 7, "`name`"),
        ("ADD", json!({ "port": 2 }), 7, "no port 2"),
        ("ADD", json!({ "mtu": 4092 }), 7, "at most 2044"),
        ("ADD", json!({ "device": "mock9" }), 11, "this host has mock0"),
    ] {
        assert_refused(host.cni(command, "a", changes), code, words);
    }
    let network = host.network(json!({}));
    for name in ["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"] {
        for value in ["", "/dev/null"] {
            assert_refused(host.run("ADD", &[(name, value)], network.as_bytes()), 4, name);
        }
    }
    assert_refused(host.run("ADD", &[], b"{"), 6, "JSON");
    assert_refused(host.run("ADD", &[], &vec![b' '; (4 << 20) + 1]), 6, "4 MiB");
    assert_eq!((host.names(), host.delegated()), (vec!["ipoib0".into()], vec![]));

    host.run("ADD", &[], format!("\u{feff}{network}\r\n").as_bytes()).unwrap();
}
