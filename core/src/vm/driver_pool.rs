//! The driver's stream-ordered pool, behind `cuda-malloc-async`.
//!
//! The limit is charged with the blocks that we hold, and is also the driver's own cap. What is
//! reported as reserved is the driver's figure.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::base::background::retry;
use crate::base::error::{DriverPoolUsage, Error, Result};
use crate::base::sync::Lock;
use crate::base::tally::Tally;
use crate::device::{DeviceMemory, DeviceResult, DeviceStream, DriverPool};
use crate::order::external::on_backend;
use crate::order::timeline::{Fence, Timeline, unless_capturing};

pub(crate) struct StreamOrderedPool {
    driver: Box<dyn DriverPool>,
    /// For frees that wait for nothing, and for allocations during a capture: on the capturing
    /// stream they would become nodes of the graph.
    side: Arc<Timeline>,
    /// As the driver last said.
    pub(super) reserved: Lock<Tally>,
}

impl StreamOrderedPool {
    pub fn new(device: &dyn DeviceMemory, limit: Option<u64>) -> Result<Self> {
        let why = "this device or its driver has no stream-ordered pool, \
                   which the allocator cuda-malloc-async needs: use best-fit";
        let (pools, streams) =
            device.driver_pools().zip(device.streams()).ok_or(Error::Unsupported(why.into()))?;
        let side = Arc::new(Timeline::new(streams.create()?));
        Ok(Self { driver: pools.create_pool(limit)?, side, reserved: Lock::default() })
    }

    /// Behind all that was queued on the side stream.
    pub fn side_fence(&self) -> Fence {
        self.side.fence()
    }

    /// On `stream`, or the side stream.
    pub(super) fn allocate(
        &self,
        size: u64,
        stream: Option<&dyn DeviceStream>,
    ) -> DeviceResult<u64> {
        let stream = stream.unwrap_or(&*self.side.stream);
        let addr = on_backend(stream, |stream| self.driver.allocate(size, stream))?;
        // Only the figures depend on it, and the next call puts them right.
        let _ = self.usage();
        Ok(addr)
    }

    /// # Safety
    ///
    /// It is a whole live allocation. `stream` is behind all its uses, or there are none.
    pub(super) unsafe fn free(
        &self,
        addr: u64,
        size: u64,
        stream: Option<&dyn DeviceStream>,
    ) -> DeviceResult<()> {
        let stream = stream.unwrap_or(&*self.side.stream);
        // SAFETY: the caller's contract.
        on_backend(stream, |stream| unsafe { self.driver.free(addr, size, stream) })
    }

    pub fn preallocate(&self, size: u64) -> Result<()> {
        let addr = self.allocate(size, None)?;
        // SAFETY: it was just made, and nothing has used it.
        retry(|| Ok(unsafe { self.free(addr, size, None) }?))?;
        self.side_fence().synchronize()
    }

    pub fn usage(&self) -> Result<DriverPoolUsage> {
        let usage = self.driver.usage()?;
        self.reserved.with(|reserved| reserved.set(usage.reserved));
        Ok(usage)
    }

    /// Waits for `streams`, since any may have frees queued. Returns the bytes released.
    pub fn trim(&self, streams: Vec<Fence>) -> Result<u64> {
        let before = self.usage()?.reserved;
        for fence in streams.into_iter().chain([self.side_fence()]) {
            unless_capturing(fence.synchronize())?;
        }
        self.driver.trim()?;
        Ok(before.saturating_sub(self.usage()?.reserved))
    }
}
