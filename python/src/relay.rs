//! Turns between a producer and a consumer that both need the GIL.
//!
//! Waking a sleeping thread takes longer than a small batch does. So each side spins briefly before it
//! sleeps: for the queue, and also for the GIL while the other side is known to be running Python.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::Python;

const PATIENCE: Duration = Duration::from_micros(50);
const NOBODY: u8 = 0;

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Producer = 1,
    Consumer = 2,
}

pub(crate) struct Relay<T> {
    /// With the number of threads that sleep on `changed`.
    state: Mutex<(T, usize)>,
    changed: Condvar,
    changes: AtomicU64,
    /// The side that is running Python. Only a hint.
    in_python: AtomicU8,
}

/// Returns whether it came true in time.
fn spin_until(deadline: Instant, holds: impl Fn() -> bool) -> bool {
    while !holds() {
        if Instant::now() >= deadline {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}

impl<T: Send> Relay<T> {
    pub fn new(state: T) -> Self {
        Self {
            state: Mutex::new((state, 0)),
            changed: Condvar::new(),
            changes: AtomicU64::new(0),
            in_python: AtomicU8::new(NOBODY),
        }
    }

    fn lock(&self) -> MutexGuard<'_, (T, usize)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn look<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.lock().0)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = self.lock();
        let (result, sleepers) = (change(&mut guard.0), guard.1);
        drop(guard);
        self.changes.fetch_add(1, Ordering::Release);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        result
    }

    /// Waits until `holds`, or for `timeout`.
    pub fn wait(&self, timeout: Duration, holds: impl Fn(&T) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let seen = self.changes.load(Ordering::Acquire);
            if self.look(&holds) {
                return;
            }
            if !spin_until(deadline, || self.changes.load(Ordering::Acquire) != seen) {
                break;
            }
        }
        let mut guard = self.lock();
        guard.1 += 1;
        let waited = self.changed.wait_timeout_while(guard, timeout, |(state, _)| !holds(state));
        waited.unwrap_or_else(PoisonError::into_inner).0.1 -= 1;
    }

    /// Runs `work` without the GIL.
    pub fn detach<R: Send>(
        &self,
        py: Python<'_>,
        side: Side,
        work: impl FnOnce() -> R + Send,
    ) -> R {
        let pass = |from, to| {
            self.in_python.compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        py.detach(|| {
            pass(side as u8, NOBODY);
            let result = work();
            spin_until(Instant::now() + PATIENCE, || pass(NOBODY, side as u8));
            result
        })
    }
}
