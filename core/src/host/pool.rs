//! A host pool: the cache, the system and the device together.
//!
//! A block that is dropped while a copy may use it is *pending* behind the copy's fence. Unpinning
//! can wait for the whole device, so a drop leaves it to a thread.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use bytemuck::Pod;

use super::buffer::HostBuffer;
use super::cache::{Block, Cache, HostStats, Policy};
use super::source::Source;
use crate::base::addr::MAX_CAPACITY;
use crate::base::background::{Worker, retry};
use crate::base::error::{Error, Result};
use crate::base::mutex::Mutex;
use crate::base::sync::Lock;
use crate::base::tally::Tally;
use crate::device::DeviceMemory;
use crate::order::release::DeferredRelease;
use crate::order::timeline::{Fence, Timeline};
use crate::vm::regions::{Regions, refuse_visitor};

/// Host memory, pinned or plain, kept for reuse. Get one from [`HostPools`](crate::HostPools).
/// Clones are the same pool.
#[derive(Clone)]
pub struct HostPool(Arc<Inner>);

struct Inner {
    source: Source,
    limit: u64,
    state: Lock<State>,
    /// Held while evicted regions are being released.
    releasing: Mutex<()>,
    releaser: Worker,
}

struct State {
    cache: Cache,
    pending: Vec<(Block, Fence)>,
    pending_bytes: u64,
}

impl State {
    /// For each stream, the last fence that a pending block waits for.
    fn fences(&self) -> Vec<Fence> {
        Fence::latest(self.pending.iter().map(|(_, fence)| fence))
    }
}

impl HostPool {
    pub(super) fn new(source: Source, policy: Policy) -> Self {
        let state = State { cache: Cache::new(policy), pending: Vec::new(), pending_bytes: 0 };
        Self(Arc::new(Inner {
            source,
            limit: policy.limit,
            state: Lock::new(state),
            releasing: Mutex::new(()),
            releaser: Worker::new("tightfit-unpin"),
        }))
    }

