//! What the runtime passes in: environment variables, and the network's configuration
//! (CNI specification, sections 1 and 2).

use std::io::Read;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::error::{Code, Error, Result};
use crate::config::{DEFAULT_SOCKET, value};
use crate::diagnosis::Diagnosis;

/// The supported versions from the oldest to the newest, which is also their order as text.
pub const VERSIONS: [&str; 7] =
    ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", NEWEST_VERSION];
pub const NEWEST_VERSION: &str = "1.1.0";
/// The keys in which a misspelling would put the pod in the wrong place.
const OWN_KEYS: [&str; 6] = ["master", "device", "port", "pkey", "mtu", "socket"];
/// The keys of the reference plugins that this one reads or replaces. Go takes them in any case.
const GO_KEYS: [&str; 12] = [
    "cniVersion",
    "name",
    "type",
    "ipam",
    "prevResult",
    "runtimeConfig",
    "master",
    "mode",
    "mtu",
    "mac",
    "linkInContainer",
    "bcqueuelen",
];
const LARGEST_INPUT: usize = 4 << 20;

pub type Object = Map<String, Value>;

pub fn read_object(input: impl Read) -> Result<Object> {
    let mut bytes = Vec::new();
    input.take(LARGEST_INPUT as u64 + 1).read_to_end(&mut bytes).map_err(|cause| {
        Code::IO_FAILURE.error("cannot read the network's configuration", cause.to_string())
    })?;
    if bytes.len() > LARGEST_INPUT {
        let cause = format!("the network's configuration is over {} MiB", LARGEST_INPUT >> 20);
        return Err(Code::UNDECODABLE.error(cause, "check that it is the right file"));
    }
    let mut fields =
        serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|cause| {
            Code::UNDECODABLE
                .error("the network's configuration is no JSON object", cause.to_string())
        })?;
    respell(&mut fields);
    for key in ["runtimeConfig", "ipam"] {
        fields.get_mut(key).and_then(Value::as_object_mut).map(respell);
    }
    Ok(fields)
}

/// Gives each of Go's keys its usual spelling, so that the delegate reads no value that we have not
/// seen. Of several spellings the last in sorted order wins, as when libcni writes them for Go.
fn respell(fields: &mut Object) {
    for (key, value) in std::mem::take(fields) {
        // Go also folds the long s and the Kelvin sign.
        let folded = key.to_uppercase().to_lowercase();
        let usual = GO_KEYS.into_iter().find(|usual| usual.eq_ignore_ascii_case(&folded));
        fields.insert(usual.map_or(key, String::from), value);
    }
}

/// An environment variable that the operation needs.
pub fn variable(name: &str) -> Result<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty()).ok_or_else(|| {
        Code::INVALID_ENVIRONMENT.error(format!("{name} is not set"), "the runtime must set it")
    })
}

/// The keys and values in the text of CNI_ARGS.
pub fn arguments(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(';').map(|pair| pair.split_once('=').unwrap_or((pair, "")))
}

/// One interface of one container. It is also an entry of GC's list.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(rename = "containerID")]
    pub container: String,
    pub ifname: String,
}

impl Attachment {
    pub fn from_environment() -> Result<Self> {
        let parse = |name: &str, parser: fn(&str) -> std::result::Result<String, Diagnosis>| {
            parser(&variable(name)?)
                .map_err(|why| Code::INVALID_ENVIRONMENT.diagnosed(why.context(name)))
        };
        Ok(Self {
            container: parse("CNI_CONTAINERID", identifier)?,
            ifname: parse("CNI_IFNAME", value::interface_name)?,
        })
    }
}

/// Checks the name of a container or a network.
fn identifier(text: &str) -> std::result::Result<String, Diagnosis> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let cure = "start with a letter or a digit, and go on with those, `_`, `.` and `-`";
    is_valid.then(|| text.into()).ok_or_else(|| value::invalid(text, "a valid name", cure))
}

/// The network's configuration.
pub struct Network {
    pub version: &'static str,
    pub name: String,
    pub socket: PathBuf,
    /// The whole configuration, which is passed on to the delegate.
    pub fields: Object,
}

