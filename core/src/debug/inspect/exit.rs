//! Shuts down the runtimes that are still there when the process exits: those in statics, those
//! that a forgotten buffer holds, and all of them after `process::exit`.

use alloc::string::ToString;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ffi::c_int;
use core::time::Duration;
use std::sync::{Mutex, PoisonError};

use super::Inspection;
use crate::base::sync::IS_MODEL;
use crate::base::wait::Deadline;

/// A kernel that never ends must not keep the process from doing so.
const PATIENCE: Duration = Duration::from_secs(30);

/// With the process that made each, since a forked child must leave them alone.
static WATCHED: Mutex<Vec<(u32, Weak<dyn Inspected>)>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> c_int;
}

/// The owner of an inspector and its pools.
pub(crate) trait Inspected: Send + Sync + 'static {
    fn inspection(&self) -> Option<Inspection<'_>>;
}

pub(crate) fn watch(owner: &Arc<impl Inspected>) {
    if IS_MODEL || !owner.inspection().is_some_and(|i| i.options.reports_at_shutdown()) {
        return;
    }
    let mut watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
    watched.retain(|(_, owner)| owner.strong_count() > 0);
    watched.push((std::process::id(), Arc::downgrade(owner) as _));
    // Anew for each runtime: handlers run last first, and this must precede its driver's own.
    // SAFETY: this is C's declaration, and the handler does not unwind.
    unsafe { atexit(at_exit) };
}

extern "C" fn at_exit() {
    // After a fork, the thread that held the lock may not exist.
    let attempt = |_| WATCHED.try_lock().inspect_err(|_| std::thread::yield_now()).ok();
    let Some(watched) = (0..1000).find_map(attempt).map(|mut list| core::mem::take(&mut *list))
    else {
        return;
    };
    let own = watched.into_iter().filter(|(process, _)| *process == std::process::id());
    for owner in own.filter_map(|(_, owner)| owner.upgrade()) {
        // On a thread, which can be given up on, and whose thread-locals are not destroyed yet.
        let twin = owner.clone();
        let work = move || twin.inspection().into_iter().for_each(|i| i.shut_down());
        let thread = std::thread::Builder::new().name("tightfit-exit".into()).spawn(work);
        let deadline = Deadline::after(PATIENCE);
        while thread.as_ref().is_ok_and(|t| !t.is_finished()) && !deadline.remaining().is_zero() {
            std::thread::sleep(Duration::from_micros(200));
        }
        let why = match thread {
            Ok(thread) if thread.is_finished() => continue,
            Ok(_) => "the device or the report handler was still busy".to_string(),
            Err(error) => error.to_string(),
        };
        // Not to the handler, which may be what the thread is stuck in.
        owner.inspection().into_iter().for_each(|inspection| _ = inspection.write_trace());
        crate::base::log::print_error(&format_args!("no checks were made at exit: {why}"));
    }
}
