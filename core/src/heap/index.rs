//! Finds taken chunks by address.
//!
//! The chains run through the chunks themselves, whose tree links are idle while they are taken. A
//! general hash table takes three times the instructions here, on every allocation and free.

use alloc::vec;
use alloc::vec::Vec;

use super::slab::{ChunkId, Chunks};

/// Chains stay short enough that the first link is nearly always the last.
const BUCKETS_PER_CHUNK: usize = 4;

pub(super) struct AddressIndex {
    /// A power of two of them.
    buckets: Vec<ChunkId>,
}

impl AddressIndex {
    pub fn new() -> Self {
        Self::with_buckets(64)
    }

    fn with_buckets(count: usize) -> Self {
        Self { buckets: vec![ChunkId::NONE; count] }
    }

    #[inline(always)]
    fn bucket(&self, addr: u64) -> usize {
        // Either half of the product alone leaves some strides, as of equal blocks in a row, in few buckets.
        let product = u128::from(addr) * 0x9E37_79B9_7F4A_7C15;
        ((product >> 64) ^ (product >> 32)) as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub fn insert<T>(&mut self, chunks: &mut Chunks<T>, id: ChunkId) {
        let bucket = self.bucket(chunks[id].addr);
        chunks[id].link = core::mem::replace(&mut self.buckets[bucket], id);
    }

    /// Follows a new record. Counting the registered chunks instead would cost every allocation and free.
    pub fn make_room<T>(&mut self, chunks: &mut Chunks<T>) {
        if chunks.len() * BUCKETS_PER_CHUNK <= self.buckets.len() {
            return;
        }
        let old = core::mem::replace(self, Self::with_buckets(self.buckets.len() * 2));
        for mut id in old.buckets {
            while id != ChunkId::NONE {
                let next = chunks[id].link;
                self.insert(chunks, id);
                id = next;
            }
        }
    }

    /// Removes the chunk at `addr`, if there is one and its header is accepted.
    #[inline(always)]
    pub fn remove<T>(
        &mut self,
        chunks: &mut Chunks<T>,
        addr: u64,
        accept: impl Fn(&T) -> bool,
    ) -> Option<ChunkId> {
        let bucket = self.bucket(addr);
        let head = &mut self.buckets[bucket];
        let (mut before, mut id) = (ChunkId::NONE, head.get()?);
        while chunks[id].addr != addr {
            (before, id) = (id, chunks[id].link.get()?);
        }
        if !accept(&chunks[id].header) {
            return None;
        }
        let next = chunks[id].link;
        *before.get().map_or(head, |before| &mut chunks[before].link) = next;
        Some(id)
    }

    pub fn find<T>(&self, chunks: &Chunks<T>, addr: u64) -> Option<ChunkId> {
        chain(chunks, self.buckets[self.bucket(addr)]).find(|&id| chunks[id].addr == addr)
    }

    pub fn ids<T>(&self, chunks: &Chunks<T>) -> impl Iterator<Item = ChunkId> {
        self.buckets.iter().flat_map(|&head| chain(chunks, head))
    }
}

fn chain<T>(chunks: &Chunks<T>, head: ChunkId) -> impl Iterator<Item = ChunkId> {
    core::iter::successors(head.get(), |&id| chunks[id].link.get())
}

#[cfg(test)]
mod tests {
    use crate::base::addr::Span;
    use crate::heap::Heap;

    #[test]
    fn chains_stay_short_at_any_stride() {
        for stride in [256, 768, 4096, 1 << 21, 20 << 20, 1 << 30] {
            let mut heap = Heap::<()>::new();
            for i in 0..3000 {
                let id = heap.add_span(Span::at(0x7f00_0000_0000 + i * stride, 256));
                heap.register(id, 0, 0, ());
            }
            let lengths = heap
                .registered
                .buckets
                .iter()
                .map(|&head| super::chain(heap.slab.chunks(), head).count());
            assert!(lengths.max().is_some_and(|longest| longest <= 6), "{stride}");
            // Blocks that come and go do not make it grow.
            for _ in 0..5000 {
                let id = heap.unregister(0x7f00_0000_0000, |()| true).unwrap();
                heap.register(id, 0, 0, ());
            }
            assert_eq!(heap.registered.buckets.len(), 16384);
        }
    }
}
