//! `ipoibd join`: holds one membership for as long as it runs.

use anyhow::{Context, Result, bail};
use clap::Args;
use wire::{Mtu, QKey, Rate};

use super::args::DaemonArgs;
use crate::config::value;
use crate::control::client::{ANSWER_TIMEOUT, Client};
use crate::control::protocol::{Message, Request};
use crate::control::{GroupName, GroupRecord, JoinSpec, MembershipEvent};
use crate::output::{print, printable};

#[derive(Debug, Args)]
pub struct JoinArgs {
    /// An MGID, an IP group or `broadcast`; the prefix `mgid:` or `ip:` says which
    pub group: GroupName,
    /// The interface, if the daemon has several
    #[arg(long, short, value_name = "NAME")]
    pub interface: Option<String>,
    /// Join only to send
    #[arg(long)]
    pub send_only: bool,
    /// Do not attach the interface's queue pair
    #[arg(long)]
    pub no_attach: bool,
    /// Create an MGID or the broadcast group if it is absent, as is always done for an IP
    /// group; the MGID :: has one chosen
    #[arg(long)]
    pub create: bool,
    /// The group's Q_Key [default: the link's]
    #[arg(long, value_name = "KEY", value_parser = value::qkey)]
    pub qkey: Option<QKey>,
    /// The group's MTU, such as 2048 [default: the link's]
    #[arg(long, value_name = "BYTES", value_parser = value::ib_mtu)]
    pub ib_mtu: Option<Mtu>,
    /// The group's service level [default: the link's]
    #[arg(long, value_name = "N", value_parser = value::sl)]
    pub sl: Option<u8>,
    /// The group's rate in Gb/s [default: the link's]
    #[arg(long, value_name = "GBPS", value_parser = value::rate)]
    pub rate: Option<Rate>,
    /// Print each event as a line of JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

pub fn main(args: JoinArgs) -> Result<()> {
    let spec = JoinSpec {
        id: 1,
        interface: args.interface,
        group: args.group,
        join_state: None,
        send_only: args.send_only,
        attach: args.no_attach.then_some(false),
        create: args.create,
        qkey: args.qkey,
        mtu: args.ib_mtu,
        sl: args.sl,
        rate: args.rate,
    };
    let client = Client::connect(&args.daemon.socket, ANSWER_TIMEOUT)?;
    hold(client, spec, args.json).with_context(|| format!("cannot hold group {}", args.group))
}

fn hold(mut client: Client, spec: JoinSpec, json: bool) -> Result<()> {
    client.request::<Message>(&Request::Join(spec))?;
    client.follow_until_interrupted()?;
    while let Some(event) = client.receive()? {
        let line = if json { serde_json::to_string(&event)? } else { printable(&describe(&event)) };
        print(line + "\n")?;
        if let MembershipEvent::Failed { reason, retrying: false } = event {
            bail!(reason);
        }
    }
    client.finish()
}

fn describe(event: &MembershipEvent) -> String {
    match event {
        MembershipEvent::Joined(record) => {
            let GroupRecord { mgid, mlid, qkey, pkey, mtu, sl, rate, join_state, .. } = record;
            format!(
                "joined {mgid} mlid {mlid} qkey {qkey} pkey {pkey} mtu {mtu} sl {sl} \
                 rate {rate} as {join_state}"
            )
        }
        MembershipEvent::Failed { reason, retrying: true } => format!("failed, retrying: {reason}"),
        MembershipEvent::Failed { reason, retrying: false } => format!("failed: {reason}"),
        MembershipEvent::Lost { reason } => format!("lost: {reason}"),
        MembershipEvent::AttachFailed { reason } => format!("attach failed: {reason}"),
    }
}
