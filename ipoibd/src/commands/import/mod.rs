//! `ipoibd import`: the file that stands for the kernel's IPoIB interfaces.

mod entries;
mod mtu;
mod surroundings;

use anyhow::{Result, bail};
use clap::Args;
use fabric::{Fabric, PortName};
use fabric_verbs::Verbs;
use netlink::{KernelIpoib, LinkKind, Netlink, Snapshot};

use self::mtu::LinkMtus;
use crate::config::template::Placeholders;
use crate::config::{self, DeviceChoice, InterfaceConfig, value};
use crate::diagnosis::Diagnosis;
use crate::diagnosis::inventory::{self, HostLink, Role};
use crate::output::{print, printable, warn};

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// The kernel's interfaces to describe [default: all that are in use]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
}

/// An interface of the kernel's, and where its settings are now.
struct Source<'a> {
    kernel: &'a KernelIpoib,
    /// That same interface, or the TAP that has taken it over.
    holder: &'a HostLink,
    master: Option<&'a HostLink>,
    snapshot: Snapshot,
}

pub fn main(args: &ImportArgs) -> Result<()> {
    let (netlink, fabric) = (Netlink::open()?, Verbs::default());
    let ports = fabric.ports()?;
    let links = inventory::read(&netlink, &ports)?;
    let all = sources(&netlink, &links)?;
    let chosen = choose(&all, &args.names)?;
    let rules = netlink.rules()?;
    let mut link_mtus = LinkMtus::new(&fabric);
    let (mut tables, mut comments) = (String::new(), String::new());
    for &source in &chosen {
        let name = source.name();
        if let Some(why) = reason_to_leave_out(source, &chosen, args.names.is_empty()) {
            comments += &format!("# {}\n", printable(&format!("{name} is left out: {why}.")));
            warn(&format!("{name} is left out: {why}"));
            continue;
        }
        let mut losses = Vec::new();
        let port = ports.iter().find(|port| port.guid == source.kernel.guid);
        let link_mtu = || link_mtus.of(port?, source.kernel.pkey);
        let config = describe(source, link_mtu, &mut losses);
        surroundings::list(source, &config, &rules, &mut losses);
        losses.extend(children_left_behind(source, &all, &chosen));
        losses.iter().for_each(|loss| warn(&format!("{name}: {loss}")));
        let heading = printable(&heading(source, port));
        tables += &format!("\n# {heading}\n{}", config::short_form(&config.into()));
    }
    let is_in_use = |own: &&HostLink| {
        matches!(own.role, Role::Tap(_)) && own.addresses.iter().any(|a| !own.is_generated(a.cidr))
    };
    for HostLink { link, .. } in links.iter().filter(is_in_use).filter(|_| args.names.is_empty()) {
        let cure = "copy its table from the present file";
        warn(&format!(
            "{} is left out: it is ipoibd's own, and replaces no interface; {cure}",
            link.name
        ));
    }
    if tables.is_empty() {
        tables = "\ninterface = []\n".into();
    }
    Ok(print(format!("# Made by `ipoibd import`.\n{comments}{tables}"))?)
}

fn sources<'a>(netlink: &Netlink, links: &'a [HostLink]) -> Result<Vec<Source<'a>>> {
    let mut sources = Vec::new();
    for own in links {
        let Role::Kernel(kernel) = &own.role else { continue };
        let replaces = |tap: &&HostLink| matches!(&tap.role, Role::Replacement(of) if of == kernel);
        let holder = links.iter().find(replaces).unwrap_or(own);
        let master = links.iter().find(|other| Some(other.link.index) == holder.link.master);
        let snapshot = Snapshot::take(netlink, &holder.link)?;
        sources.push(Source { kernel, holder, master, snapshot });
    }
    // Each parent comes before its children.
    sources.sort_by_key(|Source { kernel, .. }| {
        (kernel.parent.unwrap_or(kernel.index), kernel.parent.is_some(), kernel.index)
    });
    Ok(sources)
}

fn choose<'a, 'b>(all: &'a [Source<'b>], names: &[String]) -> Result<Vec<&'a Source<'b>>> {
    if all.is_empty() {
        bail!(Diagnosis::new(
            "the kernel has no IPoIB interface in this network namespace",
            "load ib_ipoib and set its interfaces up, or write the file by hand",
        ));
    }
    let is_called = |own: &Source, name: &String| own.name() == name || own.kernel.name == *name;
    if let Some(name) = names.iter().find(|name| !all.iter().any(|own| is_called(own, name))) {
        let present: Vec<_> = all.iter().map(Source::name).collect();
        bail!(Diagnosis::new(
            format!("{:?} is not an IPoIB interface of the kernel's", value::excerpt(name)),
            format!("this host has {}", present.join(", ")),
        ));
    }
    let is_chosen = |own: &&Source| names.is_empty() || names.iter().any(|n| is_called(own, n));
    Ok(all.iter().filter(is_chosen).collect())
}

