//! What one lock guards, and the warm path: one critical section, no driver call and no host allocation.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::num::NonZeroU64;

use super::barrier::PastBarrier;
use super::blocks::Blocks;
use super::deferred::{DeferredFrees, Entry, Users};
use super::reclaim::{DEPTH, Scope};
use super::shards::Contention;
use super::{Config, Pool, Record, Stats, TagId};
use crate::arena::{Arena, Forecast, Header, Owner, Retention};
use crate::base::addr::{MAX_CAPACITY, round_up_size};
use crate::base::error::{Error, Result};
use crate::base::sync::{Counter, Lock, nanos};
use crate::base::wait::Waiters;
use crate::heap::{ChunkId, ListId, ensure};
use crate::order::lanes::LaneId;
use crate::order::timeline::Timeline;

/// When the last block goes, what the streams have freed is collected and merges. So a job that starts
/// over is placed as it was before, as on one stream. It happens once in this many allocations at most.
const RESET_PERIOD: u64 = 1024;

/// Aligned so that no other thread reads the cache lines that its own writes.
#[repr(align(128))]
pub(super) struct Shard {
    pub arena: Arena,
    pub blocks: Blocks,
    pub deferred: DeferredFrees,
    pub past_barrier: PastBarrier,
    pub contention: Contention,
    /// Threads that wait for a free.
    pub starved: Waiters,
    /// How often a lane has got new memory, or others' unfinished frees.
    pub handovers: u64,
    pub forecast: Option<Box<Forecast>>,
    /// Whether its last sleep dropped the contents.
    pub is_discarded: bool,
    /// The warm path serves smaller requests only. It follows from the forecast and the two below.
    warm_below: u64,
    is_lost: bool,
    is_asleep: bool,
    gives_back: bool,
    next_reset: u64,
}

/// What is left of a free once the lock is released.
#[derive(Clone, Copy)]
pub(super) enum Then {
    Nothing,
    Wake,
    Record,
    Collect,
    GiveBack(LaneId),
    /// Or not plain.
    NotFound,
}

impl Shard {
    pub fn new(config: &Config, tag: TagId, name: Option<Arc<str>>) -> Self {
        Self {
            arena: Arena::default(),
            blocks: Blocks::new(config.source.rounding(config.quantum), tag, name),
            deferred: DeferredFrees::default(),
            past_barrier: PastBarrier::default(),
            contention: Contention::default(),
            starved: Waiters::default(),
            handovers: 0,
            forecast: None,
            is_discarded: false,
            warm_below: u64::MAX,
            is_lost: false,
            is_asleep: false,
            next_reset: RESET_PERIOD,
            gives_back: config.source.retention() == Retention::None,
        }
    }

    /// Follows the loss of the device. Returns who waits.
    pub fn poison(&mut self) -> Waiters {
        (self.is_lost, self.warm_below) = (true, 0);
        self.starved.take()
    }

    pub fn set_asleep(&mut self, is_asleep: bool) {
        self.is_asleep = is_asleep;
        self.set_forecast(None);
    }

    pub fn set_forecast(&mut self, forecast: Option<Box<Forecast>>) {
        let unlogged = forecast.as_ref().map_or(u64::MAX, |forecast| forecast.least());
        self.warm_below = if self.is_lost || self.is_asleep { 0 } else { unlogged };
        self.forecast = forecast;
    }

    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    /// At most what its live blocks have of the device.
    pub fn in_use_on_device(&self) -> u64 {
        let in_use = if self.is_asleep { 0 } else { self.blocks.stats().in_use };
        in_use.saturating_sub(self.arena.host_in_use())
    }

