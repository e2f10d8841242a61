//! The CNI plugin, which `docs/containers.md` describes. It finds or adds the daemon's interface
//! on a port and partition, and delegates the pod's link to the `macvlan` plugin.

mod add;
mod daemon;
mod error;
mod inspect;
mod link_settings;
mod macvlan;
mod parent;
mod placement;
mod pod;
mod records;
mod release;
mod request;
mod result;

use std::io;
use std::process::ExitCode;

use serde_json::{Value, json};

use crate::output;
use error::{Code, Result};
use request::{NEWEST_VERSION, Network, Object, VERSIONS};

/// Whether a container runtime has started this process.
pub fn is_invoked() -> bool {
    std::env::args_os().len() == 1 && std::env::var_os("CNI_COMMAND").is_some()
}

pub fn main() -> ExitCode {
    let config = request::read_object(io::stdin());
    let asked = config.as_ref().ok().and_then(|config| config.get("cniVersion")?.as_str());
    let version = asked.filter(|own| !own.is_empty()).unwrap_or(NEWEST_VERSION).to_owned();
    let (answer, exit_code) = match execute(config, &version) {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err(error) => {
            let mut answer = json!(error);
            answer["cniVersion"] = version.into();
            (Some(answer), ExitCode::FAILURE)
        }
    };
    let printed = answer.map_or(Ok(()), |answer| output::print(format_args!("{answer}\n")));
    printed.map_or(ExitCode::FAILURE, |()| exit_code)
}

/// Returns what to print, if anything.
fn execute(config: Result<Object>, version: &str) -> Result<Option<Value>> {
    let operation = match request::variable("CNI_COMMAND")?.as_str() {
        "VERSION" => {
            return Ok(Some(json!({ "cniVersion": version, "supportedVersions": VERSIONS })));
        }
        "ADD" => return add::add(&Network::parse(config?)?).map(|added| Some(added.into())),
        "DEL" => return release::delete(config?).map(|()| None),
        "CHECK" => inspect::check,
        "STATUS" => inspect::status,
        "GC" => release::collect_garbage,
        other => {
            let cause = format!("CNI_COMMAND: {other:?} is not an operation");
            let cure = "give ADD, DEL, CHECK, STATUS, GC or VERSION";
            return Err(Code::INVALID_ENVIRONMENT.error(cause, cure));
        }
    };
    operation(&Network::parse(config?)?).map(|()| None)
}
