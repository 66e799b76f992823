//! Everything that is tried before an allocation fails, for every kind of allocator: the rungs, cheapest
//! first; then taking headroom back, emptying the quarantine and calling the spill hook; and last, if
//! asked to, waiting for other threads to free something.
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

/// Each does what it says, and then has the source place the request: in free memory, by growth within
/// the slack, by a move, or by growth within the limit.
#[derive(Clone, Copy, PartialEq)]
enum Rung {
    /// Collects some other streams' finished frees.
    Collect,
    /// Collects all. Where pages cannot move, releases what is free.
    CollectAll,
    /// Releases other shards' free pages, and looks in their holes.
    OtherShards,
    /// Takes other streams' unfinished frees, behind a wait on the device.
    Borrow,
    /// Waits for those on the host.
    Drain,
    /// Releases what is then free, and looks at every hole.
    Release,
    /// Waits for other shards' frees too.
    DrainOtherShards,
}

/// A claim and its shard.
pub(super) type Placed<'a> = (&'a Lock<Shard>, ChunkId);

impl Pool {
    pub(super) fn serve(&self, request: &Request<'_>, want: Want) -> Result<Placed<'_>> {
        #[cfg(feature = "std")]
        let mut deadline = None;
        let (mut retries, mut fruitless) = (0, 0);
        loop {
            let first = (self.shards.first(), request.lane);
            let (shard, lane) = if request.is_private {
                first
            } else {
                self.shards.route(request.timeline, request.lane)
            };
            // After a merge, what a moved stream frees still lands in its own shard.
            let former = self
                .shards
                .own(request.timeline)
                .filter(|_| !request.is_private && core::ptr::eq(shard, first.0));
            let take = |(shard, lane): (&'_ Lock<Shard>, _)| {
                shard.with(|s| {
                    (!s.is_lost())
                        .then(|| self.config.source.take(&mut s.arena, &Want { lane, ..want }))?
                })
            };
            if let Some(placed) =
                [(shard, lane)].into_iter().chain(former).find_map(|at| Some((at.0, take(at)?)))
            {
                return Ok(placed);
            }
            refuse_visitor()?;
            let mut attempt =
                Attempt::new(self, shard, Want { lane, ..want }, Some(request.timeline))?;
            let (ceiling, mut before) = (attempt.ceiling(), (0, 0));
            if want.size <= ceiling {
                use Rung::*;
                for rung in
                    [Collect, CollectAll, OtherShards, Borrow, Drain, Release, DrainOtherShards]
                {
                    if let Some(placed) = self.try_rung(rung, request, &mut attempt)? {
                        return Ok(placed);
                    }
                    // Before this look at the live blocks, so that no later free goes unnoticed.
                    if rung == Collect {
                        before = (self.sum(Shard::changes), self.sum(Shard::frees));
                    }
                    // Waiting for streams is no use if the live blocks alone leave no room.
                    if self.in_use() + want.size > attempt.ceiling() {
                        break;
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

    fn try_rung<'a>(
        &'a self,
        rung: Rung,
        request: &Request<'_>,
        attempt: &mut Attempt<'a, '_>,
    ) -> Result<Option<Placed<'a>>> {
        let (shard, Want { lane, size, .. }) = (attempt.shard(), attempt.want());
        let retention = self.config.source.retention();
        let is_captured =
            || Ok::<_, Error>(request.is_private || request.timeline.stream.capture()?.is_some());
        match rung {
            Rung::Collect => {
                let short = attempt.ceiling() - attempt.ceiling() / SHORT;
                shard.with(|Shard { arena, blocks, .. }| {
                    arena
                        .headroom
                        .review(blocks.stats().in_use + size > short, blocks.stats().allocations);
                });
                self.collect(shard, Scope::Except(lane), DEPTH)?;
                match retention {
                    Retention::UntilIdle if !is_captured()? => self.release_idle()?,
                    Retention::None => self.give_back(CLEAN).and_then(|()| self.give_back(lane))?,
                    _ => {}
                }
            }
            Rung::CollectAll if attempt.may_move() => {
                self.collect(shard, Scope::Except(lane), ALL)?
            }
            Rung::CollectAll => {
                self.collect(shard, Scope::All, ALL)?;
                self.release_clean(shard)?;
            }
            Rung::Borrow if retention == Retention::UntilTrim && !is_captured()? => {
                return borrow(shard, (lane, request.timeline), || attempt.place());
            }
            Rung::Drain => self.drain(shard)?,
            Rung::Release => {
                self.release_all_clean(shard)?;
                attempt.make_last_resort();
            }
            Rung::OtherShards | Rung::DrainOtherShards if self.shards.are_several() => {
                return self.try_other_shards(rung == Rung::DrainOtherShards, request, attempt);
            }
            Rung::Borrow | Rung::OtherShards | Rung::DrainOtherShards => return Ok(None),
        }
        attempt.place()
    }

    /// Memory is short, so this also sends all streams back to the first shard.
    fn try_other_shards<'a>(
        &'a self,
        may_wait: bool,
        request: &Request<'_>,
        attempt: &mut Attempt<'a, '_>,
    ) -> Result<Option<Placed<'a>>> {
        self.shards.set_merged(true);
        let own = attempt.shard();
        let others = || self.shards.all().filter(|shard| !core::ptr::eq(*shard, own));
        for shard in others() {
            if may_wait { self.drain(shard) } else { self.collect(shard, Scope::All, ALL) }?;
            self.release_clean(shard)?;
        }
        let mut placed = attempt.place()?;
        // What is left in the others lies in pages that are partly in use.
        for shard in others().filter(|_| !request.is_private) {
            if placed.is_none() {
                placed = self
                    .with_lane_in(shard, request, |lane| attempt.elsewhere(shard, lane).place())?;
            }
        }
        Ok(placed)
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
