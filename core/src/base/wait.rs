//! Waiting. A wait is written once, as a poll function, and its blocking and timed forms are
//! derived here.
//!
//! A poll function registers its waker in the critical section that saw the state. Whoever changes
//! the state takes the wakers under the lock and wakes them after unlocking.

use alloc::vec::Vec;
use core::task::{Poll, Waker};

/// The wakers of everyone who waits for one condition.
#[derive(Default)]
#[must_use = "waiters that were taken must be woken"]
pub(crate) struct Waiters(Vec<Waker>);

impl Waiters {
    pub fn register(&mut self, waker: &Waker) {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    /// Ready with the value if there is one, and otherwise registers `waker`.
    pub fn poll<T>(&mut self, value: Option<T>, waker: &Waker) -> Poll<T> {
        if value.is_none() {
            self.register(waker);
        }
        value.map_or(Poll::Pending, Poll::Ready)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> Self {
        core::mem::take(self)
    }

    #[inline]
    pub fn wake(self) {
        if !self.is_empty() {
            self.0.into_iter().for_each(Waker::wake);
        }
    }
}

/// Polls until ready. Parks in between with std, and spins without.
pub(crate) fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    loop {
        #[cfg(feature = "std")]
        if let Some(value) = Deadline::NEVER.block_on(&mut poll) {
            return value;
        }
        #[cfg(not(feature = "std"))]
        match poll(Waker::noop()) {
            Poll::Ready(value) => return value,
            Poll::Pending => core::hint::spin_loop(),
        }
    }
}

#[cfg(feature = "std")]
pub(crate) use parking::{Deadline, spin};

#[cfg(feature = "std")]
mod parking {
    use alloc::sync::Arc;
    use alloc::task::Wake;
    use core::task::{Poll, Waker};
    use core::time::Duration;
    use std::time::Instant;

    use crate::base::sync::{Counter, IS_MODEL, park_timeout, thread};

    /// The thread's own token is not enough: a poll may itself wait, or call users' code that does,
    /// and so use up a wake that was meant for the wait around it.
    struct Parker {
        thread: thread::Thread,
        wakes: Counter,
    }

    impl Wake for Parker {
        fn wake(self: Arc<Self>) {
            self.wakes.advance();
            self.thread.unpark();
        }
    }

    /// The same one for every wait of a thread, so that timed-out waits do not pile up in a list.
    fn parker() -> Arc<Parker> {
        fn fresh() -> Arc<Parker> {
            Arc::new(Parker { thread: thread::current(), wakes: Counter::new(0) })
        }
        std::thread_local!(static PARKER: Arc<Parker> = fresh());
        if IS_MODEL { fresh() } else { PARKER.try_with(Arc::clone).unwrap_or_else(|_| fresh()) }
    }

    /// Polls for about as long as going to sleep and being woken would take. Two threads that hand
    /// each other small items then never sleep.
    pub fn spin<T>(mut poll: impl FnMut() -> Poll<T>) -> Option<T> {
        const SPIN: Duration = if IS_MODEL { Duration::ZERO } else { Duration::from_micros(30) };
        let mut deadline = None;
        loop {
            if let Poll::Ready(value) = poll() {
                return Some(value);
            }
            if deadline.get_or_insert_with(|| Deadline::after(SPIN)).remaining().is_zero() {
                return None;
            }
            // A poll takes the lock that the other thread needs.
            (0..64).for_each(|_| core::hint::spin_loop());
        }
    }

    /// When a timed wait gives up. A time too far away to represent never comes.
    #[derive(Clone, Copy)]
    pub(crate) struct Deadline(Option<Instant>);

    impl Deadline {
        pub const NEVER: Self = Self(None);

        pub fn after(timeout: Duration) -> Self {
            Self(Instant::now().checked_add(timeout))
        }

        pub fn remaining(self) -> Duration {
            self.0.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
        }

        /// Polls until ready, or returns `None` at the deadline. Polls at least once.
        pub fn block_on<T>(self, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
            let parker = parker();
            let waker = Waker::from(parker.clone());
            loop {
                let seen = parker.wakes.get();
                if let Poll::Ready(value) = poll(&waker) {
                    return Some(value);
                }
                let left = self.remaining();
                if left.is_zero() {
                    return None;
                }
                if parker.wakes.get() == seen {
                    park_timeout(left);
                }
            }
        }
    }
}

#[cfg(all(test, feature = "std", not(loom)))]
mod tests {
    use core::task::Poll;

    #[test]
    fn a_wait_inside_a_poll_does_not_swallow_a_wake() {
        let mut polls = 0;
        super::block_on(|waker| {
            polls += 1;
            waker.wake_by_ref();
            std::thread::park();
            if polls == 2 { Poll::Ready(()) } else { Poll::Pending }
        });
        assert_eq!(polls, 2);
    }
}
