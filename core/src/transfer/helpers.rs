//! The threads that join copies.
//!
//! Waking a thread takes as long as copying a megabyte. So a helper keeps looking for the next copy
//! for a moment before it sleeps, and a steady flow of copies finds it awake.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};
use core::time::Duration;
use std::sync::{OnceLock, PoisonError, RwLock};
use std::thread::{self, Thread};
use std::time::Instant;

use super::parallel::ParallelCopy;
use super::staging::{CACHED_PIECE, Stores};

/// With the copy's owner.
const MOST_THREADS: usize = 16;
/// The bytes for which one more thread pays.
const SHARE: usize = 128 << 10;
const LINGER: Duration = Duration::from_micros(200);
/// After a long copy with ordinary stores, the device has yet to read what lies in the helpers' caches.
/// That takes twice as long if they sleep, so they stay for as long as the bus needs for what is staged.
const LINGER_CACHED: Duration = Duration::from_millis(1);

/// The copies that may still have work, and how many there have been.
static OPEN: RwLock<Vec<Arc<ParallelCopy>>> = RwLock::new(Vec::new());
static POSTED: AtomicUsize = AtomicUsize::new(0);

fn wanted(len: usize) -> usize {
    (len / SHARE).saturating_sub(1)
}

fn linger(copy: &ParallelCopy) -> Duration {
    match copy.stores() {
        Stores::Cached if copy.len() >= CACHED_PIECE => LINGER_CACHED,
        _ => LINGER,
    }
}

pub(super) fn count() -> usize {
    threads().len()
}

/// Whether a copy of this length would get any help.
pub(super) fn would_join(len: usize) -> bool {
    wanted(len) > 0 && !threads().is_empty()
}

/// Only for a length that they [`would_join`].
pub(super) fn invite(copy: &Arc<ParallelCopy>) {
    let mut open = OPEN.write().unwrap_or_else(PoisonError::into_inner);
    open.retain(|old| old.has_work());
    open.push(copy.clone());
    drop(open);
    POSTED.fetch_add(1, Ordering::Release);
    threads().iter().take(wanted(copy.len())).for_each(Thread::unpark);
}

fn threads() -> &'static [Thread] {
    static THREADS: OnceLock<(u32, Vec<Thread>)> = OnceLock::new();
    let (owner, threads) = THREADS.get_or_init(|| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A helper that waits for a core delays the copy, so a large machine keeps some for others.
        let working = (cores - cores / 8).min(MOST_THREADS);
        let count = if crate::base::sync::IS_MODEL { 0 } else { working - 1 };
        let start = |rank| {
            let builder = thread::Builder::new().name("tightfit-copy".into());
            builder.spawn(move || help(rank)).ok().map(|handle| handle.thread().clone())
        };
        (std::process::id(), (0..count).map_while(start).collect())
    });
    // A forked child has none of the threads.
    if *owner == std::process::id() { threads } else { &[] }
}

fn help(rank: usize) -> ! {
    let next = || {
        let open = OPEN.read().unwrap_or_else(PoisonError::into_inner);
        open.iter().find(|copy| rank < wanted(copy.len()) && copy.has_work()).cloned()
    };
    let mut seen = 0;
    loop {
        thread::park();
        let mut until = Instant::now() + LINGER;
        loop {
            let posted = POSTED.load(Ordering::Acquire);
            if core::mem::replace(&mut seen, posted) != posted {
                while let Some(copy) = next() {
                    while copy.step() {}
                    until = until.max(Instant::now() + linger(&copy));
                }
            }
            if Instant::now() > until {
                break;
            }
            thread::yield_now();
        }
    }
}
