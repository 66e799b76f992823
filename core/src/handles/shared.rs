//! What all handles of one runtime share. It lives until the last stream or buffer is gone.

use alloc::boxed::Box;
use alloc::sync::Weak;
use alloc::vec::Vec;
use core::cell::Cell;

use crate::arena::Owner;
use crate::base::error::{Error, OutOfMemoryKind, Result};
use crate::base::once::OnceMap;
use crate::base::report::{Caller, Overflow, Report};
use crate::base::shape::Shape;
use crate::base::sync::Lock;
use crate::debug::explain::Explanation;
use crate::debug::inspect::{Action, Inspection, Inspector};
use crate::debug::reporter::Reporter;
use crate::host::{HostPool, HostPools};
use crate::pool::{Pool, Request, TagId, Users};

/// Some programs run out of memory as a matter of course, so an error sorts no more blocks than this.
const MAX_BRIEFED: u64 = 50_000;

pub(crate) type ShapeHook = Box<dyn Fn(&Shape) -> Shape + Send + Sync>;

pub(crate) struct Shared {
    pub pool: Pool,
    pub inspector: Option<Box<Inspector>>,
    /// Whether requests may take the pool's warm path: there is one, and no inspector.
    pub is_plain: bool,
    pub reporter: Reporter,
    pub host_pools: HostPools,
    /// The pinned pool of the device's node.
    pub staging: HostPool,
    #[cfg(feature = "std")]
    pub watcher: crate::order::watcher::Watcher,
    pub device_shape: Option<ShapeHook>,
    pub single_stream: bool,
    pub stream_priority: i32,
    /// Weak, because state may hold streams and buffers, and they hold this.
    pub states: Lock<Weak<OnceMap>>,
}

impl Shared {
    #[inline(always)]
    pub fn inspection(&self) -> Option<Inspection<'_>> {
        Some(self.inspector.as_deref()?.over(&self.pool, &self.staging, &self.reporter))
    }

    /// A check without guards could not fail, so it is refused.
    pub fn guarded(&self) -> Result<Inspection<'_>> {
        let why = "guards are off, so there is nothing to check: set TIGHTFIT=guard";
        let inspection = self.inspection().filter(|inspection| inspection.has_guards());
        inspection.ok_or(Error::Unsupported(why.into()))
    }

    /// Serves what the warm path could not.
    #[inline(never)]
    pub fn allocate_fully(&self, request: Request<'_>, caller: Caller) -> Result<u64> {
        self.reporting(request, caller, |request| match self.inspection() {
            None => self.pool.allocate(&request),
            Some(inspection) => inspection.allocate(request, caller),
        })
    }

    pub fn open_growable(&self, request: Request<'_>, caller: Caller) -> Result<u64> {
        let note = self.inspection().and_then(|inspection| inspection.site_note(caller));
        self.pool.open_growable(&request, note)
    }

    /// For the growable block with this address and size. See [`Pool::resize`].
    pub fn resize(
        &self,
        (addr, size): (u64, u64),
        request: Request<'_>,
        users: Option<Users>,
        caller: Caller,
    ) -> Result<()> {
        self.reporting(request, caller, |request| match self.inspection() {
            None => self.pool.resize(addr, &request, users),
            Some(inspection) => inspection.resize((addr, size), request, users),
        })
    }

    pub fn drop_growable(&self, addr: u64, tag: TagId, users: Users) {
        self.inspection().inspect(|inspection| inspection.log_drop(addr));
        self.pool.drop_growable(addr, tag, users);
    }

    /// Serves a request, and tells of the first overflow, or of what holds the memory.
    #[inline(always)]
    fn reporting<T>(
        &self,
        request: Request<'_>,
        caller: Caller,
        serve: impl FnOnce(Request<'_>) -> Result<T>,
    ) -> Result<T> {
        let (requested, on_host) = (request.bytes, Cell::new(0));
        let allocated = serve(Request { first_overflow: Some(&on_host), ..request });
        if on_host.get() > 0 {
            let (host, site) = (on_host.get().min(requested), self.reporter.site(caller));
            self.reporter.report(&Report::Overflow(Overflow { requested, host, site }));
        }
        allocated.map_err(|error| self.brief(error))
    }

    /// # Safety
    ///
    /// As for [`Pool::sleep`].
    pub unsafe fn sleep(&self, only: Option<TagId>, keep: bool) -> Result<()> {
        self.inspection().map_or(Ok(()), |inspection| inspection.before_sleep(only))?;
        // SAFETY: the caller's contract.
        let tags = unsafe { self.pool.sleep(only, keep) }?;
        self.inspection().inspect(|inspection| inspection.log_tags(&tags, Action::Sleep));
        Ok(())
    }

    pub fn wake(&self, only: Option<TagId>) -> Result<()> {
        let tags = self.pool.wake(only).map_err(|error| self.brief(error))?;
        self.inspection().inspect(|inspection| inspection.log_tags(&tags, Action::Wake));
        Ok(())
    }

    #[inline]
    pub fn free(&self, addr: u64, owner: Owner) -> Result<()> {
        match self.inspection() {
            None => self.pool.free(addr, owner),
            Some(inspection) => inspection.free(addr, owner, Users::default()),
        }
    }

    /// Adds what holds the memory to an error that it ran out, if the host has room to work that out.
    #[cold]
    fn brief(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory(report) = &mut error
            && report.kind != OutOfMemoryKind::NeverFits
        {
            let (count, mut blocks) = (self.pool.stats().live_allocations, Vec::new());
            if count <= MAX_BRIEFED && blocks.try_reserve_exact(count as usize).is_ok() {
                self.pool.records(&mut blocks, |record| record.facts);
                report.brief = Explanation::of(&self.pool, blocks, Some(report)).brief();
            }
        }
        error
    }

    /// Follows a wait of the user's: does what was put off until some work was done.
    pub fn after_wait(&self, waited: Result<()>) -> Result<()> {
        let caught_up = || self.inspection().map_or(Ok(()), Inspection::catch_up);
        self.pool.observe(waited.and_then(|()| caught_up()).and_then(|()| self.pool.release_idle()))
    }
}

#[cfg(feature = "std")]
impl crate::debug::inspect::exit::Inspected for Shared {
    fn inspection(&self) -> Option<Inspection<'_>> {
        self.inspection()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(inspection) = self.inspection().filter(|_| !self.pool.device.is_inherited()) {
            inspection.close();
        }
    }
}
