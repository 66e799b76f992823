//! What all handles of one runtime share. It lives until the last stream or buffer is gone.

use alloc::boxed::Box;
use alloc::sync::Weak;
use alloc::vec::Vec;

use crate::error::Result;
use crate::host::{HostPool, HostPools};
use crate::inspect::Inspector;
use crate::once::OnceMap;
use crate::pool::{Pool, Request, Stats};
use crate::report::{Allocation, Caller};
use crate::sync::Lock;
use crate::value::Shape;

pub(crate) type ShapeHook = Box<dyn Fn(&Shape) -> Shape + Send + Sync>;

pub(crate) struct Hub {
    pub pool: Pool,
    pub inspector: Option<Box<Inspector>>,
    pub host_pools: HostPools,
    /// The pinned pool of the device's node.
    pub staging: HostPool,
    #[cfg(feature = "std")]
    pub watcher: crate::transfer::Watcher,
    pub device_shape: Option<ShapeHook>,
    pub single_stream: bool,
    pub stream_priority: i32,
    /// Weak, because state may hold streams and buffers, and they hold the hub.
    pub states: Lock<Weak<OnceMap>>,
}

impl Hub {
    pub fn allocation(&self, addr: u64) -> Option<Allocation> {
        self.inspection().map_or_else(|| self.pool.allocation(addr), |i| i.allocation(addr))
    }

    /// In no useful order.
    pub fn list_allocations(&self, into: &mut Vec<Allocation>) {
        match self.inspection() {
            None => self.pool.allocations(into),
            Some(inspection) => inspection.allocations(into),
        }
    }

    /// As the user counts.
    pub fn visible_stats(&self) -> Stats {
        self.inspection().map_or_else(|| self.pool.stats(), |inspection| inspection.stats())
    }

    /// Serves what the warm path could not.
    #[inline(never)]
    pub fn allocate_fully(&self, request: Request<'_>, caller: Caller) -> Result<u64> {
        match self.inspection() {
            None => self.pool.allocate(request),
            Some(inspection) => inspection.allocate(request, caller),
        }
        .map_err(|error| self.brief(error))
    }

    /// Follows a wait of the user's: does what was put off until some work was done.
    pub fn after_wait(&self, waited: Result<()>) -> Result<()> {
        let caught_up =
            || self.inspection().map_or(Ok(()), |i| i.catch_up().and_then(|()| self.shed()));
        self.observe(waited.and_then(|()| caught_up()))
    }
}

impl core::ops::Deref for Hub {
    type Target = Pool;

    #[inline]
    fn deref(&self) -> &Pool {
        &self.pool
    }
}
