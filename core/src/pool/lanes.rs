//! What the heap's lanes mean: who may reuse a free chunk at once.
//!
//! A stream's lane holds what was freed on it, stamped with the ticket behind which it is free for
//! everybody. Until then only that stream may take it, and needs no event to do so.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use super::blocks::Block;
use super::reclaim::Scope;
use super::{Pool, State};
use crate::base::error::Result;
use crate::device::DeviceStream;
use crate::heap::{Heap, LaneId};
use crate::order::timeline::{Fence, Timeline};

/// Memory that no work uses. Anyone may take it.
pub(super) const CLEAN: LaneId = LaneId(0);
/// Reserved addresses with no page behind them; for the kind `region`, memory not yet carved.
pub(super) const VACANT: LaneId = LaneId(1);

/// Names a private pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PrivateKey {
    /// One that the user made.
    Named(u64),
    /// The one that holds the buffers made during this capture.
    Capture(u64),
}

#[derive(Default)]
pub(super) enum Role {
    /// `CLEAN`, `VACANT`, or a lane that waits to be used again.
    #[default]
    None,
    Stream,
    /// One stream's part of a private pool. It stays private while any keeper is alive.
    Private {
        key: PrivateKey,
        keepers: Vec<Weak<()>>,
    },
    /// Was private. Its memory rejoins the pool like any stream's.
    Disbanded,
}

#[derive(Default)]
pub(super) struct Lane {
    pub role: Role,
    /// Whose tickets the lane's stamps are. Only a lane without a role has none.
    pub timeline: Option<Arc<Timeline>>,
    /// Blocks that will return here, and allocations under way.
    pub blocks: u64,
    /// No stamp in the lane is above this.
    pub newest: u64,
}

impl Lane {
    #[inline(always)]
    pub fn ticket(&self) -> u64 {
        self.timeline.as_ref().map_or(0, |timeline| timeline.ticket())
    }

    pub fn fence(&self, ticket: u64) -> Option<Fence> {
        self.timeline.clone().map(|timeline| Fence { timeline, ticket })
    }

    pub fn follows(&self, timeline: &Arc<Timeline>) -> bool {
        self.timeline.as_ref().is_some_and(|own| Arc::ptr_eq(own, timeline))
    }

    /// Whether other streams may have its memory once the work is done.
    pub fn is_shared(&self) -> bool {
        matches!(self.role, Role::Stream | Role::Disbanded)
    }

    /// Whether nobody can allocate from it again. With no handle left, only the pool can clone a
    /// timeline, and does so under the lock.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.role, Role::Disbanded)
            || self.timeline.as_ref().is_some_and(|timeline| Arc::strong_count(timeline) == 1)
    }
}

/// Makes `CLEAN` and `VACANT` in a new heap.
pub(super) fn fixed(heap: &mut Heap<Block>) -> Vec<Lane> {
    [CLEAN, VACANT].map(|_| heap.add_lane()).iter().map(|_| Lane::default()).collect()
}

impl State {
    pub(super) fn lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        (0..).map(LaneId).zip(&self.lanes)
    }

    /// A fence behind all work queued so far, on every stream.
    pub(super) fn all_fences(&self) -> Vec<Fence> {
        let streams = self.lanes.iter().filter(|lane| matches!(lane.role, Role::Stream));
        streams.filter_map(|lane| lane.fence(lane.ticket())).collect()
    }

    /// The lane of a live block.
    pub(super) fn home_of(&self, addr: u64) -> Option<LaneId> {
        self.heap.find(addr).map(|id| self.heap[id].tag.home)
    }

    pub(super) fn largest_shared_block(&self) -> u64 {
        let shared = self.lanes().filter(|(id, lane)| *id == CLEAN || lane.is_shared());
        shared.map(|(id, _)| self.heap.largest(id)).max().unwrap_or(0)
    }

    /// Ends the private pools that nothing keeps any more.
    pub(super) fn disband(&mut self) {
        for lane in &mut self.lanes {
            if let Role::Private { keepers, .. } = &mut lane.role {
                keepers.retain(|keeper| keeper.strong_count() > 0);
                if keepers.is_empty() {
                    lane.role = Role::Disbanded;
                }
            }
        }
    }

    fn stream_lane(&self, id: u64) -> Option<(LaneId, Arc<Timeline>)> {
        self.lanes().find_map(|(index, lane)| match (&lane.role, &lane.timeline) {
            (Role::Stream, Some(timeline)) if timeline.id == id => Some((index, timeline.clone())),
            _ => None,
        })
    }

    fn open_lane(&mut self, role: Role, timeline: &Arc<Timeline>) -> LaneId {
        let spare = self.lanes().skip(VACANT.index() + 1).find(|(_, lane)| lane.timeline.is_none());
        let id = spare.map(|(id, _)| id).unwrap_or_else(|| {
            self.lanes.push(Lane::default());
            self.heap.add_lane()
        });
        self.lanes[id.index()] =
            Lane { role, timeline: Some(timeline.clone()), blocks: 0, newest: 0 };
        id
    }
}

