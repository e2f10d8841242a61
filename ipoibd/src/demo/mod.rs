//! `ipoibd demo`: hosts in network namespaces, on a fabric inside this process.

mod args;
mod cluster;
mod interrupt;
mod namespace;
mod privileges;
mod text;
mod tool;
mod tour;

use std::io;

use anyhow::Result;

use crate::output::{Table, or_dash, print};
pub use args::DemoArgs;
use cluster::Cluster;
use interrupt::Interrupt;
use privileges::Privileges;
use text::{heading, lines};

/// Everything that the demo makes is owned by a value, so any return cleans up.
pub fn main(args: &DemoArgs) -> Result<()> {
    if !args.keep {
        tool::require_all()?;
    }
    let privileges = privileges::acquire()?;
    let interrupt = Interrupt::catch()?;
    let outcome = run(args, privileges, &interrupt);
    if args.keep && interrupt.check().is_err() {
        return Ok(());
    }
    // Ctrl-C also ends the demo's children, so it is reported in place of their failure.
    interrupt.check()?;
    outcome?;
    Ok(print("\nEvery step passed, and all that the demo made is removed.\n")?)
}

fn run(args: &DemoArgs, privileges: Privileges, interrupt: &Interrupt) -> Result<()> {
    heading(format_args!("{} hosts on the software fabric", args.hosts))?;
    lines("The switch, adapters and subnet manager are simulated in this process.")?;
    lines("The daemons, their TAP interfaces and the kernel's IP stack are real.")?;
    let cluster = Cluster::start(args, interrupt)?;
    describe_link(&cluster)?;
    if !args.keep {
        return tour::run(&cluster, interrupt);
    }
    describe_use(&cluster, privileges)?;
    print(format_args!("\nready: {} hosts are up; Ctrl-C removes them\n", args.hosts))?;
    interrupt.wait()
}

fn describe_link(cluster: &Cluster) -> Result<()> {
    let link = cluster.hosts[0].status()?;
    heading("The link, as the broadcast group defines it")?;
    lines(format_args!(
        "P_Key {}, Q_Key {}, SL {}, IP MTU {}; offloads {}\n\n",
        or_dash(link.pkey),
        or_dash(link.qkey),
        or_dash(link.sl),
        or_dash(link.mtu),
        if link.offload { "on" } else { "off" },
    ))?;
    let mut rows = Vec::new();
    for host in &cluster.hosts {
        let status = host.status()?;
        rows.push([
            host.name.clone(),
            host.ipv4.to_string(),
            host.ipv6.to_string(),
            or_dash(status.mac),
            or_dash(status.lid),
            or_dash(status.qpn),
            or_dash(status.gid),
        ]);
    }
    Ok(lines(Table::new(["HOST", "IPV4", "IPV6", "MAC", "LID", "QPN", "GID"], rows))?)
}

fn describe_use(cluster: &Cluster, privileges: Privileges) -> io::Result<()> {
    heading("Namespaces and control sockets")?;
    let rows = cluster.hosts.iter().map(|h| [h.name.clone(), h.socket.display().to_string()]);
    lines(Table::new(["NAMESPACE", "SOCKET"], rows))?;
    let enter = match privileges {
        Privileges::Held => String::new(),
        Privileges::UserNamespace => {
            format!("nsenter -t {} -U -m --preserve-credentials ", std::process::id())
        }
    };
    let (first, second) = (&cluster.hosts[0], &cluster.hosts[1]);
    heading("Try")?;
    lines(format_args!("{enter}ip netns exec {} ping {}", first.name, second.ipv4))?;
    lines(format_args!("ipoibd status --socket {}", first.socket.display()))
}
