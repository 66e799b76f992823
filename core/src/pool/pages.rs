//! The memory that the pool holds from the driver, by home address.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::base::addr::Span;

#[derive(Clone, Copy)]
pub(super) struct Page {
    pub home: Span,
    pub backing: Backing,
}

#[derive(Clone, Copy)]
pub(super) enum Backing {
    Handle(u64),
    /// A plain region, or an allocation from the driver's pool. Only this many bytes may be used.
    Region(u64),
}

impl Page {
    /// As the driver knows it.
    pub fn size(&self) -> u64 {
        if let Backing::Region(size) = self.backing { size } else { self.home.len() }
    }

    pub fn handle(&self) -> Option<u64> {
        if let Backing::Handle(handle) = self.backing { Some(handle) } else { None }
    }
}

#[derive(Default)]
pub(super) struct Pages {
    by_start: BTreeMap<u64, Page>,
    /// The address ranges that hold the homes. Usually one.
    pub ranges: Vec<Span>,
}

impl Pages {
    pub fn insert(&mut self, page: Page) {
        self.by_start.insert(page.home.start, page);
    }

    pub fn remove(&mut self, start: u64) -> Option<Page> {
        self.by_start.remove(&start)
    }

    pub fn all(&self) -> impl Iterator<Item = Page> {
        self.by_start.values().copied()
    }

    /// The pages that start in `span`.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Page> {
        self.by_start.range(span.start..span.end.max(span.start)).map(|(_, page)| *page)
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
