//! An adapter that a program has opened.

use std::sync::{Arc, RwLockReadGuard};

use fabric::{Error, Result};
use rustix::io::Errno;

use crate::counters::Direction;
use crate::hca::{Hca, Presence, Registers};
use crate::subnet::{State, Subnet};
use crate::support::lock;

/// An open adapter. It stays useless after a removal, even if the adapter returns.
#[derive(Clone)]
pub(crate) struct Device {
    pub subnet: Subnet,
    pub index: usize,
    pub presence: Presence,
    pub registers: Arc<Registers>,
}

impl Device {
    pub fn read(&self) -> Result<RwLockReadGuard<'_, State>> {
        let state = self.subnet.read();
        self.presence.check().map(|()| state)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Hca) -> Result<T>) -> Result<T> {
        let mut state = self.subnet.write();
        self.presence.check()?;
        change(&mut state.switch.hcas[self.index])
    }

    /// A change that takes the adapter's attach delay. Packets flow meanwhile.
    pub fn command<T>(&self, change: impl FnOnce(&mut Hca) -> Result<T>) -> Result<T> {
        let delay = *lock(&self.registers.attach_delay);
        std::thread::sleep(delay);
        self.change(change)
    }

    /// Fails as a write or a read of the kernel's MAD device may.
    pub fn check_sa(&self, direction: Direction) -> Result<()> {
        self.presence.check()?;
        match self.registers.fail_sa[direction as usize].take(1) {
            0 => Ok(()),
            _ => Err(Error::system("pass a MAD", Errno::NOMEM)),
        }
    }

    pub fn loses_mad(&self, direction: Direction) -> bool {
        let lost = self.registers.drop_sa[direction as usize].take(1);
        self.registers.counters.add(direction.injected(), lost);
        lost > 0
    }
}
