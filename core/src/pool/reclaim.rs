//! Moves freed memory from the streams that last used it to those that want it.
//!
//! A block that several streams or a graph used is *deferred*: it stays taken, merged with nothing,
//! until only its own stream's work can be left.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::blocks::Users;
use super::lanes::CLEAN;
use super::{Pool, Request, State};
use crate::base::addr::WORTH_AN_EVENT;
use crate::base::error::{Error, Result};
use crate::heap::{ChunkId, LaneId};
use crate::order::timeline::Fence;

/// How many deferred blocks each deferred free looks at. More than one, so that the queue shrinks.
const LOOK_BACK: usize = 2;

pub(super) struct Deferred {
    pub block: ChunkId,
    /// On the block's own stream.
    ticket: u64,
    pub users: Users,
    /// Whether the users' events have been asked for.
    recorded: bool,
}

impl Deferred {
    fn has_graph(&self) -> bool {
        self.users.graphs.iter().any(|graph| graph.is_alive())
    }

    fn is_done(&self) -> bool {
        !self.has_graph() && self.users.fences.iter().all(Fence::is_done)
    }
}

/// Whose frees to collect.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    All,
    /// All but the requester's own, which it can use as they are. So a program with one stream
    /// never records an event, and is placed the same however fast the device runs.
    Except(LaneId),
    Abandoned,
}

impl State {
    /// Queues a dismissed block behind `users`. Returns whether it is time to `hasten`.
    pub(super) fn defer(&mut self, block: ChunkId, users: Users) -> bool {
        let ticket = self.lanes[self.heap[block].tag.home.index()].ticket();
        self.stats.add_pending(self.heap[block].size);
        self.deferred.push_back(Deferred { block, ticket, users, recorded: false });
        self.unhastened += self.heap[block].size;
        self.unhastened >= WORTH_AN_EVENT || !self.starved.is_empty()
    }

    /// Looks at the `count` oldest deferred blocks. One for which `destination` names a lane and a
    /// ticket is freed there; the others go to the back of the queue.
    fn settle(
        &mut self,
        count: usize,
        destination: impl Fn(&Self, &Deferred) -> Option<(LaneId, u64)>,
    ) {
        for _ in 0..count.min(self.deferred.len()) {
            let Some(entry) = self.deferred.pop_front() else { break };
            match destination(self, &entry) {
                Some((lane, ticket)) => {
                    self.stats.pending -= self.heap[entry.block].size;
                    self.recycle(entry.block, lane, ticket);
                }
                None => self.deferred.push_back(entry),
            }
        }
    }

    fn settle_finished(&mut self, count: usize) {
        self.settle(count, |state, entry| {
            entry.is_done().then(|| (state.heap[entry.block].tag.home, entry.ticket))
        });
    }

    /// For each stream in scope, the fence behind which all that it freed is free for everybody.
    fn outstanding(&mut self, scope: Scope) -> Vec<Fence> {
        self.disband();
        self.settle_finished(usize::MAX);
        let in_scope = |id: LaneId| {
            let lane = &self.lanes[id.index()];
            lane.is_shared()
                && match scope {
                    Scope::All => true,
                    Scope::Except(own) => id != own,
                    Scope::Abandoned => lane.is_abandoned(),
                }
        };
        let mut fences = Vec::new();
        for (id, lane) in self.lanes().filter(|&(id, _)| !self.heap.is_empty(id) && in_scope(id)) {
            debug_assert!(id != CLEAN);
            lane.fence(lane.newest).into_iter().for_each(|fence| fence.merge_into(&mut fences));
        }
        for entry in self.deferred.iter().filter(|entry| !entry.has_graph()) {
            let home = self.heap[entry.block].tag.home;
            let own = self.lanes[home.index()].fence(entry.ticket).filter(|_| in_scope(home));
            for fence in entry.users.fences.iter().cloned().chain(own) {
                fence.merge_into(&mut fences);
            }
        }
        fences
    }

    /// Moves what was freed behind `fence` or earlier to the lane `to`, leaving `keep` as it is.
    fn sweep(&mut self, fence: &Fence, keep: Option<LaneId>, to: LaneId) {
        let ticket = self.lanes[to.index()].ticket();
        let sources = self
            .lanes()
            .filter(|&(id, l)| Some(id) != keep && l.is_shared() && l.follows(&fence.timeline));
        let ready: Vec<ChunkId> = sources
            .flat_map(|(id, _)| self.heap.at_least(id, 0))
            .filter(|&id| self.heap[id].stamp <= fence.ticket)
            .collect();
        for id in ready {
            self.heap.relane(id, to, ticket);
            self.lanes[to.index()].newest = ticket;
        }
    }
}

