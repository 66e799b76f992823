//! Copies between the host and a device, and between devices.
//!
//! Borrowed host memory is used only while a call lasts. For a copy that goes on afterwards, a
//! [`HostBuffer`] moves into a [`Transfer`] and comes back at completion.

#[cfg(feature = "std")]
mod bypass;
mod completion;
#[cfg(feature = "std")]
mod helpers;
#[cfg(feature = "std")]
mod parallel;
mod peer;
mod staging;
pub(crate) mod value;
mod views;
pub(crate) mod xfeed;

use alloc::vec::Vec;

use bytemuck::Pod;
pub use completion::Transfer;
pub(crate) use staging::{Stores, copy_on_host};

use crate::base::background::retry;
use crate::base::error::{Error, Result};
use crate::base::rejected::Rejected;
use crate::handles::buffer::Buffer;
use crate::handles::stream::Stream;
use crate::host::{HostBuffer, HostPool};
use crate::order::timeline::Fence;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Up,
    Down,
}

/// Copies of borrowed host memory. Large ones pass through pinned memory on several threads.
impl Stream {
    /// A buffer with a copy of `data`. See [`write`](Self::write).
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.uninit(data.len())?;
        self.write(&mut buffer, data)?;
        Ok(buffer)
    }

    /// Queues replacing a buffer's contents. It returns once `from` is copied to pinned memory, and
    /// waits for the stream only to stay within 128 MiB of it, or half the pinned limit.
    pub fn write<T: Pod>(&self, to: &mut Buffer<T>, from: &[T]) -> Result<()> {
        to.as_view_mut().write(self, from)
    }

    /// A buffer's contents. Blocks until they are there.
    pub fn download<T: Pod>(&self, from: &Buffer<T>) -> Result<Vec<T>> {
        from.as_view().download(self)
    }

    /// Copies a buffer's contents into `to`. Blocks until they are there.
    pub fn read<T: Pod>(&self, to: &mut [T], from: &Buffer<T>) -> Result<()> {
        from.as_view().read(self, to)
    }
}

/// Copies that go on after the call. With a buffer that is not pinned, the driver may block.
impl Stream {
    /// The pinned pool that is nearest to the device.
    pub fn host_pool(&self) -> &HostPool {
        &self.shared.staging
    }

    /// Queues replacing a buffer's contents with those of `from`.
    pub fn start_write<T: Pod>(
        &self,
        to: &mut Buffer<T>,
        from: HostBuffer<T>,
    ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> {
        to.as_view_mut().start_write(self, from)
    }

    /// Queues copying a buffer's contents into `to`.
    pub fn start_read<T: Pod>(
        &self,
        to: HostBuffer<T>,
        from: &Buffer<T>,
    ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> {
        from.as_view().start_read(self, to)
    }

    /// Queues copying a buffer's contents into fresh pinned memory.
    pub fn start_download<T: Pod>(&self, from: &Buffer<T>) -> Result<Transfer<HostBuffer<T>>> {
        let mut to = self.shared.pool.observe(self.host_pool().uninit(from.len()))?;
        from.as_view().queue_read(self, &mut to)?;
        Ok(self.in_flight(to))
    }

    /// Completes when all work queued so far is done.
    pub fn completion(&self) -> Result<Transfer<()>> {
        self.shared.pool.observe(self.timeline.refuse_capture())?;
        Ok(self.in_flight(()))
    }
}

impl Stream {
    /// Queues a copy between `host` and as many bytes at `addr`.
    ///
    /// # Safety
    ///
    /// The stream is not capturing, and is ordered and noted as a user of the device's bytes.
    /// Until the copy is done, `host` is only dropped, or after an upload read.
    pub(crate) unsafe fn enqueue<T: Pod>(
        &self,
        direction: Direction,
        addr: u64,
        host: &mut HostBuffer<T>,
    ) -> Result<()> {
        host.order(&self.timeline)?;
        let (stream, span) = (&self.timeline.stream, host.span(&self.shared.pool.device));
        // SAFETY: the caller's contract, and the fence keeps the host's bytes alive.
        let queued = unsafe {
            match direction {
                Direction::Up => stream.upload(addr, span),
                Direction::Down => stream.download(span, addr),
            }
        };
        host.busy_until(self.timeline.fence());
        queued?;
        host.unless_captured(&self.timeline)
    }

    /// A fence behind the work so far, with its event recorded before any later work. Should that
    /// fail, it is tried again when somebody asks.
    pub(crate) fn record(&self) -> Fence {
        let fence = self.timeline.fence();
        let _ = self.shared.pool.observe(fence.record());
        fence
    }

    /// Locks `value` away until the work so far is done.
    pub(crate) fn in_flight<T>(&self, value: T) -> Transfer<T> {
        Transfer::new(&self.shared, self.record(), value)
    }

    /// Runs `queue`, and then locks `value` away, or hands it back with the error.
    pub(crate) fn start<T: HostMemory>(
        &self,
        mut value: T,
        queue: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<Transfer<T>, Rejected<T>> {
        match queue(&mut value) {
            Ok(()) => Ok(self.in_flight(value)),
            Err(error) => Err(self.reject(error, value)),
        }
    }

    /// Hands `value` back, after whatever copies of it this stream has queued.
    pub(crate) fn reject<T: HostMemory>(&self, error: Error, value: T) -> Rejected<T> {
        let fence = value.is_busy().then(|| self.timeline.fence());
        let is_idle = fence.is_none_or(|fence| retry(|| fence.synchronize()).is_ok());
        Rejected::new(error, is_idle.then_some(value))
    }
}

/// Host memory that a call takes by value.
pub(crate) trait HostMemory {
    /// Whether a copy may still use it.
    fn is_busy(&self) -> bool;
}

impl<T: Pod> HostMemory for HostBuffer<T> {
    fn is_busy(&self) -> bool {
        self.is_in_flight()
    }
}
