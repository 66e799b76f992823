//! Chunk records, and their links in address order.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use crate::base::addr::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ChunkId(pub(super) u32);

impl ChunkId {
    /// Record 0 is a chunk that is always taken, so a missing neighbour needs no test of its own.
    /// Its links may be overwritten and are never read.
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn get(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ListId(pub u32);

impl ListId {
    /// The list of a chunk that is not free.
    pub const TAKEN: Self = Self(u32::MAX);
    /// The list of a record that stands for no chunk.
    pub(super) const SPARE: Self = Self(u32::MAX - 1);

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One cache line, given a header of up to 12 bytes.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Chunk<T> {
    pub addr: u64,
    pub size: u64,
    pub stamp: u64,
    pub list: ListId,
    /// The neighbour that ends at `addr`.
    pub prev: ChunkId,
    /// The neighbour that starts at this chunk's end. In a spare record, the next spare.
    pub next: ChunkId,
    /// While free: its bin, and its children in that bin's tree.
    pub(super) bin: u32,
    pub(super) children: [ChunkId; 2],
    /// While free, the next chunk of its size. While registered, the next in its chain of the index.
    pub(super) link: ChunkId,
    pub header: T,
}

impl<T> Chunk<T> {
    #[inline(always)]
    pub fn span(&self) -> Span {
        Span::at(self.addr, self.size)
    }

    /// What a taken chunk was registered with. It is kept in the tree links, which are idle then.
    #[inline(always)]
    pub fn word(&self) -> u64 {
        u64::from(self.children[0].0) | u64::from(self.children[1].0) << 32
    }

    pub fn is_whole_span(&self) -> bool {
        self.prev == ChunkId::NONE && self.next == ChunkId::NONE
    }
}

/// The chunk records. The warm path works on this slice and not on its vector, so that the compiler
/// can keep its address and length in registers.
pub(super) type Chunks<T> = [Chunk<T>];

impl<T> Index<ChunkId> for Chunks<T> {
    type Output = Chunk<T>;

    #[inline(always)]
    fn index(&self, id: ChunkId) -> &Chunk<T> {
        &self[id.0 as usize]
    }
}

impl<T> IndexMut<ChunkId> for Chunks<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: ChunkId) -> &mut Chunk<T> {
        &mut self[id.0 as usize]
    }
}

pub(super) struct Slab<T> {
    records: Vec<Chunk<T>>,
    spare: ChunkId,
}

impl<T: Copy + Default> Slab<T> {
    pub fn new() -> Self {
        let none = Chunk { list: ListId::TAKEN, ..Chunk::default() };
        Self { records: vec![none], spare: ChunkId::NONE }
    }

    #[inline(always)]
    pub fn chunks(&self) -> &Chunks<T> {
        &self.records
    }

    /// A change that adds a chunk needs a spare record.
    #[inline(always)]
    pub fn edit(&mut self) -> Editor<'_, T> {
        Editor { chunks: &mut self.records, spare: &mut self.spare }
    }

    #[inline(always)]
    pub fn has_spare(&self) -> bool {
        self.spare != ChunkId::NONE
    }

    /// Adds a spare record, when there is none.
    pub fn extend(&mut self) {
        let len = self.records.len();
        if len == self.records.capacity() {
            // By a quarter, as doubling would alone use up the budget of 128 bytes a block.
            self.records.reserve_exact(len / 4 + 16);
        }
        self.spare = ChunkId(u32::try_from(len).expect("2^32 chunks need 256 GiB of records"));
        self.records.push(Chunk { list: ListId::SPARE, ..Chunk::default() });
    }

    /// Every chunk, in no useful order.
    pub fn ids(&self) -> impl Iterator<Item = ChunkId> {
        (1..self.records.len() as u32)
            .map(ChunkId)
            .filter(|&id| self.chunks()[id].list != ListId::SPARE)
    }
}

pub(super) struct Editor<'a, T> {
    pub chunks: &'a mut Chunks<T>,
    spare: &'a mut ChunkId,
}

impl<T: Copy> Editor<'_, T> {
    /// A new taken chunk. The neighbours' links to it are the caller's to set.
    #[inline(always)]
    pub fn insert(&mut self, span: Span, prev: ChunkId, next: ChunkId) -> ChunkId {
        let id = *self.spare;
        debug_assert!(id != ChunkId::NONE);
        let chunk = &mut self.chunks[id];
        *self.spare = chunk.next;
        (chunk.addr, chunk.size) = (span.start, span.end - span.start);
        (chunk.list, chunk.prev, chunk.next) = (ListId::TAKEN, prev, next);
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, id: ChunkId) {
        let chunk = &mut self.chunks[id];
        (chunk.list, chunk.next) = (ListId::SPARE, *self.spare);
        *self.spare = id;
    }

    /// Cuts a chunk that is in no bin down to `size`. Returns the rest, with its list and stamp.
    #[inline(always)]
    pub fn split(&mut self, id: ChunkId, size: u64) -> ChunkId {
        let Chunk { addr, size: whole, list, stamp, next, .. } = self.chunks[id];
        let rest = self.insert(Span::at(addr + size, whole - size), id, next);
        (self.chunks[rest].list, self.chunks[rest].stamp) = (list, stamp);
        (self.chunks[id].size, self.chunks[id].next) = (size, rest);
        self.chunks[next].prev = rest;
        rest
    }

    /// Joins the chunk `gone` to the one before it. Neither is in a bin.
    #[inline(always)]
    pub fn join(&mut self, id: ChunkId, gone: ChunkId) {
        let Chunk { size, next, .. } = self.chunks[gone];
        self.remove(gone);
        self.chunks[id].size += size;
        self.chunks[id].next = next;
        self.chunks[next].prev = id;
    }
}
