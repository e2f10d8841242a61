//! `ipoibd check-config`: reads a file as the daemon would.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use fabric_verbs::Verbs;

use crate::config::{self, Config, InterfaceTable};
use crate::diagnosis::findings::Findings;
use crate::diagnosis::preflight::{Candidate, Preflight};
use crate::diagnosis::{self, Diagnosis};
use crate::output::{print, printable, warn, with_causes};
use crate::report::{Finding, Outcome};

#[derive(Debug, Args)]
pub struct CheckConfigArgs {
    /// The TOML file
    pub file: PathBuf,
    /// Show the interfaces that the file gives this host, and check them against its ports' P_Keys
    #[arg(long)]
    pub this_host: bool,
}

pub fn main(args: &CheckConfigArgs) -> Result<()> {
    let config = config::read(&args.file)?;
    if args.this_host {
        return show_on_this_host(config);
    }
    print(&config)?;
    config::warnings(&config.interfaces).iter().for_each(|warning| warn(warning));
    Ok(())
}

fn show_on_this_host(config: Config) -> Result<()> {
    let preflight = Preflight::new(&config, &Verbs::default())?;
    let mut warnings = config::warnings(&preflight.configs());
    let mut faults = Vec::new();
    let mut text = Config { interfaces: Vec::new(), ..config }.to_string();
    if !preflight.candidates.is_empty() {
        text = text.replace("\ninterface = []\n", "\n");
    }
    for own in &preflight.candidates {
        let (table, name) = (own.config(), &own.config().name);
        faults.extend(preflight.obstacles(own).iter().map(|(_, why)| format!("{name}: {why}")));
        let place = match &own.port {
            Ok(port) => {
                for Finding { step, outcome, text, cure } in objections(&preflight, own) {
                    let line =
                        format!("{name}: {}", Diagnosis::new(text, cure.unwrap_or_default()));
                    // The rest may be mended by what else a boot does, and leaves the link up.
                    let is_fatal = outcome == Outcome::Fault && ["P_Key", "name"].contains(&&*step);
                    if is_fatal { &mut faults } else { &mut warnings }.push(line);
                }
                format!("On {port}")
            }
            Err(why) => {
                let why = Diagnosis::from(why.clone());
                warnings.extend((!table.optional).then(|| format!("{name} has no port: {why}")));
                "With no port on this host".into()
            }
        };
        text += &format!("\n# {}\n{}", printable(&place), InterfaceTable::from(table.clone()));
    }
    for unplanned in &preflight.unplanned {
        let line = format!("{} gives no interface: {}", unplanned.name, unplanned.why);
        match (unplanned.is_awaited, unplanned.optional) {
            (true, true) => text += &format!("\n# {}\n", printable(&line)),
            (true, false) => warnings.push(line),
            (false, _) => faults.push(line),
        }
    }
    if preflight.candidates.iter().any(|own| own.port.is_ok()) {
        text += "\n# The subnet manager was not asked whether IPoIB runs in each partition.\n\
                 # `ipoibd doctor --config FILE` asks it.\n";
    }
    print(text)?;
    warnings.iter().for_each(|warning| warn(warning));
    if faults.is_empty() {
        Ok(())
    } else {
        Err(with_causes("the file cannot be applied in full on this host", faults))
    }
}

/// The faults and warnings that follow from the port's P_Key table and the host's interfaces.
fn objections(preflight: &Preflight, own: &Candidate) -> Vec<Finding> {
    let mut out = std::io::sink();
    let mut findings = Findings::new(&mut out, true);
    let pkey = own.config().pkey;
    if let Some(info) = own.active_port() {
        findings.require("P_Key", diagnosis::usable_pkey(info, pkey)).ok();
    } else if let Some((pkey, info)) = pkey.zip(own.info.clone())
        && let Err(why) = info.and_then(|info| diagnosis::port_active(&info))
    {
        let why = why.context(format_args!("P_Key {pkey} cannot be checked"));
        findings.warn("port", &why.or_cure("see `ipoibd doctor`"));
    }
    preflight.examine(own, &mut findings);
    let all = findings.steps().iter().map(|step| step.finding.clone());
    all.filter(|finding| finding.cure.is_some()).collect()
}
