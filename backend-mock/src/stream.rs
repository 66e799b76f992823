//! Streams, events, holds and graphs: the handles through which work is queued and awaited. Queueing
//! runs nothing, and dropping a stream or a graph cancels nothing.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightfit_core::backend::{DeviceEvent, DeviceResult, DeviceStream, GraphToken, HostSpan};

use crate::clock::Clock;
use crate::host::Lent;
use crate::kernel::Memory;
use crate::machine::{Machine, Shared};
use crate::schedule::{Recording, Work};
use crate::space::{Outcome, Refusal};

/// A queue of simulated work. Pass a clone to `Runtime::adopt`, or reach one that the runtime made
/// with `Stream::backend`.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    queue: usize,
    handle: u64,
    priority: i32,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shared.control(|machine| machine.schedule.handles.remove(&self.handle));
    }
}

impl Stream {
    pub(crate) fn new(shared: &Arc<Shared>, (queue, handle): (usize, u64), priority: i32) -> Self {
        Self(Arc::new(Inner { shared: shared.clone(), queue, handle, priority }))
    }

    /// The priority that it was created with. It has no effect on the order of work.
    pub fn priority(&self) -> i32 {
        self.0.priority
    }

    pub(crate) fn queue(&self) -> usize {
        self.0.queue
    }

    pub(crate) fn is_on(&self, shared: &Arc<Shared>) -> bool {
        Arc::ptr_eq(&self.0.shared, shared)
    }

