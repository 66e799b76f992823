//! The driver's stream-ordered pool. Its memory never fragments, so it reserves the least that a
//! real one could. A free unmaps its block when the stream gets there.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use tightfit_core::DriverPoolUsage;
use tightfit_core::backend::{DeviceResult, DeviceStream, DriverPool};

use crate::clock::Clock;
use crate::kernel::Memory;
use crate::machine::{Machine, Shared};
use crate::schedule::Work;
use crate::space::{Outcome, Refusal, Space};
use crate::stream::Stream;

/// No pool grows beyond this, so that rounding a size up cannot overflow.
const LARGEST: u64 = 1 << 60;

#[derive(Default)]
pub(crate) struct Books {
    limit: u64,
    reserved: u64,
    live: u64,
    /// By queue, the bytes whose frees have not run yet. Only that queue can reuse them.
    freeing: BTreeMap<usize, u64>,
    is_destroyed: bool,
}

impl Space {
    fn trim_pool(&mut self, id: usize) {
        let books = &mut self.pools[id];
        let needed = books.live + books.freeing.values().sum::<u64>();
        let spare = books.reserved.saturating_sub(needed.next_multiple_of(self.granularity));
        books.reserved -= spare;
        self.usage.bytes -= spare;
    }

    fn finish_free(
        &mut self,
        id: usize,
        queue: usize,
        block: (u64, u64),
        at: &Clock,
    ) -> Outcome<()> {
        self.remove_region(block.0, block.1, at)?;
        self.pools[id].freeing.entry(queue).and_modify(|bytes| *bytes -= block.1);
        if self.pools[id].is_destroyed {
            self.trim_pool(id);
        }
        Ok(())
    }
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    id: usize,
}

impl Pool {
    pub fn create(shared: &Arc<Shared>, limit: Option<u64>) -> DeviceResult<Self> {
        shared.call("create_pool", |Machine { space, .. }| {
            let limit = limit.map_or(LARGEST, |limit| limit.min(LARGEST));
            space.pools.push(Books { limit, ..Books::default() });
            Ok(Self { shared: shared.clone(), id: space.pools.len() - 1 })
        })
    }

    fn call<T>(
        &self,
        name: &str,
        stream: &dyn DeviceStream,
        action: impl FnOnce(&mut Machine, usize) -> Outcome<T>,
    ) -> DeviceResult<T> {
        let own = (stream as &dyn Any).downcast_ref::<Stream>().filter(|s| s.is_on(&self.shared));
        self.shared.call(name, |machine| {
            let queue =
                own.ok_or(Refusal::Misuse("the stream is another device's".into()))?.queue();
            machine.schedule.refuse_in_capture(queue, "capture a call of a pool")?;
            action(machine, queue)
        })
    }
}

// SAFETY: every allocation is a region of its own until its free has run.
unsafe impl DriverPool for Pool {
    fn allocate(&self, size: u64, stream: &dyn DeviceStream) -> DeviceResult<u64> {
        self.call("pool_allocate", stream, |Machine { space, .. }, queue| {
            let books = &space.pools[self.id];
            let others = books.freeing.iter().filter(|(other, _)| **other != queue);
            let needed = others.fold(size.saturating_add(books.live), |sum, (_, bytes)| {
                sum.saturating_add(*bytes)
            });
            if needed > books.limit {
                let why =
                    format!("the pool needs {needed} bytes, and its limit is {}", books.limit);
                return Err(Refusal::Full(why));
            }
            let growth = needed.next_multiple_of(space.granularity).saturating_sub(books.reserved);
            if growth > 0 {
                space.charge(growth)?;
                space.pools[self.id].reserved += growth;
            }
            space.add_region(size).inspect(|_| space.pools[self.id].live += size)
        })
    }

    unsafe fn free(&self, addr: u64, size: u64, stream: &dyn DeviceStream) -> DeviceResult<()> {
        let id = self.id;
        self.call("pool_free", stream, |machine, queue| {
            let books = &mut machine.space.pools[id];
            books.live = books
                .live
                .checked_sub(size)
                .ok_or_else(|| Refusal::Misuse(format!("{addr:#x} is freed twice")))?;
            *books.freeing.entry(queue).or_default() += size;
            let is_idle = machine.schedule.is_idle(queue);
            let free = move |memory: &mut Memory<'_>| {
                if let Err(Refusal::Hazard(why) | Refusal::Misuse(why) | Refusal::Full(why)) =
                    memory.space.finish_free(id, queue, (addr, size), memory.clock)
                {
                    memory.fault = Some(format!("{}: {why}", memory.operation));
                }
            };
            machine.enqueue(queue, Work::Kernel("pool_free".into(), Arc::new(free)));
            // With no work ahead of it, a real free is over before anybody can look.
            if is_idle {
                machine.step(queue);
            }
            Ok(())
        })
    }

    fn trim(&self) -> DeviceResult<()> {
        self.shared.call("pool_trim", |machine| {
            machine.space.trim_pool(self.id);
            Ok(())
        })
    }

    fn usage(&self) -> DeviceResult<DriverPoolUsage> {
        self.shared.call("pool_usage", |machine| {
            let (books, mut usage) = (&machine.space.pools[self.id], DriverPoolUsage::default());
            (usage.reserved, usage.in_use) = (books.reserved, books.live);
            Ok(usage)
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.control(|machine| {
            machine.space.pools[self.id].is_destroyed = true;
            machine.space.trim_pool(self.id);
        });
    }
}
