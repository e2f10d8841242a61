//! `ipoibd status`, `groups` and `neighbours`: one report each, as a table or as JSON.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::args::ReportArgs;
use super::tables;
use crate::control::client::{ANSWER_TIMEOUT, query};
use crate::control::protocol::Request;
use crate::output::print;

pub fn status(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Status {}, tables::status)
}

pub fn groups(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Groups {}, tables::groups)
}

pub fn neighbours(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Neighbours {}, tables::neighbours)
}

pub fn show<T>(args: &ReportArgs, request: &Request, table: fn(&T) -> String) -> Result<()>
where
    T: Serialize + DeserializeOwned,
{
    let report = query(&args.daemon.socket, request, ANSWER_TIMEOUT)?;
    let text =
        if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { table(&report) };
    Ok(print(text)?)
}
