//! A block that several streams or a graph used is *deferred* when it is freed: it stays claimed,
//! merged with nothing, until only its own stream's work can be left.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::arena::Arena;
use crate::base::addr::WORTH_AN_EVENT;
use crate::heap::ChunkId;
use crate::order::lanes::LaneId;
use crate::order::timeline::Fence;
pub(crate) use crate::order::timeline::Users;

pub(super) struct Entry {
    claim: ChunkId,
    size: u64,
    /// The block's own lane, and where its stream stood at the free.
    pub lane: LaneId,
    pub ticket: u64,
    pub users: Users,
    /// Whether the users' events have been asked for.
    is_recorded: bool,
}

impl Entry {
    /// Where it can go if its other users are known to be done.
    pub fn if_done(&self) -> Option<(LaneId, u64)> {
        self.users.are_done().then_some((self.lane, self.ticket))
    }
}

#[derive(Default)]
pub(super) struct DeferredFrees {
    queue: VecDeque<Entry>,
    bytes: u64,
    /// The bytes deferred since events were last recorded for them.
    unrecorded: u64,
}

impl DeferredFrees {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// In the order in which `settle` comes to them.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.queue.iter()
    }

    pub fn claims(&self) -> impl Iterator<Item = ChunkId> {
        self.queue.iter().map(|entry| entry.claim)
    }

    /// Returns whether it is time to record events.
    pub fn push(&mut self, arena: &Arena, claim: ChunkId, size: u64, users: Users) -> bool {
        let lane = arena.heap()[claim].header.lane;
        let ticket = arena.lanes()[lane].ticket();
        self.queue.push_back(Entry { claim, size, lane, ticket, users, is_recorded: false });
        (self.bytes, self.unrecorded) = (self.bytes + size, self.unrecorded + size);
        self.unrecorded >= WORTH_AN_EVENT
    }

    /// How many of the newest blocks have had no events recorded yet, and the fences that need one.
    pub fn take_unrecorded(&mut self) -> (usize, Vec<Fence>) {
        let count = self.queue.iter().rev().take_while(|entry| !entry.is_recorded).count();
        self.queue.iter_mut().rev().take(count).for_each(|entry| entry.is_recorded = true);
        self.unrecorded = 0;
        (count, Fence::latest(self.queue.iter().rev().take(count).flat_map(|e| &e.users.fences)))
    }

    /// Looks at the first `count` blocks. One for which `destination` names a lane and a ticket is freed
    /// there, and the others go to the back. Returns the bytes freed.
    pub fn settle(
        &mut self,
        arena: &mut Arena,
        count: usize,
        destination: impl Fn(&mut Arena, &Entry) -> Option<(LaneId, u64)>,
    ) -> u64 {
        let before = self.bytes;
        for _ in 0..count.min(self.queue.len()) {
            let Some(entry) = self.queue.pop_front() else { break };
            match destination(arena, &entry) {
                Some((lane, ticket)) => {
                    self.bytes -= entry.size;
                    arena.free_into(entry.claim, lane, ticket);
                }
                None => self.queue.push_back(entry),
            }
        }
        before - self.bytes
    }
}
