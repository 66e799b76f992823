//! The traits for queues of work, and for events that mark points in them.

use alloc::sync::{Arc, Weak};
use core::any::Any;

use super::{DeviceResult, HostSpan, unsupported};

/// A device's ability to queue work.
///
/// # Safety
///
/// [`owns`](Self::owns) must accept only streams whose work can reach this device's memory and
/// wait for its other streams' events.
pub unsafe trait Streams {
    /// Creates a stream that is ordered with no other.
    fn create(&self) -> DeviceResult<Arc<dyn DeviceStream>>;

    /// The same with a priority: 0 is normal, and lower runs sooner. It is a hint, which a backend
    /// may clamp or, as this default does, ignore.
    fn create_with_priority(&self, priority: i32) -> DeviceResult<Arc<dyn DeviceStream>> {
        let _ = priority;
        self.create()
    }

    /// Whether the stream is one of this device's.
    fn owns(&self, stream: &dyn DeviceStream) -> bool;

    /// Blocks until the work queued so far on every stream is done, also on those that the runtime
    /// does not know. It must not report success early. Only a framework's streams need it.
    #[doc(hidden)]
    fn synchronize(&self) -> DeviceResult<()> {
        unsupported("the backend cannot wait for the whole device")
    }
}

/// A queue whose work runs in order. The value keeps the driver's stream alive, and dropping it
/// neither waits for nor cancels the work.
///
/// # Safety
///
/// Work must run in the order in which the calls were made, from whatever thread. An event must
/// not complete before all work queued ahead of it has. Two live values with the same
/// [`id`](Self::id) on one device must be the same queue.
pub unsafe trait DeviceStream: Any + Send + Sync {
    /// Tells this queue from the device's other live ones.
    fn id(&self) -> u64;

    /// Marks the end of the work queued so far.
    fn record(&self) -> DeviceResult<Arc<dyn DeviceEvent>>;

    /// Makes later work on this stream wait for the event. The host does not wait.
    fn wait(&self, event: &dyn DeviceEvent) -> DeviceResult<()>;

    /// Queues setting `len` bytes to `byte`.
    ///
    /// # Safety
    ///
    /// The bytes stay allocated, and no unordered work uses them, until the fill is done.
    unsafe fn fill(&self, addr: u64, len: u64, byte: u8) -> DeviceResult<()>;

    /// Queues a copy within the device.
    ///
    /// # Safety
    ///
    /// The two spans do not overlap and stay allocated until the copy is done. Until then no
    /// unordered work writes `from` or uses `to`.
    unsafe fn copy(&self, to: u64, from: u64, len: u64) -> DeviceResult<()>;

    /// Queues a copy from the host. It may block if the memory is not pinned.
    ///
    /// # Safety
    ///
    /// Both spans stay valid until the copy is done. Until then nothing writes `from`, and no
    /// unordered work uses `to`.
    unsafe fn upload(&self, to: u64, from: HostSpan) -> DeviceResult<()>;

    /// Queues a copy to the host. It may block if the memory is not pinned.
    ///
    /// # Safety
    ///
    /// Both spans stay valid until the copy is done. Until then nothing uses `to`, and no unordered
    /// work writes `from`.
    unsafe fn download(&self, to: HostSpan, from: u64) -> DeviceResult<()>;

    /// Whether this value is the only way left to queue work on the stream. The runtime then knows that
    /// a kernel that was announced there has been queued, and can let go of the stream.
    ///
    /// It may err only towards `false`.
    #[doc(hidden)]
    fn is_unique(&self) -> bool {
        false
    }

    /// If work queued now would be captured into a graph, a number unique to that capture.
    fn capture(&self) -> DeviceResult<Option<u64>> {
        Ok(None)
    }

    /// Gives the token to the graph being captured, which drops it once the graph is gone and its
    /// launches are done. A backend that cannot see that moment forgets the token, as this default
    /// does, and the graph's memory is never reused.
    fn attach_to_graph(&self, token: GraphToken) -> DeviceResult<()> {
        core::mem::forget(token);
        Ok(())
    }
}

/// A point in a stream.
///
/// # Safety
///
/// Neither method may report success before the work ahead of the event is done.
pub unsafe trait DeviceEvent: Any + Send + Sync {
    /// Whether the work ahead of the event is done. Does not block.
    fn is_complete(&self) -> DeviceResult<bool>;

    /// Blocks until it is. Must return, with an error, if the device is lost.
    fn synchronize(&self) -> DeviceResult<()>;
}

/// Keeps the memory that a graph uses from being reused. Dropping it takes no lock and calls no
/// backend, so a driver's callback may do so.
#[derive(Debug)]
pub struct GraphToken {
    _alive: Arc<()>,
}

impl GraphToken {
    /// A token, and a watcher whose strong count is zero once the token is dropped.
    pub(crate) fn new() -> (Self, Weak<()>) {
        let alive = Arc::new(());
        let watcher = Arc::downgrade(&alive);
        (Self { _alive: alive }, watcher)
    }
}
