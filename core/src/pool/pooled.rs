//! The driver's stream-ordered pool, behind `cuda-malloc-async`.
//!
//! The limit is charged with the blocks that we hold, and is also the driver's own cap. What is
//! reported as reserved is the driver's figure.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::lanes::CLEAN;
use super::pages::Page;
use super::{Pool, Stats, unless_capturing};
use crate::base::addr::Span;
use crate::base::error::{DriverPoolUsage, Error, Result};
use crate::base::sync::Lock;
use crate::device::{DeviceMemory, DeviceResult, DeviceStream, DriverPool};
use crate::heap::{ChunkId, LaneId};
use crate::order::external::on_backend;
use crate::order::timeline::{Fence, Timeline};

pub(super) struct Pooled {
    driver: Box<dyn DriverPool>,
    /// For frees that wait for nothing, and for allocations during a capture: on the capturing
    /// stream they would become nodes of the graph.
    aside: Arc<Timeline>,
    /// What the driver last said that it had reserved, the peak of that, and the sum of its rises.
    reserved: Lock<(u64, u64, u64)>,
}

impl Pooled {
    pub fn new(device: &dyn DeviceMemory, limit: Option<u64>) -> Result<Self> {
        let why = "this device or its driver has no stream-ordered pool, \
                   which the allocator cuda-malloc-async needs: use best-fit";
        let (pools, streams) =
            device.driver_pools().zip(device.streams()).ok_or(Error::Unsupported(why.into()))?;
        let limit = super::config::ceiling(&device.info(), limit).ok().filter(|_| limit.is_some());
        let aside = Arc::new(Timeline::new(streams.create()?));
        Ok(Self { driver: pools.create_pool(limit)?, aside, reserved: Lock::new((0, 0, 0)) })
    }

    /// Behind all that was queued aside.
    pub fn aside(&self) -> Fence {
        self.aside.fence()
    }

    /// On `stream`, or aside.
    pub fn allocate(&self, size: u64, stream: Option<&dyn DeviceStream>) -> Result<u64> {
        let stream = stream.unwrap_or(&*self.aside.stream);
        let addr = on_backend(stream, |stream| self.driver.allocate(size, stream))?;
        // Only the figures depend on it, and the next call puts them right.
        let _ = self.usage();
        Ok(addr)
    }

    /// # Safety
    ///
    /// It is a whole live allocation that no work uses.
    pub unsafe fn free_idle(&self, addr: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        unsafe { self.driver.free(addr, size, &*self.aside.stream) }
    }

    pub fn preallocate(&self, size: u64) -> Result<()> {
        let addr = self.allocate(size, None)?;
        // SAFETY: it was just made, on the same stream.
        crate::base::background::retry(|| Ok(unsafe { self.free_idle(addr, size) }?))?;
        self.aside().synchronize()
    }

    pub fn usage(&self) -> Result<DriverPoolUsage> {
        let usage = self.driver.usage()?;
        self.reserved.with(|(now, peak, total)| {
            *total += usage.reserved.saturating_sub(*now);
            (*now, *peak) = (usage.reserved, usage.reserved.max(*peak));
        });
        Ok(usage)
    }

    pub fn restate(&self, stats: Stats) -> Stats {
        let (reserved, peak_reserved, total_reserved) = self.reserved.with(|figures| *figures);
        Stats { reserved, peak_reserved, total_reserved, ..stats }
    }

    pub fn reset_peak(&self) {
        self.reserved.with(|(now, peak, _)| *peak = *now);
    }
}

impl Pool {
    /// Hands a lane's free blocks to the driver, in the order of its stream. Those of a private pool
    /// or a capturing stream stay.
    pub(super) fn give_back(&self, pooled: &Pooled, id: LaneId) -> Result<()> {
        // They leave the books first, since the driver may give their addresses out again at once.
        let (timeline, blocks) = self.state.with(|state| {
            let lane = &mut state.lanes[id.index()];
            let is_open = state.lost.is_none() && (id == CLEAN || lane.is_shared());
            let free: Vec<ChunkId> = state.heap.at_least(id, 0).take_while(|_| is_open).collect();
            lane.blocks += free.len() as u64;
            let timeline = lane.timeline.clone().filter(|_| !free.is_empty());
            let take = |chunk: ChunkId| {
                let span = state.heap[chunk].span();
                Some((state.heap.take(chunk, span), state.pages.remove(span.start)?))
            };
            (timeline, free.into_iter().filter_map(take).collect::<Vec<(ChunkId, Page)>>())
        });
        let mut going = timeline.as_ref().map_or(Ok(()), |timeline| timeline.refuse_capture());
        let stream = &*timeline.as_ref().unwrap_or(&pooled.aside).stream;
        for (chunk, page) in blocks {
            let (home, size) = (page.home, page.size());
            going = going.and_then(|()| {
                self.regions.lose(home.start);
                // SAFETY: a lane's stream is behind all uses of its free blocks, and clean ones have none.
                let freed =
                    on_backend(stream, |own| unsafe { pooled.driver.free(home.start, size, own) });
                Ok(freed.inspect_err(|_| self.regions.gain(Span::at(home.start, size)))?)
            });
            self.state.with(|state| {
                let lane = &mut state.lanes[id.index()];
                lane.blocks -= 1;
                if going.is_ok() {
                    state.heap.remove_span(chunk);
                    state.stats.reserved -= home.len();
                } else {
                    lane.newest = lane.ticket();
                    state.pages.insert(page);
                    state.heap.free(chunk, id, lane.newest);
                }
            });
        }
        unless_capturing(going).map(drop)
    }

    /// Waits for every stream, since any may have frees queued. Returns the bytes released.
    pub(super) fn trim_pooled(&self, pooled: &Pooled) -> Result<u64> {
        self.give_back(pooled, CLEAN)?;
        let before = pooled.usage()?.reserved;
        for fence in self.all_fences().into_iter().chain([pooled.aside()]) {
            unless_capturing(fence.synchronize())?;
        }
        pooled.driver.trim()?;
        Ok(before.saturating_sub(pooled.usage()?.reserved))
    }
}
