//! Checks every invariant of the heap, in time linear in its chunks.

use super::{ChunkId, Heap, ListId, bins, tree};
use crate::base::addr::QUANTUM;

/// `Err` with the broken rule unless it holds.
pub(crate) fn ensure(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(rule) }
}

impl<T: Copy + Default> Heap<T> {
    /// Every chunk, free or taken.
    pub fn ids(&self) -> impl Iterator<Item = ChunkId> {
        self.slab.ids()
    }

    pub fn audit(&self) -> Result<(), &'static str> {
        let mut unbinned = 0usize;
        for id in self.ids() {
            let chunk = &self[id];
            ensure(chunk.size > 0, "no chunk is empty")?;
            ensure((chunk.addr | chunk.size).is_multiple_of(QUANTUM), "chunks are whole quanta")?;
            ensure(chunk.prev.get().is_none_or(|p| self[p].next == id), "links are mutual")?;
            if let Some(next) = chunk.next.get().map(|next| &self[next]) {
                ensure(next.prev == id, "links are mutual")?;
                ensure(next.addr == chunk.span().end, "chunks tile their span")?;
                ensure(next.list != chunk.list || next.list == ListId::TAKEN, "lists coalesce")?;
            }
            unbinned += usize::from(chunk.list != ListId::TAKEN);
        }
        for list in (0..self.lists.len() as u32).map(ListId) {
            let mut last = 0;
            for id in self.at_least(list, 0) {
                let chunk = &self[id];
                ensure(chunk.list == list, "bins hold their own list")?;
                ensure(last <= chunk.size, "bins are in order")?;
                ensure(
                    (last == chunk.size) == (chunk.bin == tree::FOLLOWER),
                    "a size has one node",
                )?;
                let is_linked = |next: ChunkId| self[next].children[tree::LEFT] == id;
                ensure(chunk.link.get().is_none_or(is_linked), "ties' links are mutual")?;
                if chunk.bin != tree::FOLLOWER {
                    ensure(chunk.bin as usize == bins::bin_of(chunk.size), "bins hold their size")?;
                    let is_below = |child: &ChunkId| {
                        tree::priority(self[*child].size) < tree::priority(chunk.size)
                    };
                    ensure(chunk.children.iter().all(is_below), "trees are balanced")?;
                }
                last = chunk.size;
                unbinned = unbinned.checked_sub(1).ok_or("only free chunks are binned")?;
            }
            ensure(self.largest(list) == last, "the bitmaps match the bins")?;
        }
        ensure(unbinned == 0, "every free chunk is binned")
    }
}
