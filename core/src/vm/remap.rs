//! Puts other memory behind a live page, at all its addresses. A change is all or nothing: what has
//! to be given back afterwards is left in a list, for the caller to queue.

use alloc::format;
use alloc::vec::Vec;

use super::{Aliased, Page, Release, Residency, Turn};
use crate::base::addr::Span;
use crate::base::background::retry;
use crate::base::error::{DeviceError, DeviceErrorKind, Error, Result};
use crate::device::{DeviceEvent, DeviceStream};

/// For a failure that leaves memory in a state that nobody can vouch for.
fn lost(error: Error) -> Error {
    match error.is_device_lost() {
        true => error,
        false => {
            let why = format!("pages were left half moved, because {error}");
            DeviceError::new(DeviceErrorKind::Lost, why).into()
        }
    }
}

impl Turn<'_> {
    /// Waits for the copies that a change has queued, as nothing may be unmapped under them.
    pub fn finish(&self, stream: &dyn DeviceStream) -> Result<()> {
        retry(|| Ok(stream.record()?.synchronize()?)).map_err(lost)
    }

    /// The same for those before an event.
    pub fn await_copies(&self, event: &dyn DeviceEvent) -> Result<()> {
        retry(|| Ok(event.synchronize()?)).map_err(lost)
    }

    /// Gives a sleeping page new device memory. Adds to `undo` what takes that away, if run in reverse.
    ///
    /// # Safety
    ///
    /// Its addresses are not mapped.
    pub unsafe fn revive(&self, absent: &Aliased, undo: &mut Vec<Release>) -> Result<Page> {
        let home = absent.page.home;
        let page = self.create(home, Residency::Device, home.len())?;
        undo.push(Release::Page(page));
        // SAFETY: the caller's contract.
        absent.places().try_for_each(|place| unsafe { self.map_again(place, page, undo) })?;
        Ok(page)
    }

    /// Moves a page with its contents to the other kind of memory, and returns it. `spent` gets the
    /// memory that is left over: the old, or after an error the new.
    ///
    /// # Safety
    ///
    /// It is live and mapped, and no work uses it or will before this returns.
    pub unsafe fn migrate(
        &self,
        old: &Aliased,
        to: Residency,
        stream: &dyn DeviceStream,
        spent: &mut Vec<Release>,
    ) -> Result<Page> {
        let home = old.page.home;
        let new = self.create(home, to, home.len())?;
        // SAFETY: the caller's contract.
        let moved = unsafe { self.copy(new, stream, spent).and_then(|()| self.exchange(old, new)) };
        spent.push(Release::Page(if moved.is_ok() { old.page } else { new }));
        moved.map(|()| self.0.count_moves(1)).map(|()| new)
    }

    /// Fills a new page with what is at its home now.
    unsafe fn copy(
        &self,
        new: Page,
        stream: &dyn DeviceStream,
        spent: &mut Vec<Release>,
    ) -> Result<()> {
        let size = new.home.len();
        let scratch = self.reserve(size, size).map_err(|refusal| refusal.error)?;
        // SAFETY: the range is fresh, and stays mapped until the copy is done.
        let queued = unsafe {
            let mapped = self.map(scratch, new, spent);
            mapped.and_then(|()| stream.copy(scratch.start, new.home.start, size))
        };
        spent.push(Release::Range(scratch));
        self.finish(stream).and(queued.map_err(Error::from))
    }

    unsafe fn exchange(&self, old: &Aliased, new: Page) -> Result<()> {
        for (done, place) in old.places().enumerate() {
            // SAFETY: the old page is at this place, and the new one at those before.
            unsafe {
                if let Err(error) = self.exchange_at(place, old.page, new) {
                    let back = |place| retry(|| self.exchange_at(place, new, old.page));
                    old.places().take(done).try_for_each(back).map_err(lost)?;
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// After an error `from` is mapped as before, unless the device is lost.
    unsafe fn exchange_at(&self, place: Span, from: Page, to: Page) -> Result<()> {
        // SAFETY: `from` is mapped there, and idle.
        unsafe {
            if let Err(error) = self.0.release(Release::Mapping(place), None) {
                self.announce(place, from);
                return Err(error.into());
            }
            let map = |page| self.map_again(place, page, &mut Vec::new());
            map(to).or_else(|error| retry(|| map(from)).map_err(lost).and(Err(error)))
        }
    }

    unsafe fn map_again(&self, place: Span, page: Page, undo: &mut Vec<Release>) -> Result<()> {
        // SAFETY: the callers' addresses are reserved for this page, and not mapped.
        unsafe { self.map(place, page, undo) }?;
        self.announce(place, page);
        Ok(())
    }

    fn announce(&self, place: Span, page: Page) {
        if place == page.home {
            self.0.regions.gain(place)
        } else {
            self.0.regions.gain_alias(place)
        }
    }
}
