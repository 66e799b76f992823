//! A runtime in the place of the driver's own allocator, under the driver's rules.
//!
//! A *plain* block may be used on any stream at once, and is freed when no work uses it any more. A
//! *stream-ordered* one is allocated on one stream and freed on any. The binding sees to captures.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::panic::Location;

use crate::arena::Owner;
use crate::base::addr::QUANTUM;
use crate::base::error::{Error, Result};
use crate::base::tally::Tally;
use crate::device::Immediate;
use crate::handles::stream::Stream;
use crate::runtime::Runtime;

const PLAIN: Owner = Owner::Raw;
/// So that the account holds their figures.
const ORDERED: Owner = Owner::Framework;

pub struct DriverHeap {
    runtime: Runtime,
    /// The stream of plain blocks. What it waits for, the host waits for.
    host: Stream,
}

/// A live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    /// As asked for.
    pub size: u64,
    /// No other block of this heap has ever had it.
    pub id: u64,
    pub is_ordered: bool,
}

impl DriverHeap {
    /// Nothing else may allocate from `runtime`.
    pub fn new(runtime: Runtime) -> Result<Self> {
        let host =
            runtime.adopt_checked(Arc::new(Immediate(runtime.shared.pool.device.clone())))?;
        Ok(Self { runtime, host })
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// A stream-ordered block, or without a stream a plain one.
    #[inline]
    #[track_caller]
    pub fn allocate(&self, on: Option<&Stream>, bytes: u64) -> Result<u64> {
        let (stream, owner) = on.map_or((&self.host, PLAIN), |stream| (stream, ORDERED));
        stream.check_runtime(&self.runtime.shared)?;
        stream.allocate_as(owner, None, (bytes, QUANTUM), Location::caller())
    }

    /// Frees either kind of block behind the work of that stream alone. `announce` is called if there
    /// is such a block, before its memory can be handed out again.
    ///
    /// # Safety
    ///
    /// The stream is behind the block's allocation and all its uses.
    #[inline]
    pub unsafe fn free_on(
        &self,
        stream: &Stream,
        addr: u64,
        announce: Option<impl FnOnce()>,
    ) -> Result<()> {
        let shared = &self.runtime.shared;
        stream.check_runtime(shared)?;
        if announce.is_none()
            && shared.is_plain
            && shared.pool.free_own(stream.lane, &stream.timeline, addr, ORDERED)
        {
            return Ok(());
        }
        let Some(owner) = shared.pool.hand_over(addr, stream.lane, &stream.timeline) else {
            return Err(Error::UnknownAddress(addr));
        };
        announce.into_iter().for_each(|announce| announce());
        shared.free(addr, owner)
    }

    /// Frees a block in no stream's order. A plain one has its guards checked before this returns.
    ///
    /// # Safety
    ///
    /// All work that uses it is done.
    pub unsafe fn free(&self, block: Block) -> Result<()> {
        let shared = &self.runtime.shared;
        // Work on its memory from before its time may be unfinished, so it stays with its stream.
        shared.free(block.address, if block.is_ordered { ORDERED } else { PLAIN })?;
        if shared.is_plain { Ok(()) } else { self.host.synchronize() }
    }

    /// The block that holds `addr`. Unless it starts there, this takes time linear in the blocks.
    pub fn block_at(&self, addr: u64) -> Option<Block> {
        let (facts, owner) = self.runtime.shared.pool.block_at(addr)?;
        let (address, size, id) = (facts.address, facts.requested_size, facts.id);
        Some(Block { address, size, id, is_ordered: owner == ORDERED })
    }

    pub fn blocks(&self) -> Vec<Block> {
        self.runtime.allocations().iter().filter_map(|facts| self.block_at(facts.address)).collect()
    }

    /// Whether the address is in the pool's memory, free or not.
    pub fn holds(&self, addr: u64) -> bool {
        self.runtime.shared.pool.regions().describe(addr).is_some()
    }

    /// On the device.
    pub fn reserved(&self) -> u64 {
        self.runtime.shared.pool.reserved().now
    }

    /// As a stream-ordered pool of the driver's would tell it: what is reserved, which is all that
    /// plain blocks leave, and what is in use.
    pub fn ordered_usage(&self) -> [Tally; 2] {
        let (stats, used) = (self.runtime.stats(), self.runtime.shared.pool.account().0[0].in_use);
        let plain = stats.in_use.saturating_sub(used.now);
        let now = (stats.reserved + stats.host).saturating_sub(plain);
        let peak = (stats.peak_reserved + stats.peak_host).saturating_sub(plain);
        [Tally { now, peak: peak.max(used.peak), total: 0 }, used]
    }

    /// Gives back the free pages that no unfinished work may use. It waits for nothing.
    pub fn release_finished(&self) -> Result<()> {
        let pool = &self.runtime.shared.pool;
        pool.observe(pool.release_finished())
    }

    /// For blocks that must outlive the runtime's streams: makes the checks that are due at exit, and
    /// never calls the device again.
    pub fn abandon(self) {
        self.runtime.shared.inspection().into_iter().for_each(|inspection| inspection.shut_down());
        core::mem::forget(self);
    }
}
