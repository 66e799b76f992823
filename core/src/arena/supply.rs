//! The ends of the steps that a source plans, and the way of idle memory back to the driver.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::{Arena, Want};
use crate::base::addr::Span;
use crate::heap::ChunkId;
use crate::order::lanes::{CLEAN, LaneId, VACANT};
use crate::vm::{Hole, Page, Release, Residency, Tier, Views};

impl Arena {
    pub fn add_range(&mut self, range: Span, tier: Tier) {
        self.table.add_range(range, tier);
        let id = self.lists.add(range, tier);
        self.lists.give(id, VACANT, 0);
    }

    pub fn add_pages(&mut self, chunk: ChunkId, pages: Vec<Page>, want: &Want) {
        if self.lists.heap[chunk].header.tier == Tier::Small {
            self.small_bytes += self.lists.heap[chunk].size;
        }
        pages.into_iter().for_each(|page| self.table.add_page(page));
        self.lists.give(chunk, want.destination(), 0);
    }

    fn enter_region(&mut self, region: Page) -> ChunkId {
        self.table.add_page(region);
        self.lists.add(region.home, Tier::Large)
    }

    pub fn add_region(&mut self, region: Page, lane: LaneId, ticket: u64) {
        let id = self.enter_region(region);
        self.lists.give(id, lane, ticket);
    }

    /// Returns the claim.
    pub fn add_block(&mut self, region: Page, want: &Want) -> ChunkId {
        let id = self.enter_region(region);
        self.claim_for(id, want)
    }

    /// Enters a view of `pages`, and claims the block at `offset` in it.
    pub fn add_view(
        &mut self,
        (range, pages): (Span, &[Page]),
        offset: u64,
        piece: ChunkId,
        want: &Want,
    ) -> ChunkId {
        self.table.views_mut().add(range, pages);
        self.claim_in_view(range.start + offset, piece, want)
    }

    /// Frees the pieces of a view that could not be mapped.
    pub fn cancel_view(&mut self, piece: ChunkId, want: &Want) {
        // Their stamps are gone, but none was later than this.
        self.free_pieces(piece, want.lane, self.lists.lanes[want.lane].ticket());
    }

    /// Takes a free block out of `lane` and of the books, for the caller to give to the driver. The lane
    /// stays open until `settle_withdrawal`.
    pub fn withdraw(&mut self, lane: LaneId) -> Option<Page> {
        let (id, _) = self.lists.chunks(lane, 0).next()?;
        self.lists.lanes[lane].pin();
        let span = self.lists.remove(id);
        self.table.remove_region(span.start)
    }

    /// Takes back a block that the driver did not take.
    pub fn settle_withdrawal(&mut self, lane: LaneId, refused: Option<Page>) {
        self.lists.lanes[lane].unpin();
        if let Some(region) = refused {
            self.add_region(region, lane, self.lists.lanes[lane].ticket());
        }
    }

    /// Queues the release of the clean pages in one kind of memory, until that is `most` bytes. None is
    /// smaller than `least`.
    pub fn release_clean_pages(&mut self, residency: Residency, least: u64, mut most: u64) {
        let clean =
            self.lists.chunks(CLEAN, least).filter(|(_, tier)| tier.residency() == residency);
        for (id, tier) in Vec::from_iter(clean) {
            most = most.saturating_sub(self.release_pages_in(id, tier, most));
        }
    }

    fn release_pages_in(&mut self, id: ChunkId, tier: Tier, most: u64) -> u64 {
        let all = self.table.pages().inner(self.lists.heap[id].span());
        let last = Span { start: all.end.saturating_sub(most).max(all.start), ..all };
        let span = self.table.pages().outer(last).intersect(all);
        if span.len() > 0 {
            self.small_bytes -= if tier == Tier::Small { span.len() } else { 0 };
            self.table.release_pages(span);
            // The addresses of a page that changed tiers go back to their range's.
            let hole = Hole { span, first: id, tier: self.table.tier_at(span.start) };
            self.table.enqueue([Release::Addresses(self.lists.take(hole))]);
        }
        span.len()
    }

    /// Queues the release of every region in which all is clean or uncarved, in chunks of at least `least`.
    pub(super) fn release_idle_regions(&mut self, least: u64) {
        let idle = self.lists.chunks(CLEAN, least).chain(self.lists.chunks(VACANT, least));
        let region_of = |(id, _)| (self.table.pages().outer(self.lists.heap[id].span()), id);
        let mut idle: Vec<(Span, ChunkId)> = idle.map(region_of).collect();
        idle.sort_unstable_by_key(|(region, _)| region.start);
        for chunks in idle.chunk_by(|a, b| a.0 == b.0) {
            let bytes: u64 = chunks.iter().map(|&(_, id)| self.lists.heap[id].size).sum();
            if bytes == chunks[0].0.len() {
                chunks.iter().for_each(|&(_, id)| _ = self.lists.remove(id));
                self.table.release_pages(chunks[0].0);
            }
        }
    }

    /// Queues the release of the ranges that hold no page.
    pub fn release_empty_ranges(&mut self) {
        for (id, _) in self.lists.chunks(VACANT, 0).collect::<Vec<_>>() {
            let chunk = &self.lists.heap[id];
            if chunk.is_whole_span() && !self.table.pages().holds(chunk.addr) {
                self.table.release_range(self.lists.remove(id));
            }
        }
    }

    /// To retire empty views.
    pub fn views_mut(&mut self) -> &mut Views {
        self.table.views_mut()
    }

    /// See [`PageTable::release_views`](crate::vm::PageTable::release_views).
    pub fn release_views(&mut self) -> bool {
        self.table.release_views()
    }

    /// Queues the release of what is not in the table, such as a refused step's.
    pub fn enqueue(&mut self, releases: impl IntoIterator<Item = Release>) {
        self.table.enqueue(releases);
    }

    /// The end of a pool.
    pub fn release_all(&mut self) -> VecDeque<Release> {
        self.table.release_all()
    }

    /// Notes that the first `count` queued releases have run.
    pub fn finish_releases(&mut self, count: usize) {
        for release in self.table.dequeue(count) {
            if let Release::Addresses(id) = release {
                self.lists.give(id, VACANT, 0);
            }
        }
    }

    /// Lets small requests share the large tier until that next grows, as in a preallocated pool.
    pub fn desegregate(&mut self) {
        self.is_segregated = false;
    }
}
