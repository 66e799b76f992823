//! Takes more memory from the driver: what is missing, and never double.

use alloc::vec::Vec;

use super::lanes::{CLEAN, VACANT};
use super::pages::{Backing, Page};
use super::release::Chore;
use super::{AllocatorKind, Config, Pool, State, Turn, virtual_memory};
use crate::base::addr::{QUANTUM, Span, round_down, round_up};
use crate::base::error::{DeviceError, DeviceErrorKind, Result};
use crate::base::log::debug;
use crate::heap::{ChunkId, LaneId};

/// A range is this many times the ceiling, as trims leave gaps between the blocks that stay. Should
/// it run out all the same, another is added.
const RANGE_FACTOR: u64 = 4;

/// Where new memory would go, and how much of it a block there would need.
#[derive(Clone, Copy)]
pub(super) struct Site {
    /// `None` for a new region, or the start of a new range.
    vacancy: Option<ChunkId>,
    pub missing: u64,
}

pub(super) enum Growth {
    Region {
        size: u64,
    },
    /// The addresses for a later growth of `least` bytes.
    Range {
        least: u64,
    },
    /// These addresses are taken out of the vacant lane.
    Pages {
        chunk: ChunkId,
        span: Span,
        page_size: u64,
    },
}

/// A growth that failed, and was undone.
pub(super) struct Refusal {
    pub error: DeviceError,
    /// The device gave this many bytes, and then refused `step` more.
    pub granted: u64,
    pub step: u64,
}

impl State {
    /// Enters a region, of which the driver gave `size` bytes, as one taken chunk.
    pub(super) fn enter_region(&mut self, home: Span, size: u64) -> ChunkId {
        self.stats.add_reserved(home.len());
        self.pages.insert(Page { home, backing: Backing::Region(size) });
        self.heap.add_span(home)
    }

    /// The site at which the least growth makes room for `size` bytes in a row, aligned
    /// to `align`, if new ranges and regions come aligned to `base_align`.
    pub(super) fn best_site(
        &self,
        config: &Config,
        lane: LaneId,
        size: u64,
        (align, base_align): (u64, u64),
    ) -> Site {
        let granule = config.granule();
        let sites = self.heap.at_least(VACANT, 0).filter_map(|id| {
            let vacancy = self.heap[id].span();
            let first = self.run_before(id, lane).last().unwrap_or(id);
            let end = round_up(self.heap[first].addr, align).checked_add(size)?;
            let missing = round_up(end.saturating_sub(vacancy.start).max(1), granule);
            (missing <= vacancy.len()).then_some(Site { vacancy: Some(id), missing })
        });
        sites.min_by_key(|site| site.missing).unwrap_or_else(|| Site {
            vacancy: None,
            missing: round_up(size + align.saturating_sub(base_align), granule),
        })
    }

    /// Plans to add `least` bytes, at most the site's `missing`, within `ceiling`.
    pub(super) fn begin_growth(
        &mut self,
        config: &Config,
        site: Site,
        least: u64,
        ceiling: u64,
    ) -> Growth {
        // Small requests share a small page. A small pool takes less still, so that it stays small.
        let reserved = self.stats.reserved;
        let page = config.page_size(0, ceiling).min(reserved / 4).min(ceiling - reserved);
        let size = least.max(round_down(page, config.granule()));
        match site.vacancy {
            Some(id) => {
                let span = Span::at(self.heap[id].addr, size.min(self.heap[id].size));
                let page_size = config.page_size(reserved + span.len(), ceiling);
                Growth::Pages { chunk: self.heap.take(id, span), span, page_size }
            }
            None if config.paged => Growth::Range { least: site.missing },
            None => Growth::Region { size },
        }
    }
}

