//! The memory that the pool holds from the driver, by home address.

use alloc::collections::BTreeMap;

use crate::base::addr::Span;
use crate::base::tally::Tally;

#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub home: Span,
    pub backing: Backing,
}

#[derive(Clone, Copy)]
pub(crate) enum Backing {
    Handle(Residency, u64),
    /// The page sleeps. Its contents are at this address, if they were kept.
    Absent(Option<u64>),
    /// A plain region, or an allocation from the driver's pool. Only this many bytes may be used.
    Region(u64),
}

/// Which memory a page is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residency {
    Device,
    Host,
}

impl Page {
    /// `None` while it sleeps.
    pub fn residency(self) -> Option<Residency> {
        match self.backing {
            Backing::Handle(residency, _) => Some(residency),
            Backing::Absent(_) => None,
            Backing::Region(_) => Some(Residency::Device),
        }
    }

    /// Whether there is anything to unmap at its addresses.
    pub(super) fn is_mapped(self) -> bool {
        matches!(self.backing, Backing::Handle(..))
    }
}

#[derive(Default)]
pub(crate) struct Pages {
    by_start: BTreeMap<u64, Page>,
    device: Tally,
    host: Tally,
    absent: Tally,
}

impl Pages {
    fn tally_of(&mut self, page: Page) -> &mut Tally {
        match page.residency() {
            Some(Residency::Device) => &mut self.device,
            Some(Residency::Host) => &mut self.host,
            None => &mut self.absent,
        }
    }

    /// Replaces any page that has its home.
    pub(super) fn insert(&mut self, page: Page) {
        self.remove(page.home.start);
        self.tally_of(page).add(page.home.len());
        self.by_start.insert(page.home.start, page);
    }

    pub(super) fn remove(&mut self, start: u64) -> Option<Page> {
        self.by_start.remove(&start).inspect(|&page| self.tally_of(page).now -= page.home.len())
    }

    pub(super) fn reset_peaks(&mut self) {
        [&mut self.device, &mut self.host].into_iter().for_each(Tally::reset_peak);
    }

    /// Of all pages, wherever they are.
    pub fn bytes(&self) -> u64 {
        self.device.now + self.host.now + self.absent.now
    }

    pub fn on_device(&self) -> Tally {
        self.device
    }

    pub fn on_host(&self) -> Tally {
        self.host
    }

    pub fn absent(&self) -> u64 {
        self.absent.now
    }

    pub fn all(&self) -> impl Iterator<Item = Page> {
        self.by_start.values().copied()
    }

    /// The size of the largest page, or 0. Takes time linear in the pages.
    pub fn largest(&self) -> u64 {
        self.all().map(|page| page.home.len()).fold(0, u64::max)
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
