//! Exact best fit with coalescing. Pure: no lock, no device, no unsafe.
//!
//! ```text
//!  address order   [ free, list 2 ]-[ taken ]-[ free, list 2 ]-[ free, list 0 ]-[ taken ]
//!                          |                          |                |
//!  list 2 bins     bitmap -> bin -> tree of sizes -> equal chunks      list 0 bins
//! ```
//!
//! Chunks tile each span that was added, and spans never join. A free chunk is in one *free list*, and
//! merges only with neighbours of that list. It carries a *stamp*, and a merged chunk takes the
//! larger one. What lists and stamps mean is the caller's business.
//!
//! Always true: no two neighbours are free in the same list, and every free chunk is in the bin of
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
pub(crate) use slab::{Chunk, ChunkId, ListId};
use slab::{Chunks, Editor, Slab};

use crate::base::addr::{QUANTUM, Span};

/// `T` is what the caller keeps with each taken chunk.
pub(crate) struct Heap<T> {
    slab: Slab<T>,
    registered: AddressIndex,
    lists: Vec<Bins>,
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
        Self { slab: Slab::new(), registered: AddressIndex::new(), lists: Vec::new() }
    }

    pub fn add_list(&mut self) -> ListId {
        self.lists.push(Bins::new());
        ListId(self.lists.len() as u32 - 1)
    }

    /// Adds a span as one taken chunk with no neighbours.
    pub fn add_span(&mut self, span: Span) -> ChunkId {
        self.keep_spare().slab.edit().insert(span, ChunkId::NONE, ChunkId::NONE)
    }

    /// Forgets a taken chunk that has no neighbours.
    pub fn remove_span(&mut self, id: ChunkId) {
        debug_assert!(self[id].is_whole_span() && self[id].list == ListId::TAKEN);
        self.slab.edit().remove(id);
    }

    /// Registers a taken chunk under its address, with a stamp, a [word](Chunk::word) and a header.
    #[inline(always)]
    pub fn register(&mut self, id: ChunkId, stamp: u64, word: u64, header: T) {
        let chunks = self.slab.edit().chunks;
        (chunks[id].stamp, chunks[id].header) = (stamp, header);
        chunks[id].children = [word as u32, (word >> 32) as u32].map(ChunkId);
        self.registered.insert(chunks, id);
    }

    /// Unregisters the chunk at `addr`, if its header is accepted. It stays taken.
    #[inline(always)]
    pub fn unregister(&mut self, addr: u64, accept: impl Fn(&T) -> bool) -> Option<ChunkId> {
        self.registered.remove(self.slab.edit().chunks, addr, accept)
    }

    /// The registered chunk at `addr`.
    pub fn find(&self, addr: u64) -> Option<ChunkId> {
        self.registered.find(self.slab.chunks(), addr)
    }

    pub fn registered(&self) -> impl Iterator<Item = ChunkId> {
        self.registered.ids(self.slab.chunks())
    }

    pub fn header_mut(&mut self, id: ChunkId) -> &mut T {
        &mut self.slab.edit().chunks[id].header
    }

    #[inline(always)]
    pub fn is_empty(&self, list: ListId) -> bool {
        self.lists[list.index()].is_empty()
    }

    /// The smallest chunk of the list that holds `size`. The lowest wins a tie of up to nine.
    #[inline(always)]
    pub fn best_fit(&self, list: ListId, size: u64) -> Option<ChunkId> {
        self.lists[list.index()].best_fit(self.slab.chunks(), size.max(QUANTUM))
    }

    /// The size of the list's largest chunk, or 0.
    pub fn largest(&self, list: ListId) -> u64 {
        self.lists[list.index()].largest(self.slab.chunks()).map_or(0, |id| self[id].size)
    }

    /// The list's chunks of at least `size`, smallest first.
    pub fn at_least(&self, list: ListId, size: u64) -> impl Iterator<Item = ChunkId> {
        let bins = &self.lists[list.index()];
        core::iter::successors(self.best_fit(list, size), |&id| bins.after(self.slab.chunks(), id))
    }

    /// The list's chunks, from the bin of the largest down.
    pub fn largest_first(&self, list: ListId) -> impl Iterator<Item = ChunkId> {
        self.lists[list.index()].largest_first(self.slab.chunks())
    }

    /// The best fit, except that a chunk followed by one of the list `open` could grow, and so counts
    /// as larger than the next best. `size` is at least a quantum.
    #[inline(always)]
    pub fn choose(&self, list: ListId, size: u64, open: ListId) -> Option<ChunkId> {
        choose(self.slab.chunks(), &self.lists[list.index()], size, open)
    }

    /// Takes up to `size` bytes from the start of a free chunk of `list`. The id then names those.
    #[inline(always)]
    pub fn take_start(&mut self, list: ListId, id: ChunkId, size: u64) {
        self.keep_spare();
        take_start(self.slab.edit(), &mut self.lists[list.index()], id, size);
    }

    /// Chooses for `size`, and takes up to `most`. In one call, the pointers stay in registers.
    #[inline(always)]
    pub fn take_chosen(
        &mut self,
        list: ListId,
        (size, most): (u64, u64),
        open: ListId,
    ) -> Option<ChunkId> {
        self.keep_spare();
        let (slab, bins) = (self.slab.edit(), &mut self.lists[list.index()]);
        let id = choose(slab.chunks, bins, size, open)?;
        take_start(slab, bins, id, most);
        Some(id)
    }

    /// Takes exactly `span` as one chunk. It lies in free chunks, of any lists, at or after `from`.
    /// What is left of them keeps its list and stamp, and `from` still names the chunk at its
    /// address.
    pub fn take(&mut self, from: ChunkId, span: Span) -> ChunkId {
        let mut id = from;
        while self[id].span().end <= span.start {
            id = self[id].next;
        }
        self.unbin(id);
        if self[id].addr < span.start {
            let (head, len) = (id, span.start - self[id].addr);
            id = self.keep_spare().slab.edit().split(head, len);
            self.bin(head);
        }
        while self[id].span().end < span.end {
            let next = self[id].next;
            self.unbin(next);
            // The last chunk's list and stamp are the ones that its remainder needs.
            let Chunk { list, stamp, .. } = self[next];
            let mut slab = self.slab.edit();
            slab.join(id, next);
            (slab.chunks[id].list, slab.chunks[id].stamp) = (list, stamp);
        }
        if self[id].size > span.len() {
            let rest = self.keep_spare().slab.edit().split(id, span.len());
            self.bin(rest);
        }
        self.slab.edit().chunks[id].list = ListId::TAKEN;
        id
    }

    /// Cuts a taken chunk down to `size`, and returns the rest as another.
    pub fn split(&mut self, id: ChunkId, size: u64) -> ChunkId {
        self.keep_spare().slab.edit().split(id, size)
    }

    /// Frees a taken chunk that is not registered into a list. Its id is no longer valid.
    #[inline(always)]
    pub fn free(&mut self, mut id: ChunkId, list: ListId, mut stamp: u64) {
        let (mut slab, bins) = (self.slab.edit(), &mut self.lists[list.index()]);
        let Chunk { prev, next, .. } = slab.chunks[id];
        debug_assert!(slab.chunks[id].list == ListId::TAKEN);
        if slab.chunks[next].list == list {
            stamp = stamp.max(slab.chunks[next].stamp);
            bins.remove(slab.chunks, next);
            slab.join(id, next);
        }
        if slab.chunks[prev].list == list {
            stamp = stamp.max(slab.chunks[prev].stamp);
            bins.remove(slab.chunks, prev);
            slab.join(prev, id);
            id = prev;
        }
        (slab.chunks[id].list, slab.chunks[id].stamp) = (list, stamp);
        bins.insert(slab.chunks, id);
    }

    /// Moves a free chunk to another list. The ids of its old list's other chunks stay valid.
    pub fn relist(&mut self, id: ChunkId, list: ListId, stamp: u64) {
        self.unbin(id);
        self.slab.edit().chunks[id].list = ListId::TAKEN;
        self.free(id, list, stamp);
    }

    #[inline(always)]
    fn keep_spare(&mut self) -> &mut Self {
        if !self.slab.has_spare() {
            self.add_record();
        }
        self
    }

    #[cold]
    fn add_record(&mut self) {
        self.slab.extend();
        self.registered.make_room(self.slab.edit().chunks);
    }

    fn bin(&mut self, id: ChunkId) {
        let list = self[id].list;
        self.lists[list.index()].insert(self.slab.edit().chunks, id);
    }

    fn unbin(&mut self, id: ChunkId) {
        let list = self[id].list;
        self.lists[list.index()].remove(self.slab.edit().chunks, id);
    }
}

#[inline(always)]
fn choose<T>(chunks: &Chunks<T>, bins: &Bins, size: u64, open: ListId) -> Option<ChunkId> {
    let id = bins.best_fit(chunks, size)?;
    Some(if chunks[chunks[id].next].list == open {
        bins.after(chunks, id).unwrap_or(id)
    } else {
        id
    })
}

#[inline(always)]
fn take_start<T: Copy>(mut slab: Editor<'_, T>, bins: &mut Bins, id: ChunkId, size: u64) {
    bins.remove(slab.chunks, id);
    if slab.chunks[id].size > size {
        let rest = slab.split(id, size);
        bins.insert(slab.chunks, rest);
    }
    slab.chunks[id].list = ListId::TAKEN;
}
