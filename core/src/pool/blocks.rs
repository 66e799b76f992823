//! Live blocks, and the warm path that makes and frees them: one critical section, no driver call
//! and no host allocation.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::num::NonZeroU64;

use super::stats::raise;
use super::{Pool, State};
use crate::base::addr::MAX_CAPACITY;
use crate::base::error::{Error, Result};
use crate::base::report::Allocation;
use crate::heap::{ChunkId, LaneId};
use crate::order::timeline::{Capture, Fence, Timeline};

/// Which front door a block left by. It can come back only by the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Owner {
    #[default]
    Raw,
    Buffer,
}

/// What is kept with a block's chunk. The chunk's stamp is the allocation's id.
#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    /// The lane that it was allocated for, and returns to.
    pub home: LaneId,
    /// A block in a view is a chunk by itself, at the view's address, and this starts the list of
    /// its home chunks. In those, it continues the list.
    pub piece: ChunkId,
    /// Its size less the size asked for.
    pub padding: u16,
    pub owner: Owner,
    /// Whether it has an entry in `State::marks`.
    pub marked: bool,
}

/// Who besides its own stream may still use a block that is being freed.
#[derive(Default)]
pub(crate) struct Users {
    pub fences: Vec<Fence>,
    pub graphs: Vec<Capture>,
}

/// What is left of a free once the lock is released.
enum Then {
    Nothing,
    Wake,
    Hasten,
    Refuse,
}

impl State {
    /// Makes a taken chunk a live block, and returns its address.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        id: ChunkId,
        piece: ChunkId,
        (home, bytes, owner): (LaneId, u64, Owner),
    ) -> u64 {
        let (addr, size) = (self.heap[id].addr, self.heap[id].size);
        self.stats.admit(size, bytes);
        raise(&mut self.high_water, self.stats.in_use);
        let block = Block { home, piece, padding: (size - bytes) as u16, owner, marked: false };
        self.heap.list(id, self.stats.allocations, block);
        self.lanes[home.index()].blocks += 1;
        addr
    }

    /// Ends a block's life. Its memory is still taken.
    #[inline(always)]
    fn dismiss(&mut self, addr: u64, owner: Owner) -> Option<ChunkId> {
        let id = self.heap.unlist(addr, |block| block.owner == owner)?;
        let chunk = &self.heap[id];
        self.stats.dismiss(chunk.size, chunk.size - u64::from(chunk.tag.padding));
        Some(id)
    }

    /// Frees a dismissed block's memory into `lane`, behind that lane's `ticket`.
    pub(super) fn recycle(&mut self, id: ChunkId, lane: LaneId, ticket: u64) {
        let Block { home, piece, .. } = self.heap[id].tag;
        self.lanes[home.index()].blocks -= 1;
        raise(&mut self.lanes[lane.index()].newest, ticket);
        self.free_chunks(id, piece, lane, ticket);
    }

    fn allocation(&self, id: ChunkId) -> Allocation {
        let chunk = &self.heap[id];
        let timeline = self.lanes[chunk.tag.home.index()].timeline.as_ref();
        Allocation {
            id: chunk.stamp,
            address: chunk.addr,
            requested_size: chunk.size - u64::from(chunk.tag.padding),
            allocated_size: chunk.size,
            stream: timeline.map_or(0, |timeline| timeline.id),
            site: None,
        }
    }

    #[cold]
    fn defer_marked(&mut self, id: ChunkId) -> bool {
        let marks = self.marks.remove(&id).unwrap_or_default();
        self.defer(
            id,
            Users { fences: marks.iter().map(Timeline::fence).collect(), graphs: Vec::new() },
        )
    }

    #[inline(always)]
    fn free_chunks(&mut self, id: ChunkId, piece: ChunkId, lane: LaneId, ticket: u64) {
        if piece == ChunkId::NONE {
            self.heap.free(id, lane, ticket);
        } else {
            self.leave_view(id, lane, ticket);
        }
    }
}

