//! Keeps a future's poll from blocking its executor's thread.
//!
//! An operation allocates, and an allocation may wait at many depths. Inside a poll each of those waits
//! declines instead, which fails the operation. It changes nothing when it fails, so the task is woken
//! a little later to try again. It waits once for each stream, as a blocking call would: once that stream has
//! passed the point at which it was first asked, the operation goes on without it.

use core::task::{Context, Poll};

use super::error::Result;

/// What a future keeps between polls.
#[derive(Default)]
pub(crate) struct Attempts {
    /// When a wait first declined.
    #[cfg(feature = "std")]
    since: Option<std::time::Instant>,
    #[cfg(feature = "std")]
    awaited: alloc::vec::Vec<threaded::Awaited>,
}

#[cfg(feature = "std")]
pub(crate) use threaded::{declines, declines_until, delegate, outside, will_retry};

/// Without threads nobody could wake the task, so waits block.
#[cfg(not(feature = "std"))]
pub(crate) fn declines<F>(_: u64, _: impl FnOnce() -> Option<F>) -> bool {
    false
}

#[cfg(not(feature = "std"))]
pub(crate) fn declines_until(_: core::time::Duration) -> bool {
    false
}

#[cfg(not(feature = "std"))]
pub(crate) fn delegate(
    _: (u64, &super::background::Worker),
    wait: impl FnOnce() -> Result<()>,
) -> Result<()> {
    wait()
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
    use alloc::sync::Arc;
    use alloc::vec::Vec;
    use core::cell::Cell;
    use core::mem::ManuallyDrop;
    use core::sync::atomic::AtomicBool;
    use core::sync::atomic::Ordering::{Acquire, Release};
    use core::time::Duration;
    use std::sync::LazyLock;
    use std::time::Instant;

    use super::{Attempts, Context, Poll, Result};
    use crate::base::OnDrop;
    use crate::base::background::Worker;
    use crate::base::error::Error;
    use crate::base::sync::IS_MODEL;

    const PAUSE: Duration = Duration::from_micros(500);

    /// A stream's id, and whether it has passed the point that was first waited for.
    pub type Awaited = (u64, Box<dyn Fn() -> bool + Send>);

    struct Task {
        waited: Duration,
        awaited: Vec<Awaited>,
        has_declined: bool,
    }

    std::thread_local! {
        /// It has no destructor, so that it also serves a thread that is ending. It is `None` by then.
        static TASK: Cell<ManuallyDrop<Option<Task>>> = const { Cell::new(ManuallyDrop::new(None)) };
    }

    fn swap(task: Option<Task>) -> Option<Task> {
        ManuallyDrop::into_inner(TASK.replace(ManuallyDrop::new(task)))
    }

    fn with_task<T>(act: impl FnOnce(&mut Task) -> T) -> Option<T> {
        let mut task = swap(None)?;
        let result = act(&mut task);
        swap(Some(task));
        Some(result)
    }

    /// Whether a wait for a stream must fail instead, because this thread is in a poll and it would block.
    /// `unfinished` gives a way to ask again if it would.
    pub fn declines<F: Fn() -> bool + Send + 'static>(
        stream: u64,
        unfinished: impl FnOnce() -> Option<F>,
    ) -> bool {
        let decline = |task: &mut Task| {
            let Some(is_done) = unfinished() else { return false };
            let has_passed =
                task.awaited.iter().find(|(id, _)| *id == stream).map(|(_, ask)| ask());
            task.awaited.extend(has_passed.is_none().then(|| (stream, Box::new(is_done) as _)));
            task.has_declined |= has_passed != Some(true);
            true
        };
        with_task(decline) == Some(true)
    }

    /// Runs a wait that cannot be polled, under an id like a stream's. In a poll `worker` runs it, once for
    /// the task, and this fails until it has ended.
    pub fn delegate(
        (id, worker): (u64, &Worker),
        wait: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Some(is_new) = with_task(|task| task.awaited.iter().all(|(known, _)| *known != id))
        else {
            return wait();
        };
        let ended = Arc::new(AtomicBool::new(false));
        let has_ended = ended.clone();
        declines(id, || Some(move || has_ended.load(Acquire)));
        if is_new {
            // After an error the operation goes on as if there had been no wait.
            worker.submit(Box::new(move || {
                let _ = wait();
                ended.store(true, Release);
            }));
        }
        if will_retry() { Err(Error::WouldBlock) } else { Ok(()) }
    }

    /// Whether this thread is in a poll. If so, it is tried again until it has waited this long.
    pub fn declines_until(patience: Duration) -> bool {
        with_task(|task| task.has_declined |= task.waited < patience).is_some()
    }

    /// Whether a failure now will be tried again.
    pub fn will_retry() -> bool {
        with_task(|task| task.has_declined) == Some(true)
    }

    fn as_task<T>(task: Option<Task>, code: impl FnOnce() -> T) -> T {
        let mut outer = swap(task);
        let _restore = OnDrop(|| drop(swap(outer.take())));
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
            let task =
                Task { waited, awaited: core::mem::take(&mut self.awaited), has_declined: false };
            // A model's threads all have the same thread-locals.
            let (outcome, task) =
                as_task(Some(task).filter(|_| !IS_MODEL), || (poll(), swap(None)));
            let Some(Task { awaited, has_declined, .. }) = task else { return outcome };
            self.awaited = awaited;
            if !matches!(&outcome, Poll::Ready(Err(error)) if has_declined && !error.is_device_lost())
            {
                return outcome;
            }
            let (waker, now) = (context.waker().clone(), Instant::now());
            self.since.get_or_insert(now);
            TIMER.submit(Box::new(move || {
                std::thread::sleep(PAUSE.saturating_sub(now.elapsed()));
                waker.wake();
            }));
            Poll::Pending
        }
    }
}
