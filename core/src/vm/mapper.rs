//! The only caller of the driver's memory functions, and the count of what they have given.
//!
//! One thread at a time has the *turn* to take memory or change mappings. That costs nothing, as the
//! driver serializes these calls too. Warm allocations and frees go on meanwhile.

use alloc::sync::Arc;
use alloc::vec::Vec;

use spin::mutex::SpinMutex;

use super::Backing::{Absent, Handle, Region};
use super::Residency::{self, Device, Host};
use super::regions::{Place, Regions};
use super::{Page, StreamOrderedPool};
use crate::base::addr::{QUANTUM, Span, round_down, round_up};
use crate::base::error::{DeviceError, DeviceErrorKind, Result};
use crate::base::log::debug;
use crate::base::mutex::Mutex;
use crate::base::sync::{Lock, nanos};
use crate::base::tally::Tally;
use crate::device::{
    DeviceInfo, DeviceMemory, DeviceResult, DeviceStream, HostPages, VirtualMemory,
};
use crate::heap::ChunkId;

/// Host pages leave this many granules of the host's memory to the rest of the program.
const HOST_MARGIN: u64 = 128;

/// One call that gives something back. Whoever queues it vouches that no work uses the memory, and
/// that the releases that it depends on are ahead of it.
#[derive(Clone, Copy)]
pub(crate) enum Release {
    Mapping(Span),
    Page(Page),
    Range(Span),
    /// No call: from here on, this taken chunk's addresses are vacant.
    Addresses(ChunkId),
}

impl Release {
    pub fn device_bytes(self) -> u64 {
        match self {
            Self::Page(page) if page.residency() == Some(Device) => page.home.len(),
            _ => 0,
        }
    }
}

/// A change that failed part of the way.
pub(crate) struct Refusal {
    pub error: DeviceError,
    /// Undoes the rest, in this order.
    pub undo: Vec<Release>,
    /// The device gave this many bytes of memory, and then refused `refused` more.
    pub granted: u64,
    pub refused: u64,
}

impl From<DeviceError> for Refusal {
    fn from(error: DeviceError) -> Self {
        Self { error, undo: Vec::new(), granted: 0, refused: 0 }
    }
}

/// What the driver was asked to do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub calls: u64,
    pub nanos: u64,
    pub moves: u64,
}

pub(crate) struct Mapper {
    work: SpinMutex<Work>,
    device: Arc<dyn DeviceMemory>,
    granule: u64,
    pub regions: Regions,
    /// Where there is one, regions are its allocations.
    driver_pool: Option<StreamOrderedPool>,
    reserved: Lock<Tally>,
    host: Lock<Tally>,
    turn: Mutex<()>,
}

/// Never kept over a wait for a stream of the user's, or over a spill hook.
pub(crate) struct Turn<'a>(pub(super) &'a Mapper);

impl Mapper {
    pub fn new(
        device: Arc<dyn DeviceMemory>,
        info: &DeviceInfo,
        driver_pool: Option<StreamOrderedPool>,
    ) -> Self {
        let regions = Regions::new(Place::Device(info.ordinal), info.numa_node, true, Vec::new());
        let (granule, reserved, turn) = (info.granularity, Lock::default(), Mutex::new(()));
        Self {
            work: SpinMutex::default(),
            device,
            granule,
            regions,
            driver_pool,
            reserved,
            host: Lock::default(),
            turn,
        }
    }

