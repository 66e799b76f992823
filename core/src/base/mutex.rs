//! A lock that may be held over a driver call or a user's code, unlike [`Lock`]. Its waiters sleep.

use super::sync::Lock;
use super::wait::{Waiters, block_on};

/// The value is `None` while a thread has it out.
pub(crate) struct Mutex<T>(Lock<(Option<T>, Waiters)>);

/// Puts the value back, also after a panic.
struct Guard<'a, T>(&'a Mutex<T>, Option<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(Lock::new((Some(value), Waiters::default())))
    }

    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        let value = block_on(|waker| self.0.with(|(slot, queue)| queue.poll(slot.take(), waker)));
        section(Guard(self, None).1.insert(value))
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        let waiters = self.0.0.with(|(slot, queue)| {
            *slot = self.1.take();
            queue.take()
        });
        waiters.wake();
    }
}