impl Turn<'_> {
    /// Adds the memory to `lane`.
    pub(super) fn grow(&self, growth: Growth, lane: LaneId) -> Result<(), Refusal> {
        match growth {
            Growth::Region { size } => self.add_region(size, lane).map_err(|error| Refusal {
                error,
                granted: 0,
                step: size,
            }),
            Growth::Range { least } => {
                self.add_range(least).map_err(|error| Refusal { error, granted: 0, step: 0 })
            }
            Growth::Pages { chunk, span, page_size } => {
                self.add_pages(chunk, span, page_size, lane)
            }
        }
    }

    pub(super) fn add_region(&self, size: u64, lane: LaneId) -> Result<(), DeviceError> {
        let home = Span::at(self.0.device.allocate(size)?, size);
        debug!("new region of {} bytes", size);
        if !home.start.is_multiple_of(self.0.config.quantum) {
            self.0.state.with(|state| {
                state.stats.add_reserved(size);
                state.chores.push_back(Chore::ReleaseRegion { home, size });
            });
            let why = "the device's regions lack the alignment that was asked of all blocks";
            return Err(DeviceError::new(DeviceErrorKind::Failed, why));
        }
        self.0.regions.gain(home);
        self.0.state.with(|state| {
            let id = state.enter_region(home, size);
            state.heap.free(id, lane, 0);
        });
        Ok(())
    }

    fn add_range(&self, least: u64) -> Result<(), DeviceError> {
        let (vm, config) = (virtual_memory(&*self.0.device)?, &self.0.config);
        let mut size = least.max(self.0.ceiling() * RANGE_FACTOR);
        let range = loop {
            match vm.reserve(size) {
                Err(error) if error.kind() == DeviceErrorKind::OutOfMemory && size > least => {
                    size = least.max(round_down(size / 2, config.granule()));
                }
                other => break Span::at(other?, size),
            }
        };
        self.0.state.with(|state| {
            state.pages.ranges.push(range);
            let id = state.heap.add_span(range);
            state.heap.free(id, VACANT, 0);
        });
        Ok(())
    }

    fn add_pages(
        &self,
        chunk: ChunkId,
        span: Span,
        page_size: u64,
        lane: LaneId,
    ) -> Result<(), Refusal> {
        // Equal pages, rather than full ones and a sliver that would cost as much to move.
        let count = span.len().div_ceil(page_size);
        let step = round_up(span.len().div_ceil(count), self.0.config.granule());
        let (mut pages, mut undo, mut created) = (Vec::new(), Vec::new(), 0);
        let mut map_all = || {
            let vm = virtual_memory(&*self.0.device)?;
            while created < span.len() {
                let home = Span::at(span.start + created, step.min(span.len() - created));
                let handle = vm.create_page(home.len())?;
                created += home.len();
                undo.push(Chore::ReleasePage { handle, size: home.len() });
                // SAFETY: the page is new, and the addresses were vacant and are this turn's.
                unsafe { vm.map(home.start, home.len(), handle)? };
                self.0.regions.gain(home);
                undo.push(Chore::Unmap(home));
                pages.push(Page { home, backing: Backing::Handle(handle) });
            }
            Ok(())
        };
        let mapped = map_all();
        debug!("new pages of {} bytes in all", created);
        self.0.state.with(|state| {
            state.stats.add_reserved(created);
            if let Err(error) = mapped {
                state.chores.extend(undo.into_iter().rev().chain([Chore::Vacate(chunk)]));
                let granted = pages.iter().map(|page| page.home.len()).sum::<u64>();
                return Err(Refusal { error, granted, step: step.min(span.len() - granted) });
            }
            pages.into_iter().for_each(|page| state.pages.insert(page));
            state.heap.free(chunk, lane, 0);
            Ok(())
        })
    }
}

impl Pool {
    /// Reserves what a new pool was told to, in one piece.
    pub fn preallocate(&self) -> Result<()> {
        let (turn, config, ceiling) = (self.take_turn(), &self.config, self.ceiling());
        // A limit is rounded down, so preallocating "the limit" must be too.
        let bytes = round_up(config.choices.preallocate, config.granule()).min(ceiling);
        match &self.pooled {
            _ if bytes == 0 => return Ok(()),
            Some(pooled) => return pooled.preallocate(bytes),
            None if config.kind() == AllocatorKind::Region => {
                return Ok(turn.add_region(bytes, VACANT)?);
            }
            None => {}
        }
        while let Some(growth) = self.state.with(|state| {
            let site = state.best_site(config, CLEAN, bytes, (QUANTUM, QUANTUM));
            (state.stats.reserved < bytes)
                .then(|| state.begin_growth(config, site, site.missing, ceiling))
        }) {
            turn.grow(growth, CLEAN).map_err(|refusal| refusal.error)?;
        }
        Ok(())
    }
}
