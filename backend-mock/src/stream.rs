//! Streams, events, holds and graphs: the handles through which work is queued and awaited. Queueing
//! runs nothing, and dropping a stream or a graph cancels nothing.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tightfit_core::backend::{DeviceEvent, DeviceResult, DeviceStream, GraphToken, HostSpan};

use crate::clock::{Clock, Epoch};
use crate::driver::Driver;
use crate::error::{CallError, CallResult};
use crate::host::HostBuffer;
use crate::kernel::Memory;
use crate::machine::{Machine, StreamId};
use crate::schedule::Work;

/// A queue of simulated work. Pass a clone to `Runtime::adopt`, or reach one that the runtime made
/// with `Stream::backend`.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    driver: Arc<Driver>,
    id: StreamId,
    priority: i32,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.control(|machine| machine.destroy_stream(self.id));
    }
}

impl Stream {
    pub(crate) fn new(driver: &Arc<Driver>, id: StreamId, priority: i32) -> Self {
        Self(Arc::new(Inner { driver: driver.clone(), id, priority }))
    }

    /// The priority that it was created with. It has no effect on the order of work.
    pub fn priority(&self) -> i32 {
        self.0.priority
    }

    pub(crate) fn queue(&self) -> usize {
        self.0.id.queue
    }

    pub(crate) fn is_on(&self, driver: &Arc<Driver>) -> bool {
        Arc::ptr_eq(&self.0.driver, driver)
    }

    fn call<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut Machine, usize) -> CallResult<T>,
    ) -> DeviceResult<T> {
        self.0.driver.call(name, |machine| action(machine, self.queue()))
    }

    /// Queues a closure that stands in for a kernel. Reports call it `name`. It runs later, inside
    /// the device, so it must not call the device or the runtime: that would deadlock. A panic in it
    /// is a [`Violation`](crate::Violation).
    pub fn launch(
        &self,
        name: &str,
        kernel: impl Fn(&mut Memory<'_>) + Send + Sync + 'static,
    ) -> DeviceResult<()> {
        // The closure may own buffers, so its last owner must not be inside the call.
        let work = Work::Kernel(name.into(), Arc::new(kernel));
        self.call("launch", |machine, queue| {
            machine.enqueue(queue, work.clone());
            Ok(())
        })
    }

    /// # Safety
    ///
    /// The span stays valid, and nothing else uses it, until the copy has run.
    unsafe fn copy_host(
        &self,
        name: &str,
        span: HostSpan,
        copy: impl Fn(&mut Memory<'_>, &HostBuffer) + Send + Sync + 'static,
    ) -> DeviceResult<()> {
        self.call(name, |machine, queue| {
            machine.captures.forbid(queue, "capture a copy of host memory")?;
            // SAFETY: the caller's contract, and the closure runs at most once.
            let host = unsafe { HostBuffer::new(span, machine.space.pinned_region(span)?) };
            let body = move |memory: &mut Memory<'_>| match host.begin() {
                true => copy(memory, &host),
                false => {
                    memory.fault = Some(format!(
                        "the host memory of {} changed in flight: wait for the copy first",
                        memory.operation
                    ))
                }
            };
            machine.enqueue(queue, Work::Kernel(name.into(), Arc::new(body)));
            Ok(())
        })
    }

    /// Blocks until all work queued so far is done.
    pub fn synchronize(&self) -> DeviceResult<()> {
        self.record()?.synchronize()
    }

    /// Stalls the work that is queued from now on, until the hold is dropped.
    pub fn hold(&self) -> Hold {
        self.0.driver.control(|machine| {
            let id = machine.schedule.create_hold();
            machine.enqueue(self.queue(), Work::Hold(id));
            Hold { driver: self.0.driver.clone(), id }
        })
    }

    /// Runs this stream's next operation now, for a test that chooses the order. Returns `false` if
    /// there is none, or it is held or waiting.
    pub fn step(&self) -> bool {
        self.0.driver.control(|machine| machine.step(self.queue()))
    }

    /// From now on, work is recorded into a graph instead of queued.
    pub fn begin_capture(&self) -> DeviceResult<()> {
        self.call("begin_capture", |machine, queue| machine.captures.begin(queue))
    }

    /// Ends the capture that this stream began, also for the streams that joined it by waiting for
    /// one of its events. The graph runs their work in the order of the calls, so a race between
    /// branches goes unseen.
    pub fn end_capture(&self) -> DeviceResult<Graph> {
        self.call("end_capture", Machine::end_capture).map(|id| Graph { stream: self.clone(), id })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mock stream {}", self.0.id.number)
    }
}

// SAFETY: a queue runs in order, events follow its clock, and live handles are unique.
unsafe impl DeviceStream for Stream {
    fn id(&self) -> u64 {
        self.0.id.handle
    }

