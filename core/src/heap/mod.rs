//! Exact best fit with coalescing. Pure: no lock, no device, no unsafe.
//!
//! ```text
//!  address order   [ free, lane 2 ]-[ taken ]-[ free, lane 2 ]-[ free, lane 0 ]-[ taken ]
//!                          |                          |                |
//!  lane 2 bins     bitmap -> bin -> tree of sizes -> equal chunks      lane 0 bins
//! ```
//!
//! Chunks tile each span that was added, and spans never join. A free chunk is in one *lane*, and
//! merges only with neighbours of that lane. It carries a *stamp*, and a merged chunk takes the
//! larger one. What lanes and stamps mean is the caller's business.
//!
//! Always true: no two neighbours are free in the same lane, and every free chunk is in the bin of
//! its size.

#![forbid(unsafe_code)]

mod audit;
mod bins;
mod index;
#[cfg(any(test, fuzzing))]
pub(crate) mod shadow;
mod slab;
mod tree;

use alloc::vec::Vec;

pub(crate) use audit::ensure;
use bins::Bins;
use index::AddressIndex;
use slab::Slab;
pub(crate) use slab::{Chunk, ChunkId, LaneId};

use crate::base::addr::{QUANTUM, Span};

/// `T` is what the caller keeps with each taken chunk.
pub(crate) struct Heap<T> {
    slab: Slab<T>,
    listed: AddressIndex,
    lanes: Vec<Bins>,
}

impl<T: Copy + Default> core::ops::Index<ChunkId> for Heap<T> {
    type Output = Chunk<T>;

    #[inline(always)]
    fn index(&self, id: ChunkId) -> &Chunk<T> {
        &self.slab.chunks()[id]
    }
}

impl<T: Copy + Default> Heap<T> {
    pub fn new() -> Self {
        Self { slab: Slab::new(), listed: AddressIndex::new(), lanes: Vec::new() }
    }

    pub fn add_lane(&mut self) -> LaneId {
        self.lanes.push(Bins::new());
        LaneId(self.lanes.len() as u32 - 1)
    }

    /// Adds a span as one taken chunk with no neighbours.
    pub fn add_span(&mut self, span: Span) -> ChunkId {
        self.slab.edit_with_spare().insert(span, ChunkId::NONE, ChunkId::NONE)
    }

    /// Forgets a taken chunk that has no neighbours.
    pub fn remove_span(&mut self, id: ChunkId) {
        debug_assert!(self[id].is_whole_span() && self[id].lane == LaneId::TAKEN);
        self.slab.edit().remove(id);
    }

    /// Labels a taken chunk, and lists it under its address until `unlist`.
    #[inline(always)]
    pub fn list(&mut self, id: ChunkId, stamp: u64, tag: T) {
        let chunks = self.slab.edit().chunks;
        (chunks[id].stamp, chunks[id].tag) = (stamp, tag);
        self.listed.insert(chunks, id);
    }

    /// Ends the listing of the chunk at `addr`, if its tag is accepted. It stays taken.
    #[inline(always)]
    pub fn unlist(&mut self, addr: u64, accept: impl Fn(&T) -> bool) -> Option<ChunkId> {
        self.listed.remove(self.slab.edit().chunks, addr, accept)
    }

    /// The listed chunk at `addr`.
    pub fn find(&self, addr: u64) -> Option<ChunkId> {
        self.listed.find(self.slab.chunks(), addr)
    }

    pub fn listed(&self) -> impl Iterator<Item = ChunkId> {
        self.listed.ids(self.slab.chunks())
    }

    pub fn tag_mut(&mut self, id: ChunkId) -> &mut T {
        &mut self.slab.edit().chunks[id].tag
    }

    #[inline(always)]
    pub fn is_empty(&self, lane: LaneId) -> bool {
        self.lanes[lane.index()].is_empty()
    }

    /// The smallest chunk of the lane that holds `size`. The lowest wins a tie of up to nine.
    #[inline(always)]
    pub fn best_fit(&self, lane: LaneId, size: u64) -> Option<ChunkId> {
        self.lanes[lane.index()].best_fit(self.slab.chunks(), size.max(QUANTUM))
    }

    /// The size of the lane's largest chunk, or 0.
    pub fn largest(&self, lane: LaneId) -> u64 {
        self.lanes[lane.index()].largest(self.slab.chunks()).map_or(0, |id| self[id].size)
    }

