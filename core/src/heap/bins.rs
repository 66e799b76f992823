//! One list's free chunks, by size: 64 bins to each power of two, under two levels of bitmaps.
//!
//! The search looks into the request's own bin rather than rounding up past it, because jobs repeat
//! their sizes, and a chunk of exactly the size asked must be found.

use core::iter::{from_fn, successors};

use super::slab::{ChunkId, Chunks};
use super::tree::{self, LEFT, RIGHT};
use crate::base::addr::QUANTUM;

const ROW: usize = 64;
/// Enough for 1 TiB. Larger chunks share the last bin.
const ROWS: usize = 32;
const BINS: usize = ROWS * ROW;

pub(super) struct Bins {
    /// Bit r is set if `rows[r]` is not zero.
    summary: u64,
    /// Bit c of row r is set if bin `r * ROW + c` holds a chunk.
    rows: [u64; ROWS],
    roots: [ChunkId; BINS],
}

/// Never falls as the size rises, from one quantum up. Up to 32 KiB, each size has a bin to itself.
#[inline(always)]
pub(super) fn bin_of(size: u64) -> usize {
    // A float's exponent is the row, and the top of its mantissa the column. Converting takes a third
    // of the instructions of finding them by hand.
    let place =
        |size: u64| (size as i64 as f64).to_bits() >> (f64::MANTISSA_DIGITS - 1 - ROW.ilog2());
    (place(size).wrapping_sub(place(QUANTUM)) as usize).min(BINS - 1)
}

impl Bins {
    pub fn new() -> Self {
        Self { summary: 0, rows: [0; ROWS], roots: [ChunkId::NONE; BINS] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    #[inline(always)]
    pub fn insert<T>(&mut self, chunks: &mut Chunks<T>, id: ChunkId) {
        let chunk = &mut chunks[id];
        let bin = bin_of(chunk.size);
        (chunk.bin, chunk.link, chunk.children) = (bin as u32, ChunkId::NONE, [ChunkId::NONE; 2]);
        if self.roots[bin] == ChunkId::NONE {
            self.roots[bin] = id;
            self.rows[bin / ROW] |= 1 << (bin % ROW);
            self.summary |= 1 << (bin / ROW);
        } else {
            tree::insert(chunks, &mut self.roots[bin], id);
        }
    }

    #[inline(always)]
    pub fn remove<T>(&mut self, chunks: &mut Chunks<T>, id: ChunkId) {
        let chunk = &chunks[id];
        let bin = chunk.bin as usize % BINS;
        let links = chunk.link.0 | chunk.children[LEFT].0 | chunk.children[RIGHT].0;
        if links | (self.roots[bin].0 ^ id.0) == 0 {
            self.roots[bin] = ChunkId::NONE;
            self.rows[bin / ROW] &= !(1 << (bin % ROW));
            self.summary &= !(u64::from(self.rows[bin / ROW] == 0) << (bin / ROW));
        } else {
            tree::remove(chunks, &mut self.roots[bin], id);
        }
    }

    #[inline(always)]
    pub fn best_fit<T>(&self, chunks: &Chunks<T>, size: u64) -> Option<ChunkId> {
        let bin = self.first_from(bin_of(size))?;
        let first = tree::extreme(chunks, self.roots[bin], LEFT);
        if chunks[first].size >= size { Some(first) } else { self.search(chunks, bin, size) }
    }

    /// For a request that the smallest chunk of its own bin cannot hold.
    #[inline(never)]
    fn search<T>(&self, chunks: &Chunks<T>, bin: usize, size: u64) -> Option<ChunkId> {
        tree::at_least(chunks, self.roots[bin], size).or_else(|| self.smallest_above(chunks, bin))
    }

    /// The chunk that follows `id` in order of size.
    #[inline(never)]
    pub fn after<T>(&self, chunks: &Chunks<T>, id: ChunkId) -> Option<ChunkId> {
        let larger = chunks[id].size + QUANTUM;
        chunks[id].link.get().or_else(|| self.best_fit(chunks, larger))
    }

    pub fn largest<T>(&self, chunks: &Chunks<T>) -> Option<ChunkId> {
        Some(tree::extreme(chunks, self.roots[self.falling().next()?], RIGHT))
    }

    /// Within a bin, smallest first.
    pub fn largest_first<T>(&self, chunks: &Chunks<T>) -> impl Iterator<Item = ChunkId> {
        self.falling().flat_map(move |bin| {
            let first = tree::extreme(chunks, self.roots[bin], LEFT);
            let last = tree::extreme(chunks, self.roots[bin], RIGHT);
            let is_last_size = move |id: ChunkId| chunks[id].size == chunks[last].size;
            successors(Some(first), move |&id| {
                if is_last_size(id) { chunks[id].link.get() } else { self.after(chunks, id) }
            })
        })
    }

    /// The bins that hold a chunk, from the last down.
    fn falling(&self) -> impl Iterator<Item = usize> {
        let ones = |mut bits: u64| {
            from_fn(move || bits.checked_ilog2().inspect(|top| bits ^= 1 << top))
                .map(|top| top as usize)
        };
        ones(self.summary).flat_map(move |row| ones(self.rows[row]).map(move |bin| row * ROW + bin))
    }

    fn smallest_above<T>(&self, chunks: &Chunks<T>, bin: usize) -> Option<ChunkId> {
        let above = if bin + 1 < BINS { self.first_from(bin + 1)? } else { return None };
        Some(tree::extreme(chunks, self.roots[above], LEFT))
    }

    /// The first bin that holds a chunk, from `bin` up.
    #[inline(always)]
    fn first_from(&self, bin: usize) -> Option<usize> {
        let row = bin / ROW % ROWS;
        let here = self.rows[row] & (u64::MAX << (bin % ROW));
        let above = self.summary & (u64::MAX << 1 << row);
        if here | above == 0 {
            return None;
        }
        // Both are computed and one is selected, as a branch here would be hard to predict.
        let next_row = above.trailing_zeros() as usize % ROWS;
        let (row, bits) = core::hint::select_unpredictable(
            here != 0,
            (row, here),
            (next_row, self.rows[next_row]),
        );
        Some(row * ROW + bits.trailing_zeros() as usize % ROW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_power_of_two_has_a_row_of_bins() {
        let sizes =
            [256, 512, 1 << 20, (1 << 20) + (1 << 14) - 256, (1 << 20) + (1 << 14), 1 << 50];
        assert_eq!(sizes.map(bin_of), [0, 64, 768, 768, 769, 2047]);
    }
}
