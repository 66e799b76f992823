//! Keeps a future's poll from blocking its executor's thread.
//!
//! An operation allocates, and an allocation may wait at many depths. Inside a poll each of those waits
//! declines instead, which fails the operation. It changes nothing when it fails, so the task is woken
//! a little later to try again.

use core::task::{Context, Poll};

use super::error::Result;

/// What a future keeps between polls.
#[derive(Default)]
pub(crate) struct Attempts {
    /// When a wait first declined.
    #[cfg(feature = "std")]
    since: Option<std::time::Instant>,
}

#[cfg(feature = "std")]
pub(crate) use threaded::{declines, declines_until, outside, will_retry};

/// Without threads nobody could wake the task, so waits block.
#[cfg(not(feature = "std"))]
pub(crate) fn declines(_: impl FnOnce() -> bool) -> bool {
    false
}

#[cfg(not(feature = "std"))]
pub(crate) fn will_retry() -> bool {
    false
}

#[cfg(not(feature = "std"))]
pub(crate) fn outside<T>(code: impl FnOnce() -> T) -> T {
    code()
}

#[cfg(not(feature = "std"))]
impl Attempts {
    pub fn poll<T>(
        &mut self,
        _: &Context<'_>,
        poll: impl FnOnce() -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        poll()
    }
}

#[cfg(feature = "std")]
mod threaded {
    use alloc::boxed::Box;
    use core::cell::Cell;
    use core::time::Duration;
    use std::sync::LazyLock;
    use std::time::Instant;

    use super::{Attempts, Context, Poll, Result};
    use crate::base::OnDrop;
    use crate::base::background::Worker;
    use crate::base::sync::IS_MODEL;

    const PAUSE: Duration = Duration::from_micros(500);

    #[derive(Clone, Copy)]
    struct Task {
        waited: Duration,
        has_declined: bool,
    }

    std::thread_local!(static TASK: Cell<Option<Task>> = const { Cell::new(None) });

    fn decline_if(must_wait: impl FnOnce(Task) -> bool) -> Option<bool> {
        let task = TASK.get()?;
        let has_declined = must_wait(task);
        TASK.set(Some(Task { has_declined: task.has_declined || has_declined, ..task }));
        Some(has_declined)
    }

    /// Whether a wait must fail instead, because this thread is in a poll and it `would_block`.
    pub fn declines(would_block: impl FnOnce() -> bool) -> bool {
        decline_if(|_| would_block()) == Some(true)
    }

    /// Whether this thread is in a poll. If so, it is tried again until it has waited this long.
    pub fn declines_until(patience: Duration) -> bool {
        decline_if(|task| task.waited < patience).is_some()
    }

    /// Whether a failure now will be tried again.
    pub fn will_retry() -> bool {
        TASK.get().is_some_and(|task| task.has_declined)
    }

    fn as_task<T>(task: Option<Task>, code: impl FnOnce() -> T) -> T {
        let outer = TASK.replace(task);
        let _restore = OnDrop(|| TASK.set(outer));
        code()
    }

    /// Runs a user's code, which may block as it likes.
    pub fn outside<T>(code: impl FnOnce() -> T) -> T {
        as_task(None, code)
    }

    impl Attempts {
        pub fn poll<T>(
            &mut self,
            context: &Context<'_>,
            poll: impl FnOnce() -> Poll<Result<T>>,
        ) -> Poll<Result<T>> {
            static TIMER: LazyLock<Worker> = LazyLock::new(|| Worker::new("tightfit-retry"));
            let waited = self.since.map_or(Duration::ZERO, |since| since.elapsed());
            // A model's threads all have the same thread-locals.
            let task = Some(Task { waited, has_declined: false }).filter(|_| !IS_MODEL);
            match as_task(task, || (poll(), TASK.get())) {
                (Poll::Ready(Err(error)), Some(Task { has_declined: true, .. }))
                    if !error.is_device_lost() =>
                {
                    let (waker, now) = (context.waker().clone(), Instant::now());
                    self.since.get_or_insert(now);
                    TIMER.submit(Box::new(move || {
                        std::thread::sleep(PAUSE.saturating_sub(now.elapsed()));
                        waker.wake();
                    }));
                    Poll::Pending
                }
                (outcome, _) => outcome,
            }
        }
    }
}
