//! The lock and the counter, and the only switch to loom.
//!
//! No driver call, user callback, wake or log runs under a lock, and locks do not nest.

use core::sync::atomic::AtomicBool;
#[cfg(all(target_has_atomic = "64", not(loom)))]
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

#[cfg(loom)]
use loom::sync::atomic::AtomicU64;
#[cfg(all(feature = "std", loom))]
pub(crate) use loom::thread;
#[cfg(all(feature = "std", not(loom)))]
pub(crate) use std::thread;

use super::OnDrop;

/// Whether this is a loom model, whose threads share one real thread and have no clock.
#[cfg(feature = "std")]
pub(crate) const IS_MODEL: bool = cfg!(loom);

/// Never times out in a model, so that a lost wake-up shows there as a deadlock.
#[cfg(feature = "std")]
pub(crate) fn park_timeout(timeout: core::time::Duration) {
    if IS_MODEL || timeout == core::time::Duration::MAX {
        thread::park()
    } else {
        std::thread::park_timeout(timeout)
    }
}

/// Starts a thread, and returns whether that worked.
#[cfg(feature = "std")]
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let builder = thread::Builder::new().name(name.into());
    // loom's default is a few kilobytes.
    let builder = if IS_MODEL { builder.stack_size(1 << 16) } else { builder };
    builder.spawn(work).is_ok()
}

/// Lets other threads run. The system cannot sleep for less than tens of microseconds.
#[cfg(feature = "std")]
pub(crate) fn pause(time: core::time::Duration) {
    if IS_MODEL || time.as_micros() < 50 { thread::yield_now() } else { std::thread::sleep(time) }
}

/// Nanoseconds since the first call. Without std, and in a model, time stands still.
pub(crate) fn nanos() -> u64 {
    #[cfg(all(feature = "std", not(loom)))]
    {
        static START: std::sync::LazyLock<std::time::Instant> =
            std::sync::LazyLock::new(std::time::Instant::now);
        START.elapsed().as_nanos() as u64
    }
    #[cfg(not(all(feature = "std", not(loom))))]
    0
}

pub(crate) fn is_panicking() -> bool {
    #[cfg(feature = "std")]
    return std::thread::panicking();
    #[cfg(not(feature = "std"))]
    false
}

/// A lock whose critical section is a closure, so that no guard can outlive its purpose.
///
/// It is a spin lock whose waiters go to sleep, because a preempted holder must not keep them
/// burning the processor. They wake by timer rather than by signal: unlocking is then a plain
/// store, where a futex needs a second atomic exchange on every allocation and free.
#[derive(Default)]
pub(crate) struct Lock<T> {
    #[cfg(not(loom))]
    inner: spin::mutex::SpinMutex<T>,
    #[cfg(loom)]
    inner: loom::sync::Mutex<T>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { inner: value.into() }
    }

    #[cfg(loom)]
    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        section(&mut self.inner.lock().expect("a model panicked"))
    }

    #[cfg(not(loom))]
    #[inline(always)]
    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        enter(&mut *self.inner.try_lock().unwrap_or_else(|| self.contend()), section)
    }

    /// `None` if another thread holds it. A model waits instead.
    #[inline(always)]
    pub fn try_with<R>(&self, section: impl FnOnce(&mut T) -> R) -> Option<R> {
        #[cfg(loom)]
        return Some(self.with(section));
        #[cfg(not(loom))]
        Some(enter(&mut *self.inner.try_lock()?, section))
    }

    #[cfg(not(loom))]
    #[cold]
    fn contend(&self) -> spin::mutex::SpinMutexGuard<'_, T> {
        loop {
            // Backing off lets the holder run several operations on a warm cache.
            for round in 2..9 {
                (0..1 << round).for_each(|_| core::hint::spin_loop());
                if !self.inner.is_locked()
                    && let Some(guard) = self.inner.try_lock()
                {
                    return guard;
                }
            }
            #[cfg(feature = "std")]
            thread::sleep(core::time::Duration::from_micros(20));
        }
    }
}