    fn call<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut Machine, usize) -> Outcome<T>,
    ) -> DeviceResult<T> {
        self.0.shared.call(name, |machine| action(machine, self.0.queue))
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
        copy: impl Fn(&mut Memory<'_>, &Lent) + Send + Sync + 'static,
    ) -> DeviceResult<()> {
        self.call(name, |machine, queue| {
            machine.schedule.refuse_in_capture(queue, "capture a copy of host memory")?;
            // SAFETY: the caller's contract, and the closure runs at most once.
            let host = unsafe { Lent::new(span, machine.space.pinned_region(span)?) };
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
        let open = Arc::new(AtomicBool::new(false));
        self.0.shared.control(|machine| machine.enqueue(self.0.queue, Work::Gate(open.clone())));
        Hold { shared: self.0.shared.clone(), open }
    }

    /// Runs this stream's next operation now, for a test that chooses the order. Returns `false` if
    /// there is none, or it is held or waiting.
    pub fn step(&self) -> bool {
        self.0.shared.control(|machine| machine.step(self.0.queue))
    }

    /// From now on, work is recorded into a graph instead of queued.
    pub fn begin_capture(&self) -> DeviceResult<()> {
        self.call("begin_capture", |machine, queue| {
            let schedule = &mut machine.schedule;
            if schedule.queues[queue].capture.is_some() {
                return Err(Refusal::Misuse("the stream is capturing already".into()));
            }
            schedule.captures_begun += 1;
            schedule.queues[queue].capture = Some(schedule.captures_begun);
            let recording = Recording { origin: queue, ..Recording::default() };
            schedule.recordings.insert(schedule.captures_begun, recording);
            Ok(())
        })
    }

    /// Ends the capture that this stream began, also for the streams that joined it by waiting for
    /// one of its events. The graph runs their work in the order of the calls, so a race between
    /// branches goes unseen.
    pub fn end_capture(&self) -> DeviceResult<Graph> {
        self.call("end_capture", |machine, queue| {
            let schedule = &mut machine.schedule;
            if let Some(origin) = schedule.recording(queue).map(|r| r.origin)
                && origin != queue
            {
                let why =
                    format!("stream {queue} only joined the capture: end it on stream {origin}");
                return Err(Refusal::Misuse(why));
            }
            let id = schedule.queues[queue].capture;
            schedule.queues.iter_mut().filter(|q| q.capture == id).for_each(|q| q.capture = None);
            let ended = id.and_then(|id| schedule.recordings.remove_entry(&id));
            let (id, mut recording) =
                ended.ok_or_else(|| Refusal::Misuse("the stream is not capturing".into()))?;
            if recording.invalid {
                machine.trash.push(Box::new(recording));
                return Err(Refusal::Misuse("an earlier error spoiled the capture".into()));
            }
            recording.holders = 1;
            schedule.graphs.insert(id, recording);
            Ok(Graph { stream: self.clone(), id })
        })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mock stream {}", self.0.queue)
    }
}

// SAFETY: a queue runs in order, events follow its clock, and live handles are unique.
unsafe impl DeviceStream for Stream {
    fn id(&self) -> u64 {
        self.0.handle
    }

    fn record(&self) -> DeviceResult<Arc<dyn DeviceEvent>> {
        self.call("record", |machine, queue| {
            let own = &machine.schedule.queues[queue];
            let (shared, point, capture) = (self.0.shared.clone(), own.clock.clone(), own.capture);
            Ok(Arc::new(Event { shared, queue, point, capture }) as _)
        })
    }

    fn wait(&self, event: &dyn DeviceEvent) -> DeviceResult<()> {
        self.call("wait", |machine, queue| {
            let event =
                (event as &dyn Any).downcast_ref::<Event>().filter(|e| self.is_on(&e.shared));
            let event =
                event.ok_or_else(|| Refusal::Misuse("the event is another device's".into()))?;
            let schedule = &mut machine.schedule;
            match (schedule.queues[queue].capture, event.capture) {
                (None, None) => {
                    schedule.queues[queue].clock.join(&event.point);
                    let count = event.point.get(event.queue);
                    machine.enqueue(queue, Work::Wait { queue: event.queue, count });
                }
                (Some(own), other) if other != Some(own) => {
                    return Err(schedule.spoil(own, "wait in a capture for an event outside it"));
                }
                (_, Some(id)) if schedule.recordings.contains_key(&id) => {
                    schedule.queues[queue].capture = Some(id);
                }
                _ => return Err(Refusal::Misuse("the event is from a finished capture".into())),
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

    fn capture(&self) -> DeviceResult<Option<u64>> {
        self.call("capture", |machine, queue| Ok(machine.schedule.queues[queue].capture))
    }

    fn attach_to_graph(&self, token: GraphToken) -> DeviceResult<()> {
        self.call("attach_to_graph", |machine, queue| {
            let recording = machine.schedule.recording(queue);
            recording
                .ok_or_else(|| Refusal::Misuse("the stream is not capturing".into()))?
                .tokens
                .push(token);
            Ok(())
        })
    }
}

struct Event {
    shared: Arc<Shared>,
    queue: usize,
    point: Clock,
    capture: Option<u64>,
}

impl Event {
    fn refuse_if_captured(&self, machine: &mut Machine) -> Outcome<()> {
        let what = "poll or wait on the host for a captured event";
        self.capture.map_or(Ok(()), |id| Err(machine.schedule.spoil(id, what)))
    }
}

// SAFETY: both methods report success only once the queue has run up to the event.
unsafe impl DeviceEvent for Event {
    fn is_complete(&self) -> DeviceResult<bool> {
        self.shared.call("is_complete", |machine| {
            self.refuse_if_captured(machine)?;
            machine.step_some();
            Ok(machine.check_alive().map(|()| machine.observe(&self.point, self.queue)))
        })?
    }

    fn synchronize(&self) -> DeviceResult<()> {
        self.shared.call("synchronize", |machine| self.refuse_if_captured(machine))?;
        self.shared.run_until(&self.point, self.queue)
    }
}

/// Keeps a stream stalled, as a long kernel would, until it is dropped.
#[must_use = "the stream is released when the hold is dropped"]
pub struct Hold {
    shared: Arc<Shared>,
    open: Arc<AtomicBool>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.shared.control(|_| self.open.store(true, Ordering::Relaxed));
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
            machine.schedule.refuse_in_capture(queue, "capture the launch of a graph")?;
            machine.launch_graph(queue, self.id);
            Ok(())
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.stream.0.shared.control(|machine| machine.release_graph(self.id, &Clock::default()));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("stream", &self.stream).finish_non_exhaustive()
    }
}
