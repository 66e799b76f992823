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
mod staging;
pub(crate) mod value;
pub(crate) mod xfeed;

use alloc::vec::Vec;

use bytemuck::Pod;
pub use completion::{Rejected, Transfer};
pub(crate) use staging::{ReadBy, copy_on_host};

use crate::base::error::{Error, Result, same_length};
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
        same_length(from.len(), to.len())?;
        // SAFETY: `write_with` orders this stream for the buffer, which is as long as the slice.
        to.write_with(self, |addr| unsafe { self.write_bytes(addr, bytemuck::cast_slice(from)) })?;
        self.record();
        Ok(())
    }

    /// A buffer's contents. Blocks until they are there.
    pub fn download<T: Pod>(&self, from: &Buffer<T>) -> Result<Vec<T>> {
        let data = bytemuck::allocation::try_zeroed_vec(from.len());
        let mut data = data.map_err(|()| Error::OutOfHostMemory(from.size()))?;
        self.read(&mut data, from)?;
        Ok(data)
    }

    /// Copies a buffer's contents into `to`. Blocks until they are there.
    pub fn read<T: Pod>(&self, to: &mut [T], from: &Buffer<T>) -> Result<()> {
        same_length(from.len(), to.len())?;
        // SAFETY: `read_with` orders this stream for the buffer, which is as long as the slice.
        from.read_with(self, |addr| unsafe { self.read_bytes(addr, bytemuck::cast_slice_mut(to)) })
    }

    /// See [`copy_from_peer`](Self::copy_from_peer). `source` makes a stream of `from`'s runtime.
    pub(crate) fn copy_through_host<T: Pod>(
        &self,
        to: &mut Buffer<T>,
        from: &Buffer<T>,
        source: impl FnOnce() -> Result<Stream>,
    ) -> Result<()> {
        const PIECE: u64 = 16 << 20;
        same_length(from.len(), to.len())?;
        let (source, size) = (source()?, from.size());
        // Each side's failure is kept from the other's runtime, which a loss would poison.
        let mut remote = Ok(());
        to.write_with(self, |target| {
            let mut local = Ok(());
            remote = from.read_with(&source, |origin| {
                let mut fetches = (0..size).step_by(PIECE as usize).map(|at| {
                    let mut piece =
                        source.host_pool().uninit::<u8>(PIECE.min(size - at) as usize)?;
                    // SAFETY: the source's stream is ordered for it, and the transfer guards the piece.
                    unsafe { source.enqueue(Direction::Down, origin + at, &mut piece) }?;
                    Ok::<_, Error>((at, source.in_flight(piece)))
                });
                let mut next = fetches.next().transpose()?;
                while let Some((at, fetch)) = next.filter(|_| local.is_ok()) {
                    next = fetches.next().transpose()?;
                    let mut piece = fetch.wait()?;
                    local = source.host_pool().throttle(&self.timeline, 4 * PIECE).and_then(|()| {
                        // SAFETY: this stream is ordered for the target, and the piece is dropped.
                        unsafe { self.enqueue(Direction::Up, target + at, &mut piece) }?;
                        self.timeline.fence().record()
                    });
                }
                Ok(())
            });
            local
        })?;
        self.record();
        remote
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
        self.start(from, |from| self.queue_write(to, from))
    }

    /// Queues copying a buffer's contents into `to`.
    pub fn start_read<T: Pod>(
        &self,
        to: HostBuffer<T>,
        from: &Buffer<T>,
    ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> {
        self.start(to, |to| self.queue_read(to, from))
    }

    /// Queues copying a buffer's contents into fresh pinned memory.
    pub fn start_download<T: Pod>(&self, from: &Buffer<T>) -> Result<Transfer<HostBuffer<T>>> {
        let mut to = self.shared.pool.observe(self.host_pool().uninit(from.len()))?;
        self.queue_read(&mut to, from)?;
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

    /// The caller keeps `from` from being changed until the stream's fence, by `start` or `in_flight`.
    pub(crate) fn queue_write<T: Pod>(
        &self,
        to: &mut Buffer<T>,
        from: &mut HostBuffer<T>,
    ) -> Result<()> {
        same_length(from.count(), to.len())?;
        // SAFETY: `write_with` orders this stream, and the lengths match.
        to.write_with(self, |addr| unsafe { self.enqueue(Direction::Up, addr, from) })
    }

    /// The caller keeps `to` from being used until the stream's fence, by `start` or `in_flight`.
    pub(crate) fn queue_read<T: Pod>(
        &self,
        to: &mut HostBuffer<T>,
        from: &Buffer<T>,
    ) -> Result<()> {
        same_length(from.len(), to.count())?;
        // SAFETY: `read_with` orders this stream, and the lengths match.
        from.read_with(self, |addr| unsafe { self.enqueue(Direction::Down, addr, to) })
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
        Rejected::new(error, value, fence)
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
