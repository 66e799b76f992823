//! The books of a host pool: which regions it has, what is free in them, and what to give back.
//! Pure: no lock and no memory is touched.
//!
//! Pinning costs a millisecond or more, so small blocks share slabs. A large block has a region to
//! itself, which is never split, so that no small block keeps a large region from being given back.
//! The *cache* is the regions that are wholly free.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use heapless::Deque;

use super::system::PAGE;
use crate::base::addr::{QUANTUM, Span, mib, round_down, round_up};
use crate::base::tally::Tally;
use crate::heap::{ChunkId, Heap, ListId};

const SMALL: ListId = ListId(0);
const LARGE: ListId = ListId(1);
/// No chunk is ever in this list.
const NO_LIST: ListId = ListId(2);
const LARGEST_SMALL: u64 = mib(1);
const SLAB: u64 = mib(4);
/// Slabs double from here. A pool that is too small asks the device about its copies every few blocks,
/// but a machine without std has no memory to spare.
const FIRST_SLAB: u64 = if cfg!(feature = "std") { mib(2) } else { PAGE };
/// How many evictions are remembered, to notice that the cache is too small.
const MAX_RECENT: usize = 64;

/// A host pool's figures at one moment. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct HostStats {
    /// Allocations that were served from memory that the pool had.
    pub hits: u64,
    /// Allocations that took memory from the system.
    pub misses: u64,
    /// Regions that were given back because the cache or the pool was full.
    pub evictions: u64,
    /// In buffers, also dropped ones that a copy may still use.
    pub in_use: u64,
    /// In regions that are wholly free.
    pub cached: u64,
    /// The most that `cached` may now be.
    pub cache_cap: u64,
    /// Taken from the system.
    pub reserved: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Region {
    pub span: Span,
    /// The device's address of its start, if it is pinned.
    pub bus: Option<u64>,
    list: ListId,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    chunk: ChunkId,
    pub span: Span,
    pub bus: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub limit: u64,
    pub cache_cap: u64,
    pub cache_grows: bool,
    pub power_of_two: bool,
}

pub(super) struct Cache {
    policy: Policy,
    /// A free chunk's stamp is the time of its last free.
    heap: Heap<()>,
    now: u64,
    regions: BTreeMap<u64, Region>,
    /// The sizes of the regions that the cap pushed out last.
    recent: Deque<u64, MAX_RECENT>,
    /// Out of the books but still reserved, until their release is reported.
    leaving: Vec<Region>,
    stats: HostStats,
    /// Of `regions`: their count and their bytes.
    tallies: [Tally; 2],
}

fn list_of(size: u64) -> ListId {
    if size <= LARGEST_SMALL { SMALL } else { LARGE }
}

/// Whether a free region may serve a block. A large one may waste up to an eighth.
fn suits(region: u64, size: u64) -> bool {
    region >= size && region <= if list_of(size) == SMALL { SLAB } else { size + size / 8 }
}

impl Cache {
    pub fn new(policy: Policy) -> Self {
        let mut heap = Heap::new();
        for _ in [SMALL, LARGE] {
            heap.add_list();
        }
        let stats = HostStats { cache_cap: policy.cache_cap, ..HostStats::default() };
        let (regions, recent, leaving, tallies) = Default::default();
        Self { policy, heap, now: 0, regions, recent, leaving, stats, tallies }
    }

    pub fn stats(&self) -> HostStats {
        self.stats
    }

    pub fn tallies(&self) -> [Tally; 2] {
        self.tallies
    }

    pub fn reset_peaks(&mut self) {
        self.tallies.iter_mut().for_each(Tally::reset_peak);
    }

    /// The size of the block for a request, which is at most `MAX_CAPACITY`.
    fn block_size(&self, bytes: u64) -> u64 {
        let bytes = if self.policy.power_of_two { bytes.next_power_of_two() } else { bytes };
        round_up(bytes, if list_of(bytes) == SMALL { QUANTUM } else { PAGE })
    }

    pub fn take(&mut self, bytes: u64) -> Option<Block> {
        let size = self.block_size(bytes);
        let list = list_of(size);
        let id =
            self.heap.choose(list, size, NO_LIST).filter(|&id| suits(self.heap[id].size, size))?;
        self.stats.hits += 1;
        Some(self.carve(id, size))
    }

    fn carve(&mut self, id: ChunkId, size: u64) -> Block {
        let (list, whole) = (self.heap[id].list, self.heap[id].size);
        if self.heap[id].is_whole_span() {
            self.stats.cached -= whole;
        }
        self.heap.take_start(list, id, if list == SMALL { size } else { whole });
        let span = self.heap[id].span();
        self.stats.in_use += span.len();
        let region = self.region_of(span.start);
        Block { chunk: id, span, bus: region.bus.map(|bus| bus + (span.start - region.span.start)) }
    }

