//! The ends of a process: a fork, the exit, and the line that says when nothing was caught.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::{self, DEINITIALIZED};
use crate::{lookup, say};

static IS_FORKED: AtomicBool = AtomicBool::new(false);
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static HAD_CONTEXT: AtomicBool = AtomicBool::new(false);
static HAS_PASSED_ON: AtomicBool = AtomicBool::new(false);
static HAS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked after its parent had started CUDA, and so cannot use it.
#[inline(always)]
pub fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// Whether the process is exiting.
pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

/// Comes before the first lock is taken.
pub fn watch() {
    static WATCHED: Once = Once::new();
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is safe between fork and exec.
    WATCHED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

pub fn note_context() {
    HAD_CONTEXT.store(true, Relaxed);
}

pub fn note_passed_on() {
    HAS_PASSED_ON.store(true, Relaxed);
}

#[inline]
pub fn note_caught() {
    if !HAS_CAUGHT.load(Relaxed) {
        note_first();
    }
}

/// A program that has linked this crate keeps all calls from a preloaded copy, which it tells by this.
#[unsafe(no_mangle)]
extern "C" fn tightfit_preload_caught() {
    HAS_CAUGHT.store(true, Relaxed);
}

#[cold]
fn note_first() {
    extern "C" fn at_exit() {
        HAS_BEGUN.store(true, Relaxed);
    }
    HAS_CAUGHT.store(true, Relaxed);
    // SAFETY: the handler only stores to an atomic. Being later than the CUDA runtime's, it runs first.
    // The function of that name has the type that it has above.
    unsafe {
        libc::atexit(at_exit);
        let next = lookup::next_dlsym()(libc::RTLD_NEXT, c"tightfit_preload_caught".as_ptr());
        match std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(next) {
            Some(caught) => caught(),
            None => _ = libc::dlerror(),
        }
    }
}

/// Unlike `dlopen`, this touches no file.
fn is_driver_loaded() -> bool {
    unsafe extern "C" fn look(library: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a description with a C string in it.
        let path = unsafe { CStr::from_ptr((*library).dlpi_name) }.to_bytes();
        path.rsplit(|&byte| byte == b'/')
            .next()
            .is_some_and(|name| name.starts_with(b"libcuda.so"))
            .into()
    }
    // SAFETY: the callback needs no data.
    unsafe { libc::dl_iterate_phdr(Some(look), std::ptr::null_mut()) != 0 }
}

/// For a program whose calls never came here.
fn has_context() -> bool {
    match driver::current_context() {
        Ok(0) => {
            (0..).map_while(|device| driver::primary_state(device).ok()).any(|state| state != 0)
        }
        Ok(_) => true,
        // The driver answers no more, but a context leaves this mapping behind.
        Err(DEINITIALIZED) => std::fs::read_to_string("/proc/self/maps")
            .is_ok_and(|maps| maps.contains("/dev/nvidia-uvm")),
        Err(_) => false,
    }
}

extern "C" fn at_end() {
    if is_forked() || HAS_CAUGHT.load(Relaxed) {
        return;
    }
    if HAS_PASSED_ON.load(Relaxed) {
        say("nothing came from the pool: it serves only a GPU's primary context and default pool");
    } else if HAD_CONTEXT.load(Relaxed) || is_driver_loaded() && has_context() {
        say(
            "this process used the GPU, but no allocation was caught: it made none, uses managed memory, or reaches the driver by a way of its own",
        );
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_END: extern "C" fn() = at_end;
