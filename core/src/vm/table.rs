//! The page table: every page and region that the driver gave, every view of them, and what is on
//! its way back. Pure: the mapper makes the calls.
//!
//! Trims, rollbacks and teardown all queue releases, which run in order. If one fails, it and those
//! behind it wait for the next attempt. So nothing leaks, a page is released only after its last
//! unmap, and an address is reused only after its own.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::views::{View, Views};
use super::{Backing, Page, Pages, Release};
use crate::base::addr::Span;
use crate::order::timeline::Fence;

#[derive(Default)]
pub(crate) struct PageTable {
    pages: Pages,
    /// The address ranges that hold the homes. Usually one for each tier.
    ranges: Vec<Span>,
    views: Views,
    queue: VecDeque<Release>,
}

/// Pages.
impl PageTable {
    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// With those that wait to be released.
    pub fn bytes(&self) -> u64 {
        self.pages.bytes() + self.queue.iter().map(|release| release.bytes()).sum::<u64>()
    }

    pub fn add_range(&mut self, range: Span) {
        self.ranges.push(range);
    }

    pub fn add_page(&mut self, page: Page) {
        self.pages.insert(page);
    }

    /// For a region that the caller gives back itself.
    pub fn remove_region(&mut self, start: u64) -> Option<Page> {
        self.pages.remove(start)
    }
}

/// Views.
impl PageTable {
    /// Adds a view of `pages` with one block in it.
    pub fn add_view(&mut self, range: Span, pages: &[Page]) {
        self.views.add(range, pages);
    }

    /// Finds a view in which parts of `holes`, which are sorted, are `size` bytes in a row. Counts a
    /// block in it, lists the parts in `pieces` with their holes' labels, and returns the address.
    pub fn reuse_view<T: Copy>(
        &mut self,
        holes: &[(Span, T)],
        size: u64,
        pieces: &mut Vec<(Span, T)>,
    ) -> Option<u64> {
        self.views.reuse(holes, size, pieces)
    }

    /// Counts the block at `addr` out of its view, if it is in one.
    pub fn leave_view(&mut self, addr: u64) {
        self.views.leave(addr);
    }

    /// Takes out `all` empty views, or the stale ones if there are too many. The caller has the turn,
    /// and keeps it until `retire_views`.
    pub fn evict_views(&mut self, all: bool) -> Vec<View> {
        self.views.evict(all)
    }

    /// `fences` stand behind all work that was queued when the views were evicted.
    pub fn retire_views(&mut self, views: Vec<View>, fences: Arc<[Fence]>) {
        self.views.retire(views, fences);
    }

    /// What the views that were retired first wait for.
    pub fn view_fences(&self) -> Option<Arc<[Fence]>> {
        self.views.oldest_fences()
    }

    /// Releases those views if the fences are done, and returns whether they are.
    pub fn release_views(&mut self) -> bool {
        self.views.release_oldest(&self.pages, &mut self.queue)
    }

    /// The home address of the byte at `addr`. Takes time linear in the views.
    pub fn home_of(&self, addr: u64) -> u64 {
        self.views.home_of(addr).unwrap_or(addr)
    }

    pub fn blocks_in_views(&self) -> usize {
        self.views.blocks()
    }
}

/// The way back to the driver. Callers vouch that no work uses what they release.
impl PageTable {
    /// Releases the pages or regions that make up `span`.
    pub fn release_pages(&mut self, span: Span) {
        self.views.forget(span, &self.pages, &mut self.queue);
        for Page { home, backing } in self.pages.within(span).collect::<Vec<_>>() {
            self.pages.remove(home.start);
            match backing {
                Backing::Region(size) => self.queue.push_back(Release::Region { home, size }),
                Backing::Handle(handle) => self
                    .queue
                    .extend([Release::Mapping(home), Release::Page { handle, size: home.len() }]),
            }
        }
    }

    pub fn release_range(&mut self, range: Span) {
        self.ranges.retain(|other| *other != range);
        self.queue.push_back(Release::Range(range));
    }

    /// The end of a pool.
    pub fn release_all(&mut self) -> VecDeque<Release> {
        self.views.release_all(&self.pages, &mut self.queue);
        self.release_pages(Span { start: 0, end: u64::MAX });
        self.queue.extend(self.ranges.drain(..).map(Release::Range));
        core::mem::take(&mut self.queue)
    }

    pub fn enqueue(&mut self, releases: impl IntoIterator<Item = Release>) {
        self.queue.extend(releases);
    }

    pub fn queue(&self) -> &VecDeque<Release> {
        &self.queue
    }

    /// Takes out the first `count`, which have run.
    pub fn dequeue(&mut self, count: usize) -> impl Iterator<Item = Release> {
        self.queue.drain(..count)
    }
}
