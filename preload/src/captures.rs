//! Whether any stream is capturing, which the driver does not tell. A wait for the whole device would
//! spoil the capture.

use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::driver::{self, Code, SUCCESS};
use crate::hooks::Pass;
use crate::{exit, read, streams, write};

/// Never too low. It stays too high if a capture ends unseen, which costs only time and memory.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// Held over each wait for the device. The count rises only between those.
static WAITS: RwLock<()> = RwLock::new(());

#[inline]
pub fn is_any() -> bool {
    UNDER_WAY.load(Acquire) > 0
}

/// Runs `wait` if there is no capture, and lets none begin meanwhile.
pub fn unless_any<T>(wait: impl FnOnce() -> T) -> Option<T> {
    let _waiting = read(&WAITS);
    (!is_any()).then(wait)
}

fn count_out() {
    let _ = UNDER_WAY.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1));
}

pub fn begin(pass: impl Pass) -> Code {
    exit::watch();
    let no_waits = write(&WAITS);
    UNDER_WAY.fetch_add(1, AcqRel);
    drop(no_waits);
    let code = pass();
    if code != SUCCESS {
        count_out();
    }
    code
}

/// A call that fails may have ended the capture or not, so the driver is asked.
pub fn end(pass: impl Pass, stream: usize) -> Code {
    let is_capturing = || driver::capture_status(stream).is_ok_and(|status| status != 0);
    let (was_capturing, code) = (is_capturing(), pass());
    if was_capturing && !is_capturing() {
        count_out();
        streams::after_capture();
    }
    code
}
