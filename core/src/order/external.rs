//! Streams that another library owns, and may destroy as soon as it has freed their memory.
//!
//! The pool records events lazily, so it may want a stream long after its last free. It therefore
//! knows such a stream only as an [`ExternalStream`]. When the last lease ends, that lets go of the
//! stream, and keeps one event that answers for any unfinished work from then on.

use alloc::sync::Arc;
use core::any::Any;

use crate::base::error::{DeviceError, DeviceErrorKind, Error, Result};
use crate::base::mutex::Mutex;
use crate::device::{DeviceEvent, DeviceMemory, DeviceResult, DeviceStream, GraphToken, HostSpan};

/// Where the end of the stream's work is.
enum Tail {
    /// All of it is done.
    Idle,
    Leased(Arc<dyn DeviceStream>),
    Event(Arc<dyn DeviceEvent>),
    /// A stream of ours, behind the rest. Made only if the runtime has work of its own to queue.
    Proxy(Arc<dyn DeviceStream>),
}

struct State {
    device: Arc<dyn DeviceMemory>,
    tail: Tail,
    /// The capture that was under way when the stream was leased.
    leased_in: Option<u64>,
    leases: usize,
}

impl State {
    fn record(&mut self) -> DeviceResult<Arc<dyn DeviceEvent>> {
        if let Tail::Event(event) = &self.tail { Ok(event.clone()) } else { self.queue()?.record() }
    }

    fn capture(&self) -> DeviceResult<Option<u64>> {
        if let Tail::Leased(stream) = &self.tail { stream.capture() } else { Ok(None) }
    }

    fn queue(&mut self) -> DeviceResult<Arc<dyn DeviceStream>> {
        if let Tail::Leased(stream) | Tail::Proxy(stream) = &self.tail {
            return Ok(stream.clone());
        }
        let lacking = DeviceError::new(DeviceErrorKind::Failed, "there are no streams");
        let proxy = self.device.streams().ok_or(lacking)?.create()?;
        if let Tail::Event(event) = &self.tail {
            proxy.wait(&**event)?;
        }
        self.tail = Tail::Proxy(proxy.clone());
        Ok(proxy)
    }
}

/// One queue for the pool, whether or not the other library's stream is there.
pub(crate) struct ExternalStream {
    id: u64,
    /// Held during each call, so that a stream is not let go in the middle of one.
    state: Mutex<State>,
}

impl ExternalStream {
    pub fn new(device: Arc<dyn DeviceMemory>, id: u64) -> Self {
        let state = State { device, tail: Tail::Idle, leased_in: None, leases: 0 };
        Self { id, state: Mutex::new(state) }
    }

    /// A handle may have passed to a new stream meanwhile, so `stream` goes behind the earlier work.
    pub fn begin_lease(&self, stream: Arc<dyn DeviceStream>) -> DeviceResult<()> {
        self.state.with(|state| {
            if !matches!(state.tail, Tail::Leased(_)) {
                state.leased_in = stream.capture()?;
                match (&state.tail, state.leased_in) {
                    (Tail::Idle, _) => {}
                    (_, None) => stream.wait(&*state.record()?)?,
                    // A graph cannot wait for work outside it.
                    (_, Some(_)) => state.record()?.synchronize()?,
                }
                state.tail = Tail::Leased(stream);
            }
            state.leases += 1;
            Ok(())
        })
    }

    pub fn end_lease(&self) -> Result<()> {
        self.state.with(|state| {
            state.leases -= 1;
            if state.leases == 0 {
                state.tail = match state.capture()? {
                    None => Tail::Event(state.record()?),
                    // The earlier work was done when the lease began, and all since is the graph's.
                    capture if capture == state.leased_in => Tail::Idle,
                    Some(_) => return Err(Error::Capturing),
                };
            }
            Ok(())
        })
    }

    fn queue<R>(&self, work: impl FnOnce(&dyn DeviceStream) -> DeviceResult<R>) -> DeviceResult<R> {
        self.state.with(|state| work(&*state.queue()?))
    }
}

/// Runs `work` with the backend's own stream, which an external one only wraps.
pub(crate) fn on_backend<R>(
    stream: &dyn DeviceStream,
    work: impl FnOnce(&dyn DeviceStream) -> DeviceResult<R>,
) -> DeviceResult<R> {
    match (stream as &dyn Any).downcast_ref::<ExternalStream>() {
        Some(external) => external.queue(work),
        None => work(stream),
    }
}

/// Records an event that is in no graph, and so may be queried. An external stream is held
/// throughout, or a lease that came and went could hide its capture.
pub(crate) fn record_uncaptured(stream: &dyn DeviceStream) -> Result<Arc<dyn DeviceEvent>> {
    if let Some(external) = (stream as &dyn Any).downcast_ref::<ExternalStream>() {
        return external.state.with(|state| match &state.tail {
            Tail::Leased(stream) => record_uncaptured(&**stream),
            _ => Ok(state.record()?),
        });
    }
    refuse_capture(stream)?;
    let event = stream.record()?;
    // Another thread may have begun a capture meanwhile.
    refuse_capture(stream).map(|()| event)
}

/// Fails if work queued now would be captured instead of run.
pub(crate) fn refuse_capture(stream: &dyn DeviceStream) -> Result<()> {
    stream.capture()?.map_or(Ok(()), |_| Err(Error::Capturing))
}

// SAFETY: each call goes to the stream that holds the tail, and each new tail is behind the last.
// The callers' contracts pass on unchanged.
unsafe impl DeviceStream for ExternalStream {
    fn id(&self) -> u64 {
        self.id
    }

    fn record(&self) -> DeviceResult<Arc<dyn DeviceEvent>> {
        self.state.with(State::record)
    }

    fn wait(&self, event: &dyn DeviceEvent) -> DeviceResult<()> {
        self.queue(|stream| stream.wait(event))
    }

    unsafe fn fill(&self, addr: u64, len: u64, byte: u8) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        self.queue(|stream| unsafe { stream.fill(addr, len, byte) })
    }

    unsafe fn copy(&self, to: u64, from: u64, len: u64) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        self.queue(|stream| unsafe { stream.copy(to, from, len) })
    }

    unsafe fn upload(&self, to: u64, from: HostSpan) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        self.queue(|stream| unsafe { stream.upload(to, from) })
    }

    unsafe fn download(&self, to: HostSpan, from: u64) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        self.queue(|stream| unsafe { stream.download(to, from) })
    }

    fn capture(&self) -> DeviceResult<Option<u64>> {
        self.state.with(|state| state.capture())
    }

    fn attach_to_graph(&self, token: GraphToken) -> DeviceResult<()> {
        self.queue(|stream| stream.attach_to_graph(token))
    }
}
