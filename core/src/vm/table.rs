//! The page table: every page and region that the driver gave, every view of them, and what is on
//! its way back. Pure: the mapper makes the calls.
//!
//! Trims, rollbacks and teardown all queue releases, which run in order. If one fails, it and those
//! behind it wait for the next attempt. So nothing leaks, a page is released only after its last
//! unmap, and an address is reused only after its own.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::views::Views;
use super::{Backing, Backup, Page, Pages, Release, Residency};
use crate::base::addr::Span;

/// Small blocks have addresses and pages of their own, so that they pin no large page. Host pages have
/// theirs, so that no request takes one unless it has to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tier {
    #[default]
    Large,
    Small,
    Host,
}

impl Tier {
    /// Where its new pages are made.
    pub fn residency(self) -> Residency {
        if self == Self::Host { Residency::Host } else { Residency::Device }
    }
}

/// A page, and its places in views.
pub(crate) struct Aliased {
    pub page: Page,
    pub aliases: Vec<Span>,
}

impl Aliased {
    /// All its addresses.
    pub fn places(&self) -> impl Iterator<Item = Span> {
        self.aliases.iter().copied().chain([self.page.home])
    }
}

#[derive(Default)]
pub(crate) struct PageTable {
    pages: Pages,
    /// The address ranges that hold the homes. Usually one for each tier.
    ranges: Vec<(Span, Tier)>,
    views: Views,
    backup: Backup,
    queue: VecDeque<Release>,
}

impl PageTable {
    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    pub fn views(&self) -> &Views {
        &self.views
    }

    /// Only the table unmaps a view, since only it has the queue.
    pub fn views_mut(&mut self) -> &mut Views {
        &mut self.views
    }

    pub fn backup_bytes(&self) -> u64 {
        self.backup.bytes()
    }

    /// The backup grows outside the lock, so it is taken out and put back.
    pub fn swap_backup(&mut self, backup: Backup) -> Backup {
        core::mem::replace(&mut self.backup, backup)
    }

    /// Of the device's memory, with the pages that wait to be released.
    pub fn device_bytes(&self) -> u64 {
        let queued = self.queue.iter().map(|release| release.device_bytes());
        self.pages.on_device().now + queued.sum::<u64>()
    }

    pub fn reset_peaks(&mut self) {
        self.pages.reset_peaks();
    }

    /// Looks up where views have these pages, which are in rising order.
    pub fn with_aliases(&self, pages: impl Iterator<Item = Page>) -> Vec<Aliased> {
        let mut all: Vec<_> = pages.map(|page| Aliased { page, aliases: Vec::new() }).collect();
        for (home, alias) in self.views.mappings(&self.pages) {
            if let Ok(index) = all.binary_search_by_key(&home, |one| one.page.home.start) {
                all[index].aliases.push(alias);
            }
        }
        all
    }

    pub fn add_range(&mut self, range: Span, tier: Tier) {
        self.ranges.push((range, tier));
    }

    /// The tier of the range that holds `addr`.
    pub fn tier_at(&self, addr: u64) -> Tier {
        self.ranges.iter().find(|(range, _)| range.contains(addr)).map_or(Tier::Large, |r| r.1)
    }

    /// Or puts other memory behind a page that there is.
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
            self.queue.extend(page.is_mapped().then_some(Release::Mapping(page.home)));
            self.queue.extend(page.residency().map(|_| Release::Page(page)));
        }
    }

    /// Releases a page's memory, and keeps its addresses and its place in every view.
    pub fn make_absent(&mut self, mapped: &Aliased, saved_at: Option<u64>) {
        self.queue
            .extend(mapped.places().map(Release::Mapping).chain([Release::Page(mapped.page)]));
        self.pages.insert(Page { backing: Backing::Absent(saved_at), ..mapped.page });
    }

    pub fn release_backup(&mut self) {
        self.queue.extend(core::mem::take(&mut self.backup).releases());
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
        self.release_backup();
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
