//! Blocks in other processes. The owner exports a block's pages, and the other side maps them side by
//! side. A live page is never unmapped, and so needs no pin. How the descriptors travel is the binding's
//! business.

use alloc::vec::Vec;

use super::Framework;
use crate::base::addr::Span;
use crate::base::background::retry;
use crate::base::error::{Error, Result};
use crate::device::VirtualMemory;
use crate::runtime::Runtime;

/// How a block lies on its pages.
pub struct SharedLayout {
    /// The bytes of the pages together.
    pub size: u64,
    /// Where the block starts in them.
    pub offset: u64,
    /// Blocks of one pool with the same name and `size` have the same pages, so one mapping serves them
    /// all. `None` if the pages have moved.
    pub name: Option<[u64; 2]>,
}

/// Another process's pages, mapped here. They are no part of the pool, and count against no limit.
pub struct Imported {
    runtime: Runtime,
    range: Span,
    /// Each with its mapping. Together they reach to `end`.
    pages: Vec<(u64, Span)>,
    end: u64,
}

fn virtual_memory(runtime: &Runtime) -> Result<&dyn VirtualMemory> {
    let why = "a device without virtual memory cannot map another process's pages";
    runtime.shared.pool.device.virtual_memory().ok_or(Error::Unsupported(why.into()))
}

impl Framework {
    /// Of the live block with this address and id.
    pub fn shared_layout(&self, addr: u64, id: u64) -> Result<SharedLayout> {
        let pool = &self.runtime.shared.pool;
        let (pages, offset) = pool.pages_of(addr, id)?;
        let size = pages.iter().map(|page| page.home.len()).sum();
        let home = pages.first().map(|page| page.home.start).filter(|home| home + offset == addr);
        Ok(SharedLayout { size, offset, name: home.map(|home| [home, pool.pages_gone()]) })
    }

    /// A new descriptor for one of that block's pages, which the caller closes, and its size. `None` past the
    /// last. One at a time, as a large block has more pages than a process may have files.
    pub fn export_page(&self, addr: u64, id: u64, index: usize) -> Result<Option<(i32, u64)>> {
        self.runtime.shared.pool.export_page(addr, id, index)
    }

    /// Addresses for `size` bytes of another process's pages.
    pub fn import(&self, size: u64) -> Result<Imported> {
        let start =
            self.runtime.shared.pool.observe(virtual_memory(&self.runtime)?.reserve(size))?;
        let (runtime, range) = (self.runtime.clone(), Span::at(start, size));
        Ok(Imported { runtime, range, pages: Vec::new(), end: start })
    }
}

impl Imported {
    /// Of the first page.
    pub fn address(&self) -> u64 {
        self.range.start
    }

    /// The bytes that have no page yet.
    pub fn missing(&self) -> u64 {
        self.range.end - self.end
    }

    /// Maps the next page.
    ///
    /// # Safety
    ///
    /// The descriptor is open, and was exported with this size. It stays the caller's.
    pub unsafe fn push(&mut self, descriptor: i32, size: u64) -> Result<()> {
        let (pool, vm) = (&self.runtime.shared.pool, virtual_memory(&self.runtime)?);
        if size > self.missing() {
            return Err(Error::Unsupported("the pages are larger than their block said".into()));
        }
        // SAFETY: the caller's contract, and the addresses are this value's and not yet mapped.
        unsafe {
            let page = pool.observe(vm.import_page(descriptor, size))?;
            let undo = |_: &Error| _ = retry(|| Ok(vm.release_import(page, size)?));
            pool.observe(vm.map(self.end, size, page)).inspect_err(undo)?;
            self.pages.push((page, Span::at(self.end, size)));
        }
        self.end += size;
        Ok(())
    }

    fn release(&self) -> Result<()> {
        let (pool, vm) = (&self.runtime.shared.pool, virtual_memory(&self.runtime)?);
        retry(|| pool.await_device())?;
        // SAFETY: all of it is this value's, no work uses it any more, and a failed call changed nothing.
        unsafe {
            for &(page, mapping) in &self.pages {
                retry(|| Ok(vm.unmap(mapping.start, mapping.len())?))?;
                retry(|| Ok(vm.release_import(page, mapping.len())?))?;
            }
            retry(|| Ok(vm.unreserve(self.range.start, self.range.len())?))
        }
    }
}

/// Waits for the device, as the driver does when it closes an IPC handle. If that cannot be done, as
/// during a capture, the pages stay mapped until the process ends.
impl Drop for Imported {
    fn drop(&mut self) {
        let pool = &self.runtime.shared.pool;
        if !pool.device.is_inherited() {
            let _ = pool.observe(self.release());
        }
    }
}
