//! Everything that is tried before an allocation fails, cheapest first, for every kind of allocator:
//!
//! 1. collect other streams' finished frees;
//! 2. grow within the slack; else move pages; else grow within the limit;
//! 3. where pages cannot move, release what is free and grow anew;
//! 4. borrow from other streams, behind a wait on the device;
//! 5. wait on the host for pending frees, and release what is then free;
//! 6. empty the other shards, take headroom back, and empty the quarantine;
//! 7. call the spill hook;
//! 8. wait for other threads to free something, if asked to.
//!
//! Borrowing comes late, and never just to keep the slack: a wait that the program did not ask for
//! costs overlap, and can deadlock streams that talk to other devices.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::place::Attempt;
use super::reclaim::{ALL, DEPTH, Scope, borrow};
use super::{Pool, Request, Shard};
use crate::arena::{Retention, Want};
use crate::base::error::{Error, OutOfMemory, OutOfMemoryKind, Result};
use crate::base::sync::{Hook, Lock};
use crate::heap::ChunkId;
use crate::order::lanes::CLEAN;
use crate::vm::regions::refuse_visitor;

/// How often to start again because other threads freed or borrowed memory during the climb.
const RACE_RETRIES: u32 = 16;
/// How often in a row the spill hook may claim success while no less memory is live. It may be
/// right: other threads can take what it frees, and it can free memory that is not ours.
const FRUITLESS_SPILLS: u32 = 8;
/// Blocks get no headroom once less than this fraction of the ceiling is left.
const SHORT: u64 = 16;

impl Pool {
    /// Returns a claim and its shard.
    pub(super) fn serve(
        &self,
        request: &Request<'_>,
        want: Want,
    ) -> Result<(&Lock<Shard>, ChunkId)> {
        #[cfg(feature = "std")]
        let mut deadline = None;
        let (mut retries, mut fruitless, source) = (0, 0, &self.config.source);
        loop {
            let (shard, lane) = match request.is_private {
                true => (self.shards.first(), request.lane),
                false => self.shards.route(request.timeline, request.lane),
            };
            let local = Want { lane, ..want };
            let (taken, mut before) = shard.with(|shard| {
                let taken = (!shard.is_lost()).then(|| source.take(&mut shard.arena, &local));
                (taken.flatten(), (shard.changes(), shard.frees()))
            });
            if let Some(claim) = taken {
                return Ok((shard, claim));
            }
            refuse_visitor()?;
            let mut attempt = Attempt::new(self, shard, local, Some(request.timeline))?;
            let ceiling = attempt.ceiling();
            if want.size <= ceiling {
                if let Some(claim) = self.climb(request, &mut attempt, want.size)? {
                    return Ok((shard, claim));
                }
                if self.shards.are_several() {
                    before = (self.sum(Shard::changes), self.sum(Shard::frees));
                    if let Some(found) = self.climb_merged(request, want)? {
                        return Ok(found);
                    }
                }
                let flush = || request.flush.map_or(Ok(false), |flush| flush());
                if self.revoke_headroom() || (self.in_use() + want.size <= ceiling && flush()?) {
                    continue;
                }
            }
            let report = self.failure(request.bytes, want.size, &attempt, ceiling);
            if report.kind != OutOfMemoryKind::NeverFits {
                let has_room = report.free + report.held >= want.size;
                if has_room && retries < RACE_RETRIES && self.sum(Shard::changes) != before.0 {
                    retries += 1;
                    continue;
                }
                if fruitless < FRUITLESS_SPILLS && self.spill(&report) {
                    fruitless = if self.in_use() < report.in_use { 0 } else { fruitless + 1 };
                    continue;
                }
                #[cfg(feature = "std")]
                if self.wait_for_free(before.1, &mut deadline) {
                    continue;
                }
            }
            return Err(Error::OutOfMemory(Box::new(report)));
        }
    }

