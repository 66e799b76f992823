//! The handle of one of the driver's stream-ordered pools. A free unmaps its block when the stream
//! gets there.

use std::any::Any;
use std::sync::Arc;

use tightfit_core::DriverPoolUsage;
use tightfit_core::backend::{DeviceResult, DeviceStream, DriverPool};

use crate::driver::Driver;
use crate::error::{CallError, CallResult};
use crate::machine::Machine;
use crate::mem_pool::MemPool;
use crate::schedule::Work;
use crate::stream::Stream;

pub(crate) struct Pool {
    driver: Arc<Driver>,
    id: usize,
}

impl Pool {
    pub fn create(driver: &Arc<Driver>, limit: Option<u64>) -> DeviceResult<Self> {
        driver.call("create_pool", |Machine { pools, .. }| {
            pools.push(MemPool::new(limit));
            Ok(Self { driver: driver.clone(), id: pools.len() - 1 })
        })
    }

    fn call<T>(
        &self,
        name: &str,
        stream: &dyn DeviceStream,
        action: impl FnOnce(&mut Machine, usize) -> CallResult<T>,
    ) -> DeviceResult<T> {
        let own = (stream as &dyn Any).downcast_ref::<Stream>().filter(|s| s.is_on(&self.driver));
        self.driver.call(name, |machine| {
            let foreign = || CallError::Invalid("the stream is another device's".into());
            let queue = own.ok_or_else(foreign)?.queue();
            machine.captures.forbid(queue, "capture a call of a pool")?;
            action(machine, queue)
        })
    }
}

// SAFETY: every allocation is a region of its own until its free has run.
unsafe impl DriverPool for Pool {
    fn allocate(&self, size: u64, stream: &dyn DeviceStream) -> DeviceResult<u64> {
        self.call("pool_allocate", stream, |Machine { pools, space, .. }, queue| {
            pools[self.id].allocate(space, size, queue)
        })
    }

    unsafe fn free(&self, addr: u64, size: u64, stream: &dyn DeviceStream) -> DeviceResult<()> {
        self.call("pool_free", stream, |machine, queue| {
            machine.pools[self.id].queue_free((addr, size), queue)?;
            let is_idle = machine.schedule.is_idle(queue);
            machine.enqueue(queue, Work::PoolFree { pool: self.id, addr, size });
            // With no work ahead of it, a real free is over before anybody can look.
            if is_idle {
                machine.step(queue);
            }
            Ok(())
        })
    }

    fn trim(&self) -> DeviceResult<()> {
        self.driver.call("pool_trim", |Machine { pools, space, .. }| {
            pools[self.id].trim(space);
            Ok(())
        })
    }

    fn usage(&self) -> DeviceResult<DriverPoolUsage> {
        self.driver.call("pool_usage", |machine| Ok(machine.pools[self.id].usage()))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.driver.control(|Machine { pools, space, .. }| pools[self.id].destroy(space));
    }
}
