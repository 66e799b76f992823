//! Free memory as one request sees it: runs of neighbouring chunks within its reach.
//!
//! Only the largest are listed, so that a miss costs the same however many there are.

use alloc::vec::Vec;
use core::iter::successors;

use super::Want;
use super::lists::{FreeLists, Header, Reach};
use crate::base::addr::{Span, round_up};
use crate::heap::{ChunkId, Heap};
use crate::vm::{Hole, Tier};

/// The vectors are kept, so that reusing a view allocates nothing on the host.
#[derive(Default)]
pub(super) struct Holes {
    /// In address order. Each starts at the request's alignment.
    pub runs: Vec<Hole>,
    /// Parts of runs that are to be joined.
    pub pieces: Vec<Hole>,
}

/// The first chunk of the run that leads up to `id`, or else `id`.
pub(super) fn run_start(heap: &Heap<Header>, reach: Reach, id: ChunkId) -> ChunkId {
    let before = |&id: &ChunkId| Some(heap[id].prev).filter(|&prev| reach.has(heap, prev));
    successors(Some(id), before).last().unwrap_or(id)
}

impl Holes {
    /// Lists the runs around the `depth` largest chunks of each list that have at least `least` bytes.
    pub fn find(
        &mut self,
        lists: &FreeLists,
        want: &Want,
        tiers: &[Tier],
        (least, depth): (u64, usize),
    ) {
        let (heap, chunks) = (&lists.heap, &mut self.pieces);
        chunks.clear();
        for &tier in tiers {
            for list in lists.reach(want.lane, tier).0 {
                let large =
                    heap.largest_first(list).take(depth).take_while(|&c| heap[c].size >= least);
                chunks.extend(large.map(|first| Hole { span: heap[first].span(), first, tier }));
            }
        }
        chunks.sort_unstable_by_key(|chunk| chunk.span.start);
        self.runs.clear();
        let mut end = 0;
        for &Hole { span, first: id, tier } in &*chunks {
            if span.start >= end {
                let reach = lists.reach(want.lane, tier);
                let after = |&id: &ChunkId| Some(heap[id].next).filter(|&n| reach.has(heap, n));
                end = heap[successors(Some(id), after).last().unwrap_or(id)].span().end;
                let first = run_start(heap, reach, id);
                let span = Span { start: round_up(heap[first].addr, want.align), end };
                self.runs.extend((span.len() > 0).then_some(Hole { span, first, tier }));
            }
        }
    }

    /// Takes from the smallest run that fits.
    pub fn take_fit(&self, lists: &mut FreeLists, size: u64) -> Option<ChunkId> {
        let fits = self.runs.iter().filter(|run| run.span.len() >= size);
        let run = fits.min_by_key(|run| run.span.len())?;
        Some(lists.take(run.part(run.span.start, size)))
    }

    /// Takes the pieces and chains them. Returns the first.
    pub fn take_pieces(&self, lists: &mut FreeLists) -> ChunkId {
        self.pieces.iter().rev().fold(ChunkId::NONE, |next, &piece| {
            let id = lists.take(piece);
            lists.heap.header_mut(id).piece = next;
            id
        })
    }
}
