//! The methods of a runtime that name parts of its memory, and change where they are.

use alloc::vec::Vec;

use super::Runtime;
use crate::base::error::Result;
use crate::handles::tag::{Contents, Tag};

impl Runtime {
    /// The tag of this name, made now if it is new. A name is up to 64 bytes of letters, digits and
    /// `_-.:/`. A runtime has up to 48 tags, and needs best fit on virtual memory for them.
    pub fn tag(&self, name: &str) -> Result<Tag> {
        Ok(Tag { id: self.shared.pool.open_tag(name)?, shared: self.shared.clone() })
    }

    /// Its tags, oldest first.
    pub fn tags(&self) -> Vec<Tag> {
        let named = self.shared.pool.tags().skip(1);
        named.map(|(id, _)| Tag { id, shared: self.shared.clone() }).collect()
    }

    /// Like [`Tag::sleep`], for every tag and the memory without one, all or nothing.
    ///
    /// # Safety
    ///
    /// As for [`Tag::sleep`].
    pub unsafe fn sleep(&self, contents: Contents) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.shared.sleep(None, contents == Contents::Keep) }
    }

    /// Like [`Tag::wake`], for all that sleeps, all or nothing.
    pub fn wake(&self) -> Result<()> {
        self.shared.wake(None)
    }

    /// Brings live pages that have [overflowed](crate::RuntimeBuilder::overflow) back to the device, as
    /// far as it has room, and sends [cold](Tag::set_cold) ones to the host to make that room. Waits for
    /// the device, and returns the bytes that moved. No address or content changes, also after an error.
    /// Nothing moves once there is a [visitor](Self::add_visitor).
    ///
    /// # Safety
    ///
    /// During the call no other thread queues anything that reaches the runtime's memory by its address.
    /// No other GPU's work on it is unfinished, and no other process has a cold tag's memory mapped.
    pub unsafe fn rebalance(&self) -> Result<u64> {
        // SAFETY: the caller's contract.
        unsafe { self.shared.pool.rebalance() }
    }
}
