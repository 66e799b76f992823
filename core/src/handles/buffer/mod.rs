//! Typed device memory that frees itself, and orders the streams that use it.

mod convert;
mod growable;
mod uses;
mod view;

use core::fmt;
use core::marker::PhantomData;
use core::panic::Location;

use bytemuck::Pod;

use crate::arena::Owner;
use crate::base::addr::{QUANTUM, size_of_array};
use crate::base::error::Result;
use crate::base::report::{Allocation, Caller};
use crate::device::DeviceStream;
use crate::handles::stream::Stream;

use crate::order::lanes::PrivateKey;
use crate::order::timeline::Capture;
use crate::pool::{Request, Users};
use uses::{Access, Uses, WHOLE};
pub use view::{BufferView, BufferViewMut};

/// An array in device memory. Made by a [`Stream`], and usable on any stream of the same runtime.
///
/// A read waits for the last write, once for each stream; a write waits for all earlier users. The
/// waits happen on the device. Dropping the buffer returns at once, and its memory is reused only
/// behind the work that used it. Forgetting it leaks it.
///
/// A buffer that is used while its stream captures a graph keeps its memory until the graph is
/// gone. Buffers that are made during a capture reuse each other's memory and nobody else's. The
/// runtime cannot see a launch. It takes the graph to be launched on the stream that captured it,
/// and later uses wait for that stream; but a launch waits for nothing by itself.
pub struct Buffer<T> {
    raw: RawBuffer,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// A buffer without its type.
struct RawBuffer {
    stream: Stream,
    addr: u64,
    uses: Uses,
    /// The most bytes that it can have, if it is growable.
    max_size: Option<u64>,
}

/// Queues work on a buffer, given its address.
pub(crate) trait Work: FnOnce(u64) -> Result<()> {}
impl<F: FnOnce(u64) -> Result<()>> Work for F {}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(stream: &Stream, len: usize, caller: Caller) -> Result<Self> {
        let bytes = size_of_array::<T>(len)?;
        let align = QUANTUM.max(align_of::<T>() as u64);
        let capture = stream.capture()?;
        let addr = match &capture {
            None => stream.allocate_as(Owner::Buffer, None, (bytes, align), caller),
            Some(graph) => {
                let pool = (PrivateKey::Capture(graph.id), core::slice::from_ref(&graph.alive));
                stream.allocate_private(Owner::Buffer, pool, (bytes, align), caller)
            }
        }?;
        Ok(Self::at(addr, len, stream, capture))
    }

    /// For a stream that never captures. See [`Request::is_optional`].
    #[track_caller]
    pub(crate) fn optional(stream: &Stream, len: usize) -> Result<Self> {
        let shape = (size_of_array::<T>(len)?, QUANTUM.max(align_of::<T>() as u64));
        let request = Request { is_optional: true, ..stream.request(Owner::Buffer, None, shape) };
        let addr = stream.shared.allocate_fully(request, Location::caller())?;
        Ok(Self::at(addr, len, stream, None))
    }

    fn at(addr: u64, len: usize, stream: &Stream, capture: Option<Capture>) -> Self {
        let uses = Uses::new(&stream.timeline, capture);
        Self {
            raw: RawBuffer { stream: stream.clone(), addr, uses, max_size: None },
            len,
            element: PhantomData,
        }
    }
}

impl Buffer<u8> {
    /// A new buffer that `work` writes at its address, on a stream that was just seen not to be
    /// capturing. It saves the ordering that only a buffer with a past needs.
    pub(crate) fn filled(
        stream: &Stream,
        len: usize,
        caller: Caller,
        work: impl Work,
    ) -> Result<Self> {
        let addr = stream.allocate_as(Owner::Buffer, None, (len as u64, QUANTUM), caller)?;
        let queued = (len > 0).then(|| stream.pass().and_then(|_pass| work(addr))).transpose();
        // Only now, so that its write is behind the copy.
        let buffer = Self::at(addr, len, stream, None);
        let queued = stream.shared.pool.observe(queued);
        queued.inspect_err(|_| _ = buffer.as_view().keep_if_captured(stream, Access::Write))?;
        Ok(buffer)
    }
}

