//! The accounts of one of the driver's stream-ordered pools. Its memory never fragments, so it
//! reserves the least that a real one could.

use std::collections::BTreeMap;

use tightfit_core::DriverPoolUsage;

use crate::clock::Clock;
use crate::error::{CallError, CallResult};
use crate::space::Space;

/// No pool grows beyond this, so that rounding a size up cannot overflow.
const LARGEST: u64 = 1 << 60;

#[derive(Default)]
pub(crate) struct MemPool {
    limit: u64,
    reserved: u64,
    live: u64,
    /// The bytes whose frees have not run yet.
    pending: u64,
    /// The same, by the queue of the free. Only that queue can reuse them.
    pending_by_queue: BTreeMap<usize, u64>,
    is_destroyed: bool,
}

impl MemPool {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit: limit.map_or(LARGEST, |limit| limit.min(LARGEST)), ..Self::default() }
    }

    pub fn allocate(&mut self, space: &mut Space, size: u64, queue: usize) -> CallResult<u64> {
        let reusable = self.pending_by_queue.get(&queue).copied().unwrap_or(0);
        let needed = size.saturating_add(self.live + self.pending - reusable);
        if needed > self.limit {
            let why = format!("the pool needs {needed} bytes, and its limit is {}", self.limit);
            return Err(CallError::OutOfMemory(why));
        }
        let growth = needed.next_multiple_of(space.granularity).saturating_sub(self.reserved);
        if growth > 0 {
            space.charge(growth)?;
            self.reserved += growth;
        }
        space.add_region(size).inspect(|_| self.live += size)
    }

    pub fn queue_free(&mut self, (addr, size): (u64, u64), queue: usize) -> CallResult<()> {
        let twice = || CallError::Invalid(format!("{addr:#x} is freed twice"));
        self.live = self.live.checked_sub(size).ok_or_else(twice)?;
        self.pending += size;
        *self.pending_by_queue.entry(queue).or_default() += size;
        Ok(())
    }

    /// Unmaps the block, when its free runs at `clock`.
    pub fn finish_free(
        &mut self,
        space: &mut Space,
        (addr, size): (u64, u64),
        queue: usize,
        clock: &Clock,
    ) -> CallResult<()> {
        space.remove_region(addr, size, clock)?;
        self.pending -= size;
        self.pending_by_queue.entry(queue).and_modify(|bytes| *bytes -= size);
        if self.is_destroyed {
            self.trim(space);
        }
        Ok(())
    }

    pub fn trim(&mut self, space: &mut Space) {
        let needed = (self.live + self.pending).next_multiple_of(space.granularity);
        let spare = self.reserved.saturating_sub(needed);
        self.reserved -= spare;
        space.usage.bytes -= spare;
    }

    /// The rest of its memory goes back as its frees run.
    pub fn destroy(&mut self, space: &mut Space) {
        self.is_destroyed = true;
        self.trim(space);
    }

    pub fn usage(&self) -> DriverPoolUsage {
        let mut usage = DriverPoolUsage::default();
        (usage.reserved, usage.in_use) = (self.reserved, self.live);
        usage
    }
}
