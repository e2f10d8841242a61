//! The interfaces that `ipoibd add` makes and `ipoibd remove` ends.

use std::time::Instant;

use super::adapters::NoPort;
use super::change_queue::InProgress;
use super::interface::discard_if_ours;
use super::lifecycle::{Ending, guests};
use super::state::Daemon;
use crate::config::InterfaceTable;
use crate::control::{Added, Code, Refusal, Reply};
use crate::diagnosis::Diagnosis;
use crate::plan::{Origin, Planned, Table};

const LONGEST_OWNER: usize = 64;

fn failed(why: impl Into<Diagnosis>) -> Refusal {
    Refusal::new(Code::Failed, why)
}

impl Daemon {
    pub(super) fn begin_add(
        &mut self,
        now: Instant,
        config: InterfaceTable,
        owner: Option<String>,
        reply: Reply<Added>,
    ) -> Option<InProgress> {
        let table_name = config.name.clone();
        // Its guests' links would vanish with it at a restart.
        match self.take_table(now, InterfaceTable { persist: true, ..config }, owner) {
            Ok(is_new) => Some(InProgress::Adding { table_name, is_new, reply }),
            Err(refusal) => {
                reply.send(Err(refusal)).ok();
                None
            }
        }
    }

    /// Puts the table into the plan and the record. Returns whether it is new there.
    fn take_table(
        &mut self,
        now: Instant,
        config: InterfaceTable,
        owner: Option<String>,
    ) -> Result<bool, Refusal> {
        check_request(&config, owner.as_deref())?;
        let name = config.name.clone();
        let table = Table { config, origin: Origin::Added { owner: owner.clone() } };
        match self.planning.planner().added(&name) {
            Some(earlier) if *earlier == table => {
                self.retry_if_absent(&name);
                return Ok(false);
            }
            Some(_) => {
                let message = Diagnosis::new(
                    format!("{name} has been added with other settings"),
                    "choose another --name, or remove it",
                );
                return Err(Refusal::new(Code::Conflict, message));
            }
            None => {}
        }
        if let Some(Planned { origin, .. }) = self.planning.plan().find(&name) {
            let message = Diagnosis::new(
                format!("{name} exists, from {}", origin.source()),
                "choose another --name",
            );
            return Err(Refusal::new(Code::Conflict, message));
        }
        self.planning.read_ports(&self.environment).map_err(failed)?;
        if !(table.config.wait_for_device || table.config.optional) {
            let present = self.environment.fabric.ports().map_err(failed)?;
            let opened = self.open_port(now, &present, &table.config);
            opened.map_err(|(NoPort::NotYet(why) | NoPort::Never(why))| failed(why))?;
        }
        self.planning.add(table.config, owner);
        self.follow_plan(now);
        // The record comes before the interface, so that a crash leaves no TAP without an owner.
        self.planning.save().map_err(failed).inspect_err(|_| self.planning.remove(&name))?;
        Ok(true)
    }

    /// The same request again makes an interface that has failed or has been deleted.
    fn retry_if_absent(&mut self, table_name: &str) {
        let Some(name) = self.added_interface(table_name) else { return };
        if !self.interface_named(&name).is_some_and(|id| self.interfaces[&id].has_its_tap()) {
            self.rollout.tried.remove(&name);
            self.rollout.aim_at(self.planning.plan(), &self.interfaces);
        }
    }

    /// The name of the interface that an added table gives.
    fn added_interface(&self, table_name: &str) -> Option<String> {
        let mut added = self.planning.plan().interfaces.iter().filter(|own| own.origin.is_added());
        Some(added.find(|own| own.table_name == table_name)?.config.name.clone())
    }

    /// Called once the plan has been carried out.
    pub(super) fn finish_add(
        &mut self,
        now: Instant,
        table_name: &str,
        is_new: bool,
        reply: Reply<Added>,
    ) {
        let outcome = match self.added_interface(table_name) {
            Some(name) => match self.rollout.failures.get(&name) {
                Some(why) => Err(Refusal::new(Code::Failed, why.clone())),
                None => Ok(Added { name }),
            },
            None => {
                let mut unplanned = self.planning.plan().unplanned.iter();
                match unplanned.find(|own| own.origin.is_added() && own.table_name == table_name) {
                    Some(own) if !own.is_awaited => Err(failed(own.why.clone())),
                    _ => Ok(Added { name: table_name.into() }),
                }
            }
        };
        if outcome.is_err() && is_new {
            self.planning.remove(table_name);
            self.follow_plan(now);
        }
        reply.send(outcome).ok();
    }

    pub(super) fn remove_added(
        &mut self,
        now: Instant,
        name: &str,
        force: bool,
    ) -> Result<(), Refusal> {
        // An administrator may have renamed the TAP.
        let renamed = self.interfaces.values().find(|own| own.name() == name);
        let name = renamed.map_or(name, |own| &own.config.name).to_owned();
        let table_name = match self.planning.plan().find(&name) {
            Some(Planned { origin: Origin::Settings(source), .. }) => {
                let message = Diagnosis::new(
                    format!("{name} was not added, but comes from {source}"),
                    "take it out there, and reload",
                );
                return Err(Refusal::new(Code::Conflict, message));
            }
            Some(planned) => planned.table_name.clone(),
            None if self.planning.planner().added(&name).is_some() => name.clone(),
            None => {
                let message = Diagnosis::new(
                    format!("there is no interface {name:?}"),
                    "`ipoibd status` lists them",
                );
                return Err(Refusal::new(Code::NotFound, message));
            }
        };
        let name = self.added_interface(&table_name).unwrap_or(name);
        match self.interface_named(&name) {
            Some(id) => {
                let count = self.interfaces[&id].guest_count(&self.environment.netlink);
                if count > 0 && !force {
                    let guests = guests(count);
                    let message = Diagnosis::new(
                        format!("{name} has {guests}"),
                        "stop them first, or use --force",
                    );
                    return Err(Refusal::new(Code::Conflict, message));
                }
                self.remove_interface(now, id, Ending::Removed);
            }
            // It could not be restored, and its TAP may be left from an earlier run.
            None => discard_if_ours(&name, &self.environment.netlink),
        }
        self.planning.remove(&table_name);
        self.follow_plan(now);
        self.planning.save().map_err(failed)
    }
}

fn check_request(config: &InterfaceTable, owner: Option<&str>) -> Result<(), Refusal> {
    let fault = if config.has_pattern() {
        Diagnosis::new(
            "a pattern can stand for several interfaces",
            "name one device, or put the pattern in a file",
        )
    } else if owner.is_some_and(|owner| owner.len() > LONGEST_OWNER) {
        format!("`owner` may have at most {LONGEST_OWNER} bytes").into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(Code::BadRequest, fault))
}
