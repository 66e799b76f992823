//! The state behind a device and all its handles, and the running of its work.
//!
//! The first misuse and the first loss are kept for good, and nothing runs once the device is lost.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tightfit_core::backend::{DeviceResult, lock_is_held};
use tightfit_core::{DeviceError, DeviceErrorKind};

use crate::capture::{Captures, GraphExec};
use crate::clock::{Clock, Epoch, HOST, Operation};
use crate::error::{CallError, CallResult, Violation};
use crate::kernel::Memory;
use crate::mem_pool::MemPool;
use crate::schedule::{Schedule, Task, Work};
use crate::space::Space;

/// A stream's queue, and the two numbers that it goes by.
#[derive(Clone, Copy)]
pub(crate) struct StreamId {
    pub queue: usize,
    /// Unique among the live streams. Drivers reuse the handles of destroyed ones, and so does this.
    pub handle: u64,
    /// Unique for good.
    pub number: u64,
}

pub(crate) struct Machine {
    pub space: Space,
    pub schedule: Schedule,
    pub captures: Captures,
    pub pools: Vec<MemPool>,
    /// What the host has seen complete. All host threads count as one.
    pub host: Clock,
    /// Failures to inject, by the number of the call.
    pub faults: BTreeMap<u64, DeviceErrorKind>,
    /// Users' values that are dropped after unlocking, as their destructors may call the device.
    pub deferred_drops: Vec<Box<dyn Any + Send>>,
    graphs: BTreeMap<u64, GraphExec>,
    handles_created: u64,
    free_handles: BTreeSet<u64>,
    /// The count of calls when a hold last ended. Any work may have been stalled until then.
    held_until: u64,
    detect_races: bool,
    lost: Option<DeviceError>,
    violation: Option<Violation>,
}

/// Calls and their failures.
impl Machine {
    pub fn new(space: Space, seed: u64, detect_races: bool) -> Self {
        Self {
            space,
            schedule: Schedule::new(seed),
            captures: Captures::default(),
            pools: Vec::new(),
            host: Clock::default(),
            faults: BTreeMap::new(),
            deferred_drops: Vec::new(),
            graphs: BTreeMap::new(),
            handles_created: 0,
            free_handles: BTreeSet::new(),
            held_until: 0,
            detect_races,
            lost: None,
            violation: None,
        }
    }

    pub fn lose(&mut self, why: String) {
        self.lost.get_or_insert(DeviceError::new(DeviceErrorKind::Lost, why));
    }

    pub fn check_alive(&self) -> DeviceResult<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    pub fn first_violation(&self) -> Result<(), Violation> {
        self.violation.clone().map_or(Ok(()), Err)
    }

    /// Counts a call, and fails it if the device is lost or a fault is due.
    pub fn begin_call(&mut self, name: &str) -> DeviceResult<()> {
        if lock_is_held() {
            let why = "called under one of the runtime's locks, which is a bug in tightfit";
            return Err(self.fail(name, CallError::Invalid(why.into())));
        }
        let fault = self.faults.remove(&self.space.usage.calls);
        self.space.usage.calls += 1;
        self.check_alive()?;
        let Some(kind) = fault else { return Ok(()) };
        let message = format!("{name}: injected fault");
        if kind == DeviceErrorKind::Lost {
            self.lose(message.clone());
        }
        Err(DeviceError::new(kind, message))
    }

    /// Notes that the call `name` has failed, and returns the error for it.
    pub fn fail(&mut self, name: &str, error: CallError) -> DeviceError {
        let message = format!("{name}: {}", error.reason());
        let kind = match error {
            CallError::OutOfMemory(_) => DeviceErrorKind::OutOfMemory,
            CallError::Invalid(_) => {
                self.violation.get_or_insert(Violation(message.clone()));
                DeviceErrorKind::Failed
            }
            CallError::Hazard(_) => {
                self.fault(message.clone());
                DeviceErrorKind::Lost
            }
        };
        DeviceError::new(kind, message)
    }

    /// A misuse that loses the device.
    fn fault(&mut self, why: String) {
        self.violation.get_or_insert(Violation(why.clone()));
        self.lose(why);
    }
}

/// Streams, and the queueing of work.
impl Machine {
    pub fn create_stream(&mut self) -> StreamId {
        let handle = self.free_handles.pop_first().unwrap_or_else(|| {
            self.handles_created += 1;
            self.handles_created
        });
        let queue = self.schedule.open(&self.host);
        StreamId { queue, handle, number: self.schedule.stream_number(queue) }
    }

    pub fn destroy_stream(&mut self, StreamId { queue, handle, .. }: StreamId) {
        self.free_handles.insert(handle);
        // The queue's next stream must not find itself in a capture.
        if self.captures.id_on(queue).is_none() {
            self.schedule.close(queue);
        }
    }

    pub fn enqueue(&mut self, queue: usize, work: Work) {
        match self.captures.on(queue) {
            Some(capture) => capture.work.push(work),
            None => self.schedule.push(queue, work, &[&self.host], self.space.usage.calls),
        }
    }

