//! Copies between the host and parts of buffers. A stream's methods for whole buffers call these.

use alloc::vec::Vec;

use bytemuck::Pod;

use super::{Direction, Transfer};
use crate::base::error::{Error, Result, same_length};
use crate::base::rejected::Rejected;
use crate::handles::buffer::{Buffer, BufferView, BufferViewMut};
use crate::handles::stream::Stream;
use crate::host::HostBuffer;

impl<T: Pod> BufferView<'_, T> {
    /// See [`Stream::download`].
    pub fn download(&self, stream: &Stream) -> Result<Vec<T>> {
        let data = bytemuck::allocation::try_zeroed_vec(self.len());
        let mut data = data.map_err(|()| Error::OutOfHostMemory(self.size()))?;
        self.read(stream, &mut data).map(|()| data)
    }

    /// See [`Stream::read`].
    pub fn read(&self, stream: &Stream, to: &mut [T]) -> Result<()> {
        same_length(self.len(), to.len())?;
        // SAFETY: `read_with` orders the stream for these bytes, which are as many as the slice's.
        self.read_with(stream, |addr| unsafe {
            stream.read_bytes(addr, bytemuck::cast_slice_mut(to))
        })
    }

    /// See [`Stream::start_read`].
    pub fn start_read(
        &self,
        stream: &Stream,
        to: HostBuffer<T>,
    ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> {
        stream.start(to, |to| self.queue_read(stream, to))
    }

    /// The caller keeps `to` from being used until the stream's fence, by `start` or `in_flight`.
    pub(crate) fn queue_read(&self, stream: &Stream, to: &mut HostBuffer<T>) -> Result<()> {
        same_length(self.len(), to.count())?;
        // SAFETY: `read_with` orders the stream, and the lengths match.
        self.read_with(stream, |addr| unsafe { stream.enqueue(Direction::Down, addr, to) })
    }
}

impl<T: Pod> BufferViewMut<'_, T> {
    /// See [`Stream::write`].
    pub fn write(&mut self, stream: &Stream, from: &[T]) -> Result<()> {
        same_length(from.len(), self.len())?;
        // SAFETY: `write_with` orders the stream for these bytes, which are as many as the slice's.
        self.write_with(stream, |addr| unsafe {
            stream.write_bytes(addr, bytemuck::cast_slice(from))
        })?;
        stream.record();
        Ok(())
    }

    /// See [`Stream::start_write`].
    pub fn start_write(
        &mut self,
        stream: &Stream,
        from: HostBuffer<T>,
    ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> {
        stream.start(from, |from| self.queue_write(stream, from))
    }

    /// The caller keeps `from` from being changed until the stream's fence, by `start` or `in_flight`.
    pub(crate) fn queue_write(&mut self, stream: &Stream, from: &mut HostBuffer<T>) -> Result<()> {
        same_length(from.count(), self.len())?;
        // SAFETY: `write_with` orders the stream, and the lengths match.
        self.write_with(stream, |addr| unsafe { stream.enqueue(Direction::Up, addr, from) })
    }
}

impl<T: Pod> Buffer<T> {
    /// [Grows](Self::resize) it by a copy of `from`, which is queued as by [`Stream::write`].
    #[track_caller]
    pub fn extend_from_slice(&mut self, stream: &Stream, from: &[T]) -> Result<()> {
        self.extend_with(from.len(), |mut end| end.write(stream, from))
    }
}
