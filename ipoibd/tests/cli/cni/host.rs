//! A host in namespaces of its own, with a plugins' folder, pods and a mock of the daemon.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

use ipoibd::config::value;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mock::{read_line, success};

const GUID: &str = "0x0002c90300a1b2c3";
pub const PEER_MAC: &str = "b6:00:00:00:00:01";

/// Runs programs in the host's namespaces and folder.
#[derive(Clone)]
struct Shell {
    holder: u32,
    folder: PathBuf,
}

impl Shell {
    fn command(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.holder));
        command.args(["--user", "--preserve-credentials", "--net", "--mount"]);
        command.stdout(Stdio::piped());
        command
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let script = format!("cd {}\n{script}", self.folder.display());
        success(self.command().args(["sh", "-ec", &script]).spawn().unwrap())
    }
}

/// Its interfaces are veths. Like the daemon, it removes none that has a pod's link on it.
pub struct Daemon {
    shell: Shell,
    pub interfaces: Vec<Value>,
    pub removals: usize,
    /// So many more removals are refused, as if a guest were still there.
    pub lingering_guests: usize,
    /// This interface goes before the next change is made.
    pub removal_under_way: Option<Value>,
    /// While the daemon is frozen, the clients that have come.
    pub unanswered: Option<Vec<UnixStream>>,
}

impl Daemon {
    fn add(&mut self, name: &Value, pkey: u16, owner: &Value) {
        let link = self.shell.run(&format!(
            "ip link add {name} mtu 2044 up type veth peer _{name}
            ip link set _{name} up && ip -oneline link show {name}"
        ));
        let index: u32 = link.split(':').next().unwrap().parse().unwrap();
        self.interfaces.push(json!({ "name": name, "ifindex": index, "pkey": pkey, "owner": owner,
            "state": "up", "mtu": 2044, "device": "mock0", "port": 1, "guid": GUID }));
    }

    fn remove(&mut self, name: &Value) {
        self.shell.run(&format!("ip link delete {name}"));
        self.interfaces.retain(|own| own["name"] != *name);
        self.removals += 1;
    }

    fn find(&self, name: &Value) -> Option<&Value> {
        self.interfaces.iter().find(|own| own["name"] == *name)
    }

    fn has_guests(&mut self, index: &Value) -> bool {
        let list = "for pod in pods/*; do nsenter --net=$pod ip link 2>/dev/null || true; done";
        let lingers = self.lingering_guests > 0;
        self.lingering_guests -= usize::from(lingers);
        lingers || self.shell.run(list).contains(&format!("@if{index}:"))
    }

    fn answer(&mut self, request: &Value) -> Value {
        let refusal = |code| json!({ "type": "error", "code": code, "message": code });
        match request["op"].as_str().unwrap() {
            "status" => json!({ "type": "status", "interfaces": self.interfaces }),
            "neighbours" => json!({ "type": "neighbours", "neighbours": [{
                "interface": "ipoib0", "kind": "peer", "ips": [], "mac": PEER_MAC, "state": "known",
                "qpn": null, "gid": null, "lid": null }] }),
            "add" => {
                if let Some(name) = self.removal_under_way.take() {
                    self.remove(&name);
                }
                let wanted = &request["interface"];
                assert_eq!(
                    (&wanted["device"], &wanted["guests_only"]),
                    (&json!(GUID), &json!(true))
                );
                if self.find(&wanted["name"]).is_none() {
                    let pkey = value::pkey(wanted["pkey"].as_str().unwrap()).unwrap();
                    self.add(&wanted["name"], pkey.0, &request["owner"]);
                }
                json!({ "type": "added", "name": wanted["name"] })
            }
            "remove" => match self.find(&request["name"]).cloned() {
                None => refusal("not_found"),
                Some(own) if request["force"] != true && self.has_guests(&own["ifindex"]) => {
                    refusal("conflict")
                }
                Some(own) => {
                    self.remove(&own["name"]);
                    json!({ "type": "ok" })
                }
            },
            other => panic!("the plugin asked for {other}"),
        }
    }

    fn serve(&mut self, client: UnixStream) {
        if let Some(unanswered) = &mut self.unanswered {
            return unanswered.push(client);
        }
        let request = serde_json::from_str(&read_line(&mut BufReader::new(&client))).unwrap();
        writeln!(&client, "{}", self.answer(&request)).unwrap();
    }
}

/// The daemon has `ipoib0` on the default partition. The folder `run` is a small file system that
/// holds the socket and the record, and `pods` has a namespace for each container.
pub struct Host {
    /// Keeps the namespaces alive until its input is closed.
    holder: Child,
    folder: TempDir,
    shell: Shell,
    daemon: Arc<Mutex<Daemon>>,
}

impl Drop for Host {
    fn drop(&mut self) {
        self.holder.wait().ok();
    }
}

