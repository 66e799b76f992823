//! Where the blocks and the holes lay at one moment, at the original allocator's addresses.

use super::Walk;
use crate::trace::{Owner, PoolId};

#[derive(Clone, Copy)]
pub struct Piece {
    pub start: u64,
    pub size: u64,
    /// The operation that allocated it. `None` is a hole.
    pub block: Option<u32>,
    /// The segment that it lies in, or the stretch of neighbours if the file has no segments.
    pub span: (u64, u64),
}

pub struct Layout<'a> {
    walk: &'a Walk<'a>,
    /// By address.
    blocks: Vec<u32>,
}

/// Joins each span to those that follow within `gap`.
fn join(spans: impl Iterator<Item = (u64, u64)>, gap: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut spans = spans.peekable();
    std::iter::from_fn(move || {
        let (start, mut end) = spans.next()?;
        while let Some(next) = spans.next_if(|next| next.0.saturating_sub(end) <= gap) {
            end = end.max(next.1);
        }
        Some((start, end))
    })
}

impl<'a> Layout<'a> {
    pub fn of(walk: &'a Walk<'a>) -> Self {
        let mut blocks: Vec<u32> = walk.blocks().collect();
        blocks.sort_unstable_by_key(|block| walk.trace.addresses[*block as usize]);
        Self { walk, blocks }
    }

    /// With the padding that the allocator adds to every block.
    fn extent(&self, block: u32) -> (u64, u64) {
        let trace = self.walk.trace;
        let (start, size) = (trace.addresses[block as usize], trace.ops[block as usize].size);
        (
            start,
            start.saturating_add(size.next_multiple_of(if trace.is_snapshot { 512 } else { 256 })),
        )
    }

    /// A log does not say which gaps belong to its pool. Those count that are small enough for all of
    /// them together not to dwarf the blocks.
    fn widest_gap(&self) -> u64 {
        let mut by_magnitude = [0u64; 65];
        for pair in self.blocks.windows(2) {
            let gap = self.extent(pair[1]).0.saturating_sub(self.extent(pair[0]).1);
            let sum = &mut by_magnitude[64 - gap.leading_zeros() as usize];
            *sum = sum.saturating_add(gap);
        }
        let totals = by_magnitude.iter().scan(0u64, |total, sum| {
            *total = total.saturating_add(*sum);
            Some(*total)
        });
        let magnitudes = totals.take_while(|total| *total / 2 <= self.walk.requested).count();
        ((1u128 << (magnitudes - 1)) - 1) as u64
    }

    fn spans(&self) -> Box<dyn Iterator<Item = (u64, u64)> + '_> {
        match &self.walk.segments {
            Some(segments) if self.walk.trace.is_expandable => Box::new(join(segments.iter(), 0)),
            Some(segments) => Box::new(segments.iter()),
            None => Box::new(join(self.blocks.iter().map(|b| self.extent(*b)), self.widest_gap())),
        }
    }

    /// In order of address.
    pub fn for_each(&self, mut visit: impl FnMut(Piece)) {
        let mut visit = |(start, end): (u64, u64), block, span| {
            if start < end {
                visit(Piece { start, size: end - start, block, span });
            }
        };
        let mut blocks = self.blocks.iter().map(|block| (self.extent(*block), *block)).peekable();
        for span in self.spans().chain([(u64::MAX, u64::MAX)]) {
            let mut next = span.0;
            while let Some((extent, block)) = blocks.next_if(|(extent, _)| extent.0 < span.1) {
                visit((next, extent.0), None, span);
                visit(extent, Some(block), if extent.0 < span.0 { extent } else { span });
                next = next.max(extent.1);
            }
            visit((next, span.1), None, span);
        }
    }

    /// Each hole, with the owner of its segment.
    pub fn for_each_hole(&self, mut visit: impl FnMut(Piece, Owner)) {
        let owner = |piece: Piece| self.walk.segments.as_ref()?.owner_at(piece.start);
        self.for_each(|piece| {
            if piece.block.is_none() {
                visit(piece, owner(piece).unwrap_or_default());
            }
        });
    }

    /// What is free in private pools other than `own`, and the part of it that shares a segment with
    /// a block.
    pub fn private(&self, own: Option<PoolId>) -> (u64, u64) {
        let (mut all, mut trapped) = (0, 0);
        self.for_each_hole(|Piece { size, span, .. }, owner| {
            if owner.pool.is_some() && owner.pool != own {
                all += size;
                trapped += if size < span.1 - span.0 { size } else { 0 };
            }
        });
        (all, trapped)
    }

    /// The largest hole, and the bytes of all holes that share a segment with a block.
    pub fn holes(&self) -> (u64, u64) {
        let (mut largest, mut trapped) = (0, 0);
        self.for_each(|piece| {
            if piece.block.is_none() {
                largest = piece.size.max(largest);
                trapped += if piece.size < piece.span.1 - piece.span.0 { piece.size } else { 0 };
            }
        });
        (largest, trapped)
    }
}
