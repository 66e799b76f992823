//! The host's side of a queued copy: the only place where the mock touches real memory by pointer.

use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex};

use tightfit_core::backend::HostSpan;

/// How much of each end of a span is watched for changes.
const WATCHED: usize = 4096;

/// Host memory that a copy will use later. It remembers how that looked when the copy was queued, to
/// catch a program or a pool that touches it in between.
pub(crate) struct HostBuffer {
    start: usize,
    len: usize,
    fingerprint: u64,
    /// Counts this use of its pinned region, until the copy runs.
    region: Mutex<Option<Arc<()>>>,
}

impl HostBuffer {
    /// # Safety
    ///
    /// The span stays valid, and nothing else uses it, for as long as the result may be used.
    pub unsafe fn new(span: HostSpan, region: Option<Arc<()>>) -> Self {
        let start = span.start.as_ptr().expose_provenance();
        let mut buffer = Self { start, len: span.len, fingerprint: 0, region: Mutex::new(region) };
        buffer.fingerprint = buffer.hash_ends();
        buffer
    }

    fn hash_ends(&self) -> u64 {
        let (bytes, mut hasher) = (self.bytes(), DefaultHasher::new());
        hasher.write(&bytes[..self.len.min(WATCHED)]);
        hasher.write(&bytes[self.len.saturating_sub(WATCHED)..]);
        hasher.finish()
    }

    /// Starts the copy. Returns whether the memory is as it was.
    pub fn begin(&self) -> bool {
        drop(self.region.lock().map(|mut region| region.take()));
        self.hash_ends() == self.fingerprint
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: by the contract of `new`.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.len)
        }
    }

    /// # Safety
    ///
    /// The span was lent for writing, and no slice of it is in use.
    pub unsafe fn fill_with(&self, fill: impl FnOnce(&mut [u8])) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: by the contracts of `new` and of this function.
        fill(unsafe { std::slice::from_raw_parts_mut(start, self.len) });
    }
}
