//! Free memory as one request sees it: its own lane and the clean one, taken together.

use super::State;
use super::lanes::{CLEAN, VACANT};
use crate::base::addr::{QUANTUM, Span, round_up};
use crate::heap::{ChunkId, LaneId};

/// A run of neighbouring chunks within a request's reach.
#[derive(Clone, Copy)]
pub(super) struct Hole {
    /// Starts at the request's alignment.
    pub span: Span,
    pub first: ChunkId,
}

/// A part of a hole. `first` is the hole's.
pub(super) type Piece = Hole;

impl State {
    fn is_within_reach(&self, id: ChunkId, lane: LaneId) -> bool {
        self.heap[id].lane == lane || self.heap[id].lane == CLEAN
    }

    /// The chunks within reach that lead up to `id`, nearest first.
    pub(super) fn run_before(&self, id: ChunkId, lane: LaneId) -> impl Iterator<Item = ChunkId> {
        core::iter::successors(Some(self.heap[id].prev), |&id| Some(self.heap[id].prev))
            .take_while(move |&id| self.is_within_reach(id, lane))
    }

    /// Takes from the best fit of the two lanes.
    #[inline(always)]
    pub(super) fn take_best_fit(&mut self, lane: LaneId, size: u64) -> Option<ChunkId> {
        if !self.heap.is_empty(CLEAN) {
            return self.take_from_either(lane, size);
        }
        let fit = self.heap.choose(lane, size, VACANT)?;
        self.heap.take_start(lane, fit, size);
        Some(fit)
    }

    #[inline(never)]
    fn take_from_either(&mut self, lane: LaneId, size: u64) -> Option<ChunkId> {
        let heap = &self.heap;
        let fit = match (heap.choose(lane, size, VACANT), heap.choose(CLEAN, size, VACANT)) {
            (Some(own), Some(clean)) if heap[clean].size < heap[own].size => clean,
            (own, clean) => own.or(clean)?,
        };
        if self.is_within_reach(heap[fit].prev, lane) {
            return Some(self.take_from_run(fit, lane, size, QUANTUM));
        }
        self.heap.take_start(heap[fit].lane, fit, size);
        Some(fit)
    }

    /// The two lanes do not merge, so this starts in a free neighbour rather than leave it behind.
    fn take_from_run(&mut self, fit: ChunkId, lane: LaneId, size: u64, align: u64) -> ChunkId {
        let from = self.run_before(fit, lane).next().unwrap_or(fit);
        self.heap.take(from, Span::at(round_up(self.heap[from].addr, align), size))
    }

    /// Like `take_best_fit`, for any alignment.
    pub(super) fn take_aligned(&mut self, lane: LaneId, size: u64, align: u64) -> Option<ChunkId> {
        let heap = &self.heap;
        let best = |size| {
            let fits = [lane, CLEAN].into_iter().filter_map(|lane| heap.best_fit(lane, size));
            fits.min_by_key(|&id| (heap[id].size, heap[id].addr))
        };
        let holds =
            |&id: &ChunkId| round_up(heap[id].addr, align) - heap[id].addr + size <= heap[id].size;
        let fit = Some(best(size)?).filter(holds).or_else(|| best(size + align - QUANTUM))?;
        Some(self.take_from_run(fit, lane, size, align))
    }

    /// Lists in `self.holes`, in address order, each run that has a chunk of at least `least` bytes.
    pub(super) fn find_holes(&mut self, lane: LaneId, least: u64, align: u64) {
        let mut holes = core::mem::take(&mut self.holes);
        holes.clear();
        let heap = &self.heap;
        for id in heap.at_least(lane, least).chain(heap.at_least(CLEAN, least)) {
            // A run is listed once, for the first of its large chunks.
            let mut before = self.run_before(id, lane);
            let Some(first) = before.try_fold(id, |_, id| (heap[id].size < least).then_some(id))
            else {
                continue;
            };
            let mut last = id;
            while self.is_within_reach(heap[last].next, lane) {
                last = heap[last].next;
            }
            let span =
                Span { start: round_up(heap[first].addr, align), end: heap[last].span().end };
            if span.len() > 0 {
                holes.push(Hole { span, first });
            }
        }
        holes.sort_unstable_by_key(|hole| hole.span.start);
        self.holes = holes;
    }

    /// Takes from the smallest listed hole that fits.
    pub(super) fn take_from_holes(&mut self, size: u64) -> Option<ChunkId> {
        let fits = self.holes.iter().filter(|hole| hole.span.len() >= size);
        let hole = *fits.min_by_key(|hole| hole.span.len())?;
        Some(self.heap.take(hole.first, Span::at(hole.span.start, size)))
    }
}