    fn region_of(&self, addr: u64) -> Region {
        *self.regions.range(..=addr).next_back().expect("every block is in a region").1
    }

    pub fn free(&mut self, block: Block) {
        let region = self.region_of(block.span.start);
        let chunk = &self.heap[block.chunk];
        let neighbours = [chunk.prev, chunk.next].map(|id| &self.heap[id]);
        let free = neighbours.iter().filter(|other| other.list == region.list);
        if chunk.size + free.map(|other| other.size).sum::<u64>() == region.span.len() {
            self.stats.cached += region.span.len();
        }
        self.now += 1;
        self.heap.free(block.chunk, region.list, self.now);
        self.stats.in_use -= block.span.len();
        while self.stats.cached > self.stats.cache_cap
            && let Some(size) = self.evict()
        {
            if self.recent.is_full() {
                self.recent.pop_front();
            }
            let _ = self.recent.push_back(size);
        }
    }

    /// Charges a new region for a block of `bytes` and returns its size. If the limit is in the way,
    /// evicts enough to make room once they have left.
    pub fn charge(&mut self, bytes: u64) -> Option<u64> {
        let size = self.block_size(bytes);
        let least = round_up(size, PAGE);
        let room = |reserved: u64| round_down(self.policy.limit.saturating_sub(reserved), PAGE);
        let (now, later) = (room(self.stats.reserved), room(self.staying() - self.stats.cached));
        if now < least {
            while later >= least
                && self.staying() + least > self.policy.limit
                && self.evict().is_some()
            {}
            return None;
        }
        // Asking for what was just pushed out is thrashing.
        if self.policy.cache_grows
            && let Some(at) = self.recent.iter().position(|&region| suits(region, size))
        {
            self.stats.cache_cap += self.recent.swap_remove_back(at).unwrap_or(0);
        }
        let slab = self.stats.reserved.max(4 * least).clamp(FIRST_SLAB, SLAB).min(now);
        let region = if list_of(size) == SMALL { least.max(round_down(slab, PAGE)) } else { least };
        self.stats.reserved += region;
        Some(region)
    }

    /// Hands out the evicted regions, for release.
    pub fn take_leaving(&mut self) -> Vec<Region> {
        core::mem::take(&mut self.leaving)
    }

    /// Ends the charge for `bytes` that were released or never obtained, and takes back the regions
    /// whose release failed.
    pub fn uncharge(&mut self, bytes: u64, failed: &[Region]) {
        self.stats.reserved -= bytes;
        self.leaving.extend(failed);
    }

    fn staying(&self) -> u64 {
        self.tallies[1].now
    }

    fn recount(&mut self, bytes: u64) {
        self.tallies[0].set(self.regions.len() as u64);
        self.tallies[1].set(bytes);
    }

    /// Enters a region that was charged, and takes the block that it was for.
    pub fn add(&mut self, span: Span, bus: Option<u64>, bytes: u64) -> Block {
        let size = self.block_size(bytes);
        let (list, id) = (list_of(size), self.heap.add_span(span));
        self.regions.insert(span.start, Region { span, bus, list });
        self.recount(self.staying() + span.len());
        self.heap.free(id, list, self.now);
        self.stats.cached += span.len();
        self.stats.misses += 1;
        self.carve(id, size)
    }

    fn evict(&mut self) -> Option<u64> {
        self.retire_oldest().inspect(|_| self.stats.evictions += 1)
    }

    /// Moves the least recently used free region to `leaving`, and returns its size.
    fn retire_oldest(&mut self) -> Option<u64> {
        let free = [SMALL, LARGE].into_iter().flat_map(|list| self.heap.at_least(list, PAGE));
        let id = free
            .filter(|&id| self.heap[id].is_whole_span())
            .min_by_key(|&id| self.heap[id].stamp)?;
        let span = self.heap[id].span();
        let taken = self.heap.take(id, span);
        self.heap.remove_span(taken);
        self.leaving.extend(self.regions.remove(&span.start));
        self.recount(self.staying() - span.len());
        self.stats.cached -= span.len();
        Some(span.len())
    }

    /// Empties the cache, and sets its cap back.
    pub fn trim(&mut self) {
        while self.retire_oldest().is_some() {}
        self.recent.clear();
        self.stats.cache_cap = self.policy.cache_cap;
    }

    /// Every region, for a pool that is going away.
    pub fn take_regions(&mut self) -> Vec<Region> {
        core::mem::take(&mut self.regions).into_values().chain(self.leaving.drain(..)).collect()
    }
}
