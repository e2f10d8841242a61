//! The record of each takeover. It is written before each step, so that the next run can undo one
//! that was under way.

use std::path::Path;

use anyhow::Result;
use netlink::KernelIpoib;
use serde::{Deserialize, Serialize};
use wire::{Guid, PKey};

use super::swap::Belongings;
use crate::daemon::links::kernel_names;
use crate::report::plain;
use crate::state_file::{Format, StateFile, boot_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The TAP is being made, and the kernel's interface is untouched.
    Joining,
    /// Either of them may have any part. The way out is to give the kernel's interface all.
    Moving,
    Taken,
    /// A table of the settings has taken the place of the added one.
    Configured,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub stage: Stage,
    /// The index of the kernel's interface, until the adapter or the module is reloaded.
    pub kernel: u32,
    #[serde(with = "plain")]
    pub port: Guid,
    #[serde(with = "plain")]
    pub pkey: PKey,
    pub is_child: bool,
    /// The parent that it was taken along with, and goes back with.
    pub came_with: Option<String>,
    /// Whether the link worked before the move, so that peers must be told of it.
    pub expects_link: bool,
    /// The index of the TAP that has been given `belongings`.
    pub tap: Option<u32>,
    /// What the kernel's interface had or, during a handback, is to get.
    pub belongings: Belongings,
}

impl Entry {
    pub fn new(name: &str, kernel: &KernelIpoib) -> Self {
        Self {
            name: name.into(),
            stage: Stage::Joining,
            kernel: kernel.index,
            port: kernel.guid,
            pkey: kernel.pkey,
            is_child: kernel.parent.is_some(),
            came_with: None,
            expects_link: false,
            tap: None,
            belongings: Belongings::default(),
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Joining | Stage::Moving)
    }

    /// The kernel's interface among `all`, or the one that a reloaded adapter has in its place.
    pub fn find_kernel<'a>(&self, all: &'a [KernelIpoib]) -> Option<&'a KernelIpoib> {
        let is_alike = |ib: &&KernelIpoib| {
            (ib.guid, ib.parent.is_some()) == (self.port, self.is_child)
                && (!self.is_child || ib.pkey == self.pkey)
        };
        let is_the_same =
            |ib: &KernelIpoib| ib.index == self.kernel || kernel_names::is_spare(ib, &self.name);
        all.iter().filter(is_alike).max_by_key(|ib| is_the_same(ib))
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    entries: Vec<Entry>,
}

impl Format for Stored {
    const VERSION: u32 = 1;
    const IS_PUBLIC: bool = true;
}

pub struct Journal {
    file: StateFile<Stored>,
    entries: Vec<Entry>,
}

impl Journal {
    pub fn beside(socket: &Path) -> Self {
        Self { file: StateFile::beside(socket, ".takeovers"), entries: Vec::new() }
    }

    pub fn load(&mut self) -> Result<()> {
        let stored = self.file.load()?.filter(|own| own.boot_id == boot_id());
        self.entries = stored.map(|own| own.entries).unwrap_or_default();
        Ok(())
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn find(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    /// Puts these in place of any with their names, unless the file cannot be written.
    pub fn record(&mut self, new: &[Entry]) -> Result<()> {
        let others = self.entries.iter().filter(|old| new.iter().all(|own| own.name != old.name));
        let entries: Vec<_> = others.chain(new).cloned().collect();
        self.file.save(&Stored { boot_id: boot_id().into(), entries: entries.clone() })?;
        self.entries = entries;
        Ok(())
    }

    /// They are gone for this run even if the file cannot be written.
    pub fn forget(&mut self, is_over: impl Fn(&Entry) -> bool) -> Result<()> {
        match self.entries.extract_if(.., |entry| is_over(entry)).count() {
            0 => Ok(()),
            _ if self.entries.is_empty() => self.file.remove(),
            _ => self.record(&[]),
        }
    }
}
