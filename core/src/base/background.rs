//! Work that must not happen on the caller's thread: callbacks, and driver calls that may block.

use alloc::boxed::Box;

use crate::base::error::{DeviceErrorKind, Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

#[cfg(feature = "std")]
pub(crate) use worker::Worker;

/// Without threads, a job runs where it is submitted.
#[cfg(not(feature = "std"))]
pub(crate) struct Worker;

#[cfg(not(feature = "std"))]
impl Worker {
    pub fn new(_name: &'static str) -> Self {
        Self
    }

    pub fn submit(&self, job: Job) {
        job();
    }
}

#[cfg(feature = "std")]
mod worker {
    use alloc::collections::VecDeque;
    use alloc::sync::Arc;
    use core::time::Duration;

    use super::Job;
    use crate::base::sync::{self, IS_MODEL, Lock};
    use crate::base::wait::{Deadline, Waiters};

    /// How long an idle thread stays for the next job.
    const LINGER: Duration = if IS_MODEL { Duration::ZERO } else { Duration::from_millis(200) };

    #[derive(Default)]
    struct Queue {
        jobs: VecDeque<Job>,
        has_thread: bool,
        idle: Waiters,
    }

    /// Runs jobs in order, on a thread that exists only while there are any. Jobs outlive the handle.
    pub(crate) struct Worker {
        name: &'static str,
        queue: Arc<Lock<Queue>>,
    }

    impl Worker {
        pub fn new(name: &'static str) -> Self {
            Self { name, queue: Arc::default() }
        }

        pub fn submit(&self, job: Job) {
            let (has_thread, idle) = self.queue.with(|queue| {
                queue.jobs.push_back(job);
                (core::mem::replace(&mut queue.has_thread, true), queue.idle.take())
            });
            idle.wake();
            let queue = self.queue.clone();
            if !has_thread && !sync::spawn(self.name, move || serve(&queue, LINGER)) {
                // Late is better than never, when the system has no thread to give.
                serve(&self.queue, Duration::ZERO);
            }
        }
    }

    fn serve(queue: &Lock<Queue>, linger: Duration) {
        let poll = |waker: &_| queue.with(|queue| queue.idle.poll(queue.jobs.pop_front(), waker));
        let last_look = |queue: &mut Queue| {
            queue.has_thread = !queue.jobs.is_empty();
            queue.jobs.pop_front()
        };
        let next = || Deadline::after(linger).block_on(poll).or_else(|| queue.with(last_look));
        while let Some(job) = next() {
            sync::catch_panic(job);
        }
    }
}

/// Makes a call up to three times, for when nobody is left to try it later.
pub(crate) fn retry<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let is_passing =
        |error: &Error| matches!(error, Error::Device(e) if e.kind() != DeviceErrorKind::Lost);
    (1..3).fold(call(), |last, _| match last {
        Err(error) if is_passing(&error) => call(),
        settled => settled,
    })
}