    pub fn with_turn<T>(&self, act: impl FnOnce(&Turn<'_>) -> T) -> T {
        self.turn.with(|()| act(&Turn(self)))
    }

    /// Since this was last called.
    pub fn take_work(&self) -> Work {
        core::mem::take(&mut self.work.lock())
    }

    pub(super) fn count_moves(&self, pages: usize) {
        self.work.lock().moves += pages as u64;
    }

    fn timed<T>(&self, call: impl FnOnce() -> T) -> T {
        let (start, result) = (nanos(), call());
        let (took, mut work) = (nanos() - start, self.work.lock());
        (work.calls, work.nanos) = (work.calls + 1, work.nanos + took);
        result
    }

    pub fn driver_pool(&self) -> Option<&StreamOrderedPool> {
        self.driver_pool.as_ref()
    }

    /// What the limit is charged with. It rises only during a turn, and falls once memory is gone.
    pub fn charged(&self) -> u64 {
        self.reserved.with(|reserved| reserved.now)
    }

    /// What the statistics show.
    pub fn reserved(&self) -> Tally {
        self.figures().with(|reserved| *reserved)
    }

    /// The bytes in host pages.
    pub fn on_host(&self) -> Tally {
        self.host.with(|host| *host)
    }

    pub fn reset_peak(&self) {
        self.host.with(Tally::reset_peak);
        self.figures().with(Tally::reset_peak);
        self.regions.reset_peak();
    }

    fn figures(&self) -> &Lock<Tally> {
        self.driver_pool().map_or(&self.reserved, |pool| &pool.reserved)
    }

    fn count(&self, residency: Residency, gained: u64, lost: u64) {
        let tally = if residency == Host { &self.host } else { &self.reserved };
        tally.with(|tally| tally.set(tally.now + gained - lost));
    }

    pub fn host_pages(&self) -> DeviceResult<&dyn HostPages> {
        let why = "the backend no longer offers host pages";
        self.vm()?.host_pages().ok_or_else(|| DeviceError::new(DeviceErrorKind::Failed, why))
    }

    /// Whether the host can spare that much more. Asking for too much would get some process killed.
    pub fn host_can_spare(&self, bytes: u64) -> bool {
        let is_enough = |left| bytes.saturating_add(HOST_MARGIN * self.granule) <= left;
        self.host_pages().is_ok_and(|host| host.host_memory_left().is_none_or(is_enough))
    }

    fn vm(&self) -> DeviceResult<&dyn VirtualMemory> {
        let why = "the backend no longer offers virtual memory";
        self.device.virtual_memory().ok_or_else(|| DeviceError::new(DeviceErrorKind::Failed, why))
    }

    /// Makes the call. A region of the driver's pool is freed in the order of `stream`, if given.
    ///
    /// # Safety
    ///
    /// What [`Release`] says is vouched for, or else `stream` is behind all uses. It has not run before.
    pub unsafe fn release(
        &self,
        release: Release,
        stream: Option<&dyn DeviceStream>,
    ) -> DeviceResult<()> {
        if let Release::Mapping(home) | Release::Page(Page { home, backing: Region(_) }) = release {
            self.regions.lose(home.start);
        }
        // SAFETY: the caller's contract.
        let call = || unsafe {
            match release {
                Release::Mapping(span) => self.vm()?.unmap(span.start, span.len()),
                Release::Page(Page { home, backing }) => match (backing, self.driver_pool()) {
                    (Handle(Device, handle), _) => self.vm()?.release_page(handle, home.len()),
                    (Handle(Host, handle), _) => {
                        self.host_pages()?.release_host_page(handle, home.len())
                    }
                    (Absent(_), _) => Ok(()),
                    (Region(size), None) => self.device.release(home.start, size),
                    (Region(size), Some(pool)) => pool
                        .free(home.start, size, stream)
                        .inspect_err(|_| self.regions.gain(Span::at(home.start, size))),
                },
                Release::Range(span) => self.vm()?.unreserve(span.start, span.len()),
                Release::Addresses(_) => Ok(()),
            }
        };
        if !matches!(release, Release::Addresses(_)) {
            self.timed(call)?;
        }
        if let Release::Page(page) = release
            && let Some(residency) = page.residency()
        {
            self.count(residency, 0, page.home.len());
        }
        Ok(())
    }
}

impl Turn<'_> {
    pub fn granule(&self) -> u64 {
        self.0.granule
    }

    /// Reserves `wanted` addresses, or as many as there are down to `least`.
    pub fn reserve(&self, least: u64, wanted: u64) -> Result<Span, Refusal> {
        let mut size = wanted.max(least);
        loop {
            match self.0.timed(|| self.0.vm()?.reserve(size)) {
                Err(error) if error.kind() == DeviceErrorKind::OutOfMemory && size > least => {
                    size = least.max(round_down(size / 2, self.0.granule));
                }
                other => return Ok(Span::at(other?, size)),
            }
        }
    }

    /// Takes a region of `size` that must start at a multiple of `align`. From the driver's pool it is
    /// for the work of `stream`, if given.
    pub fn allocate(
        &self,
        size: u64,
        align: u64,
        stream: Option<&dyn DeviceStream>,
    ) -> Result<Page, Refusal> {
        let addr = self.0.timed(|| match self.0.driver_pool() {
            Some(pool) => pool.allocate(size, stream),
            None => self.0.device.allocate(size),
        });
        let addr = addr.map_err(|error| Refusal { refused: size, ..error.into() })?;
        let region = Page { home: Span::at(addr, round_up(size, QUANTUM)), backing: Region(size) };
        debug!("new region of {} bytes", size);
        self.0.count(Device, region.home.len(), 0);
        if !addr.is_multiple_of(align) {
            let why = "the device's regions lack the alignment that was asked of all blocks";
            let error = DeviceError::new(DeviceErrorKind::Failed, why);
            return Err(Refusal { undo: [Release::Page(region)].into(), ..error.into() });
        }
        self.0.regions.gain(Span::at(addr, size));
        Ok(region)
    }

