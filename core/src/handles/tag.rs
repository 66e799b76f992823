//! Tags: parts of a runtime's memory that are counted, put to sleep and woken by themselves.

use alloc::sync::Arc;
use core::fmt;

use crate::base::error::Result;
use crate::handles::shared::Shared;
use crate::pool::{Counters, Stats, TagId, check_name};

/// What becomes of the bytes of memory that goes to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to host pages, and back at the wake.
    Keep,
    /// They read as zero after the wake.
    Discard,
}

/// A name for some of a runtime's memory, from [`Runtime::tag`](crate::Runtime::tag). What a
/// [tagged stream](crate::Stream::tagged) allocates carries it, and shares no page with anything else.
#[derive(Clone)]
pub struct Tag {
    pub(crate) shared: Arc<Shared>,
    pub(crate) id: TagId,
}

impl Tag {
    /// Fails as [`Runtime::tag`](crate::Runtime::tag) would for such a name. For bindings.
    #[doc(hidden)]
    pub fn check_name(name: &str) -> Result<()> {
        check_name(name)
    }

    /// As reports and traces show it.
    pub fn name(&self) -> &str {
        self.shared.pool.tag(self.id).name.as_deref().unwrap_or_default()
    }

    /// The figures of its own memory.
    pub fn stats(&self) -> Stats {
        self.shared.pool.tag_stats(self.id)
    }

    /// Its part of the runtime's [counters](crate::Runtime::counters).
    pub fn counters(&self) -> Counters {
        self.shared.pool.counters(Some(self.id))
    }

    /// With [overflow](crate::RuntimeBuilder::overflow), a cold tag gets only the device memory that the
    /// rest has not needed since the last trim. That holds for its new blocks at once, and for its live
    /// ones from the next [`rebalance`](crate::Runtime::rebalance).
    pub fn set_cold(&self, is_cold: bool) {
        self.shared.pool.tag(self.id).set_cold(is_cold);
    }

    /// Whether it sleeps, or is just going to.
    pub fn is_asleep(&self) -> bool {
        self.shared.pool.tag(self.id).gate.is_asleep()
    }

    /// Waits for the device, and gives all of the tag's device memory back to the driver. Its blocks keep
    /// their addresses and can be freed. Allocating, or using one of its buffers, fails with
    /// [`Error::Asleep`](crate::Error::Asleep). If it sleeps already, nothing changes.
    ///
    /// After an error it is awake and whole.
    ///
    /// # Safety
    ///
    /// From this call until the wake, nothing is queued that reaches the tag's memory by its address: no
    /// kernel, graph launch or library call, such as cuBLAS. No other GPU's work on it is unfinished, no other
    /// process has it mapped, and no library has it registered, as NCCL may.
    pub unsafe fn sleep(&self, contents: Contents) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.shared.sleep(Some(self.id), contents == Contents::Keep) }
    }

    /// Puts memory behind the same addresses, so that pointers and graphs are valid again. If it is
    /// awake, nothing changes. After an error, such as a lack of memory, it is asleep and whole.
    pub fn wake(&self) -> Result<()> {
        self.shared.wake(Some(self.id))
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tag").field(&self.name()).finish()
    }
}