    /// Makes a queue that is not capturing wait for the operation `epoch`, whose clock is `clock`.
    pub fn enqueue_wait(&mut self, queue: usize, epoch: Epoch, clock: &Clock) {
        self.schedule.push(queue, Work::Wait(epoch), &[&self.host, clock], self.space.usage.calls);
    }

    pub fn release_hold(&mut self, id: u64) {
        self.held_until = self.space.usage.calls;
        self.schedule.release_hold(id);
    }

    /// Whether the operation `epoch`, whose clock is `clock`, has run. If so, the host now knows it.
    pub fn observe(&mut self, epoch: Epoch, clock: &Clock) -> bool {
        let has_run = self.schedule.has_run(epoch);
        if has_run && !self.host.follows(epoch) {
            self.host.advance(HOST, [clock]);
        }
        has_run
    }
}

/// Graphs.
impl Machine {
    /// Returns the id of the graph.
    pub fn end_capture(&mut self, queue: usize) -> CallResult<u64> {
        if let Some(origin) = self.captures.on(queue).map(|capture| capture.origin())
            && origin != queue
        {
            let [own, origin] = [queue, origin].map(|queue| self.schedule.stream_number(queue));
            let why = format!("stream {own} only joined the capture: end it on stream {origin}");
            return Err(CallError::Invalid(why));
        }
        let not_capturing = || CallError::Invalid("the stream is not capturing".into());
        let (id, capture) = self.captures.end(queue).ok_or_else(not_capturing)?;
        if capture.is_invalidated {
            self.deferred_drops.push(Box::new(capture));
            return Err(CallError::Invalid("an earlier error spoiled the capture".into()));
        }
        self.graphs.insert(id, GraphExec { capture, references: 1, last_launch: Clock::default() });
        Ok(id)
    }

    pub fn launch_graph(&mut self, queue: usize, id: u64) {
        let Some(graph) = self.graphs.get_mut(&id) else { return };
        graph.references += 1;
        for work in graph.capture.work.clone().into_iter().chain([Work::GraphEnd(id)]) {
            self.enqueue(queue, work);
        }
    }

    /// Ends the launch with this clock, or else the handle. After the last of them, the dropping of
    /// the graph's tokens tells the host that its launches are done.
    pub fn release_graph(&mut self, id: u64, launch: Option<Clock>) {
        let Some(graph) = self.graphs.get_mut(&id) else { return };
        graph.references -= 1;
        if let Some(clock) = launch {
            graph.last_launch = clock;
        }
        if graph.references == 0 {
            self.host.advance(HOST, [&graph.last_launch]);
            self.deferred_drops.push(Box::new(self.graphs.remove(&id)));
        }
    }
}

/// The running of work.
impl Machine {
    /// Runs the queue's next operation, if it can run.
    pub fn step(&mut self, queue: usize) -> bool {
        let task = self.lost.is_none().then(|| self.schedule.pop(queue)).flatten();
        let Some(Task { work, clock, queued_at }) = task else { return false };
        match work {
            Work::Kernel(name, kernel) => {
                let operation = self.schedule.current(queue, name);
                // A kernel runs on whichever thread asked, so its panic is a fault of the device.
                self.execute(&operation, &clock, queued_at.max(self.held_until), |memory| {
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| kernel(memory))) {
                        let text = panic.downcast_ref::<String>().map(String::as_str);
                        let why = text.or(panic.downcast_ref().copied()).unwrap_or("no message");
                        memory.fault.get_or_insert_with(|| format!("{operation} panicked: {why}"));
                    }
                });
                self.deferred_drops.push(Box::new(kernel));
            }
            Work::PoolFree { pool, addr, size } => {
                let pool = &mut self.pools[pool];
                if let Err(error) = pool.finish_free(&mut self.space, (addr, size), queue, &clock) {
                    let operation = self.schedule.current(queue, "pool_free".into());
                    self.fault(format!("{operation}: {}", error.reason()));
                }
            }
            Work::GraphEnd(id) => self.release_graph(id, Some(clock)),
            Work::Wait(_) | Work::Hold(_) => {}
        }
        true
    }

    /// Runs one operation of the seed's choice, if any can run.
    pub fn step_any(&mut self) -> bool {
        self.schedule.choose_queue().is_some_and(|queue| self.step(queue))
    }

    /// What happens while the host glances at an event.
    pub fn step_some(&mut self) {
        (0..self.schedule.choose_burst()).all(|_| self.step_any());
    }

    pub fn execute_on_host(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Memory<'_>),
    ) -> DeviceResult<()> {
        self.host.advance(HOST, []);
        let epoch = self.host.latest(HOST);
        let operation = Operation { name: name.into(), epoch, stream: 0, number: epoch.count };
        self.execute(&operation, &self.host.clone(), self.space.usage.calls, body);
        self.check_alive()
    }

    fn execute(
        &mut self,
        operation: &Operation,
        clock: &Clock,
        earliest_start: u64,
        body: impl FnOnce(&mut Memory<'_>),
    ) {
        let (space, detect_races) = (&mut self.space, self.detect_races);
        let mut memory =
            Memory { space, operation, clock, earliest_start, detect_races, fault: None };
        body(&mut memory);
        if let Some(why) = memory.fault {
            self.fault(why);
        }
    }
}
