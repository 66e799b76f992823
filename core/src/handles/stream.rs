//! A stream, and what can be allocated on it.

use alloc::sync::Arc;
use core::any::Any;
use core::fmt;
use core::panic::Location;

use bytemuck::Pod;

use crate::arena::Owner;
use crate::base::addr::QUANTUM;
use crate::base::error::{Error, Result};
use crate::base::report::Caller;
use crate::device::DeviceStream;
use crate::handles::buffer::Buffer;
use crate::handles::shared::Shared;
use crate::handles::tag::Tag;
use crate::order::gate::Pass;
use crate::order::lanes::{LaneId, Private};
use crate::order::timeline::{Capture, Handle};
use crate::pool::{Request, TagId};

/// An ordered queue of device work, and the place where memory is allocated.
///
/// Memory freed on a stream can be reused by that stream at once, and by others when the work ahead
/// of the free is done. Clones are the same stream.
#[derive(Clone)]
pub struct Stream {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timeline: Handle,
    pub(crate) lane: LaneId,
    pub(crate) tag: TagId,
}

/// Safe buffers.
impl Stream {
    /// A buffer of `len` elements that holds whatever its memory held before.
    #[track_caller]
    pub fn uninit<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, Location::caller())
    }

    /// A buffer of `len` zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.uninit(len)?;
        self.fill_bytes(&mut buffer, 0)?;
        Ok(buffer)
    }

    /// Queues setting every byte of a buffer.
    pub fn fill_bytes<T: Pod>(&self, to: &mut Buffer<T>, byte: u8) -> Result<()> {
        to.as_view_mut().fill_bytes(self, byte)
    }

    /// Queues a copy between two buffers of the same length.
    pub fn copy<T: Pod>(&self, to: &mut Buffer<T>, from: &Buffer<T>) -> Result<()> {
        to.as_view_mut().copy_from(self, from.as_view())
    }
}

/// Raw memory, for frameworks that track lifetimes themselves. [`Runtime::free`](crate::Runtime::free) gives it back.
impl Stream {
    /// Allocates `bytes` at a multiple of 256, for work that is queued on this stream from now on.
    /// Zero bytes give address 0.
    ///
    /// Earlier work on this stream may still be using the memory. So before another stream uses
    /// it, make that stream wait for this one, and call [`mark_use`](Self::mark_use) on it. Memory
    /// that a graph captures must stay allocated while the graph lives, or come from a
    /// [`PrivatePool`](crate::PrivatePool).
    #[inline]
    #[track_caller]
    pub fn allocate(&self, bytes: u64) -> Result<u64> {
        self.allocate_as(Owner::Raw, None, (bytes, QUANTUM), Location::caller())
    }

    /// Like [`allocate`](Self::allocate), at a multiple of `align`: a power of two up to 2 MiB.
    #[track_caller]
    pub fn allocate_aligned(&self, bytes: u64, align: u64) -> Result<u64> {
        self.allocate_as(Owner::Raw, None, (bytes, align), Location::caller())
    }

    /// Notes that this stream uses a raw allocation of another, so that its memory is not reused
    /// before the work that this stream has queued at the time of the free. Address 0 is ignored.
    pub fn mark_use(&self, addr: u64) -> Result<()> {
        if addr != 0 {
            self.shared.pool.mark_use(addr, Owner::Raw, &self.timeline)?;
        }
        Ok(())
    }

    /// `private` is a lane of a private pool.
    #[inline]
    pub(crate) fn allocate_as(
        &self,
        owner: Owner,
        private: Option<LaneId>,
        (bytes, align): (u64, u64),
        caller: Caller,
    ) -> Result<u64> {
        if (align == QUANTUM || align == self.shared.pool.config.quantum)
            && private.is_none()
            && let Some(addr) = self.allocate_warm(owner, bytes)
        {
            return Ok(addr);
        }
        let request = self.request(owner, private, (bytes, align));
        let allocate = |lane| self.shared.allocate_fully(Request { lane, ..request }, caller);
        self.shared.pool.in_lane(&request, allocate)
    }

    /// It calls nothing of the backend's.
    #[inline]
    pub(crate) fn allocate_warm(&self, owner: Owner, bytes: u64) -> Option<u64> {
        let Self { shared, timeline, lane, tag } = self;
        (shared.is_plain && *tag == TagId::NONE).then_some(())?;
        shared.pool.allocate_warm(*lane, timeline, bytes, owner).map(u64::from)
    }

    pub(crate) fn request(
        &self,
        owner: Owner,
        private: Option<LaneId>,
        (bytes, align): (u64, u64),
    ) -> Request<'_> {
        Request {
            bytes,
            align,
            owner,
            tag: self.tag,
            lane: private.unwrap_or(self.lane),
            timeline: &self.timeline,
            is_private: private.is_some(),
            is_optional: false,
            address: None,
            margins: (0, 0),
            flush: None,
            first_overflow: None,
        }
    }

    pub(crate) fn allocate_private(
        &self,
        owner: Owner,
        pool: Private<'_>,
        (bytes, align): (u64, u64),
        caller: Caller,
    ) -> Result<u64> {
        let allocate = |lane| self.allocate_as(owner, Some(lane), (bytes, align), caller);
        self.shared.pool.with_lane((self.tag, Some(pool)), &self.timeline, allocate)
    }
}

impl Stream {
    /// The same stream, but all that is allocated through this handle carries `tag`.
    pub fn tagged(&self, tag: &Tag) -> Result<Self> {
        self.check_runtime(&tag.shared).map(|()| Self { tag: tag.id, ..self.clone() })
    }

    /// How often what this handle allocated has been discarded. `None` while it sleeps.
    pub(crate) fn era(&self) -> Option<u64> {
        self.shared.pool.tag(self.tag).gate.era()
    }

    /// Work on memory that this handle allocated is queued while the pass is held.
    pub(crate) fn pass(&self) -> Result<Pass<'_>> {
        self.shared.pool.tag(self.tag).enter()
    }

    /// Blocks until all work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.shared.after_wait(self.timeline.fence().synchronize())
    }

    /// Makes later work on this stream wait for all that `other` has queued so far. The host does
    /// not wait. Buffers do this by themselves.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.check_runtime(&other.shared)?;
        let ordered = self
            .timeline
            .refuse_capture()
            .and_then(|()| other.timeline.fence().order(&self.timeline));
        self.shared.pool.observe(ordered)
    }

    /// The backend's number for it, as reports and traces show it. Another stream may get the same
    /// one once this is gone.
    pub fn id(&self) -> u64 {
        self.timeline.id
    }

    /// The backend's own stream, if it is an `S`.
    pub fn backend<S: DeviceStream>(&self) -> Option<&S> {
        (&*self.timeline.stream as &dyn Any).downcast_ref()
    }

    /// The capture that is under way on this stream, if any.
    pub(crate) fn capture(&self) -> Result<Option<Capture>> {
        self.shared.pool.observe(self.timeline.capture(|| self.shared.pool.all_fences()))
    }

    pub(crate) fn check_runtime(&self, shared: &Arc<Shared>) -> Result<()> {
        if Arc::ptr_eq(&self.shared, shared) { Ok(()) } else { Err(Error::WrongRuntime) }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.timeline.id).finish_non_exhaustive()
    }
}