impl Host {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mut holder = Command::new("unshare");
        holder.args(["--map-root-user", "--net", "--mount", "sh", "-c", "echo && exec cat"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(holder.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let shell = Shell { holder: holder.id(), folder: folder.path().into() };
        shell.run("mkdir run pods && mount -t tmpfs -o size=64k run run && ln -s ../daemon.sock run/control.sock");
        let mut daemon = Daemon {
            shell: shell.clone(),
            interfaces: Vec::new(),
            removals: 0,
            lingering_guests: 0,
            removal_under_way: None,
            unanswered: None,
        };
        daemon.add(&json!("ipoib0"), 0xffff, &Value::Null);
        let host = Self { holder, folder, shell, daemon: Arc::new(Mutex::new(daemon)) };

        symlink(env!("CARGO_BIN_EXE_ipoibd"), host.path("ipoibd")).unwrap();
        symlink(
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/cni/macvlan"),
            host.path("macvlan"),
        )
        .unwrap();
        host.macvlan_says("VERSION", &json!({ "supportedVersions": ["1.0.0", "1.1.0"] }));
        let added = json!({ "cniVersion": "1.0.0", "interfaces": [{ "name": "net1" }], "dns": {},
                            "ips": [{ "address": "10.1.0.2/16", "interface": 0 }] });
        host.macvlan_says("ADD", &added);

        let listener = UnixListener::bind(host.path("daemon.sock")).unwrap();
        let daemon = Arc::clone(&host.daemon);
        std::thread::spawn(move || {
            listener.incoming().for_each(|client| daemon.lock().unwrap().serve(client.unwrap()));
        });
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell.run(script)
    }

    pub fn daemon(&self) -> MutexGuard<'_, Daemon> {
        self.daemon.lock().unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        self.daemon().interfaces.iter().map(|own| own["name"].as_str().unwrap().into()).collect()
    }

    pub fn has_link(&self, pod: &str) -> bool {
        self.sh(&format!("nsenter --net=pods/{pod} ip link")).contains("net1@")
    }

    /// Sets what `macvlan` answers to `command`. An answer with a `code` is a failure.
    pub fn macvlan_says(&self, command: &str, answer: &Value) {
        fs::write(self.path(command), answer.to_string()).unwrap();
    }

    /// What `macvlan` was asked since the last look, apart from its version.
    pub fn delegated(&self) -> Vec<Value> {
        let calls = fs::read_to_string(self.path("calls")).unwrap_or_default();
        fs::write(self.path("calls"), "").unwrap();
        let calls = calls.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        calls.filter(|call| call["command"] != "VERSION").collect()
    }

    /// The same calls, each as its command, its container and whether it had a namespace.
    pub fn delegated_in_short(&self) -> Vec<String> {
        let words = |call: &Value| {
            let [command, container] =
                ["command", "container"].map(|key| call[key].as_str().unwrap());
            let namespace = if call["netns"] == "" { "" } else { "with netns" };
            format!("{command} {container} {namespace}").trim().into()
        };
        self.delegated().iter().map(words).collect()
    }

    pub fn network(&self, changes: Value) -> String {
        let mut network = json!({ "cniVersion": "1.1.0", "name": "tenant", "type": "ipoibd",
                                  "pkey": "0x8001", "socket": self.path("run/control.sock") });
        network.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        network.to_string()
    }

    pub fn cni(&self, command: &str, container: &str, changes: Value) -> Result<Value, Value> {
        let namespace = if container.is_empty() { String::new() } else { self.pod(container) };
        let variables = [("CNI_CONTAINERID", container), ("CNI_NETNS", &namespace)];
        self.run(command, &variables, self.network(changes).as_bytes())
    }

    /// The path of the container's namespace, which is made at its first use.
    fn pod(&self, container: &str) -> String {
        let path = self.path("pods").join(container);
        if !path.exists() {
            self.sh(&format!("touch pods/{container} && unshare --net=pods/{container} true"));
        }
        path.display().to_string()
    }

    /// Runs the plugin, by default for the container `a`.
    pub fn run(
        &self,
        command: &str,
        variables: &[(&str, &str)],
        input: &[u8],
    ) -> Result<Value, Value> {
        let mut plugin = self.shell.command();
        plugin.arg(self.path("ipoibd")).stdin(Stdio::piped());
        plugin.env("CNI_COMMAND", command).env("CNI_PATH", self.folder.path());
        plugin.envs([
            ("CNI_CONTAINERID", "a"),
            ("CNI_NETNS", &self.pod("a")),
            ("CNI_IFNAME", "net1"),
        ]);
        let mut plugin = plugin.envs(variables.iter().copied()).spawn().unwrap();
        plugin.stdin.take().unwrap().write_all(input).unwrap();
        let output = plugin.wait_with_output().unwrap();
        let answer = match &output.stdout[..] {
            [] => Value::Null,
            text => serde_json::from_slice(text).unwrap(),
        };
        if output.status.success() { Ok(answer) } else { Err(answer) }
    }
}
