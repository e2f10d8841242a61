//! How far the plan has been carried out.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::ids::InterfaceId;
use super::interface::{Handover, Interface};
use crate::config::InterfaceConfig;
use crate::diagnosis::Diagnosis;
use crate::plan::Plan;

/// Each may take the kernel and the adapter a tenth of a second, so a turn takes only one.
pub enum Job {
    Remove(InterfaceId),
    /// Stop an interface whose new settings need a new one, and keep its TAP for that.
    Replace(InterfaceId),
    /// Give the settings to the interface of that name, or start one with them.
    Apply(Box<InterfaceConfig>),
}

#[derive(Default)]
pub struct Rollout {
    pub jobs: VecDeque<Job>,
    /// The settings last tried under each name. A failure is not tried again until they change.
    pub tried: HashMap<String, InterfaceConfig>,
    /// Why those settings could not be started.
    pub failures: HashMap<String, Diagnosis>,
    pub predecessors: HashMap<String, Handover>,
    /// What the jobs did that may not have been meant, for whoever asked for a reload.
    pub warnings: Vec<String>,
    /// Whether the jobs may take guests to another partition.
    pub moves_guests: bool,
}

impl Rollout {
    /// Lists the jobs that lead from `interfaces` to `plan`. Whatever stops comes first, because
    /// another interface may take over its port and partition.
    pub fn aim_at(&mut self, plan: &Plan, interfaces: &BTreeMap<InterfaceId, Interface>) {
        let configs = || plan.interfaces.iter().map(|planned| &planned.config);
        let wanted: HashMap<_, _> = configs().map(|config| (&config.name, config)).collect();
        self.tried.retain(|name, tried| wanted.get(name).is_some_and(|&config| config == tried));
        self.failures.retain(|name, _| self.tried.contains_key(name));
        let is_new = |config: &InterfaceConfig| !self.tried.contains_key(&config.name);
        let stops = interfaces.values().filter_map(|own| match wanted.get(&own.config.name) {
            Some(config) if !is_new(config) || own.can_become(config) => None,
            Some(_) if own.has_its_tap() => Some(Job::Replace(own.id)),
            _ => Some(Job::Remove(own.id)),
        });
        let starts = configs().filter(|config| is_new(config));
        self.jobs = stops.chain(starts.map(|config| Job::Apply(config.clone().into()))).collect();
    }
}