#[cfg(not(loom))]
#[inline(always)]
fn enter<T, R>(value: &mut T, section: impl FnOnce(&mut T) -> R) -> R {
    #[cfg(all(feature = "std", debug_assertions))]
    let _held = {
        assert!(!HELD.replace(true), "locks must not nest");
        OnDrop(|| HELD.set(false))
    };
    section(value)
}

/// Whether this thread is inside one of tightfit's locks. Only debug builds with std can tell.
pub fn lock_is_held() -> bool {
    #[cfg(all(feature = "std", debug_assertions, not(loom)))]
    return HELD.get();
    #[cfg(not(all(feature = "std", debug_assertions, not(loom))))]
    false
}

#[cfg(all(feature = "std", debug_assertions, not(loom)))]
std::thread_local!(static HELD: core::cell::Cell<bool> = const { core::cell::Cell::new(false) });

/// A shared number that only rises.
#[cfg(target_has_atomic = "64")]
pub(crate) struct Counter(AtomicU64);

#[cfg(target_has_atomic = "64")]
impl Counter {
    pub fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// Adds one and returns the value before.
    pub fn advance(&self) -> u64 {
        self.0.fetch_add(1, AcqRel)
    }

    pub fn raise_to(&self, value: u64) {
        // `fetch_max` does the same, but ThreadSanitizer cannot see it.
        let _ = self.0.fetch_update(AcqRel, Acquire, |old| Some(old.max(value)));
    }
}

/// The same for processors without 64-bit atomics, such as Cortex-M.
#[cfg(not(target_has_atomic = "64"))]
pub(crate) struct Counter(spin::mutex::SpinMutex<u64>);

#[cfg(not(target_has_atomic = "64"))]
impl Counter {
    pub fn new(value: u64) -> Self {
        Self(value.into())
    }

    pub fn get(&self) -> u64 {
        *self.0.lock()
    }

    pub fn advance(&self) -> u64 {
        let mut value = self.0.lock();
        *value += 1;
        *value - 1
    }

    pub fn raise_to(&self, value: u64) {
        let mut current = self.0.lock();
        *current = value.max(*current);
    }
}

/// A kind of user's code that must not be entered again from inside itself.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    Spill,
    Visitor,
}

impl Hook {
    #[cfg(feature = "std")]
    fn flag<T>(self, act: impl FnOnce(&AtomicBool) -> T) -> T {
        std::thread_local!(static INSIDE: [AtomicBool; 2] = const { [const { AtomicBool::new(false) }; 2] });
        INSIDE.with(|inside| act(&inside[self as usize]))
    }

    /// Without std there are no threads to tell apart, so one hook of a kind runs at a time.
    #[cfg(not(feature = "std"))]
    fn flag<T>(self, act: impl FnOnce(&AtomicBool) -> T) -> T {
        static INSIDE: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
        act(&INSIDE[self as usize])
    }

    /// Whether this thread is inside such a hook.
    pub fn is_running(self) -> bool {
        self.flag(|inside| inside.load(Acquire))
    }

    pub fn run<T>(self, hook: impl FnOnce() -> T) -> T {
        let was_inside = self.flag(|inside| inside.swap(true, AcqRel));
        let _leave = OnDrop(|| self.flag(|inside| inside.store(was_inside, Release)));
        super::task::outside(hook)
    }
}

/// Runs a user's code that work of ours must outlive. The panic hook has reported any panic.
pub(crate) fn catch_panic<T>(code: impl FnOnce() -> T) -> Option<T> {
    #[cfg(feature = "std")]
    return std::panic::catch_unwind(core::panic::AssertUnwindSafe(|| super::task::outside(code)))
        .ok();
    #[cfg(not(feature = "std"))]
    Some(code())
}
