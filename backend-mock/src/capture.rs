//! Stream captures, and the graphs that they become. A graph keeps the id of its capture.
//!
//! A queue is in at most one capture, and that capture lists it.

use std::collections::BTreeMap;

use tightfit_core::backend::GraphToken;

use crate::clock::Clock;
use crate::error::{CallError, CallResult, require};
use crate::schedule::Work;

#[derive(Default)]
pub(crate) struct Capture {
    /// The first began the capture, and alone may end it.
    queues: Vec<usize>,
    /// In the order of the calls, which is one that every edge allows.
    pub work: Vec<Work>,
    pub tokens: Vec<GraphToken>,
    pub is_invalidated: bool,
}

impl Capture {
    pub fn origin(&self) -> usize {
        self.queues[0]
    }
}

/// The captures that are under way.
#[derive(Default)]
pub(crate) struct Captures {
    by_id: BTreeMap<u64, Capture>,
    ids_by_queue: BTreeMap<usize, u64>,
    begun: u64,
}

impl Captures {
    pub fn id_on(&self, queue: usize) -> Option<u64> {
        self.ids_by_queue.get(&queue).copied()
    }

    pub fn on(&mut self, queue: usize) -> Option<&mut Capture> {
        self.by_id.get_mut(self.ids_by_queue.get(&queue)?)
    }

    pub fn begin(&mut self, queue: usize) -> CallResult<()> {
        require(self.id_on(queue).is_none(), || "the stream is capturing already".into())?;
        self.begun += 1;
        self.by_id.insert(self.begun, Capture::default());
        self.join(queue, self.begun)
    }

    /// Adds a queue that is in no other capture.
    pub fn join(&mut self, queue: usize, id: u64) -> CallResult<()> {
        let finished = || CallError::Invalid("the event is from a finished capture".into());
        let capture = self.by_id.get_mut(&id).ok_or_else(finished)?;
        if self.ids_by_queue.insert(queue, id).is_none() {
            capture.queues.push(queue);
        }
        Ok(())
    }

    /// Ends the capture that `queue` is in, for all its queues.
    pub fn end(&mut self, queue: usize) -> Option<(u64, Capture)> {
        let (id, capture) = self.by_id.remove_entry(&self.id_on(queue)?)?;
        capture.queues.iter().for_each(|queue| _ = self.ids_by_queue.remove(queue));
        Some((id, capture))
    }

    /// The error for something that a capture forbids. It invalidates the capture, as in CUDA.
    pub fn invalidate(&mut self, id: u64, what: &str) -> CallError {
        self.by_id.entry(id).and_modify(|capture| capture.is_invalidated = true);
        CallError::Invalid(format!("cannot {what}: do it before the capture, or after"))
    }

    /// Refuses `what` if any queue is capturing, and invalidates every capture.
    pub fn forbid_all(&mut self, what: &str) -> CallResult<()> {
        let ids: Vec<u64> = self.by_id.keys().copied().collect();
        let errors: Vec<CallError> = ids.into_iter().map(|id| self.invalidate(id, what)).collect();
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    /// Refuses `what` if the queue is capturing.
    pub fn forbid(&mut self, queue: usize, what: &str) -> CallResult<()> {
        self.id_on(queue).map_or(Ok(()), |id| Err(self.invalidate(id, what)))
    }
}

pub(crate) struct GraphExec {
    pub capture: Capture,
    /// Its launches that have not finished, and one for its handle.
    pub references: usize,
    /// All launches are on one stream, so this follows the earlier ones.
    pub last_launch: Clock,
}
