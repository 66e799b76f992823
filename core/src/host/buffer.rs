//! An array in a host pool.

use alloc::sync::Arc;
use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use bytemuck::Pod;

use super::HostPool;
use super::cache::Block;
use super::source::pointer;
use crate::base::addr::{QUANTUM, size_of_array};
use crate::base::error::{Error, Result};
use crate::device::{DeviceMemory, HostSpan};
use crate::order::timeline::{Fence, Timeline};

/// An array in host memory from a [`HostPool`]. It dereferences to a slice.
///
/// Do not pass a pinned one's slice to cudarc's own copies. They take any slice for pageable memory,
/// which the driver is done with when the call returns, and so end the borrow too early.
///
/// An asynchronous copy takes the buffer and gives it back when done, so it cannot be touched in
/// between:
///
/// ```compile_fail,E0382
/// # fn f(stream: &tightfit_core::Stream, to: &mut tightfit_core::Buffer<f32>) -> tightfit_core::Result<()> {
/// let mut host = stream.host_pool().copy_of(&[1.0])?;
/// let transfer = stream.start_write(to, host)?;
/// host[0] = 2.0;
/// # Ok(()) }
/// ```
///
/// Nor can a borrow outlive the start of the copy:
///
/// ```compile_fail,E0505
/// # fn f(stream: &tightfit_core::Stream, from: &tightfit_core::Buffer<f32>) -> tightfit_core::Result<()> {
/// let host = stream.host_pool().uninit::<f32>(1)?;
/// let view = &host[..];
/// let transfer = stream.start_read(host, from)?;
/// assert_eq!(view[0], 0.0);
/// # Ok(()) }
/// ```
///
/// And the copy does not lend it out early:
///
/// ```compile_fail,E0608
/// # fn f(stream: &tightfit_core::Stream, from: &tightfit_core::Buffer<f32>) -> tightfit_core::Result<()> {
/// let transfer = stream.start_download(from)?;
/// assert_eq!(transfer[0], 0.0);
/// # Ok(()) }
/// ```
pub struct HostBuffer<T> {
    memory: Memory,
    len: usize,
    element: PhantomData<T>,
}

struct Memory {
    pool: HostPool,
    /// `None` if it has no bytes.
    block: Option<Block>,
    /// The last copy that used it. Users get the buffer only once that is done, but it may be dropped
    /// at any time.
    busy: Option<Fence>,
    is_leaked: bool,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_leaked {
            core::mem::forget(self.pool.clone());
        } else if let Some(block) = self.block {
            self.pool.free(block, self.busy.take());
        }
    }
}

impl<T: Pod> HostBuffer<T> {
    /// Unless it `may_wait`, it fails where only unfinished copies could make room.
    pub(crate) fn new(pool: &HostPool, len: usize, may_wait: bool) -> Result<Self> {
        let bytes = size_of_array::<T>(len)?;
        if align_of::<T>() as u64 > QUANTUM {
            return Err(Error::BadAlignment(align_of::<T>() as u64));
        }
        let block = (bytes > 0).then(|| pool.allocate(bytes, may_wait)).transpose()?;
        let memory = Memory { pool: pool.clone(), block, busy: None, is_leaked: false };
        Ok(Self { memory, len, element: PhantomData })
    }

    fn start(&self) -> NonNull<T> {
        self.memory.block.map_or(NonNull::dangling(), |block| pointer(block.span.start).cast())
    }

    /// Whether its memory is pinned, so that copies run at the speed of the bus and never block.
    pub fn is_pinned(&self) -> bool {
        self.memory.block.map_or(self.memory.pool.is_pinned(), |block| block.bus.is_some())
    }

    pub(crate) fn into_bytes(self) -> HostBuffer<u8> {
        HostBuffer { len: self.len * size_of::<T>(), memory: self.memory, element: PhantomData }
    }

    /// The number of elements. Unlike the slice's `len`, it may be asked while a copy is running.
    pub(crate) fn count(&self) -> usize {
        self.len
    }

    /// Its bytes as `device` sees them.
    pub(crate) fn span(&self, device: &Arc<dyn DeviceMemory>) -> HostSpan {
        let bus = self.memory.block.and_then(|block| block.bus);
        let bus = bus.filter(|_| self.memory.pool.is_pinned_for(device));
        HostSpan { start: self.start().cast(), len: self.len * size_of::<T>(), bus }
    }

    /// Drops it, asking the device first, so that memory whose copy is done is reusable at once.
    pub(crate) fn drop_polling(self) {
        self.memory.busy.as_ref().inspect(|fence| _ = fence.poll());
    }

    /// Follows a copy on `timeline`. A graph that another thread has begun there since the last look
    /// would use the memory for good, so it is then never reused.
    pub(crate) fn unless_captured(&mut self, timeline: &Timeline) -> Result<()> {
        let refusal = timeline.refuse_capture();
        self.memory.is_leaked |= refusal == Err(Error::Capturing);
        refusal
    }

    /// Puts `timeline` behind the last copy, which a call that failed may have left on another stream.
    pub(crate) fn order(&self, timeline: &Timeline) -> Result<()> {
        let busy = self.memory.busy.as_ref().filter(|fence| !fence.is_done());
        busy.map_or(Ok(()), |fence| fence.order(timeline))
    }

    /// Keeps the memory from reuse until `fence`, which is behind every earlier copy of it.
    pub(crate) fn busy_until(&mut self, fence: Fence) {
        self.memory.busy = Some(fence);
    }

    /// Whether a copy may still use it.
    pub(crate) fn is_in_flight(&self) -> bool {
        self.memory.busy.as_ref().is_some_and(|fence| !fence.is_done())
    }
}

impl<T: Pod> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is this value's alone, aligned and long enough, all of a region is
        // initialized, and no copy writes a buffer that anyone can reach.
        unsafe { NonNull::slice_from_raw_parts(self.start(), self.len).as_ref() }
    }
}

impl<T: Pod> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: likewise, and no copy reads a buffer that anyone can reach exclusively.
        unsafe { NonNull::slice_from_raw_parts(self.start(), self.len).as_mut() }
    }
}

impl<T: Pod> AsRef<[T]> for HostBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for HostBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer<{}>[{}]", core::any::type_name::<T>(), self.len)
    }
}
