//! Keeps free memory in the tier of its residency, also after live pages have changed sides. A claim's
//! tier may then be out of date, so it is cut up and sorted when it is freed.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::iter::successors;

use super::Arena;
use crate::base::addr::Span;
use crate::heap::ChunkId;
use crate::order::lanes::{LaneId, VACANT};
use crate::vm::{Aliased, Backup, Hole, Page, Residency, Tier};

fn tier_for(page: Page) -> Tier {
    if page.residency() == Some(Residency::Host) { Tier::Host } else { Tier::Large }
}

impl Arena {
    /// The free bytes in host pages, over all the lanes that are `chosen`.
    pub fn free_on_host(&self, chosen: impl Fn(LaneId) -> bool) -> u64 {
        let lanes = self.lists.lanes.all().filter(|&(lane, _)| lane != VACANT && chosen(lane));
        let chunks =
            lanes.flat_map(|(lane, _)| self.heap().at_least(self.lists.list(lane, Tier::Host), 0));
        chunks.map(|id| self.heap()[id].size).sum()
    }

    /// The bytes of host pages that are taken for blocks.
    pub fn host_in_use(&self) -> u64 {
        match self.table.pages().on_host().now {
            0 => 0,
            held => held.saturating_sub(self.free_on_host(|_| true)),
        }
    }

    /// The bytes of a claim that are in host pages.
    pub fn on_host(&self, claim: ChunkId) -> u64 {
        let pages = self.table.pages();
        let of_home = |home| {
            let on_host =
                pages.within(pages.outer(home)).filter(|&page| tier_for(page) == Tier::Host);
            on_host.map(move |page| page.home.intersect(home).len())
        };
        self.homes(claim).flat_map(of_home).sum()
    }

    /// Whether a lane has a whole free page of the device's.
    pub fn has_free_page(&self, lane: LaneId, least: u64) -> bool {
        let mut chunks = self.lists.chunks(lane, least).filter(|&(_, tier)| tier != Tier::Host);
        chunks.any(|(id, _)| self.table.pages().inner(self.heap()[id].span()).len() > 0)
    }

    /// The pages under live blocks that are in this memory and could be in the other.
    pub fn migratable(&self, residency: Residency) -> Vec<Aliased> {
        let (heap, pages) = (self.heap(), self.table.pages());
        let chain = |id: ChunkId| {
            successors(heap[id].header.piece.get().or(Some(id)), |&id| heap[id].header.piece.get())
        };
        let homes =
            heap.registered().flat_map(chain).filter(|&id| heap[id].header.tier != Tier::Small);
        let under = homes.flat_map(|id| pages.within(pages.outer(heap[id].span())));
        let chosen = under.filter(|page| page.residency() == Some(residency));
        let by_home: BTreeMap<u64, Page> = chosen.map(|page| (page.home.start, page)).collect();
        self.table.with_aliases(by_home.into_values())
    }

    /// Enters a page that has changed sides.
    pub fn note_migrated(&mut self, page: Page) {
        self.has_migrated = true;
        self.table.add_page(page);
    }

    /// Follows the last of those.
    pub fn sort_by_residency(&mut self) {
        let live = self.heap().registered().filter(|&id| !self.is_sorted(id));
        Vec::from_iter(live).into_iter().for_each(|id| self.leave_warm_path(id));

        let lanes = self.lists.lanes.all().map(|(lane, _)| lane).filter(|&lane| lane != VACANT);
        let free =
            lanes.flat_map(|lane| self.lists.chunks(lane, 0).map(move |chunk| (lane, chunk)));
        let hole = |first, tier| Hole { span: self.heap()[first].span(), first, tier };
        let wrong: Vec<(Hole, LaneId, u64)> = free
            .map(|(lane, (id, tier))| (hole(id, tier), lane, self.heap()[id].stamp))
            .filter(|(hole, ..)| !self.is_all_in(hole.span, hole.tier))
            .collect();
        // All are taken first, because a free merges with its neighbours and ends their ids.
        let taken =
            wrong.into_iter().map(|(hole, lane, stamp)| (self.lists.take(hole), lane, stamp));
        for (id, lane, stamp) in Vec::from_iter(taken) {
            self.give_sorted(id, lane, stamp);
        }
    }

    /// Whether a claim may go back to its own tier as it is.
    pub fn is_sorted(&self, claim: ChunkId) -> bool {
        self.is_all_in(self.heap()[claim].span(), self.heap()[claim].header.tier)
    }

    fn is_all_in(&self, span: Span, tier: Tier) -> bool {
        let pages = self.table.pages();
        !self.has_migrated
            || tier == Tier::Small
            || pages.within(pages.outer(span)).all(|page| tier_for(page) == tier)
    }

    /// Frees a taken chunk into `lane`, with each part in the tier of its page.
    pub(super) fn give_sorted(&mut self, mut id: ChunkId, lane: LaneId, ticket: u64) {
        if self.is_sorted(id) {
            return self.lists.give(id, lane, ticket);
        }
        let (span, pages) = (self.heap()[id].span(), self.table.pages());
        for page in pages.within(pages.outer(span)) {
            let part = id;
            if page.home.end < span.end {
                id = self.lists.heap.split(part, page.home.intersect(span).len());
            }
            self.lists.heap.header_mut(part).tier = tier_for(page);
            self.lists.give(part, lane, ticket);
        }
    }
}

/// Sleep. A page keeps its addresses and its tier, so no chunk changes.
impl Arena {
    /// Releases the pages' memory. Their contents lie side by side from `saved_at`, if they were kept.
    pub fn make_absent(&mut self, pages: &[Aliased], mut saved_at: Option<u64>) {
        for one in pages {
            self.table.make_absent(one, saved_at);
            saved_at = saved_at.map(|at| at + one.page.home.len());
        }
    }

    /// Enters absent pages that have memory again.
    pub fn note_revived(&mut self, pages: Vec<Page>) {
        pages.into_iter().for_each(|page| self.table.add_page(page));
    }

    /// See [`PageTable::swap_backup`](crate::vm::PageTable::swap_backup).
    pub fn swap_backup(&mut self, backup: Backup) -> Backup {
        self.table.swap_backup(backup)
    }

    pub fn release_backup(&mut self) {
        self.table.release_backup();
    }
}