impl<T> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.as_view().size()
    }

    /// The stream that it was made on.
    pub fn stream(&self) -> &Stream {
        &self.raw.stream
    }

    /// Its id and sizes. `None` if it has no bytes.
    pub fn allocation(&self) -> Option<Allocation> {
        self.raw.stream.shared.pool.record(self.raw.addr).map(|record| record.facts)
    }

    /// Checks its guards. See [`Runtime::check`](crate::Runtime::check).
    pub fn check(&self) -> Result<()> {
        self.raw.stream.shared.guarded()?.check(self.raw.addr)
    }

    /// Drops it, but checks its guards first as [`check`](Self::check) does, and returns what that
    /// finds instead of reporting it. It is freed whatever the result.
    pub fn free_checked(mut self) -> Result<()> {
        let (users, RawBuffer { stream, addr, max_size, .. }) =
            (self.raw.other_users(), &mut self.raw);
        let inspection = stream.shared.guarded()?;
        let guarded = if max_size.is_none() { core::mem::take(addr) } else { 0 };
        inspection.free_checked(guarded, Owner::Buffer, users)
    }

    /// Its address, which never changes; 0 if it can have no bytes. This orders nothing: for work that
    /// uses the buffer, take the address from [`address_for_read`](Self::address_for_read) or
    /// [`address_for_write`](Self::address_for_write).
    pub fn address(&self) -> u64 {
        self.raw.addr
    }

    /// Where the address is kept, for launch APIs that take arguments by pointer. For backends.
    #[doc(hidden)]
    pub fn address_slot(&self) -> &u64 {
        &self.raw.addr
    }

    /// The address, for work that reads the buffer on `stream`. The stream is made to wait for the
    /// last write. Queue the work before the buffer is next written or dropped.
    pub fn address_for_read(&self, stream: &Stream) -> Result<u64> {
        self.as_view().address_for_read(stream)
    }

    /// The address, for work that writes the buffer on `stream`. The stream is made to wait for all
    /// earlier users. Queue the work before the buffer is next used or dropped.
    pub fn address_for_write(&mut self, stream: &Stream) -> Result<u64> {
        self.as_view_mut().address_for_write(stream)
    }

    /// The address, for work on a stream that the runtime has not adopted. Blocks until all earlier
    /// users are done. Unless the stream is capturing, the caller must wait for its work before the
    /// buffer is next used or dropped. For backends.
    #[doc(hidden)]
    pub fn address_for_stranger(&self, stream: &dyn DeviceStream) -> Result<u64> {
        self.as_view().address_for_stranger(stream)
    }

    /// The same memory as `len` elements of another type, which take up just as many bytes.
    pub(crate) fn recast<U>(self, len: usize) -> Buffer<U> {
        debug_assert_eq!(self.size(), len as u64 * size_of::<U>() as u64);
        Buffer { raw: self.raw, len, element: PhantomData }
    }
}

/// How many elements of `U` the bytes at `addr` are, if that is a whole number and they are aligned.
fn cast_len<U>(addr: u64, size: u64) -> Option<usize> {
    let (element, align) = (size_of::<U>() as u64, align_of::<U>() as u64);
    (size.checked_rem(element)? == 0 && addr.is_multiple_of(align)).then_some(())?;
    (size / element).try_into().ok()
}

impl RawBuffer {
    /// Who may still use the memory, apart from the work queued on its own stream.
    fn other_users(&self) -> Users {
        self.uses.of(WHOLE).others(&self.stream.timeline)
    }

    fn all_users(&self) -> Users {
        let mut users = self.other_users();
        users.fences.push(self.stream.timeline.fence());
        users
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        let Stream { shared, tag, .. } = &self.stream;
        if self.addr != 0 && !shared.pool.device.is_inherited() {
            if self.max_size.is_some() {
                return shared.drop_growable(self.addr, *tag, self.all_users());
            }
            let users = self.other_users();
            match shared.inspection() {
                None => shared.pool.free_buffer(self.addr, users),
                Some(inspection) => drop(inspection.free(self.addr, Owner::Buffer, users)),
            }
        }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>[{}] at {:#x}", core::any::type_name::<T>(), self.len, self.raw.addr)
    }
}
