//! A queue operation, written once as a poll function, in its four forms.

use alloc::boxed::Box;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use crate::base::error::{Error, Result};
use crate::base::task::Attempts;
use crate::base::{opaque_debug, wait};

/// With no waker, the function only looks and registers nothing.
type PollFn<'a, T> = Box<dyn FnMut(Option<&Waker>) -> Poll<Result<T>> + Send + 'a>;

/// An operation on a queue that has not happened yet. Choose how to wait for it:
/// [`now`](Self::now), [`wait`](Self::wait), `wait_timeout`, or `.await`.
///
/// It happens all at once or not at all, so one that fails, times out or is dropped loses no item and
/// no room.
///
/// An item's memory is allocated like any other, so at a pool's limit an operation may have to wait for
/// frees. With the feature `std`, `.await` never blocks its thread for that. The other forms do: they
/// bound only the wait for the queue.
#[must_use = "an operation does nothing until it is tried, waited for or awaited"]
pub struct Operation<'a, T>(Option<PollFn<'a, T>>, Attempts);

impl<'a, T> Operation<'a, T> {
    pub(super) fn new(poll: impl FnMut(Option<&Waker>) -> Poll<Result<T>> + Send + 'a) -> Self {
        Self(Some(Box::new(poll)), Attempts::default())
    }

    fn step(&mut self, waker: Option<&Waker>) -> Poll<Result<T>> {
        let outcome = self.0.as_mut().ok_or(Error::AlreadyTaken)?(waker);
        if outcome.is_ready() {
            self.0 = None;
        }
        outcome
    }

    /// Does it if the queue allows that now, and otherwise fails with [`Error::WouldBlock`].
    pub fn now(mut self) -> Result<T> {
        if let Poll::Ready(result) = self.step(None) { result } else { Err(Error::WouldBlock) }
    }

    /// Blocks until it is done.
    pub fn wait(mut self) -> Result<T> {
        #[cfg(feature = "std")]
        if let Some(result) = wait::spin(|| self.step(None)) {
            return result;
        }
        wait::block_on(|waker| self.step(Some(waker)))
    }

    /// Blocks until it is done, or fails with [`Error::TimedOut`].
    #[cfg(feature = "std")]
    pub fn wait_timeout(mut self, timeout: core::time::Duration) -> Result<T> {
        let deadline = wait::Deadline::after(timeout);
        wait::spin(|| self.step(None))
            .or_else(|| deadline.block_on(|waker| self.step(Some(waker))))
            .unwrap_or(Err(Error::TimedOut))
    }
}

impl<T> Future for Operation<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self(step, attempts) = &mut *self;
        let poll = step.as_mut().ok_or(Error::AlreadyTaken)?;
        let outcome = attempts.poll(context, || poll(Some(context.waker())));
        step.take_if(|_| outcome.is_ready());
        outcome
    }
}

opaque_debug!(Operation<'a, T>);