    fn record(&self) -> DeviceResult<Arc<dyn DeviceEvent>> {
        self.call("record", |machine, queue| {
            let (driver, clock) = (self.0.driver.clone(), machine.schedule.clock(queue).clone());
            let (epoch, capture) = (clock.latest(queue), machine.captures.id_on(queue));
            Ok(Arc::new(Event { driver, epoch, clock, capture }) as _)
        })
    }

    fn wait(&self, event: &dyn DeviceEvent) -> DeviceResult<()> {
        self.call("wait", |machine, queue| {
            let event =
                (event as &dyn Any).downcast_ref::<Event>().filter(|e| self.is_on(&e.driver));
            let event =
                event.ok_or_else(|| CallError::Invalid("the event is another device's".into()))?;
            match (machine.captures.id_on(queue), event.capture) {
                (Some(own), other) if other != Some(own) => {
                    let what = "wait in a capture for an event outside it";
                    return Err(machine.captures.invalidate(own, what));
                }
                (_, Some(id)) => machine.captures.join(queue, id)?,
                (_, None) => machine.enqueue_wait(queue, event.epoch, &event.clock),
            }
            Ok(())
        })
    }

    unsafe fn fill(&self, addr: u64, len: u64, byte: u8) -> DeviceResult<()> {
        self.launch("fill", move |memory| memory.fill(addr, len, [byte; 4]))
    }

    unsafe fn copy(&self, to: u64, from: u64, len: u64) -> DeviceResult<()> {
        self.launch("copy", move |memory| memory.copy(to, from, len))
    }

    unsafe fn upload(&self, to: u64, from: HostSpan) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the span until the copy has run.
        unsafe {
            self.copy_host("upload", from, move |memory, host| memory.write(to, host.bytes()))
        }
    }

    unsafe fn download(&self, to: HostSpan, from: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the span until the copy has run, and lends it for writing.
        unsafe {
            self.copy_host("download", to, move |memory, host| {
                host.fill_with(|into| memory.read_into(from, into))
            })
        }
    }

    fn is_unique(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn capture(&self) -> DeviceResult<Option<u64>> {
        self.call("capture", |machine, queue| Ok(machine.captures.id_on(queue)))
    }

    fn attach_to_graph(&self, token: GraphToken) -> DeviceResult<()> {
        // If the call fails, the token must not be dropped inside it.
        let mut token = Some(token);
        self.call("attach_to_graph", |machine, queue| {
            let not_capturing = || CallError::Invalid("the stream is not capturing".into());
            machine.captures.on(queue).ok_or_else(not_capturing)?.tokens.extend(token.take());
            Ok(())
        })
    }
}

struct Event {
    driver: Arc<Driver>,
    /// The last operation before it, and its clock.
    epoch: Epoch,
    clock: Clock,
    capture: Option<u64>,
}

impl Event {
    fn refuse_if_captured(&self, machine: &mut Machine) -> CallResult<()> {
        let what = "poll or wait on the host for a captured event";
        self.capture.map_or(Ok(()), |id| Err(machine.captures.invalidate(id, what)))
    }
}

// SAFETY: both methods report success only once the queue has run up to the event.
unsafe impl DeviceEvent for Event {
    fn is_complete(&self) -> DeviceResult<bool> {
        self.driver.call("is_complete", |machine| {
            self.refuse_if_captured(machine)?;
            machine.step_some();
            Ok(machine.check_alive().map(|()| machine.observe(self.epoch, &self.clock)))
        })?
    }

    fn synchronize(&self) -> DeviceResult<()> {
        self.driver.call("synchronize", |machine| self.refuse_if_captured(machine))?;
        self.driver.run_until(self.epoch, &self.clock)
    }
}

/// Keeps a stream stalled, as a long kernel would, until it is dropped.
#[must_use = "the stream is released when the hold is dropped"]
pub struct Hold {
    driver: Arc<Driver>,
    id: u64,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.driver.control(|machine| machine.release_hold(self.id));
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}

/// Captured work, which can be launched again and again.
pub struct Graph {
    stream: Stream,
    id: u64,
}

impl Graph {
    /// Queues the captured work on the stream that it was captured on. As in CUDA, that stream must
    /// not be capturing.
    pub fn launch(&self) -> DeviceResult<()> {
        self.stream.call("launch_graph", |machine, queue| {
            machine.captures.forbid(queue, "capture the launch of a graph")?;
            machine.launch_graph(queue, self.id);
            Ok(())
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.stream.0.driver.control(|machine| machine.release_graph(self.id, None));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("stream", &self.stream).finish_non_exhaustive()
    }
}
