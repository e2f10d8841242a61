//! What can refuse `ipoibd add` and `ipoibd remove`, as pure functions.

use super::pairing::Wanted;
use crate::config::InterfaceTable;
use crate::control::{Code, Refusal};
use crate::daemon::links::taps::{Existing, TapStatus};
use crate::diagnosis::Diagnosis;
use crate::plan::{Origin, Plan, Planned, Planner};

const LONGEST_OWNER: usize = 64;

/// An added interface outlasts a restart for its guests' sake, and then waits for its device.
pub fn persistent(table: InterfaceTable) -> InterfaceTable {
    InterfaceTable { persist: true, wait_for_device: true, ..table }
}

/// Returns whether the table is new. The same request again is no fault.
pub fn check_request(
    table: &InterfaceTable,
    owner: Option<&str>,
    planner: &Planner,
) -> Result<bool, Refusal> {
    let name = &table.name;
    if table.has_pattern() {
        let cure = "name one device, or put the pattern in a file";
        let why = Diagnosis::new("a pattern can stand for several interfaces", cure);
        return Err(Refusal::new(Code::BadRequest, why));
    }
    if owner.is_some_and(|owner| owner.len() > LONGEST_OWNER) {
        return Err(Refusal::new(
            Code::BadRequest,
            format!("`owner` may have at most {LONGEST_OWNER} bytes"),
        ));
    }
    match (planner.added(name), planner.plan().find(name)) {
        (None, None) => Ok(true),
        (Some(old), _)
            if persistent(old.config.clone()) == *table
                && old.origin.owner().as_deref() == owner =>
        {
            Ok(false)
        }
        (Some(_), _) => Err(conflict(
            format!("{name} has been added with other settings"),
            "choose another --name, or remove it",
        )),
        (None, Some(Planned { origin, .. })) => Err(conflict(
            format!("{name} exists, from {}", origin.source()),
            "choose another --name",
        )),
    }
}

/// Fails if one of `others` is on the port and partition. Their lock cannot tell that while the
/// adapter is away.
pub fn check_link_is_free<'a>(
    wanted: Wanted<'_>,
    mut others: impl Iterator<Item = &'a Existing>,
) -> Result<(), Diagnosis> {
    let Some(rival) = others.find(|tap| wanted.keeps_link_of(tap)) else { return Ok(()) };
    let port = wanted.config.device.as_ref().map_or("that port".into(), ToString::to_string);
    let cause = format!("{} already runs on {port}, in that partition", rival.link_name);
    Err(Diagnosis::new(cause, "use that interface, or choose another port or --pkey"))
}

/// Fails if the added table can give no interface, as when its name turns out to be taken.
pub fn check_is_planned(table_name: &str, plan: &Plan) -> Result<(), Diagnosis> {
    let mut added = plan.unplanned.iter().filter(|own| own.origin.is_added() && !own.is_awaited);
    added.find(|own| own.table_name == table_name).map_or(Ok(()), |own| Err(own.why.clone()))
}

/// The table and the TAP that `name` means. A TAP that is only left over has no table.
pub fn find_removable<'a>(
    name: &str,
    planner: &Planner,
    existing: &'a [Existing],
) -> Result<(String, Option<&'a Existing>), Refusal> {
    // An administrator may have renamed the TAP.
    let by_link =
        existing.iter().find(|tap| tap.status != TapStatus::InUse && tap.link_name == name);
    let (plan, name) = (planner.plan(), by_link.map_or(name, Existing::name));
    let table_name = match plan.find(name) {
        Some(Planned { origin: Origin::Settings(source), .. }) => {
            let cause = format!("{name} was not added, but comes from {source}");
            return Err(conflict(cause, "take it out there, and reload"));
        }
        Some(planned) => &planned.table_name,
        None if by_link.is_some() || planner.added(name).is_some() => name,
        None => {
            let why = Diagnosis::new(
                format!("there is no interface {name:?}"),
                "`ipoibd status` lists them",
            );
            return Err(Refusal::new(Code::NotFound, why));
        }
    };
    let name = plan.added_name(table_name).unwrap_or(name);
    let tap = existing.iter().find(|tap| tap.name() == name && tap.status != TapStatus::InUse);
    Ok((table_name.into(), tap))
}

pub fn conflict(cause: String, cure: &str) -> Refusal {
    Refusal::new(Code::Conflict, Diagnosis::new(cause, cure))
}
