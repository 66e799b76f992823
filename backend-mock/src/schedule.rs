//! The queues of work, and which of them can run.
//!
//! An operation gets its clock when it is queued, so the order that the seed chooses changes what
//! memory holds but not which operations race.
//!
//! A queue with work is listed in exactly one place: as ready, as waiting for an operation, or as
//! held. So nothing ever searches the queues.
//!
//! Once the host has seen a destroyed stream finish, all later work follows it anyway. A new stream
//! then takes over its queue and counts on, so streams that come and go leave nothing behind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::clock::{Clock, Epoch, HOST, Operation};
use crate::kernel::Memory;

pub(crate) type Kernel = Arc<dyn Fn(&mut Memory<'_>) + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Work {
    Kernel(Arc<str>, Kernel),
    PoolFree {
        pool: usize,
        addr: u64,
        size: u64,
    },
    /// Until this operation has run.
    Wait(Epoch),
    /// Until the hold with this id is released.
    Hold(u64),
    /// The end of a launch of the graph with this id.
    GraphEnd(u64),
}

/// Work on a queue.
pub(crate) struct Task {
    pub work: Work,
    pub clock: Clock,
    /// The device's count of calls when it was queued.
    pub queued_at: u64,
}

#[derive(Default)]
struct Queue {
    /// The number of the stream that has it now. Streams are numbered from 1, in order of creation.
    stream: u64,
    /// The operations of the streams that had it before.
    inherited: u64,
    tasks: VecDeque<Task>,
    /// Of the last operation queued.
    clock: Clock,
    finished: u64,
    /// Where it is in `Schedule::ready`.
    ready_index: Option<usize>,
}

pub(crate) struct Schedule {
    /// Index 0 is the host's, and stays empty.
    queues: Vec<Queue>,
    streams_created: u64,
    /// The queues of destroyed streams.
    closed: VecDeque<usize>,
    ready: Vec<usize>,
    /// Queues, by the operation that they wait for.
    waiting: BTreeSet<(Epoch, usize)>,
    /// The holds in force, each with the queues that have reached it.
    holds: BTreeMap<u64, Vec<usize>>,
    holds_created: u64,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self {
            queues: vec![Queue::default()],
            streams_created: 0,
            closed: VecDeque::new(),
            ready: Vec::new(),
            waiting: BTreeSet::new(),
            holds: BTreeMap::new(),
            holds_created: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// The queue for a new stream.
    pub fn open(&mut self, host: &Clock) -> usize {
        let index = self.reuse(host).unwrap_or_else(|| {
            self.queues.push(Queue::default());
            self.queues.len() - 1
        });
        self.streams_created += 1;
        let queue = &mut self.queues[index];
        (queue.stream, queue.inherited) = (self.streams_created, queue.finished);
        index
    }

    /// Looks at no more than two closed queues. A busy one goes to the back, where the queue that is
    /// opened now will follow it. So busy ones end up apart, and then the second look succeeds.
    fn reuse(&mut self, host: &Clock) -> Option<usize> {
        let is_done = |&queue: &usize| host.follows(self.queues[queue].clock.latest(queue));
        if !is_done(self.closed.front()?) {
            self.closed.rotate_left(1);
        }
        self.closed.front().is_some_and(is_done).then(|| self.closed.pop_front())?
    }

    /// The queue's work still runs.
    pub fn close(&mut self, queue: usize) {
        self.closed.push_back(queue);
    }

    pub fn stream_number(&self, queue: usize) -> u64 {
        self.queues[queue].stream
    }

    /// That of the last operation queued.
    pub fn clock(&self, queue: usize) -> &Clock {
        &self.queues[queue].clock
    }

    /// The last operation of each queue, and its clock.
    pub fn ends(&self) -> Vec<(Epoch, Clock)> {
        let queues = self.queues.iter().enumerate().filter(|(index, _)| *index != HOST);
        queues.map(|(index, queue)| (queue.clock.latest(index), queue.clock.clone())).collect()
    }

    pub fn is_idle(&self, queue: usize) -> bool {
        self.queues[queue].tasks.is_empty()
    }

    pub fn has_run(&self, epoch: Epoch) -> bool {
        self.queues[epoch.queue].finished >= epoch.count
    }

    /// Names the operation that was last taken from `queue`.
    pub fn current(&self, queue: usize, name: Arc<str>) -> Operation {
        let Queue { stream, inherited, finished, .. } = self.queues[queue];
        let epoch = Epoch { queue, count: finished };
        Operation { name, epoch, stream, number: finished - inherited }
    }

    /// Queues work that is also ordered after the clocks in `after`.
    pub fn push(&mut self, queue: usize, work: Work, after: &[&Clock], queued_at: u64) {
        let own = &mut self.queues[queue];
        own.clock.advance(queue, after.iter().copied());
        own.tasks.push_back(Task { work, clock: own.clock.clone(), queued_at });
        if own.tasks.len() == 1 {
            self.list(queue);
        }
    }

    /// Takes the queue's next task, if it can run, and counts it as finished.
    pub fn pop(&mut self, queue: usize) -> Option<Task> {
        let index = self.queues[queue].ready_index.take()?;
        self.ready.swap_remove(index);
        if let Some(&moved) = self.ready.get(index) {
            self.queues[moved].ready_index = Some(index);
        }
        let own = &mut self.queues[queue];
        let task = own.tasks.pop_front();
        own.finished += 1;
        let done = Epoch { queue, count: own.finished };
        while let Some(&(_, waiter)) = self.waiting.range((done, 0)..(done, usize::MAX)).next() {
            self.waiting.remove(&(done, waiter));
            self.list(waiter);
        }
        self.list(queue);
        task
    }

    /// Puts a queue that is in no list into the one that its next task calls for.
    fn list(&mut self, queue: usize) {
        match self.queues[queue].tasks.front().map(|task| &task.work) {
            None => {}
            Some(&Work::Wait(epoch)) if !self.has_run(epoch) => {
                self.waiting.insert((epoch, queue));
            }
            Some(&Work::Hold(id)) if self.holds.contains_key(&id) => {
                self.holds.entry(id).or_default().push(queue);
            }
            Some(_) => {
                self.queues[queue].ready_index = Some(self.ready.len());
                self.ready.push(queue);
            }
        }
    }

    pub fn create_hold(&mut self) -> u64 {
        self.holds_created += 1;
        self.holds.insert(self.holds_created, Vec::new());
        self.holds_created
    }

    pub fn release_hold(&mut self, id: u64) {
        self.holds.remove(&id).into_iter().flatten().for_each(|queue| self.list(queue));
    }

    /// The seed's choice among the queues that can run.
    pub fn choose_queue(&mut self) -> Option<usize> {
        self.rng.choice(&self.ready).copied()
    }

    /// How many operations run while the host glances at an event: often none, now and then a lot.
    pub fn choose_burst(&mut self) -> u32 {
        (1 << self.rng.u32(..8)) / 4
    }
}
