//! `ipoibd join`: holds one membership for as long as it runs.

use anyhow::{Context, Result, bail};

use crate::cli::JoinArgs;
use crate::control::client::{Client, PATIENCE};
use crate::control::protocol::{JoinRequest, Message, Request};
use crate::control::{GroupRecord, JoinSpec, MembershipEvent};
use crate::output::{print, printable};

pub fn join(args: JoinArgs) -> Result<()> {
    let spec = JoinSpec {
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
    let client = Client::connect(&args.daemon.socket, PATIENCE)?;
    hold(client, spec, args.json).with_context(|| format!("cannot hold group {}", args.group))
}

fn hold(mut client: Client, spec: JoinSpec, json: bool) -> Result<()> {
    let request = JoinRequest { id: 1, spec, unknown: Default::default() };
    client.request::<Message>(&Request::Join(request))?;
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