/// Runs a wait, and tells whether it could be made: a capturing stream cannot be waited for.
pub(crate) fn unless_capturing(wait: Result<()>) -> Result<bool> {
    match wait {
        Err(Error::Capturing) => Ok(false),
        other => other.map(|()| true),
    }
}

impl Pool {
    /// Brings the figure for pending frees up to date. After a failure it merely stays too high.
    pub fn notice_finished_frees(&self) {
        if self.state.with(|state| !state.deferred.is_empty()) {
            let _ = self.observe(self.collect(Scope::All));
        }
    }

    /// Follows a deferred free. Its events are recorded at once: were they left to the next miss,
    /// they would stand behind all later work, and a host that runs ahead would grow the pool
    /// without end. Older blocks are polled, so that the queue stays short between misses.
    #[cold]
    pub(super) fn hasten(&self) {
        let (fresh, oldest, count) = self.state.with(|state| {
            let (mut fresh, mut oldest, mut count) = (Vec::new(), Vec::new(), 0);
            state.unhastened = 0;
            for entry in state.deferred.iter_mut().rev().take_while(|entry| !entry.recorded) {
                entry.recorded = true;
                entry.users.fences.iter().for_each(|fence| fence.merge_into(&mut fresh));
                count += LOOK_BACK;
            }
            let fences = state.deferred.iter().take(count).flat_map(|entry| &entry.users.fences);
            fences.for_each(|fence| fence.merge_into(&mut oldest));
            (fresh, oldest, count)
        });
        // The free itself has succeeded, and what fails here is asked again at the next miss.
        let _ = self.observe(fresh.iter().try_for_each(Fence::record));
        let _ = self.observe(oldest.iter().try_for_each(|fence| fence.poll().map(drop)));
        self.state.with(|state| state.settle_finished(count));
        self.wake_starved();
    }

    /// Makes the frees whose work is done available to every stream. Never blocks.
    pub(super) fn collect(&self, scope: Scope) -> Result<()> {
        self.reclaim(scope, |fence| fence.poll().map(drop))
    }

    /// The same, after waiting for the work.
    pub(super) fn drain(&self) -> Result<()> {
        self.reclaim(Scope::All, |fence| unless_capturing(fence.synchronize()).map(drop))
    }

    fn reclaim(&self, scope: Scope, advance: impl Fn(&Fence) -> Result<()>) -> Result<()> {
        let mut fences = self.state.with(|state| state.outstanding(scope));
        if fences.is_empty() {
            return Ok(());
        }
        fences.iter().try_for_each(advance)?;
        let keep = if let Scope::Except(own) = scope { Some(own) } else { None };
        self.state.with(|state| {
            state.settle_finished(usize::MAX);
            for fence in &mut fences {
                fence.ticket = fence.timeline.done();
                state.sweep(fence, keep, CLEAN);
            }
        });
        Ok(())
    }

    /// Makes the requester's stream wait for one other stream after another, taking over what each
    /// has freed, until `attempt` succeeds. The host does not wait.
    pub(super) fn borrow(
        &self,
        request: &Request<'_>,
        mut attempt: impl FnMut() -> Result<Option<u64>>,
    ) -> Result<Option<u64>> {
        let mut granted: Vec<Fence> = Vec::new();
        for fence in self.state.with(|state| state.outstanding(Scope::Except(request.lane))) {
            if !unless_capturing(fence.order(request.timeline))? {
                continue;
            }
            granted.push(fence.clone());
            let is_ordered = |fence: &Fence| {
                let covers = |g: &Fence| {
                    Arc::ptr_eq(&g.timeline, &fence.timeline) && g.ticket >= fence.ticket
                };
                fence.is_done()
                    || Arc::ptr_eq(&fence.timeline, request.timeline)
                    || granted.iter().any(covers)
            };
            self.state.with(|state| {
                state.borrows += 1;
                state.sweep(&fence, Some(request.lane), request.lane);
                state.settle(usize::MAX, |state, entry| {
                    let home = &state.lanes[state.heap[entry.block].tag.home.index()];
                    let own = home.fence(entry.ticket);
                    let ordered = entry.users.fences.iter().chain(&own).all(is_ordered);
                    (ordered && home.is_shared() && !entry.has_graph())
                        .then(|| (request.lane, request.timeline.ticket()))
                });
            });
            if let Some(addr) = attempt()? {
                return Ok(Some(addr));
            }
        }
        Ok(None)
    }
}
