//! The memory that the pool holds from the driver, by home address.

use alloc::collections::BTreeMap;

use crate::base::addr::Span;

#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub home: Span,
    pub backing: Backing,
}

#[derive(Clone, Copy)]
pub(crate) enum Backing {
    Handle(u64),
    /// A plain region, or an allocation from the driver's pool. Only this many bytes may be used.
    Region(u64),
}

#[derive(Default)]
pub(crate) struct Pages {
    by_start: BTreeMap<u64, Page>,
    bytes: u64,
}

impl Pages {
    pub(super) fn insert(&mut self, page: Page) {
        self.bytes += page.home.len();
        self.by_start.insert(page.home.start, page);
    }

    pub(super) fn remove(&mut self, start: u64) -> Option<Page> {
        self.by_start.remove(&start).inspect(|page| self.bytes -= page.home.len())
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The size of the largest page, or 0. Takes time linear in the pages.
    pub fn largest(&self) -> u64 {
        self.by_start.values().map(|page| page.home.len()).fold(0, u64::max)
    }

    /// The pages that start in `span`.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Page> {
        self.by_start.range(span.start..span.end.max(span.start)).map(|(_, page)| *page)
    }

    pub fn holds(&self, addr: u64) -> bool {
        self.cut_by(addr + 1).is_some()
    }

    /// The page that a boundary at `addr` would cut in two.
    fn cut_by(&self, addr: u64) -> Option<Span> {
        let (_, page) = self.by_start.range(..addr).next_back()?;
        Some(page.home).filter(|home| home.contains(addr))
    }

    /// The whole pages in `span`. The ends cross if it lies inside one page.
    pub fn inner(&self, span: Span) -> Span {
        Span {
            start: self.cut_by(span.start).map_or(span.start, |page| page.end),
            end: self.cut_by(span.end).map_or(span.end, |page| page.start),
        }
    }

    /// The pages that `span` touches.
    pub fn outer(&self, span: Span) -> Span {
        Span {
            start: self.cut_by(span.start).map_or(span.start, |page| page.start),
            end: self.cut_by(span.end).map_or(span.end, |page| page.end),
        }
    }
}
