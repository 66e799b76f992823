//! A listing of the pool's memory, for the snapshots that bindings give.

use alloc::vec::Vec;

use super::{Pool, Shard};
use crate::base::addr::Span;
use crate::order::lanes::{LaneId, PrivateKey};

/// A run of the pool's bytes that are all in one state. For bindings.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// For a block of moved pages, where its user sees it. Their homes are then not listed.
    pub address: u64,
    /// With any headroom, and what follows of its guards.
    pub size: u64,
    pub state: ExtentState,
    /// The `PrivatePool::id` of the pool that keeps it.
    pub private_pool: Option<u64>,
}

/// What a debugging layer holds back after a free is not listed.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtentState {
    Free,
    Pending,
    Live,
}

impl Pool {
    pub fn extents(&self) -> Vec<Extent> {
        let mut extents = Vec::new();
        self.shards.each(|Shard { arena, deferred, .. }| {
            let (heap, lanes) = (arena.heap(), &arena.lists.lanes);
            let mut list = |span: Span, lane: LaneId, state| {
                let private_pool = match lanes[lane].private_key() {
                    Some(PrivateKey::Named(id)) => Some(id),
                    _ => None,
                };
                extents.push(Extent { address: span.start, size: span.len(), state, private_pool });
            };
            let live = heap.registered().map(|id| (id, ExtentState::Live));
            for (id, state) in live.chain(deferred.claims().map(|id| (id, ExtentState::Pending))) {
                list(heap[id].span(), heap[id].tag.lane, state);
            }
            for (lane, _) in lanes.all() {
                arena.free_memory(lane).for_each(|span| list(span, lane, ExtentState::Free));
            }
        });
        extents.sort_unstable_by_key(|extent| extent.address);
        extents
    }
}