impl Pool {
    /// The lane and timeline of the stream with this backend id, if the pool knows it.
    pub fn stream_lane(&self, id: u64) -> Option<(LaneId, Arc<Timeline>)> {
        self.state.with(|state| state.stream_lane(id))
    }

    /// The same, made now if the stream is new.
    pub fn adopt(&self, stream: Arc<dyn DeviceStream>) -> Result<(LaneId, Arc<Timeline>)> {
        let fresh = Arc::new(Timeline::new(stream));
        if let Some(known) = self.stream_lane(fresh.id) {
            return Ok(known);
        }
        self.make_room_for_lane()?;
        Ok(self.state.with(|state| {
            let known = state.stream_lane(fresh.id);
            known.unwrap_or_else(|| (state.open_lane(Role::Stream, &fresh), fresh.clone()))
        }))
    }

    /// A program that keeps making and dropping streams or graphs must not keep all their lanes.
    fn make_room_for_lane(&self) -> Result<()> {
        self.collect(Scope::Abandoned).map(|()| self.close_idle_lanes())
    }

    /// Lets go of streams that have no handle, no block and no unfinished free.
    pub(super) fn close_idle_lanes(&self) {
        let closed: Vec<Lane> = self.state.with(|state| {
            let lanes = (0..).map(LaneId).zip(&mut state.lanes);
            lanes
                .filter(|(id, l)| l.is_abandoned() && l.blocks == 0 && state.heap.is_empty(*id))
                .map(|(_, lane)| core::mem::take(lane))
                .collect()
        });
        // Outside the lock, since this may destroy the driver's stream.
        drop(closed);
    }

    pub fn all_fences(&self) -> Vec<Fence> {
        self.state.with(|state| state.all_fences())
    }

    /// Runs `allocate` with this stream's lane of a private pool, which `keepers` now keep too.
    pub fn with_private_lane(
        &self,
        (key, keepers): (PrivateKey, &[Weak<()>]),
        timeline: &Arc<Timeline>,
        allocate: impl FnOnce(LaneId) -> Result<u64>,
    ) -> Result<u64> {
        let is_it = |lane: &Lane| {
            matches!(lane.role, Role::Private { key: own, .. } if own == key)
                && lane.follows(timeline)
        };
        let find =
            |state: &mut State| state.lanes().find(|(_, lane)| is_it(lane)).map(|(id, _)| id);
        if self.state.with(find).is_none() {
            self.observe(self.make_room_for_lane())?;
        }
        let id = self.state.with(|state| {
            let known = find(state);
            let role = Role::Private { key, keepers: Vec::new() };
            let id = known.unwrap_or_else(|| state.open_lane(role, timeline));
            let lane = &mut state.lanes[id.index()];
            if let Role::Private { keepers: own, .. } = &mut lane.role {
                own.retain(|old| !keepers.iter().any(|new| new.ptr_eq(old)));
                own.extend_from_slice(keepers);
            }
            lane.blocks += 1;
            id
        });
        let result = allocate(id);
        self.state.with(|state| state.lanes[id.index()].blocks -= 1);
        result
    }
}