    /// Rungs 1 to 5, in one shard.
    fn climb(
        &self,
        request: &Request<'_>,
        attempt: &mut Attempt<'_>,
        size: u64,
    ) -> Result<Option<ChunkId>> {
        let (shard, lane, retention) =
            (attempt.shard(), attempt.lane(), self.config.source.retention());
        let is_captured =
            || Ok::<_, Error>(request.is_private || request.timeline.stream.capture()?.is_some());
        let ceiling = attempt.ceiling();
        shard.with(|Shard { arena, blocks, .. }| {
            let is_short = blocks.stats().in_use + size > ceiling - ceiling / SHORT;
            arena.headroom.review(is_short, blocks.stats().allocations);
        });
        self.collect(shard, Scope::Except(lane), DEPTH)?;
        match retention {
            Retention::UntilIdle if !is_captured()? => self.release_idle()?,
            Retention::None => [CLEAN, lane].into_iter().try_for_each(|id| self.give_back(id))?,
            _ => {}
        }
        if let Some(claim) = attempt.place()? {
            return Ok(Some(claim));
        }
        // Waiting for streams is no use if the live blocks alone leave no room.
        if self.in_use() + size > attempt.ceiling() {
            return Ok(None);
        }
        if attempt.may_move() {
            self.collect(shard, Scope::Except(lane), ALL)?;
        } else {
            self.collect(shard, Scope::All, ALL)?;
            self.release_clean(shard)?;
        }
        if let Some(claim) = attempt.place()? {
            return Ok(Some(claim));
        }
        if retention == Retention::UntilTrim
            && !is_captured()?
            && let Some(claim) = borrow(shard, (lane, request.timeline), || attempt.place())?
        {
            return Ok(Some(claim));
        }
        self.drain(shard)?;
        if let Some(claim) = attempt.place()? {
            return Ok(Some(claim));
        }
        self.release_all_clean(shard)?;
        attempt.place()
    }

    /// Sends all streams back to the first shard, gives that the others' free pages, and climbs there.
    /// What is left in the others lies in pages that are partly in use.
    fn climb_merged(
        &self,
        request: &Request<'_>,
        want: Want,
    ) -> Result<Option<(&Lock<Shard>, ChunkId)>> {
        if self.in_use() + want.size > self.ceiling() {
            return Ok(None);
        }
        self.shards.set_merged(true);
        let (first, others) = (self.shards.first(), Vec::from_iter(self.shards.all().skip(1)));
        others.iter().try_for_each(|shard| {
            self.drain(shard).and_then(|()| self.release_clean(shard)).map(drop)
        })?;
        let mut attempt = Attempt::new(self, first, want, Some(request.timeline))?;
        if let Some(claim) = self.climb(request, &mut attempt, want.size)? {
            return Ok(Some((first, claim)));
        }
        for shard in others.into_iter().filter(|_| !request.is_private) {
            let lane = shard.with(|shard| shard.arena.lanes_mut().open_unnamed(request.timeline));
            let attempt = Attempt::new(self, shard, Want { lane, ..want }, Some(request.timeline));
            let placed = attempt.and_then(|mut attempt| attempt.place());
            let closed = shard.with(|shard| {
                shard.arena.lanes_mut()[lane].unpin();
                shard.arena.close_lane(lane)
            });
            drop(closed);
            if let Some(claim) = placed? {
                return Ok(Some((shard, claim)));
            }
        }
        Ok(None)
    }

    /// Cuts live blocks down to their size. Returns whether any may have had headroom.
    fn revoke_headroom(&self) -> bool {
        let revoke = |Shard { arena, blocks, .. }: &mut Shard| {
            let had_some = arena.headroom.revoke();
            for id in Vec::from_iter(arena.heap().registered().take_while(|_| had_some)) {
                arena.shrink(id, blocks.size_for(arena.heap()[id].word()));
            }
            had_some
        };
        self.shards.all().filter(|shard| shard.with(revoke)).count() > 0
    }

    /// Calls the hook, unless this allocation comes from it. Returns whether to try again.
    fn spill(&self, report: &OutOfMemory) -> bool {
        let Some(hook) = &self.config.choices.spill else { return false };
        !Hook::Spill.is_running() && Hook::Spill.run(|| hook(report))
    }

    /// Waits until there have been more than `seen` frees. Returns whether to try again.
    #[cfg(feature = "std")]
    fn wait_for_free(&self, seen: u64, deadline: &mut Option<crate::base::wait::Deadline>) -> bool {
        use core::task::Poll;

        use crate::base::wait::Deadline;

        /// No free announces the end of a graph, or of another process's hold on the device.
        const RECHECK: core::time::Duration = core::time::Duration::from_millis(50);

        let left =
            deadline.get_or_insert(Deadline::after(self.config.choices.patience)).remaining();
        if left.is_zero() {
            return false;
        }
        Deadline::after(left.min(RECHECK)).block_on(|waker| {
            let frees = |shard: &mut Shard| {
                shard.starved.register(waker);
                (!shard.is_lost()).then(|| shard.frees())
            };
            let frees: Option<u64> = self.shards.all().map(|shard| shard.with(frees)).sum();
            if frees == Some(seen) { Poll::Pending } else { Poll::Ready(()) }
        });
        true
    }
}
