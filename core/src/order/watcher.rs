//! Watches fences on a thread of ours, to wake tasks and run callbacks.
//!
//! It polls. A blocking wait could watch only one stream, and a driver's own callbacks are not run
//! after a fault. Callbacks run on a second thread, so that a slow one delays no wake-up.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::task::Waker;
use core::time::Duration;

use crate::base::background::{Job, Worker};
use crate::base::error::Result;
use crate::base::sync::{self, Lock};
use crate::order::timeline::Fence;

/// The longest pause between looks, and so the most that a completion is late.
const LONGEST_PAUSE: Duration = Duration::from_micros(200);

pub(crate) type Executor = Box<dyn Fn(Job) + Send + Sync>;

pub(crate) enum Action {
    Wake(Waker),
    Call(Box<dyn FnOnce(Result<()>) + Send>),
}

#[derive(Default)]
struct Watched {
    entries: Vec<(Fence, Action)>,
    is_running: bool,
}

pub(crate) struct Watcher {
    watched: Lock<Watched>,
    poller: Worker,
    executor: Executor,
}

impl Watcher {
    pub fn new(executor: Option<Executor>) -> Self {
        let executor = executor.unwrap_or_else(|| {
            let worker = Worker::new("tightfit-callback");
            Box::new(move |job| worker.submit(job))
        });
        Self { watched: Lock::default(), poller: Worker::new("tightfit-watch"), executor }
    }

    /// Runs `action` once the fence is done or has failed. If nothing is being watched yet, the
    /// polling thread gets the job that `start` makes, which must call [`Self::run`].
    pub fn watch(&self, fence: &Fence, action: Action, start: impl FnOnce() -> Job) {
        let (spare, was_running) = self.watched.with(|watched| {
            let is_twin = |(old, known): &(Fence, Action)| match (known, &action) {
                (Action::Wake(a), Action::Wake(b)) => a.will_wake(b) && old == fence,
                _ => false,
            };
            if watched.entries.iter().any(is_twin) {
                return (Some(action), true);
            }
            watched.entries.push((fence.clone(), action));
            (None, core::mem::replace(&mut watched.is_running, true))
        });
        drop(spare);
        if !was_running {
            self.poller.submit(start());
        }
    }

    /// Asks `poll` about the fences until none is left.
    pub fn run(&self, poll: impl Fn(&Fence) -> Result<bool>) {
        let mut pause = Duration::ZERO;
        loop {
            let latest = self.watched.with(|watched| {
                watched.is_running = !watched.entries.is_empty();
                Fence::latest(watched.entries.iter().map(|(fence, _)| fence))
            });
            if latest.is_empty() {
                return;
            }
            let poll = |fence: Fence| Some((poll(&fence).err()?, fence.timeline));
            let failures: Vec<_> = latest.into_iter().filter_map(poll).collect();
            let failure =
                |fence: &Fence| failures.iter().find(|(_, t)| Arc::ptr_eq(t, &fence.timeline));
            let has_ended =
                |(fence, _): &mut (Fence, _)| fence.is_done() || failure(fence).is_some();
            let ended: Vec<_> =
                self.watched.with(|w| w.entries.extract_if(.., has_ended).collect());
            let longer = LONGEST_PAUSE.min(pause + Duration::from_micros(1));
            pause = if ended.is_empty() { longer } else { Duration::ZERO };
            for (fence, action) in ended {
                let failure = failure(&fence).filter(|_| !fence.is_done());
                let outcome = failure.map_or(Ok(()), |(error, _)| Err(error.clone()));
                // A waker and an executor are users' code, and the other waiters must outlive a panic.
                sync::catch_panic(|| match action {
                    Action::Wake(waker) => waker.wake(),
                    Action::Call(callback) => (self.executor)(Box::new(move || callback(outcome))),
                });
            }
            sync::pause(pause);
        }
    }
}