    /// A buffer of `len` elements that holds whatever its memory held before. Elements may be
    /// aligned to at most 256 bytes.
    pub fn uninit<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(self, len, true)
    }

    /// A buffer with a copy of `data`.
    pub fn copy_of<T: Pod>(&self, data: &[T]) -> Result<HostBuffer<T>> {
        let mut buffer = self.uninit(data.len())?;
        buffer.copy_from_slice(data);
        Ok(buffer)
    }

    pub(super) fn allocate(&self, bytes: u64, may_wait: bool) -> Result<Block> {
        if bytes > MAX_CAPACITY {
            return Err(Error::OutOfHostMemory(bytes));
        }
        if let Some(block) = self.0.state.with(|state| state.cache.take(bytes)) {
            return Ok(block);
        }
        refuse_visitor()?;
        // A stream whose device is lost keeps its blocks for good, and must not fail others.
        self.reclaim(|fence| _ = fence.poll());
        let mut found = self.find_or_obtain(bytes)?;
        if found.is_none() {
            found = self.release_evicted().and_then(|()| self.find_or_obtain(bytes))?;
        }
        if found.is_none() && may_wait {
            found = self.trim().and_then(|_| self.find_or_obtain(bytes))?;
        }
        found.ok_or(Error::OutOfHostMemory(bytes))
    }

    /// `None` if the limit or the system has no room.
    fn find_or_obtain(&self, bytes: u64) -> Result<Option<Block>> {
        let (found, charged) = self.0.state.with(|State { cache, .. }| {
            let found = cache.take(bytes);
            (found, found.is_none().then(|| cache.charge(bytes)).flatten())
        });
        let Some(region) = charged else { return Ok(found) };
        let obtained = self.0.source.obtain(region);
        self.0.state.with(|State { cache, .. }| {
            match obtained.inspect_err(|_| cache.uncharge(region, &[])) {
                Err(Error::OutOfHostMemory(_)) => Ok(None),
                other => other.map(|(span, bus)| Some(cache.add(span, bus, bytes))),
            }
        })
    }

    pub(super) fn free(&self, block: Block, busy: Option<Fence>) {
        if self.0.source.is_inherited() {
            return;
        }
        // The fence may hold the last of its stream, so it is not dropped under the lock.
        let busy = busy.filter(|fence| !fence.is_done());
        self.change(|state| match busy {
            Some(fence) => {
                state.pending_bytes += block.span.len();
                state.pending.push((block, fence));
            }
            None => state.cache.free(block),
        });
    }

    /// Runs a change that may evict regions, and has them released.
    fn change<T>(&self, section: impl FnOnce(&mut State) -> T) -> T {
        let (result, has_evicted) = self.0.state.with(|state| {
            let before = state.cache.stats().evictions;
            (section(state), state.cache.stats().evictions > before)
        });
        if has_evicted {
            let pool = self.clone();
            // What fails stays with the cache, for the next attempt.
            self.0.releaser.submit(Box::new(move || _ = pool.release_evicted()));
        }
        result
    }

    /// Advances the fences of pending blocks, and frees those that are then done.
    fn reclaim(&self, advance: impl Fn(&Fence)) {
        self.0.state.with(|state| state.fences()).iter().for_each(advance);
        let done: Vec<(Block, Fence)> = self.change(|state| {
            let done: Vec<_> = state.pending.extract_if(.., |(_, fence)| fence.is_done()).collect();
            for (block, _) in &done {
                state.pending_bytes -= block.span.len();
                state.cache.free(*block);
            }
            done
        });
        drop(done);
    }

    /// Frees the pending blocks that are known to be done.
    pub(crate) fn collect(&self) {
        self.reclaim(|_| ());
    }

    /// Waits until at most about `bytes` are pending behind this stream.
    pub(crate) fn throttle(&self, timeline: &Arc<Timeline>, bytes: u64) -> Result<()> {
        let behind = self.0.state.with(|state| {
            let mut total = 0;
            let newest_first =
                state.pending.iter().rev().take_while(|_| state.pending_bytes > bytes);
            let mut own = newest_first.filter(|(_, fence)| Arc::ptr_eq(&fence.timeline, timeline));
            let excess = own.find(|(block, _)| {
                total += block.span.len();
                total > bytes
            });
            excess.map(|(_, fence)| fence.clone())
        });
        behind.map_or(Ok(()), |fence| fence.synchronize())
    }

    /// Returns once every evicted region is gone, whichever thread releases it.
    fn release_evicted(&self) -> Result<()> {
        self.0.releasing.with(|()| {
            let mut regions = self.0.state.with(|state| state.cache.take_leaving());
            let (mut result, mut bytes) = (Ok(()), 0);
            regions.retain(|&region| {
                // SAFETY: an evicted region is wholly free, and out of the books.
                let released = unsafe { self.0.source.release(region) };
                released.map(|()| bytes += region.span.len()).map_err(|e| result = Err(e)).is_err()
            });
            self.0.state.with(|state| state.cache.uncharge(bytes, &regions));
            result
        })
    }

    /// Waits for the copies of dropped buffers, gives all wholly free memory back to the system, and
    /// returns its bytes. A cache cap that has grown is set back.
    pub fn trim(&self) -> Result<u64> {
        refuse_visitor()?;
        let before = self.stats().reserved;
        self.reclaim(|fence| _ = fence.synchronize());
        self.0.state.with(|state| state.cache.trim());
        self.release_evicted()?;
        Ok(before.saturating_sub(self.stats().reserved))
    }

    /// The count of its regions, and their bytes.
    pub(crate) fn tallies(&self) -> [Tally; 2] {
        self.0.state.with(|state| state.cache.tallies())
    }

    pub(crate) fn reset_peaks(&self) {
        self.0.state.with(|state| state.cache.reset_peaks());
    }

    /// The figures as they stand.
    pub fn stats(&self) -> HostStats {
        self.0.state.with(|state| state.cache.stats())
    }

    /// Whether its memory is pinned. If not, [`why_plain`](Self::why_plain) says why.
    pub fn is_pinned(&self) -> bool {
        self.0.source.pinning.is_ok()
    }

    /// Why its memory is not pinned, in words. `None` if it is.
    pub fn why_plain(&self) -> Option<&'static str> {
        self.0.source.pinning.as_ref().err().copied()
    }

    /// The NUMA node that it prefers.
    pub fn numa_node(&self) -> Option<u32> {
        self.0.source.node
    }

    pub(crate) fn limit(&self) -> u64 {
        self.0.limit
    }

    pub(super) fn regions(&self) -> &Regions {
        &self.0.source.regions
    }

    pub(crate) fn is_pinned_for(&self, device: &Arc<dyn DeviceMemory>) -> bool {
        self.0.source.pinning.as_ref().is_ok_and(|own| Arc::ptr_eq(own, device))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.source.is_inherited() {
            return;
        }
        let (fences, regions) =
            self.state.with(|state| (state.fences(), state.cache.take_regions()));
        let source = self.source.clone();
        let release = move || {
            for region in regions {
                // SAFETY: every buffer holds the pool, so none is left, and this runs behind the fences.
                let _ = retry(|| unsafe { source.release(region) });
            }
        };
        DeferredRelease { fences, graphs: Vec::new(), release: Box::new(release) }.run();
    }
}

impl fmt::Debug for HostPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPool")
            .field("why_plain", &self.why_plain())
            .field("node", &self.numa_node())
            .finish()
    }
}
