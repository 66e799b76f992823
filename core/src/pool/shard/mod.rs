//! What one lock guards.

mod warm;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::barrier::PastBarrier;
use super::blocks::Blocks;
use super::deferred::{DeferredFrees, Entry, Users};
use super::shards::Contention;
use super::{Config, Stats, TagId};
use crate::arena::{Arena, Forecast, Owner, Retention};
use crate::base::wait::Waiters;
use crate::heap::{ChunkId, ListId, ensure};
use crate::order::lanes::LaneId;
use crate::order::timeline::Timeline;

/// When the last block goes, what the streams have freed is collected and merges. So a job that starts
/// over is placed as it was before, as on one stream. It happens once in this many allocations at most.
const RESET_PERIOD: u64 = 1024;

/// The public fields are parts that keep their own invariants.
///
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
    handovers: u64,
    forecast: Option<Box<Forecast>>,
    /// Whether its last sleep dropped the contents.
    is_discarded: bool,
    /// The warm path serves smaller requests only. It follows from the forecast and the next two.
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

    pub fn set_discarded(&mut self, is_discarded: bool) {
        self.is_discarded = is_discarded;
    }

    pub fn is_discarded(&self) -> bool {
        self.is_discarded
    }

    pub fn forget_forecast(&mut self) {
        self.set_forecast(None);
    }

    /// The device is full, so what the shard has of it now is all that it can have.
    pub fn note_overflow(&mut self, granule: u64) {
        let room = self.arena.table().pages().on_device().now;
        let mut forecast = self.forecast.take().unwrap_or_else(|| Forecast::new(room, granule));
        forecast.note_overflow(room);
        self.set_forecast(Some(forecast));
    }

    pub fn foresees(&self, size: u64) -> bool {
        self.forecast.as_ref().is_some_and(|forecast| size >= forecast.least())
    }

    /// Enters a request in the forecast. Returns how much of it should go to the host, and its number.
    pub fn foresee(&mut self, size: u64, now: u64) -> Option<(u64, u64)> {
        let forecast = self.forecast.as_mut()?;
        let level = self.blocks.stats().in_use.saturating_add(size);
        let next = forecast.next(size, (level, self.arena.host_in_use()), now);
        if forecast.is_stale() {
            self.forget_forecast();
        }
        Some(next)
    }

    /// The request with that number got this claim.
    pub fn note_foreseen(&mut self, claim: ChunkId, number: u64) {
        self.forecast.iter_mut().for_each(|forecast| forecast.note_admitted(claim, number));
    }

    fn set_forecast(&mut self, forecast: Option<Box<Forecast>>) {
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

    pub fn note_handover(&mut self) {
        self.handovers += 1;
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
        let is_spread = self.arena.lanes().queued() > 1;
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
        let pins: u64 = self.arena.lanes().all().map(|(_, lane)| lane.blocks()).sum();
        ensure(pins >= claims.len() as u64, "lanes count their blocks")?;
        self.arena.audit(&claims, pins == claims.len() as u64)
    }
}