impl Pool {
    /// Serves a request from a free chunk within the lane's reach, if one fits.
    ///
    /// This and `free_warm` are functions of their own with results that fit a register, so that
    /// their callers' handling of errors costs them nothing.
    #[inline(never)]
    pub fn allocate_warm(&self, lane: LaneId, bytes: u64, owner: Owner) -> Option<NonZeroU64> {
        if !(1..=MAX_CAPACITY).contains(&bytes) {
            return None;
        }
        let size = (bytes + self.config.quantum - 1) & !(self.config.quantum - 1);
        self.state.with(|state| {
            if state.lost.is_some() {
                return None;
            }
            let id = state.take_best_fit(lane, size)?;
            NonZeroU64::new(state.admit(id, ChunkId::NONE, (lane, bytes, owner)))
        })
    }

    /// Frees a block in the order of its own stream, and of those marked as using it.
    #[inline]
    pub fn free(&self, addr: u64, owner: Owner) -> Result<()> {
        match self.free_warm(addr, owner) {
            Then::Nothing => Ok(()),
            then => self.finish_free(addr, then),
        }
    }

    #[inline(never)]
    fn free_warm(&self, addr: u64, owner: Owner) -> Then {
        self.state.with(|state| {
            let Some(id) = state.dismiss(addr, owner) else { return Then::Refuse };
            let block = state.heap[id].tag;
            if block.marked {
                return if state.defer_marked(id) { Then::Hasten } else { Then::Nothing };
            }
            let lane = &mut state.lanes[block.home.index()];
            (lane.blocks, lane.newest) = (lane.blocks - 1, lane.ticket());
            let ticket = lane.newest;
            state.free_chunks(id, block.piece, block.home, ticket);
            if state.starved.is_empty() { Then::Nothing } else { Then::Wake }
        })
    }

    #[cold]
    fn finish_free(&self, addr: u64, then: Then) -> Result<()> {
        match then {
            Then::Wake => self.wake_starved(),
            Then::Hasten => self.hasten(),
            Then::Refuse if addr != 0 => return Err(Error::UnknownAddress(addr)),
            Then::Refuse | Then::Nothing => {}
        }
        Ok(())
    }

    /// Frees a buffer's block behind its other users.
    pub fn free_behind(&self, addr: u64, users: Users) {
        if users.fences.is_empty() && users.graphs.is_empty() {
            let freed = self.free(addr, Owner::Buffer);
            debug_assert!(freed.is_ok(), "only its buffer can free a block");
        } else if self
            .state
            .with(|s| s.dismiss(addr, Owner::Buffer).is_some_and(|id| s.defer(id, users)))
        {
            self.hasten();
        }
    }

    #[cold]
    pub(super) fn wake_starved(&self) {
        self.state.with(|state| state.starved.take()).wake();
    }

    pub fn mark_use(&self, addr: u64, user: &Arc<Timeline>) -> Result<()> {
        self.state.with(|state| {
            let raw = state.heap.find(addr).filter(|&id| state.heap[id].tag.owner == Owner::Raw);
            let id = raw.ok_or(Error::UnknownAddress(addr))?;
            if !state.lanes[state.heap[id].tag.home.index()].follows(user) {
                state.heap.tag_mut(id).marked = true;
                let users = state.marks.entry(id).or_default();
                if !users.iter().any(|known| Arc::ptr_eq(known, user)) {
                    users.push(user.clone());
                }
            }
            Ok(())
        })
    }

    pub fn allocation(&self, addr: u64) -> Option<Allocation> {
        self.state.with(|state| state.heap.find(addr).map(|id| state.allocation(id)))
    }

    /// In no useful order.
    pub fn allocations(&self, into: &mut Vec<Allocation>) {
        self.state.with(|state| into.extend(state.heap.listed().map(|id| state.allocation(id))));
    }
}
