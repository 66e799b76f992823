//! What each lane has free, and how that passes to another.

use alloc::sync::Arc;

use super::Arena;
use super::lists::is_much;
use crate::base::addr::Span;
use crate::order::lanes::{LaneId, Lanes, VACANT};
use crate::order::timeline::Timeline;

impl Arena {
    #[inline(always)]
    pub fn lanes(&self) -> &Lanes {
        &self.lists.lanes
    }

    /// Their lists change only by the methods here and by claims.
    pub fn lanes_mut(&mut self) -> &mut Lanes {
        &mut self.lists.lanes
    }

    pub fn largest_free(&self, lane: LaneId) -> u64 {
        self.lists.largest(lane)
    }

    pub fn largest_on_device(&self, lane: LaneId) -> u64 {
        self.lists.largest_on_device(lane)
    }

    /// A lane's free chunks, without the addresses that have no page.
    pub fn free_memory(&self, lane: LaneId) -> impl Iterator<Item = Span> {
        let chunks = self.lists.chunks(lane, 0).map(|(id, _)| self.lists.heap[id].span());
        chunks.filter(move |span| lane != VACANT || self.table.pages().holds(span.start))
    }

    /// The same in bytes, over all the lanes that are `chosen`.
    pub fn free_bytes(&self, chosen: impl Fn(LaneId) -> bool) -> u64 {
        let lanes = self.lists.lanes.all().filter(|&(lane, _)| chosen(lane));
        lanes.flat_map(|(lane, _)| self.free_memory(lane)).map(Span::len).sum()
    }

    pub fn has_much_free(&self, lane: LaneId) -> bool {
        is_much(self.lists.largest(lane), self.table.pages())
    }

    /// Moves what `from` has freed up to the ticket `done` to the lane `to`.
    pub fn sweep(&mut self, from: LaneId, done: u64, to: LaneId) {
        self.lists.sweep(from, done, to);
    }

    /// See [`Lanes::close`].
    pub fn close_lane(&mut self, lane: LaneId) -> Option<Arc<Timeline>> {
        self.lists.close_lane(lane)
    }
}