    /// The lane's chunks of at least `size`, smallest first.
    pub fn at_least(&self, lane: LaneId, size: u64) -> impl Iterator<Item = ChunkId> {
        let bins = &self.lanes[lane.index()];
        core::iter::successors(self.best_fit(lane, size), |&id| bins.after(self.slab.chunks(), id))
    }

    /// The best fit, except that a chunk followed by one of the lane `open` could grow, and so counts
    /// as larger than the next best. `size` is at least a quantum.
    #[inline(always)]
    pub fn choose(&self, lane: LaneId, size: u64, open: LaneId) -> Option<ChunkId> {
        let (chunks, bins) = (self.slab.chunks(), &self.lanes[lane.index()]);
        let id = bins.best_fit(chunks, size)?;
        Some(if chunks[chunks[id].next].lane == open {
            bins.after(chunks, id).unwrap_or(id)
        } else {
            id
        })
    }

    /// Takes `size` bytes from the start of a free chunk of `lane`. The id then names those.
    #[inline(always)]
    pub fn take_start(&mut self, lane: LaneId, id: ChunkId, size: u64) {
        let (mut slab, bins) = (self.slab.edit_with_spare(), &mut self.lanes[lane.index()]);
        bins.remove(slab.chunks, id);
        if slab.chunks[id].size > size {
            let rest = slab.split(id, size);
            bins.insert(slab.chunks, rest);
        }
        slab.chunks[id].lane = LaneId::TAKEN;
    }

    /// Takes exactly `span` as one chunk. It lies in free chunks, of any lanes, at or after `from`.
    /// What is left of them keeps its lane and stamp, and `from` still names the chunk at its
    /// address.
    pub fn take(&mut self, from: ChunkId, span: Span) -> ChunkId {
        let mut id = from;
        while self[id].span().end <= span.start {
            id = self[id].next;
        }
        self.unbin(id);
        if self[id].addr < span.start {
            let (head, len) = (id, span.start - self[id].addr);
            id = self.slab.edit_with_spare().split(head, len);
            self.bin(head);
        }
        while self[id].span().end < span.end {
            let next = self[id].next;
            self.unbin(next);
            // The last chunk's lane and stamp are the ones that its remainder needs.
            let Chunk { lane, stamp, .. } = self[next];
            let mut slab = self.slab.edit();
            slab.join(id, next);
            (slab.chunks[id].lane, slab.chunks[id].stamp) = (lane, stamp);
        }
        if self[id].size > span.len() {
            let rest = self.slab.edit_with_spare().split(id, span.len());
            self.bin(rest);
        }
        self.slab.edit().chunks[id].lane = LaneId::TAKEN;
        id
    }

    /// Frees a taken chunk that is not listed into a lane. Its id is no longer valid.
    #[inline(always)]
    pub fn free(&mut self, mut id: ChunkId, lane: LaneId, mut stamp: u64) {
        let (mut slab, bins) = (self.slab.edit(), &mut self.lanes[lane.index()]);
        let Chunk { prev, next, .. } = slab.chunks[id];
        debug_assert!(slab.chunks[id].lane == LaneId::TAKEN);
        if slab.chunks[next].lane == lane {
            stamp = stamp.max(slab.chunks[next].stamp);
            bins.remove(slab.chunks, next);
            slab.join(id, next);
        }
        if slab.chunks[prev].lane == lane {
            stamp = stamp.max(slab.chunks[prev].stamp);
            bins.remove(slab.chunks, prev);
            slab.join(prev, id);
            id = prev;
        }
        (slab.chunks[id].lane, slab.chunks[id].stamp) = (lane, stamp);
        bins.insert(slab.chunks, id);
    }

    /// Moves a free chunk to another lane. The ids of its old lane's other chunks stay valid.
    pub fn relane(&mut self, id: ChunkId, lane: LaneId, stamp: u64) {
        self.unbin(id);
        self.slab.edit().chunks[id].lane = LaneId::TAKEN;
        self.free(id, lane, stamp);
    }

    fn bin(&mut self, id: ChunkId) {
        let lane = self[id].lane;
        self.lanes[lane.index()].insert(self.slab.edit().chunks, id);
    }

    fn unbin(&mut self, id: ChunkId) {
        let lane = self[id].lane;
        self.lanes[lane.index()].remove(self.slab.edit().chunks, id);
    }
}
