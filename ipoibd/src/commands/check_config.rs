//! `ipoibd check-config`: reads a file as the daemon would.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use fabric_verbs::Verbs;

use crate::config::{self, Config, InterfaceTable, pick_among};
use crate::diagnosis::Diagnosis;
use crate::output::{print, printable, warn, with_causes};
use crate::plan::record::Record;
use crate::plan::{Host, Plan, Planner, system};

#[derive(Debug, Args)]
pub struct CheckConfigArgs {
    /// The TOML file
    pub file: PathBuf,
    /// Show the interfaces that the file gives this host, with its adapters, name and resolver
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

/// Plans as a daemon would after a boot.
fn plan(config: &Config, host: &Host) -> Plan {
    let now = Instant::now();
    let mut planner = Planner::new(now, host.clone(), Record::default());
    planner.set_tables(now, &config.interfaces, None);
    planner.replan(now);
    while let Some(name) = planner.names_mut().poll_lookup(now) {
        planner.names_mut().handle_answer(now, &name, system::look_up(&name));
    }
    planner.replan(now).clone()
}

fn show_on_this_host(config: Config) -> Result<()> {
    let host = system::host(&Verbs::default())?;
    let plan = plan(&config, &host);
    let mut warnings = config::warnings(&plan.configs());
    let mut faults = Vec::new();
    let mut text = Config { interfaces: Vec::new(), ..config }.to_string();
    if !plan.interfaces.is_empty() {
        text = text.replace("\ninterface = []\n", "\n");
    }
    let mut links = HashMap::new();
    for planned in &plan.interfaces {
        let (table, name) = (&planned.config, &planned.config.name);
        faults.extend(planned.problems.iter().map(|problem| format!("{name}: {problem}")));
        let place = match pick_among(&host.ports, table.device.as_ref(), table.port) {
            Ok(port) => {
                let other = links.insert((port.guid, table.pkey), name);
                faults.extend(
                    other.map(|other| {
                        format!("{other} and {name} are on the same port and partition")
                    }),
                );
                format!("On {port}")
            }
            Err(why) => {
                let why = Diagnosis::from(why);
                warnings.extend((!table.optional).then(|| format!("{name} has no port: {why}")));
                "With no port on this host".into()
            }
        };
        text += &format!("\n# {}\n{}", printable(&place), InterfaceTable::from(table.clone()));
    }
    for unplanned in &plan.unplanned {
        let line = format!("{} gives no interface: {}", unplanned.name, unplanned.why);
        match (unplanned.is_awaited, unplanned.optional) {
            (true, true) => text += &format!("\n# {}\n", printable(&line)),
            (true, false) => warnings.push(line),
            (false, _) => faults.push(line),
        }
    }
    print(text)?;
    warnings.iter().for_each(|warning| warn(warning));
    if faults.is_empty() {
        Ok(())
    } else {
        Err(with_causes("the file cannot be applied in full on this host", faults))
    }
}
