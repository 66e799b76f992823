//! Gives memory back to the driver.
//!
//! Trims, rollbacks and teardown all queue *chores*, which run in order. If one fails, it and those
//! behind it wait for the next attempt. So nothing leaks, a page is released only after its last
//! unmap, an address is reused only after its own, and `reserved` falls only when memory is gone.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::lanes::{CLEAN, VACANT};
use super::pages::{Backing, Page};
use super::{AllocatorKind, Pool, State, Turn, virtual_memory};
use crate::base::addr::Span;
use crate::base::error::{DeviceError, Result};
use crate::base::log::debug;
use crate::device::DeviceMemory;
use crate::heap::ChunkId;
use crate::vm::regions::{Regions, refuse_visitor};

/// Whoever queues one vouches that no work uses the memory, and that the chores that it depends on
/// are ahead of it.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    Unmap(Span),
    ReleasePage {
        handle: u64,
        size: u64,
    },
    /// The driver gave `size` bytes of it.
    ReleaseRegion {
        home: Span,
        size: u64,
    },
    Unreserve(Span),
    /// Returns a taken chunk's addresses to the vacant lane.
    Vacate(ChunkId),
}

impl Chore {
    /// The chores that give back a page that is in no view.
    pub fn for_page(Page { home, backing }: Page) -> impl Iterator<Item = Self> {
        let (first, second) = match backing {
            Backing::Handle(handle) => {
                (Self::Unmap(home), Some(Self::ReleasePage { handle, size: home.len() }))
            }
            Backing::Region(size) => (Self::ReleaseRegion { home, size }, None),
        };
        [first].into_iter().chain(second)
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::ReleasePage { size, .. } => size,
            Self::ReleaseRegion { home, .. } => home.len(),
            Self::Unmap(_) | Self::Unreserve(_) | Self::Vacate(_) => 0,
        }
    }

    pub fn run(self, device: &dyn DeviceMemory, regions: &Regions) -> Result<(), DeviceError> {
        if let Self::Unmap(home) | Self::ReleaseRegion { home, .. } = self {
            regions.lose(home.start);
        }
        // SAFETY: by the contract of queueing a chore, and each runs successfully only once.
        unsafe {
            match self {
                Self::Unmap(span) => virtual_memory(device)?.unmap(span.start, span.len()),
                Self::ReleasePage { handle, size } => {
                    virtual_memory(device)?.release_page(handle, size)
                }
                Self::ReleaseRegion { home, size } => device.release(home.start, size),
                Self::Unreserve(span) => virtual_memory(device)?.unreserve(span.start, span.len()),
                Self::Vacate(_) => Ok(()),
            }
        }
    }
}

impl State {
    /// Queues the release of every page and region that is wholly clean.
    fn queue_clean_pages(&mut self, granule: u64) {
        let clean: Vec<ChunkId> = self.heap.at_least(CLEAN, granule).collect();
        for id in clean {
            let span = self.pages.inner(self.heap[id].span());
            let pages: Vec<Page> = self.pages.within(span).collect();
            let Some(first) = pages.first() else { continue };
            let chunk = self.heap.take(id, span);
            self.views.forget(span, &self.pages, &mut self.chores);
            for page in &pages {
                self.pages.remove(page.home.start);
                self.chores.extend(Chore::for_page(*page));
            }
            match first.handle() {
                Some(_) => self.chores.push_back(Chore::Vacate(chunk)),
                None => self.heap.remove_span(chunk),
            }
        }
    }

    fn queue_empty_ranges(&mut self) {
        let empty = self.heap.at_least(VACANT, 0).filter(|&id| self.heap[id].is_whole_span());
        for id in empty.collect::<Vec<_>>() {
            let range = self.heap[id].span();
            let chunk = self.heap.take(id, range);
            self.heap.remove_span(chunk);
            self.pages.ranges.retain(|other| *other != range);
            self.chores.push_back(Chore::Unreserve(range));
        }
    }
}

impl Turn<'_> {
    /// Runs the queued chores, and returns the bytes released.
    pub(super) fn run_chores(&self) -> Result<u64> {
        let pool = self.0;
        let chores: VecDeque<Chore> =
            pool.state.with(|state| state.check_usable().map(|()| state.chores.clone()))?;
        let mut done = 0;
        let result = chores
            .iter()
            .try_for_each(|chore| chore.run(&*pool.device, &pool.regions).map(|()| done += 1));
        let released = chores.iter().take(done).map(|chore| chore.bytes()).sum();
        pool.state.with(|state| {
            state.stats.reserved -= released;
            for chore in state.chores.drain(..done) {
                if let Chore::Vacate(id) = chore {
                    state.heap.free(id, VACANT, 0);
                }
            }
        });
        pool.observe(result.map(|()| released))
    }
}

impl Pool {
    /// Releases every page and region that is wholly clean, and returns their bytes.
    pub(super) fn release_clean(&self) -> Result<u64> {
        if let Some(pooled) = &self.pooled {
            return self.trim_pooled(pooled);
        }
        let turn = self.take_turn();
        if self.config.kind() != AllocatorKind::BestFit {
            self.state.with(State::queue_idle_regions);
            return turn.run_chores();
        }
        self.state.with(|state| state.queue_clean_pages(self.config.granule()));
        turn.prune_views(true)?;
        let released = turn.run_chores()?;
        self.state.with(State::queue_empty_ranges);
        turn.run_chores()?;
        debug!("released {} bytes", released);
        Ok(released)
    }

    pub fn trim(&self) -> Result<u64> {
        refuse_visitor()?;
        self.drain()?;
        let released = self.release_clean()?;
        self.state.with(|state| state.high_water = state.stats.in_use);
        self.close_idle_lanes();
        Ok(released)
    }
}
