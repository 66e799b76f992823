//! The page table: every page and region that the driver gave, every view of them, and what is on
//! its way back. Pure: the mapper makes the calls.
//!
//! Trims, rollbacks and teardown all queue releases, which run in order. If one fails, it and those
//! behind it wait for the next attempt. So nothing leaks, a page is released only after its last
//! unmap, and an address is reused only after its own.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::views::Views;
use super::{Backing, Page, Pages, Release};
use crate::base::addr::Span;

/// Small blocks have addresses and pages of their own, so that they pin no large page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tier {
    #[default]
    Large,
    Small,
}

#[derive(Default)]
pub(crate) struct PageTable {
    pages: Pages,
    /// The address ranges that hold the homes. Usually one for each tier.
    ranges: Vec<(Span, Tier)>,
    pub views: Views,
    queue: VecDeque<Release>,
}

impl PageTable {
    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// With those that wait to be released.
    pub fn bytes(&self) -> u64 {
        self.pages.bytes() + self.queue.iter().map(|release| release.bytes()).sum::<u64>()
    }

    pub fn add_range(&mut self, range: Span, tier: Tier) {
        self.ranges.push((range, tier));
    }

    /// The tier of the range that holds `addr`.
    pub fn tier_at(&self, addr: u64) -> Tier {
        self.ranges.iter().find(|(range, _)| range.contains(addr)).map_or(Tier::Large, |r| r.1)
    }

    pub fn add_page(&mut self, page: Page) {
        self.pages.insert(page);
    }

    /// For a region that the caller gives back itself.
    pub fn remove_region(&mut self, start: u64) -> Option<Page> {
        self.pages.remove(start)
    }
}

/// The way back to the driver. Callers vouch that no work uses what they release.
impl PageTable {
    /// Releases the pages or regions that make up `span`.
    pub fn release_pages(&mut self, span: Span) {
        self.views.forget(span, &self.pages, &mut self.queue);
        for page in self.pages.within(span).collect::<Vec<_>>() {
            self.pages.remove(page.home.start);
            if let Backing::Handle(_) = page.backing {
                self.queue.push_back(Release::Mapping(page.home));
            }
            self.queue.push_back(Release::Page(page));
        }
    }

    /// Releases the views that were retired first if their fences are done, and returns whether they are.
    pub fn release_views(&mut self) -> bool {
        self.views.release_oldest(&self.pages, &mut self.queue)
    }

    pub fn release_range(&mut self, range: Span) {
        self.ranges.retain(|(other, _)| *other != range);
        self.queue.push_back(Release::Range(range));
    }

    /// The end of a pool.
    pub fn release_all(&mut self) -> VecDeque<Release> {
        self.views.release_all(&self.pages, &mut self.queue);
        self.release_pages(Span { start: 0, end: u64::MAX });
        self.queue.extend(self.ranges.drain(..).map(|(range, _)| Release::Range(range)));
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
