//! Bounds how many clients do one thing at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::protocol::{Code, Refusal};
use crate::diagnosis::Diagnosis;

/// One share of a [`Quota`], which is free again when the last clone is dropped.
pub type Slot = Arc<OwnedSemaphorePermit>;

#[derive(Clone)]
pub struct Quota {
    slots: Arc<Semaphore>,
    most: usize,
    /// What is counted, in the plural.
    what: &'static str,
}

impl Quota {
    pub fn new(most: usize, what: &'static str) -> Self {
        Self { slots: Arc::new(Semaphore::new(most)), most, what }
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        Arc::clone(&self.slots).try_acquire_owned().map(Arc::new).map_err(|_| {
            let cause = format!("the daemon serves at most {} {} at once", self.most, self.what);
            Refusal::new(Code::Quota, Diagnosis::new(cause, "try again when one has ended"))
        })
    }
}