    /// See [`Blocks::dismiss`].
    pub fn dismiss(&mut self, addr: u64, owner: Owner) -> Option<(ChunkId, u64)> {
        let (id, size) = self.blocks.dismiss(&mut self.arena, addr, owner)?;
        self.forecast.iter_mut().for_each(|forecast| forecast.note_freed(id));
        Some((id, size))
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Changes whenever memory comes free or changes hands.
    pub fn changes(&self) -> u64 {
        self.frees() + self.handovers
    }

    pub fn frees(&self) -> u64 {
        self.blocks.stats().allocations - self.blocks.stats().live_allocations
    }

    /// Frees a claim that counted as `size`, behind its own stream and `users`.
    #[cold]
    pub fn free_behind(&mut self, id: ChunkId, size: u64, mut users: Users) -> Then {
        users.fences.extend(self.blocks.take_extra(id).users.iter().map(Timeline::fence));
        if users.is_empty() {
            let lane = self.arena.heap()[id].header.lane;
            self.arena.free(id);
            return if self.gives_back { Then::GiveBack(lane) } else { self.after_free() };
        }
        self.blocks.count_pending(size, 0);
        self.blocks.raise_peak_pending();
        let is_due = self.deferred.push(&self.arena, id, size, users);
        if is_due || !self.starved.is_empty() { Then::Record } else { Then::Nothing }
    }

    #[cold]
    fn after_free(&mut self) -> Then {
        let Stats { allocations, live_allocations, .. } = self.blocks.stats();
        let is_spread = self.arena.lists.lanes.queued() > 1;
        if live_allocations == 0 && is_spread && allocations >= self.next_reset {
            self.next_reset = allocations + RESET_PERIOD;
            Then::Collect
        } else if self.starved.is_empty() {
            Then::Nothing
        } else {
            Then::Wake
        }
    }

    /// See [`DeferredFrees::settle`].
    pub fn settle(
        &mut self,
        count: usize,
        to: impl Fn(&mut Arena, &Entry) -> Option<(LaneId, u64)>,
    ) {
        self.blocks.count_pending(0, self.deferred.settle(&mut self.arena, count, to));
    }

    pub fn audit(&self) -> Result<(), &'static str> {
        self.blocks.audit(&self.arena)?;
        let heap = self.arena.heap();
        let claims: Vec<ChunkId> = heap.registered().chain(self.deferred.claims()).collect();
        ensure(claims.iter().all(|&id| heap[id].list == ListId::TAKEN), "a block is not free")?;
        ensure(self.deferred.bytes() <= self.blocks.stats().pending, "deferred frees are pending")?;
        // Other claims are with a debugging layer, or on their way in.
        let pins: u64 = self.arena.lists.lanes.all().map(|(_, lane)| lane.blocks()).sum();
        ensure(pins >= claims.len() as u64, "lanes count their blocks")?;
        self.arena.audit(&claims, pins == claims.len() as u64)
    }
}

/// This and `free_warm` are functions of their own with results that fit a register, so that their
/// callers' handling of errors costs them nothing.
#[inline(never)]
fn take_warm(
    shard: &Lock<Shard>,
    lane: LaneId,
    (bytes, size): (u64, u64),
    owner: Owner,
    id_ranges: &Counter,
) -> Option<NonZeroU64> {
    shard.try_with(|Shard { arena, blocks, warm_below, .. }| {
        (size < *warm_below && arena.headroom.note_request(size)).then_some(())?;
        let (id, header) = arena.take_bare(lane, arena.tier_of(size), size, size)?;
        let header = Header { owner, plain_owner: Some(owner), ..header };
        NonZeroU64::new(blocks.admit(arena, (id, header), (bytes, size), id_ranges))
    })?
}

#[inline(never)]
fn free_warm(shard: &Lock<Shard>, addr: u64, owner: Owner) -> Then {
    free_plain(shard, addr, owner, None)
}

#[inline(always)]
fn free_plain(shard: &Lock<Shard>, addr: u64, owner: Owner, lane: Option<LaneId>) -> Then {
    shard.with(|shard| {
        let Some(id) = shard.blocks.dismiss_plain(&mut shard.arena, addr, owner, lane) else {
            return Then::NotFound;
        };
        shard.arena.lists.give_warm(id);
        let is_done = shard.starved.is_empty() && shard.blocks.stats().live_allocations > 0;
        if is_done { Then::Nothing } else { shard.after_free() }
    })
}

impl Pool {
    /// Serves a stream from a free chunk within its reach, if one fits. The source splits.
    #[inline]
    pub fn allocate_warm(
        &self,
        lane: LaneId,
        timeline: &Arc<Timeline>,
        bytes: u64,
        owner: Owner,
    ) -> Option<NonZeroU64> {
        let (shard, lane) = self.shards.route(timeline, lane);
        (1..=MAX_CAPACITY).contains(&bytes).then_some(())?;
        let size = round_up_size(bytes, self.config.quantum);
        take_warm(shard, lane, (bytes, size), owner, &self.id_ranges)
            .or_else(|| self.take_patiently(shard, (lane, timeline), (bytes, size), owner))
    }