    /// Puts new pages of at most `page_size` behind `span`.
    ///
    /// # Safety
    ///
    /// The addresses are reserved and not mapped.
    pub unsafe fn map_new(
        &self,
        span: Span,
        page_size: u64,
        residency: Residency,
    ) -> Result<Vec<Page>, Refusal> {
        // SAFETY: the caller's contract.
        unsafe { self.map_pages(span, page_size, residency, |home| self.0.regions.gain(home)) }
    }

    /// The same for host pages that will hold no block, and so are news to nobody.
    ///
    /// # Safety
    ///
    /// Likewise.
    pub(super) unsafe fn map_backup(
        &self,
        span: Span,
        page_size: u64,
    ) -> Result<Vec<Page>, Refusal> {
        // SAFETY: the caller's contract.
        unsafe { self.map_pages(span, page_size, Host, drop) }
    }

    unsafe fn map_pages(
        &self,
        span: Span,
        page_size: u64,
        residency: Residency,
        announce: impl Fn(Span),
    ) -> Result<Vec<Page>, Refusal> {
        // Equal pages, rather than full ones and a sliver that would cost as much to move.
        let count = span.len().div_ceil(page_size);
        let step = round_up(span.len().div_ceil(count), self.0.granule);
        let (mut pages, mut undo, mut granted) = (Vec::new(), Vec::new(), 0);
        while granted < span.len() {
            let home = Span::at(span.start + granted, step.min(span.len() - granted));
            let mapped = self.create(home, residency, span.len() - granted).and_then(|page| {
                undo.push(Release::Page(page));
                pages.push(page);
                // SAFETY: the page is new, and the caller vouches for the addresses.
                unsafe { self.map(home, page, &mut undo) }.map(|()| announce(home))
            });
            if let Err(error) = mapped {
                undo.reverse();
                return Err(Refusal { error, undo, granted, refused: home.len() });
            }
            granted += home.len();
        }
        debug!("new pages of {} bytes in all", granted);
        Ok(pages)
    }

    /// Makes a page for `home`, as a part of the `wanted` bytes that the caller is still to take.
    pub(super) fn create(
        &self,
        home: Span,
        residency: Residency,
        wanted: u64,
    ) -> DeviceResult<Page> {
        let why = "the host has too little memory left for host pages";
        let handle = match residency {
            Device => self.0.timed(|| self.0.vm()?.create_page(home.len())),
            Host if self.0.host_can_spare(wanted) => {
                self.0.timed(|| self.0.host_pages()?.create_host_page(home.len()))
            }
            Host => Err(DeviceError::new(DeviceErrorKind::OutOfMemory, why)),
        }?;
        self.0.count(residency, home.len(), 0);
        Ok(Page { home, backing: Handle(residency, handle) })
    }

    /// Maps `pages` side by side in a new range.
    ///
    /// # Safety
    ///
    /// They are live pages.
    pub unsafe fn map_view(&self, pages: &[Page]) -> Result<Span, Refusal> {
        let size = pages.iter().map(|page| page.home.len()).sum();
        let range = self.reserve(size, size)?;
        let (mut at, mut undo) = (range.start, alloc::vec![Release::Range(range)]);
        debug!("moving {} pages", pages.len());
        for &page in pages {
            let alias = Span::at(at, page.home.len());
            // SAFETY: the range is fresh and as long as the pages together.
            if let Err(error) = unsafe { self.map(alias, page, &mut undo) } {
                undo.reverse();
                return Err(Refusal { undo, ..error.into() });
            }
            self.0.regions.gain_alias(alias);
            at = alias.end;
        }
        self.0.count_moves(pages.len());
        Ok(range)
    }

    /// See [`VirtualMemory::export_page`].
    ///
    /// # Safety
    ///
    /// The page was live at some time during this turn.
    pub unsafe fn export(&self, page: Page) -> DeviceResult<i32> {
        let why = "a plain region, a host page or a sleeping page cannot be exported";
        let Handle(Device, handle) = page.backing else {
            return Err(DeviceError::new(DeviceErrorKind::Failed, why));
        };
        // SAFETY: pages are released only by the holder of the turn.
        unsafe { self.0.vm()?.export_page(handle) }
    }

    /// # Safety
    ///
    /// As for [`VirtualMemory::map`].
    pub(super) unsafe fn map(
        &self,
        span: Span,
        page: Page,
        undo: &mut Vec<Release>,
    ) -> DeviceResult<()> {
        let Handle(_, handle) = page.backing else {
            return Err(DeviceError::new(DeviceErrorKind::Failed, "only a page can be mapped"));
        };
        // SAFETY: the caller's contract.
        self.0.timed(|| unsafe { self.0.vm()?.map(span.start, span.len(), handle) })?;
        undo.push(Release::Mapping(span));
        Ok(())
    }
}
