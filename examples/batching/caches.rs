//! Two ways to keep a cache that grows.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use tightfit::{Buffer, Error, Stream};

use crate::Failure;

pub trait Caches {
    type Cache;

    /// An empty one, for at most this many floats.
    fn open(&self, most: usize) -> Result<Self::Cache, Failure>;

    /// Returns the address for the next kernel, or `None` if there is no room.
    fn grow(&self, cache: &mut Self::Cache, len: usize) -> Result<Option<u64>, Failure>;
}

pub struct Growing(pub Stream);

impl Caches for Growing {
    type Cache = Buffer<f32>;

    fn open(&self, most: usize) -> Result<Buffer<f32>, Failure> {
        Ok(self.0.growable(most)?)
    }

    fn grow(&self, cache: &mut Buffer<f32>, len: usize) -> Result<Option<u64>, Failure> {
        match cache.resize(len) {
            Err(Error::OutOfMemory(_)) => Ok(None),
            other => Ok(Some(other.and_then(|()| cache.address_for_write(&self.0))?)),
        }
    }
}

/// cudarc's own allocations. Only the bytes that it asks for count against the limit, and not what the
/// driver's pool keeps besides.
pub struct Copying {
    stream: Arc<CudaStream>,
    floats_left: Rc<Cell<usize>>,
    /// A full cache grows by this fraction.
    share: usize,
}

pub struct Counted(CudaSlice<f32>, Rc<Cell<usize>>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.set(self.1.get() + self.0.len());
    }
}

impl Copying {
    pub fn new(stream: &Arc<CudaStream>, limit: u64, share: usize) -> Self {
        // SAFETY: all work is on one stream.
        unsafe { stream.context().disable_event_tracking() };
        Self { stream: stream.clone(), floats_left: Rc::new(Cell::new(limit as usize / 4)), share }
    }
}

impl Caches for Copying {
    type Cache = Option<Counted>;

    fn open(&self, _: usize) -> Result<Self::Cache, Failure> {
        Ok(None)
    }

    fn grow(&self, cache: &mut Self::Cache, len: usize) -> Result<Option<u64>, Failure> {
        if cache.as_ref().is_none_or(|old| old.0.len() < len) {
            let capacity = len + len / self.share;
            let Some(left) = self.floats_left.get().checked_sub(capacity) else { return Ok(None) };
            // SAFETY: the kernels write each token before they read it.
            let mut new =
                Counted(unsafe { self.stream.alloc(capacity) }?, self.floats_left.clone());
            self.floats_left.set(left);
            if let Some(Counted(old, _)) = cache {
                self.stream.memcpy_dtod(old, &mut new.0.slice_mut(..old.len()))?;
            }
            *cache = Some(new);
        }
        Ok(cache.as_ref().map(|cache| cache.0.device_ptr(&self.stream).0))
    }
}
