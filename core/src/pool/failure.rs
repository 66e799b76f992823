//! The figures of a request that nothing could serve.

use super::place::Attempt;
use super::{Pool, Shard};
use crate::base::error::{OutOfMemory, OutOfMemoryKind};
use crate::order::lanes::{CLEAN, VACANT};

impl Pool {
    /// `requested` bytes needed `size`. `limit` is the ceiling that was in force before any refusal.
    pub(super) fn failure(
        &self,
        requested: u64,
        size: u64,
        attempt: &Attempt<'_, '_>,
        limit: u64,
    ) -> OutOfMemory {
        let (in_use, never_fits) = (self.in_use(), size > limit);
        // When the live blocks leave no room, nobody waited for other streams' frees.
        let has_waited = !never_fits && in_use + size <= attempt.ceiling();
        let (mut held, mut padding, mut largest_free_block, mut largest_page) = (0, 0, 0, 0);
        for shard in self.shards.all() {
            // A source that does not split cannot cut up what is left in the request's own lane.
            let is_own = core::ptr::eq(shard, attempt.shard()) && self.config.source.splits();
            let reach = [CLEAN, if is_own { attempt.want().lane } else { CLEAN }];
            shard.with(|Shard { arena, blocks, .. }| {
                let lanes = arena.lanes().all().filter(|(id, lane)| {
                    *id != VACANT
                        && !reach.contains(id)
                        && (has_waited || lane.private_key().is_some())
                });
                let chunks = lanes.flat_map(|(id, _)| arena.free_memory(id));
                held += blocks.stats().pending + chunks.map(|span| span.len()).sum::<u64>();
                let free = arena.lanes().all().flat_map(|(id, _)| arena.free_memory(id));
                let taken =
                    arena.table().pages().bytes() - free.map(|span| span.len()).sum::<u64>();
                padding += taken.saturating_sub(blocks.stats().in_use + blocks.stats().pending);
                largest_free_block = reach
                    .map(|id| arena.largest_free(id))
                    .into_iter()
                    .fold(largest_free_block, u64::max);
                largest_page = arena
                    .table()
                    .pages()
                    .all()
                    .map(|page| page.home.len())
                    .fold(largest_page, u64::max);
            });
        }
        let ceiling = attempt.proven().max(self.mapper.charged());
        let free = ceiling.saturating_sub(in_use + held);
        let kind = match () {
            () if never_fits => OutOfMemoryKind::NeverFits,
            () if free.saturating_sub(padding) < size => OutOfMemoryKind::Full,
            () => OutOfMemoryKind::Fragmented,
        };
        let mut report = OutOfMemory {
            kind,
            requested,
            ceiling,
            in_use,
            held,
            free,
            largest_free_block,
            driver_pool: self.mapper.driver_pool().and_then(|pool| pool.usage().ok()),
            remedies: Default::default(),
            brief: Default::default(),
        };
        report.remedies = self.config.remedies(&*self.device, &report, (limit, largest_page));
        report
    }
}