    /// What `take_warm` leaves out: waiting for the lock, headroom, and the other tier.
    #[inline(never)]
    fn take_patiently(
        &self,
        shard: &Lock<Shard>,
        (lane, timeline): (LaneId, &Arc<Timeline>),
        sizes: (u64, u64),
        owner: Owner,
    ) -> Option<NonZeroU64> {
        let take = |Shard { arena, blocks, warm_below, .. }: &mut Shard| {
            let id = (sizes.1 < *warm_below).then(|| arena.take(lane, sizes.1))??;
            let header = Header { owner, plain_owner: Some(owner), ..arena.heap()[id].header };
            NonZeroU64::new(blocks.admit(arena, (id, header), sizes, &self.id_ranges))
        };
        shard.try_with(take).unwrap_or_else(|| {
            let start = nanos();
            let (is_crowded, addr) =
                shard.with(|s| (s.contention.note_wait(lane, start, nanos()), take(s)));
            is_crowded.then(|| self.give_shard(timeline));
            addr
        })
    }

    /// Frees a block in the order of its own stream, and of those marked as using it.
    #[inline]
    pub fn free(&self, addr: u64, owner: Owner) -> Result<()> {
        let shard = self.shards.likeliest();
        match free_warm(shard, addr, owner) {
            Then::Nothing => Ok(()),
            then => self.free_slowly(shard, addr, owner, then),
        }
    }

    /// Frees a plain block if it is that stream's own, and returns whether it was.
    pub fn free_own(&self, lane: LaneId, timeline: &Timeline, addr: u64, owner: Owner) -> bool {
        let (shard, lane) = self.shards.route(timeline, lane);
        match free_plain(shard, addr, owner, Some(lane)) {
            Then::NotFound => return false,
            Then::Nothing => {}
            then => self.finish_free(shard, then),
        }
        true
    }

    #[cold]
    fn free_slowly(&self, shard: &Lock<Shard>, addr: u64, owner: Owner, then: Then) -> Result<()> {
        if matches!(then, Then::NotFound) && addr != 0 {
            return self.free_anywhere(addr, owner, Users::default());
        }
        self.finish_free(shard, then);
        Ok(())
    }

    /// Frees a buffer's block behind its other users.
    pub fn free_buffer(&self, addr: u64, users: Users) {
        let freed = match users.is_empty() {
            true => self.free(addr, Owner::Buffer),
            false => self.free_anywhere(addr, Owner::Buffer, users),
        };
        debug_assert!(freed.is_ok(), "only its buffer can free a block");
    }

    fn free_anywhere(&self, addr: u64, owner: Owner, mut users: Users) -> Result<()> {
        let freed = self.shards.search(|shard| {
            let (id, size) = shard.dismiss(addr, owner)?;
            Some(shard.free_behind(id, size, core::mem::take(&mut users)))
        });
        freed.map(|(shard, then)| self.finish_free(shard, then)).ok_or(Error::UnknownAddress(addr))
    }

    pub(super) fn finish_free(&self, shard: &Lock<Shard>, then: Then) {
        match then {
            Then::Nothing | Then::NotFound => return,
            Then::Wake => {}
            Then::Record => self.record_deferred(shard),
            Then::Collect => _ = self.observe(self.collect(shard, Scope::All, 2 * DEPTH)),
            // What stays in the lane is given back by a later call.
            Then::GiveBack(lane) => _ = self.observe(self.give_back(lane)),
        }
        shard.with(|shard| shard.starved.take()).wake();
    }

    /// Returns whether `user` is new to the block.
    pub fn mark_use(&self, addr: u64, owner: Owner, user: &Arc<Timeline>) -> Result<bool> {
        let marked = self.shards.search(|Shard { arena, blocks, .. }| {
            let id = arena.heap().find(addr)?;
            let lane = Some(arena.heap()[id].header).filter(|header| header.owner == owner)?.lane;
            if arena.lists.lanes[lane].follows(user) {
                return Some(false);
            }
            let users = &mut blocks.extra_mut(arena, id).users;
            let is_new = !users.iter().any(|known| Arc::ptr_eq(known, user));
            users.extend(is_new.then(|| user.clone()));
            Some(is_new)
        });
        marked.map(|(_, is_new)| is_new).ok_or(Error::UnknownAddress(addr))
    }

    pub fn record(&self, addr: u64) -> Option<Record> {
        let find =
            |s: &mut Shard| s.arena.heap().find(addr).map(|id| s.blocks.record(&s.arena, id));
        self.shards.search(find).map(|(_, record)| record)
    }

    /// Adds what `part` makes of each live block's record, in no useful order.
    pub fn records<T>(&self, into: &mut Vec<T>, part: impl Fn(Record) -> T) {
        self.shards.each(|Shard { arena, blocks, .. }| {
            into.extend(arena.heap().registered().map(|id| part(blocks.record(arena, id))));
        });
    }
}