fn reason_to_leave_out(own: &Source, chosen: &[&Source], skips_idle: bool) -> Option<String> {
    let is_skipped = |of: &Source| skips_idle && !of.has_settings() && !of.holder.link.carrier;
    // The kernel allows several children in one partition. The first with settings stands for it.
    let rivals = chosen.iter().filter(|other| other.holder.role.place() == own.holder.role.place());
    let first = rivals.filter(|other| !is_skipped(other)).min_by_key(|other| !other.has_settings());
    if own.kernel.guid.0 == 0 {
        Some("its port has no GUID yet".into())
    } else if is_skipped(own) {
        // `optional` would not help, since it is only for an adapter that is absent.
        Some(
            "it has no address and no link, and the boot would wait for it; name it to have its \
             table"
                .into(),
        )
    } else {
        let first = first.filter(|first| first.kernel != own.kernel)?.name();
        Some(format!(
            "ipoibd has one interface for a port and partition, and that is {first}; give that one \
             the addresses and routes of both"
        ))
    }
}

fn describe(
    source: &Source,
    link_mtu: impl FnOnce() -> Option<u32>,
    losses: &mut Vec<Diagnosis>,
) -> InterfaceConfig {
    let mut name = source.name().to_owned();
    if !reads_back(&name) {
        name = format!("ipoib{}", source.kernel.index);
        let cause = format!("a file cannot hold this name, and has {name} in its place");
        losses.push(Diagnosis::new(cause, "choose the name that you want"));
    }
    let addresses = entries::addresses(source, losses);
    InterfaceConfig {
        name,
        device: Some(DeviceChoice::Guid(source.kernel.guid)),
        // A parent follows index 0 of the port's table, as ipoibd does with no `pkey`. Whether the
        // port is a full or a limited member is the subnet manager's choice for both.
        pkey: source.kernel.parent.map(|_| source.kernel.pkey),
        routes: entries::routes(source, &addresses, losses),
        addresses,
        mtu: mtu::lowered(source, link_mtu, losses),
        // The kernel's interface keeps its settings without any daemon, too.
        persist: true,
        ..InterfaceConfig::default()
    }
}

/// The kernel allows names that are not UTF-8, that look like placeholders, or that have
/// characters which are dropped when a file is read.
fn reads_back(name: &str) -> bool {
    let values = Placeholders { hostname: "", device: "", port: 1, n: 0 };
    values.fill_name(name).is_ok_and(|filled| filled == name)
        && !name.contains(['\u{fffd}', '\u{feff}', '\u{200b}'])
}

fn heading(source: &Source, port: Option<&PortName>) -> String {
    let port = port.map_or("a port that is not visible here".into(), PortName::to_string);
    let KernelIpoib { pkey, parent, .. } = source.kernel;
    match parent {
        Some(_) => format!("On {port}"),
        None => format!("On {port}, in the partition at index 0, which is {pkey} now"),
    }
}

/// The parent must be down to give up its name, and takes its children down with it.
fn children_left_behind(own: &Source, all: &[Source], chosen: &[&Source]) -> Vec<Diagnosis> {
    let children = all.iter().filter(|child| child.kernel.parent == Some(own.kernel.index));
    let left = children.filter(|child| chosen.iter().all(|other| other.kernel != child.kernel));
    let loss = |child: &Source| {
        Diagnosis::new(format!("its child {} is not in the file", child.name()), "name it too")
    };
    left.filter(|child| child.has_settings()).map(loss).collect()
}

impl Source<'_> {
    fn name(&self) -> &str {
        &self.holder.link.name
    }

    /// Whether somebody has given it anything, and so means it to work.
    fn has_settings(&self) -> bool {
        let holder = self.holder;
        self.master.is_some()
            || holder.addresses.iter().any(|address| !holder.is_generated(address.cidr))
            || self.snapshot.routes.iter().any(|route| !route.comes_with_ipv6())
    }

    fn vrf_table(&self) -> Option<u32> {
        let LinkKind::Vrf { table } = self.master?.link.kind else { return None };
        Some(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_written_only_if_the_file_gives_it_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for name in ["ib0.8001", "ipoib0", "0x10", "true", "a\"b\\c#'", "ib{0}", "réseau", "[x]=1"]
        {
            assert!(reads_back(name), "{name}");
            let table = config::InterfaceTable { name: name.into(), ..Default::default() };
            std::fs::write(&path, config::short_form(&table)).unwrap();
            assert_eq!(config::read(&path).unwrap().interfaces, [table]);
        }
        for name in ["ib{n}", "ib{hostname}", "ib\x1b", "ib\u{fffd}", "ib\u{200b}0", "ib\u{2003}"] {
            assert!(!reads_back(name), "{name}");
        }
    }
}
