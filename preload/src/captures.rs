//! Whether any stream is capturing, which the driver does not tell. A wait for the whole device would
//! spoil the capture.

use std::sync::RwLock;

use crate::driver::{self, Code, SUCCESS};
use crate::hooks::Pass;
use crate::{exit, read, streams, write};

/// Never too low. It stays too high if a capture ends unseen, which costs only time and memory.
static UNDER_WAY: RwLock<usize> = RwLock::new(0);

pub fn is_any() -> bool {
    *read(&UNDER_WAY) > 0
}

/// Runs `wait` if there is no capture, and lets none begin meanwhile.
pub fn unless_any<T>(wait: impl FnOnce() -> T) -> Option<T> {
    let count = read(&UNDER_WAY);
    (*count == 0).then(wait)
}

pub fn begin(pass: impl Pass) -> Code {
    exit::watch();
    *write(&UNDER_WAY) += 1;
    let code = pass();
    if code != SUCCESS {
        *write(&UNDER_WAY) -= 1;
    }
    code
}

/// A call that fails may have ended the capture or not, so the driver is asked.
pub fn end(pass: impl Pass, stream: usize) -> Code {
    let is_capturing = || driver::capture_status(stream).is_ok_and(|status| status != 0);
    let (was_capturing, code) = (is_capturing(), pass());
    if was_capturing && !is_capturing() {
        let mut count = write(&UNDER_WAY);
        *count = count.saturating_sub(1);
        drop(count);
        streams::after_capture();
    }
    code
}
