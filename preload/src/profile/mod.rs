//! Records the process's allocations for `tightfit run --report`, and names their sites for guards.
//!
//! | File | Job |
//! |---|---|
//! | this one | The calls that the hooks make, and the process's one state |
//! | `tracer` | The calling thread's stack, and a table of the stacks seen so far |
//! | `unwind`, `loaded`, `python` | Native frames; the libraries that they lie in; Python's frames |
//! | `recorder`, `file` | The rows of a recording; a file that outlasts a killed process |
//! | `stack` | Functions, lines and the choice of a site. It is the command's own folder |
//!
//! Under the lock, nothing calls the driver, takes the GIL, or waits for a library's constructors.

mod file;
mod loaded;
mod python;
mod recorder;
#[allow(dead_code, unused_imports, reason = "the command uses the rest")]
mod stack;
mod tracer;
mod unwind;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{LazyLock, Mutex, Once};

use recorder::Recorder;
use stack::{Frame, Symbols};
use tracer::{Place, Tracer};

/// Where each process puts its recording. The command sets the variable.
static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("TIGHTFIT_RECORDINGS").map(PathBuf::from));

/// Where a block's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Pool,
    /// A call that was passed on.
    Driver,
    /// Pages that the program maps itself. Their handle stands for the address.
    Mapped,
}

#[derive(Default)]
struct State {
    tracer: Tracer,
    recorder: Recorder,
    symbols: Symbols,
}

/// Runs `act` under the lock. After a panic the profile is off, and the program goes on.
fn with_state<T>(act: impl FnOnce(&mut State) -> T) -> Option<T> {
    static STATE: AtomicPtr<Mutex<State>> = AtomicPtr::new(std::ptr::null_mut());
    /// The parent's state may be locked for ever here, and its recording is not the child's.
    extern "C" fn in_child() {
        STATE.store(std::ptr::null_mut(), Ordering::Relaxed);
    }
    static REGISTERED: Once = Once::new();
    let mut state = STATE.load(Ordering::Acquire);
    if state.is_null() {
        // SAFETY: the handler only stores to an atomic, which is safe between fork and exec.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let new = Box::into_raw(Box::default());
        let swapped = STATE.compare_exchange(state, new, Ordering::AcqRel, Ordering::Acquire);
        state = swapped.err().unwrap_or(new);
    }
    // SAFETY: it is never freed. The reference counts in `Symbols` are not atomic, but all of their
    // handles lie within it, behind the lock.
    let state = unsafe { &*state };
    catch_unwind(AssertUnwindSafe(|| state.lock().ok().map(|mut state| act(&mut state)))).ok()?
}

/// Writes a row that ends in the number of the calling thread's stack.
fn record_with_stack(row: impl FnOnce(&mut Recorder, u64)) {
    let python = python::interpreter();
    with_state(|State { tracer, recorder, .. }| {
        if recorder.is_open() {
            let (notes, places) = tracer.trace(python.ok().flatten());
            let stack = *notes.number.get_or_insert_with(|| recorder.stack(places(), python.err()));
            row(recorder, stack);
        }
    });
}

#[inline]
pub fn is_on() -> bool {
    FOLDER.is_some()
}

#[inline]
pub fn allocated(device: i32, address: u64, bytes: u64, stream: usize, source: Source) {
    if is_on() {
        record_with_stack(|recorder, stack| {
            recorder.block(
                "allocate",
                source,
                &[device as u64, address, bytes, stream as u64, stack],
            );
        });
    }
}

/// Called before the memory can be handed out again.
#[inline]
pub fn freed(device: i32, address: u64, source: Source) {
    if is_on() {
        with_state(|state| state.recorder.block("free", source, &[device as u64, address]));
    }
}

pub fn failed(device: i32, bytes: u64, stream: usize) {
    if is_on() {
        let capacity = crate::driver::capacity(device).unwrap_or(0);
        let limit = crate::gpu::get(device).map_or(capacity, |gpu| gpu.quota.total());
        record_with_stack(|recorder, stack| {
            recorder.row(
                "fail",
                &[device as u64, bytes, stream as u64, capacity, limit, stack],
                &[],
            );
        });
    }
}

/// A sample of what the pool has reserved, and of what the whole GPU has in use.
pub fn held(device: i32, pool_reserved: u64, driver_used: u64) {
    if is_on() {
        with_state(|State { recorder, .. }| {
            if recorder.is_open() {
                recorder.row("held", &[device as u64, pool_reserved, driver_used], &[]);
            }
        });
    }
}

fn name_site(places: Vec<Place>, symbols: &mut Symbols) -> Option<String> {
    let mut frames = Vec::new();
    for place in places {
        match place {
            Place::Python(frame) => frames.push(frame),
            Place::Code(library, offset) => {
                let found = symbols.find(&library, offset).unwrap_or(vec![Default::default()]);
                frames.extend(found.iter().map(|symbol| library.frame(offset, symbol)));
            }
        }
    }
    let origins: Vec<_> = frames.iter().map(Frame::origin).collect();
    stack::site(&frames, &origins).map(|frame| frame.to_string())
}

/// Names the program's line that is allocating.
pub fn site() -> Option<String> {
    let python = python::interpreter().ok().flatten();
    let name = with_state(|State { tracer, symbols, .. }| {
        let (notes, places) = tracer.trace(python);
        notes.site.get_or_insert_with(|| name_site(places(), symbols)).clone()
    });
    // With `None`, a report would name a line of tightfit's own.
    name.flatten().or_else(|| Some("an unknown place".into()))
}
