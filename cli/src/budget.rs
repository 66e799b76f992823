//! Keeps a command within a minute, and ends it in words when memory runs out.
//!
//! What a job costs to simulate does not show in its size: a few rows can move a terabyte of pages.
//! So there is a clock. Simulations give up when it is late, and the report says what was not run. If
//! there is still no report soon after, the command refuses the file.
//!
//! The clock counts the processor's time, so a slow pipe or a busy machine changes no answer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::progress;
use crate::trace::passed;

const SIMULATING: Duration = Duration::from_secs(40);
const IN_ALL: Duration = Duration::from_secs(55);
const TICK: Duration = Duration::from_millis(250);

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static IS_LATE: AtomicBool = AtomicBool::new(false);
static IS_COMMAND: AtomicBool = AtomicBool::new(false);

#[cfg(unix)]
fn spent() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Elsewhere the wall's time stands in.
#[cfg(not(unix))]
fn spent() -> Duration {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed()
}

fn wait_until(time: Duration) {
    while spent() < time {
        std::thread::sleep(TICK);
    }
}

/// Only the first call counts.
pub fn start_clock() {
    if IS_RUNNING.swap(true, Ordering::Relaxed) {
        return;
    }
    let watch = || {
        wait_until(SIMULATING);
        IS_LATE.store(true, Ordering::Relaxed);
        wait_until(IN_ALL);
        // A report that is being printed is left whole.
        let _report = std::io::stdout().lock();
        progress::note(&format!("error: {}", passed("the file takes", "a minute")));
        std::process::exit(2);
    };
    // Without a thread to spare, the command merely has no clock.
    let _ = std::thread::Builder::new().spawn(watch);
}

/// The allocator keeps a record of each live block, which costs more than the trace does.
pub fn check_blocks(blocks: usize, limit: usize) -> Result<(), String> {
    if blocks > limit && IS_RUNNING.load(Ordering::Relaxed) {
        return Err(passed("the job has", format_args!("{limit} live blocks")));
    }
    Ok(())
}

#[inline(always)]
pub fn is_late() -> bool {
    IS_LATE.load(Ordering::Relaxed)
}

pub fn why_late() -> String {
    passed("simulating takes", format_args!("{} s", SIMULATING.as_secs()))
}

/// From now on, a lack of memory ends the process as any bad input does. The Python package has this
/// allocator too, and must not end a program that merely imports it.
pub fn exit_without_memory() {
    IS_COMMAND.store(true, Ordering::Relaxed);
}

/// The system's allocator, but for [`exit_without_memory`].
struct Refusing;

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

fn granted(memory: *mut u8) -> *mut u8 {
    if memory.is_null() && IS_COMMAND.load(Ordering::Relaxed) {
        let words = b"error: the file needs more memory than this process may have\n";
        let _ = std::io::stderr().write_all(words);
        std::process::exit(2);
    }
    memory
}

// SAFETY: every call goes to the system's allocator as it is, and `granted` does not unwind.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: likewise.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: likewise.
        granted(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn outside_the_command_a_failed_allocation_is_the_callers_to_handle() {
        let mut bytes = Vec::<u8>::new();
        assert!(std::hint::black_box(&mut bytes).try_reserve(isize::MAX as usize).is_err());
    }
}
