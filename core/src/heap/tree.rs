//! The chunks of one bin: a treap with a node for each size, so that a crowded bin costs a logarithm
//! and not a scan. Further chunks of a size follow that node in a chain. Most bins hold one chunk,
//! and `bins` handles those by itself.
//!
//! A node's priority is a hash of its size, and no child's is above its parent's. So the shape
//! depends only on the sizes, and the same requests always get the same addresses.

use super::slab::{ChunkId, Chunks};

pub(super) const LEFT: usize = 0;
pub(super) const RIGHT: usize = 1;
/// The `bin` of a chunk in a chain. Its left child is the chunk before it.
pub(super) const FOLLOWER: u32 = u32::MAX;

/// A chain is in address order, but an insertion walks past only this many chunks: the exact place
/// among a million equal holes is not worth the cache misses.
pub(super) const TIES: usize = 8;

/// One to one, so a size can stand only where its priority puts it.
#[inline(always)]
pub(super) fn priority(size: u64) -> u64 {
    let mixed = size.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ (mixed >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

/// A parent, and one of its two sides. Without a parent, the root.
type Slot = (ChunkId, usize);
const ROOT: Slot = (ChunkId::NONE, LEFT);

#[inline(always)]
fn attach<T>(chunks: &mut Chunks<T>, root: &mut ChunkId, (parent, side): Slot, id: ChunkId) {
    *parent.get().map_or(root, |parent| &mut chunks[parent].children[side]) = id;
}

/// Makes `id` a follower, between `before` and `after`.
#[inline(always)]
fn link<T>(chunks: &mut Chunks<T>, before: ChunkId, id: ChunkId, after: ChunkId) {
    chunks[before].link = id;
    (chunks[id].bin, chunks[id].children[LEFT], chunks[id].link) = (FOLLOWER, before, after);
    chunks[after].children[LEFT] = id;
}

/// Adds a chunk without links to a tree that is not empty.
pub(super) fn insert<T>(chunks: &mut Chunks<T>, root: &mut ChunkId, id: ChunkId) {
    let (size, addr) = (chunks[id].size, chunks[id].addr);
    let (mut slot, mut node) = (ROOT, *root);
    // NONE has size 0 and so the lowest priority, which ends the descent.
    while chunks[node].size != size && priority(chunks[node].size) > priority(size) {
        slot = (node, usize::from(size > chunks[node].size));
        node = chunks[node].children[slot.1];
    }
    if chunks[node].size != size {
        // The subtree that stood here is split into the new node's two sides.
        attach(chunks, root, slot, id);
        let mut ends = [(id, LEFT), (id, RIGHT)];
        while node != ChunkId::NONE {
            let side = usize::from(chunks[node].size > size);
            attach(chunks, root, ends[side], node);
            ends[side] = (node, 1 - side);
            node = core::mem::take(&mut chunks[node].children[1 - side]);
        }
    } else if addr < chunks[node].addr {
        attach(chunks, root, slot, id);
        chunks[id].children = chunks[node].children;
        link(chunks, id, node, chunks[node].link);
    } else {
        for _ in 1..TIES {
            match chunks[node].link.get() {
                Some(next) if chunks[next].addr < addr => node = next,
                _ => break,
            }
        }
        link(chunks, node, id, chunks[node].link);
    }
}

pub(super) fn remove<T>(chunks: &mut Chunks<T>, root: &mut ChunkId, id: ChunkId) {
    let chunk = &chunks[id];
    let (size, bin, mut sides, after) = (chunk.size, chunk.bin, chunk.children, chunk.link);
    if bin == FOLLOWER {
        chunks[sides[LEFT]].link = after;
        chunks[after].children[LEFT] = sides[LEFT];
        return;
    }
    let (mut slot, mut node) = (ROOT, *root);
    while node != id {
        slot = (node, usize::from(size > chunks[node].size));
        node = chunks[node].children[slot.1];
    }
    if after != ChunkId::NONE {
        (chunks[after].bin, chunks[after].children) = (bin, sides);
        return attach(chunks, root, slot, after);
    }
    // Its two subtrees are zipped together in its place.
    while sides[LEFT] != ChunkId::NONE && sides[RIGHT] != ChunkId::NONE {
        let [left, right] = sides.map(|top| priority(chunks[top].size));
        let side = usize::from(right > left);
        attach(chunks, root, slot, sides[side]);
        slot = (sides[side], 1 - side);
        sides[side] = chunks[sides[side]].children[1 - side];
    }
    attach(chunks, root, slot, ChunkId(sides[LEFT].0 | sides[RIGHT].0));
}

/// The smallest (`LEFT`) or largest (`RIGHT`) node under `id`.
#[inline(always)]
pub(super) fn extreme<T>(chunks: &Chunks<T>, mut id: ChunkId, side: usize) -> ChunkId {
    while let Some(child) = chunks[id].children[side].get() {
        id = child;
    }
    id
}

/// The smallest node of at least `size`.
pub(super) fn at_least<T>(chunks: &Chunks<T>, mut node: ChunkId, size: u64) -> Option<ChunkId> {
    let mut best = ChunkId::NONE;
    while node != ChunkId::NONE {
        let fits = chunks[node].size >= size;
        best = if fits { node } else { best };
        node = chunks[node].children[usize::from(!fits)];
    }
    best.get()
}
