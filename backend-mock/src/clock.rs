//! Happens-before, as vector clocks. A queue's operations are numbered from 1, so a clock that
//! follows one of them follows all the earlier ones too.

use std::fmt;
use std::sync::Arc;

/// The host's blocking reads and writes count as a queue of their own.
pub(crate) const HOST: usize = 0;

/// For each queue, how many of its operations are ordered before some point.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    pub fn get(&self, queue: usize) -> u64 {
        self.0.get(queue).copied().unwrap_or(0)
    }

    /// Counts one more operation of `queue`.
    pub fn tick(&mut self, queue: usize) {
        self.0.resize(self.0.len().max(queue + 1), 0);
        self.0[queue] += 1;
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }

    pub fn follows(&self, operation: &Operation) -> bool {
        self.get(operation.queue) >= operation.number
    }
}

/// Names one operation in a report.
#[derive(Clone)]
pub(crate) struct Operation {
    pub name: Arc<str>,
    pub queue: usize,
    pub number: u64,
}

impl Operation {
    /// Adds itself to a list that keeps the latest operation of each queue.
    pub fn add_to(&self, list: &mut Vec<Self>) {
        list.retain(|other| other.queue != self.queue);
        list.push(self.clone());
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.queue {
            HOST => write!(f, "`{}` on the host", self.name),
            queue => write!(f, "`{}` (operation {} of stream {queue})", self.name, self.number),
        }
    }
}
