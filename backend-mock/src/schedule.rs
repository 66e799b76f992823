//! The queues of work, the order in which they run, and captures.
//!
//! An operation gets its clock when it is queued, so the order that the seed chooses changes what
//! memory holds but not which operations race. Nothing runs once the device is lost.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightfit_core::backend::GraphToken;

use crate::clock::{Clock, Operation};
use crate::kernel::Memory;
use crate::machine::Machine;
use crate::space::{Outcome, Refusal};

pub(crate) type Body = Arc<dyn Fn(&mut Memory<'_>) + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Work {
    Kernel(Arc<str>, Body),
    /// For this many operations of that queue.
    Wait {
        queue: usize,
        count: u64,
    },
    /// Until the flag is set.
    Gate(Arc<AtomicBool>),
    /// The end of a launch of this graph.
    Launched(u64),
}

/// What was captured.
#[derive(Default)]
pub(crate) struct Recording {
    /// The queue that began the capture, and alone may end it.
    pub origin: usize,
    /// In the order of the calls, which is one that every edge allows.
    pub work: Vec<Work>,
    pub tokens: Vec<GraphToken>,
    pub invalid: bool,
    /// As a graph: its launches that have not finished, and one for its handle.
    pub holders: usize,
    pub last_launch: Clock,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiting: VecDeque<(Clock, Work)>,
    /// Of the last operation queued.
    pub clock: Clock,
    finished: u64,
    pub capture: Option<u64>,
}

pub(crate) struct Schedule {
    /// Never reused, unlike handles. Index 0 is the host's, and stays empty.
    pub queues: Vec<Queue>,
    with_work: BTreeSet<usize>,
    pub handles: BTreeSet<u64>,
    pub recordings: HashMap<u64, Recording>,
    pub graphs: HashMap<u64, Recording>,
    pub captures_begun: u64,
    pub sleepers: usize,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self {
            queues: vec![Queue::default()],
            with_work: BTreeSet::new(),
            handles: BTreeSet::new(),
            recordings: HashMap::new(),
            graphs: HashMap::new(),
            captures_begun: 0,
            sleepers: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// A new queue, under the lowest free handle: drivers reuse the handles of destroyed streams.
    pub fn open(&mut self) -> (usize, u64) {
        let mut handle = 1;
        while !self.handles.insert(handle) {
            handle += 1;
        }
        self.queues.push(Queue::default());
        (self.queues.len() - 1, handle)
    }

    pub fn recording(&mut self, queue: usize) -> Option<&mut Recording> {
        self.recordings.get_mut(&self.queues[queue].capture?)
    }

    /// The refusal of something that a capture forbids. It spoils the capture, as in CUDA.
    pub fn spoil(&mut self, capture: u64, what: &str) -> Refusal {
        self.recordings.entry(capture).and_modify(|recording| recording.invalid = true);
        Refusal::Misuse(format!("cannot {what}: do it before the capture, or after"))
    }

    /// Refuses `what` if the queue is capturing.
    pub fn refuse_in_capture(&mut self, queue: usize, what: &str) -> Outcome<()> {
        self.queues[queue].capture.map_or(Ok(()), |capture| Err(self.spoil(capture, what)))
    }

    pub fn is_idle(&self, queue: usize) -> bool {
        self.queues[queue].waiting.is_empty()
    }

    fn is_ready(&self, queue: usize) -> bool {
        self.queues[queue].waiting.front().is_some_and(|(_, work)| match work {
            Work::Wait { queue, count } => self.queues[*queue].finished >= *count,
            Work::Gate(open) => open.load(Ordering::Relaxed),
            Work::Kernel(..) | Work::Launched(_) => true,
        })
    }
}

impl Machine {
    pub fn enqueue(&mut self, queue: usize, work: Work) {
        if let Some(recording) = self.schedule.recording(queue) {
            return recording.work.push(work);
        }
        let own = &mut self.schedule.queues[queue];
        own.clock.join(&self.host);
        own.clock.tick(queue);
        own.waiting.push_back((own.clock.clone(), work));
        self.schedule.with_work.insert(queue);
    }

    /// Whether `queue` has reached `point`. If so, the host now knows it.
    pub fn observe(&mut self, point: &Clock, queue: usize) -> bool {
        let reached = self.schedule.queues[queue].finished >= point.get(queue);
        if reached {
            self.host.join(point);
        }
        reached
    }

    /// Runs the queue's next operation, if it can run.
    pub fn step(&mut self, queue: usize) -> bool {
        let can_run = self.lost.is_none() && self.schedule.is_ready(queue);
        let own = &mut self.schedule.queues[queue];
        let Some((clock, work)) = can_run.then(|| own.waiting.pop_front()).flatten() else {
            return false;
        };
        own.finished += 1;
        if own.waiting.is_empty() {
            self.schedule.with_work.remove(&queue);
        }
        if let Work::Kernel(name, body) = &work {
            let operation = Operation { name: name.clone(), queue, number: clock.get(queue) };
            // A kernel runs on whichever thread asked, so its panic is a fault of the device.
            self.execute(&operation, &clock, |memory| {
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(memory))) {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let why = text.or(panic.downcast_ref().copied()).unwrap_or("no message");
                    memory.fault.get_or_insert_with(|| format!("{operation} panicked: {why}"));
                }
            });
        }
        if let Work::Launched(graph) = work {
            self.release_graph(graph, &clock);
        }
        self.trash.push(Box::new(work));
        true
    }

    pub fn launch_graph(&mut self, queue: usize, id: u64) {
        let Some(graph) = self.schedule.graphs.get_mut(&id) else { return };
        graph.holders += 1;
        for work in graph.work.clone().into_iter().chain([Work::Launched(id)]) {
            self.enqueue(queue, work);
        }
    }

    /// Ends a launch at `clock`, or the handle. After the last, the dropping of the graph's tokens
    /// tells the host that its launches are done.
    pub fn release_graph(&mut self, id: u64, clock: &Clock) {
        let Some(graph) = self.schedule.graphs.get_mut(&id) else { return };
        graph.holders -= 1;
        graph.last_launch.join(clock);
        if graph.holders == 0 {
            self.host.join(&graph.last_launch);
            self.trash.push(Box::new(self.schedule.graphs.remove(&id)));
        }
    }

    /// Runs one operation of the seed's choice, if any can run.
    pub fn step_any(&mut self) -> bool {
        let schedule = &self.schedule;
        let ready: Vec<usize> =
            schedule.with_work.iter().copied().filter(|&q| schedule.is_ready(q)).collect();
        self.schedule.rng.choice(ready).is_some_and(|queue| self.step(queue))
    }

    /// What happens while the host glances at an event: often nothing, now and then a lot.
    pub fn step_some(&mut self) {
        let count = (1 << self.schedule.rng.u32(..8)) / 4;
        (0..count).all(|_| self.step_any());
    }
}
