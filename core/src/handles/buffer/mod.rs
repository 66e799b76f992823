//! Typed device memory that frees itself, and orders the streams that use it.

mod uses;

use core::fmt;
use core::marker::PhantomData;

use bytemuck::Pod;

use crate::arena::Owner;
use crate::base::addr::{QUANTUM, size_of_array};
use crate::base::error::Result;
use crate::base::report::{Allocation, Caller};
use crate::device::DeviceStream;
use crate::handles::stream::Stream;
use crate::order::gate::Pass;
use crate::order::lanes::PrivateKey;
use crate::order::timeline::Capture;
pub(crate) use uses::Access;
use uses::Uses;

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

    fn at(addr: u64, len: usize, stream: &Stream, capture: Option<Capture>) -> Self {
        let uses = Uses::new(&stream.timeline, capture);
        Self { raw: RawBuffer { stream: stream.clone(), addr, uses }, len, element: PhantomData }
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
        queued.inspect_err(|_| _ = buffer.keep_if_captured(stream, Access::Write))?;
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
        self.len as u64 * size_of::<T>() as u64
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
        let RawBuffer { stream, addr, uses } = &mut self.raw;
        let inspection = stream.shared.guarded()?;
        inspection.free_checked(core::mem::take(addr), Owner::Buffer, uses.others(&stream.timeline))
    }

    /// Its address, which never changes; 0 if it has no bytes. This orders nothing: for work that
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
        self.address_for(stream, Access::Read)
    }

    /// The address, for work that writes the buffer on `stream`. The stream is made to wait for all
    /// earlier users. Queue the work before the buffer is next used or dropped.
    pub fn address_for_write(&mut self, stream: &Stream) -> Result<u64> {
        self.address_for(stream, Access::Write)
    }

    /// The address, for work on a stream that the runtime has not adopted. Blocks until all earlier
    /// users are done. Unless the stream is capturing, the caller must wait for its work before the
    /// buffer is next used or dropped. For backends.
    #[doc(hidden)]
    pub fn address_for_stranger(&self, stream: &dyn DeviceStream) -> Result<u64> {
        let RawBuffer { stream: own, addr, uses } = &self.raw;
        own.shared.pool.tag(own.tag).check_awake()?;
        own.shared.pool.observe(uses.enter_unadopted(stream)).map(|()| *addr)
    }

    /// The same memory as `len` elements of another type, which take up just as many bytes.
    pub(crate) fn recast<U>(self, len: usize) -> Buffer<U> {
        debug_assert_eq!(self.size(), len as u64 * size_of::<U>() as u64);
        Buffer { raw: self.raw, len, element: PhantomData }
    }

    /// Like `address_for_read`, for a stream that is known not to be capturing.
    pub(crate) fn order_for_read(&self, stream: &Stream) -> Result<()> {
        if let Some(_pass) = self.pass_for(stream)? {
            stream.shared.pool.observe(self.raw.uses.enter(&stream.timeline, Access::Read))?;
        }
        Ok(())
    }

    /// Orders `stream` to read the buffer, and runs `work` with its address unless it is empty. The
    /// work that this queues is all that later users wait for. It cannot be captured.
    pub(crate) fn read_with(&self, stream: &Stream, work: impl Work) -> Result<()> {
        self.transfer(stream, Access::Read, work)
    }

    /// The same for a write.
    pub(crate) fn write_with(&mut self, stream: &Stream, work: impl Work) -> Result<()> {
        self.transfer(stream, Access::Write, work)
    }

    fn transfer(&self, stream: &Stream, access: Access, work: impl Work) -> Result<()> {
        stream.shared.pool.observe(stream.timeline.refuse_capture())?;
        self.pass_for(stream)?.map_or(Ok(()), |_pass| self.run(stream, access, work))
    }

    /// Like `read_with` and `write_with`, for work that may be captured. To write, the caller holds the
    /// buffer exclusively.
    pub(crate) fn queue_on(&self, stream: &Stream, access: Access, work: impl Work) -> Result<()> {
        let Some(_pass) = self.pass_for(stream)? else { return Ok(()) };
        let Some(graph) = stream.capture()? else { return self.run(stream, access, work) };
        let entered = self.raw.uses.enter_graph(&stream.timeline, access, graph);
        stream.shared.pool.observe(entered.and_then(|()| work(self.raw.addr)))
    }

    fn run(&self, stream: &Stream, access: Access, work: impl Work) -> Result<()> {
        let queued = self.raw.uses.run(&stream.timeline, access, || work(self.raw.addr));
        let queued = stream.shared.pool.observe(queued);
        self.keep_if_captured(stream, access).and(queued)
    }

    /// Another thread may have begun a capture since the last look, and caught the work in it.
    fn keep_if_captured(&self, stream: &Stream, access: Access) -> Result<()> {
        if let Some(graph) = stream.capture()? {
            self.raw.uses.keep_for(graph, Some(&stream.timeline), access);
        }
        Ok(())
    }

    /// `None` if there are no bytes to order. Fails for a stream of another runtime, and while it sleeps.
    fn pass_for(&self, stream: &Stream) -> Result<Option<Pass<'_>>> {
        stream.check_runtime(&self.raw.stream.shared)?;
        (self.raw.addr != 0).then(|| self.raw.stream.pass()).transpose()
    }

    fn address_for(&self, stream: &Stream, access: Access) -> Result<u64> {
        if let Some(_pass) = self.pass_for(stream)? {
            let (uses, user) = (&self.raw.uses, &stream.timeline);
            stream.shared.pool.observe(match stream.capture()? {
                None => uses.enter(user, access),
                Some(graph) => uses.enter_graph(user, access, graph),
            })?;
        }
        Ok(self.raw.addr)
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        let Stream { shared, timeline, .. } = &self.stream;
        if self.addr != 0 && !shared.pool.device.is_inherited() {
            let users = self.uses.others(timeline);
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