impl Network {
    pub fn parse(fields: Object) -> Result<Self> {
        let asked = fields.get("cniVersion").unwrap_or(&Value::Null);
        // libcni takes a missing version for the first, and passes it on as an empty one.
        let is_asked = |version: &&str| asked == version || asked.is_null() || asked == "";
        let Some(version) = VERSIONS.into_iter().find(is_asked) else {
            let cure = format!("give one of {}", VERSIONS.join(", "));
            let cause = format!("the cniVersion {} is not supported", excerpt(asked));
            return Err(Code::INCOMPATIBLE_VERSION.error(cause, cure));
        };
        let name = setting(&fields, "name", identifier)?.ok_or_else(|| {
            Code::INVALID_CONFIGURATION.error("the network has no name", "add the key `name`")
        })?;
        let socket = setting(&fields, "socket", value::socket_path)?;
        Ok(Self { version, name, socket: socket.unwrap_or(DEFAULT_SOCKET.into()), fields })
    }

    pub fn require_version(&self, command: &str, first: &str) -> Result<()> {
        if self.version >= first {
            return Ok(());
        }
        let cause = format!("CNI {} has no {command}", self.version);
        Err(Code::INCOMPATIBLE_VERSION.error(cause, format!("set cniVersion to {first} or later")))
    }

    /// Most unknown keys belong to the runtime or the delegate, but a misspelt `pkey` or `master`
    /// would put the pod in the wrong partition.
    pub fn check_keys(&self) -> Result<()> {
        for (key, value) in &self.fields {
            if let Some(cure) = cure_for_key(key) {
                return Err(unsupported(key, value, cure));
            }
        }
        Ok(())
    }

    pub fn has_ipam(&self) -> bool {
        let kind = self.fields.get("ipam").and_then(|ipam| ipam["type"].as_str());
        kind.is_some_and(|kind| !kind.is_empty())
    }

    /// The attachments that GC must keep. libcni leaves the list out when there are none, and its
    /// version 1.2 gave the list another name.
    pub fn valid_attachments(&self) -> Result<Vec<Attachment>> {
        let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
        let list = keys.into_iter().find_map(|key| self.fields.get(key)).unwrap_or(&Value::Null);
        Option::deserialize(list).map(Option::unwrap_or_default).map_err(|cause| {
            Code::UNDECODABLE.error(format!("cannot read {}", keys[0]), cause.to_string())
        })
    }
}

fn cure_for_key(key: &str) -> Option<String> {
    let lower = key.to_lowercase();
    if lower == "partition" {
        return Some("choose the partition with `pkey` or `master`".into());
    }
    let is_near = |own: &&str| {
        *own != key && lower.len() <= own.len() + 1 && strsim::osa_distance(own, &lower) <= 1
    };
    OWN_KEYS.into_iter().find(is_near).map(|own| format!("the nearest key is `{own}`"))
}

pub fn unsupported(key: &str, value: &Value, cure: impl Into<String>) -> Error {
    let cause = format!("the field {key:?}: {} is not supported", excerpt(value));
    Code::UNSUPPORTED_FIELD.error(cause, cure)
}

/// The start of a value, for a message.
fn excerpt(value: &Value) -> String {
    value::excerpt(&value.to_string())
}

/// Reads one of the reference plugins' keys, to which an empty string or 0 means the default.
pub fn go_setting<T>(
    fields: &Object,
    key: &str,
    parser: impl Fn(&str) -> std::result::Result<T, Diagnosis>,
) -> Result<Option<T>> {
    let unless_zero = |text: &str| (!matches!(text, "" | "0")).then(|| parser(text)).transpose();
    setting(fields, key, unless_zero).map(Option::flatten)
}

/// Reads a string or a number with the parser that the daemon's own settings use.
pub fn setting<T>(
    fields: &Object,
    key: &str,
    parser: impl Fn(&str) -> std::result::Result<T, Diagnosis>,
) -> Result<Option<T>> {
    let parsed = match fields.get(key) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::String(text)) => parser(text),
        Some(Value::Number(number)) => parser(&number.to_string()),
        Some(other) => {
            Err(Diagnosis::new(format!("{} has the wrong type", excerpt(other)), "give a string"))
        }
    };
    parsed
        .map(Some)
        .map_err(|why| Code::INVALID_CONFIGURATION.diagnosed(why.context(format!("`{key}`"))))
}
