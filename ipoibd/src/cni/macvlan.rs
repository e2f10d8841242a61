//! The `macvlan` plugin, which makes the pod's link and runs the IPAM plugin
//! (CNI specification, section 4).

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{Access, MemfdFlags};
use serde_json::{Value, json};

use super::error::{Code, Result};
use super::request::{Attachment, NEWEST_VERSION, Network, Object, arguments, variable};
use super::result;

/// This version of the specification differs from the newest only in
/// lacking GC, STATUS and some optional fields.
const PREVIOUS_VERSION: &str = "1.0.0";
/// The first version whose result lists interfaces, and so can do without an address.
const FIRST_WITH_INTERFACES: &str = "0.3.0";
/// Each of these is known either to `macvlan` or to the reference IPAM plugins, and the other side
/// refuses it unless it is told to ignore unknown arguments.
const ONE_SIDED_ARGUMENTS: [&str; 3] = ["MAC", "IP", "GATEWAY"];

pub struct Macvlan<'a> {
    program: PathBuf,
    search_path: String,
    network: &'a Network,
    /// The version of the specification that the plugin is called with.
    version: &'static str,
}

impl<'a> Macvlan<'a> {
    pub fn find(network: &'a Network) -> Result<Self> {
        // CNI_PATH is optional, and the runtime calls a plugin by its path in one of its folders.
        let own_folder = || Some(Path::new(&std::env::args().next()?).parent()?.to_str()?.into());
        let path = variable("CNI_PATH").or_else(|unset| {
            own_folder().filter(|folder: &String| !folder.is_empty()).ok_or(unset)
        })?;
        let program = std::env::split_paths(&path)
            .map(|directory| directory.join("macvlan"))
            .find(|file| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
            .ok_or_else(|| {
                let cure = "install the reference plugins (containernetworking-plugins) there";
                Code::NO_MACVLAN.error(format!("there is no macvlan plugin in {path}"), cure)
            })?;
        let mut macvlan = Self { program, search_path: path, network, version: network.version };
        if network.version == NEWEST_VERSION {
            let answer = macvlan.run("VERSION", &json!({ "cniVersion": NEWEST_VERSION }), &[])?;
            let supported = macvlan.parse(&answer)?.remove("supportedVersions").unwrap_or_default();
            if !supported.as_array().is_some_and(|all| all.contains(&NEWEST_VERSION.into())) {
                macvlan.version = PREVIOUS_VERSION;
            }
        }
        Ok(macvlan)
    }

    /// Makes the link of the attachment in our environment, and returns the result.
    pub fn add(&self, master: &str, mtu: Option<u16>) -> Result<Object> {
        let mut config = self.config(master);
        config["mtu"] = mtu.unwrap_or_default().into();
        let lists_no_interfaces = self.version < FIRST_WITH_INTERFACES;
        if lists_no_interfaces && !self.network.has_ipam() {
            config["cniVersion"] = FIRST_WITH_INTERFACES.into();
        }
        let mut added = self.parse(&self.run("ADD", &config, &[])?)?;
        added.retain(|key, _| !lists_no_interfaces || key != "interfaces");
        added.insert("cniVersion".into(), self.network.version.into());
        Ok(added)
    }

    pub fn check(&self, master: &str, ifname: &str) -> Result<()> {
        let mut config = self.config(master);
        if let Some(previous) = config.get_mut("prevResult") {
            // macvlan expects every address in the result to be on its own link.
            result::keep_addresses_of(previous, ifname);
        }
        self.run("CHECK", &config, &[]).map(drop)
    }

    /// Releases the addresses, and deletes the link if there is a `namespace`.
    pub fn delete(&self, attachment: &Attachment, namespace: Option<&str>) -> Result<()> {
        let variables = [
            ("CNI_CONTAINERID", &*attachment.container),
            ("CNI_IFNAME", &attachment.ifname),
            ("CNI_NETNS", namespace.unwrap_or_default()),
        ];
        let mut config = self.config_without_master();
        let outcome = self.run("DEL", &config, &variables);
        if outcome.is_err() && namespace.is_some() {
            // When the IPAM plugin fails, macvlan gives up before it has deleted the link.
            config["ipam"] = json!({});
            self.run("DEL", &config, &variables).ok();
        }
        outcome.map(drop)
    }

    /// Passes on GC or STATUS, if the plugin knows them.
    pub fn forward(&self, command: &str) -> Result<()> {
        if self.version != NEWEST_VERSION {
            return Ok(());
        }
        self.run(command, &self.config_without_master(), &[]).map(drop)
    }

    /// Older releases of the plugin insist on a master that exists, even for an operation that has
    /// no use for one.
    fn config_without_master(&self) -> Value {
        self.config("lo")
    }

    fn config(&self, master: &str) -> Value {
        let mut config = self.network.fields.clone();
        config.retain(|key, _| !matches!(&**key, "mtu" | "bcqueuelen" | "linkInContainer"));
        if let Some(Value::Object(previous)) = config.get_mut("prevResult") {
            previous.insert("cniVersion".into(), self.version.into());
        }
        let own = [("cniVersion", self.version), ("type", "macvlan"), ("master", master)];
        config.extend(own.map(|(key, value)| (key.into(), value.into())));
        config.into()
    }

    /// Runs the plugin and returns its standard output. Its own error is passed on as it is.
    fn run(&self, command: &str, config: &Value, variables: &[(&str, &str)]) -> Result<Vec<u8>> {
        let run = || -> io::Result<_> {
            // Unlike a pipe, a file cannot block us while the delegate is writing.
            let mut input =
                std::fs::File::from(rustix::fs::memfd_create("config", MemfdFlags::CLOEXEC)?);
            input.write_all(config.to_string().as_bytes())?;
            input.rewind()?;
            let mut delegate = Command::new(&self.program);
            delegate.env("CNI_COMMAND", command).env("CNI_PATH", &self.search_path);
            delegate.envs(variables.iter().copied());
            let all = variable("CNI_ARGS").unwrap_or_default();
            if !all.is_empty() && arguments(&all).all(|(key, _)| ONE_SIDED_ARGUMENTS.contains(&key))
            {
                delegate.env("CNI_ARGS", format!("IgnoreUnknown=1;{all}"));
            }
            delegate.stdin(input).stderr(Stdio::inherit()).output()
        };
        let failed = |how: String| {
            let cause = format!("{} failed at {command}: {how}", self.program.display());
            Code::NO_MACVLAN.error(cause, "see the runtime's log for its standard error")
        };
        let output = run().map_err(|cause| failed(cause.to_string()))?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        Err(serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| failed(output.status.to_string())))
    }

    fn parse(&self, output: &[u8]) -> Result<Object> {
        serde_json::from_slice(output).map_err(|cause| {
            let what = format!("cannot read the answer of {}", self.program.display());
            Code::UNDECODABLE.error(what, cause.to_string())
        })
    }
}
