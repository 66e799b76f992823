//! Names the Python line behind an allocation, for reports.
//!
//! It reads frames and runs no Python code, in which a pending Ctrl-C would be raised and lost.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

/// The folders whose frames are passed over, and the main thread's id.
static CONTEXT: OnceLock<(Vec<String>, u64)> = OnceLock::new();

#[pyfunction]
pub(crate) fn skip_frames_in(folders: Vec<String>, main_thread: u64) {
    CONTEXT.get_or_init(|| (folders, main_thread));
}

pub(crate) fn current() -> Option<String> {
    let (folders, main_thread) = CONTEXT.get()?;
    let name = |py: Python<'_>| {
        // SAFETY: the thread is attached, and the result is null or a borrowed frame.
        match unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) } {
            Some(frame) => describe(frame, folders),
            // Such as autograd's, for which the main thread usually waits in `backward`.
            None => {
                let frame =
                    py.import("sys")?.call_method0("_current_frames")?.get_item(main_thread)?;
                Ok(format!("a native thread, with the main one at {}", describe(frame, folders)?))
            }
        }
    };
    // PyO3 takes the GIL for held whenever one of its calls is on the stack. But Python code under
    // that call, such as a signal's handler, may have entered a library that released it.
    // SAFETY: the interpreter is running, and the state goes back on the same thread.
    unsafe {
        let state = (ffi::Py_IsInitialized() != 0).then(|| ffi::PyGILState_Ensure())?;
        let site = Python::try_attach(|py| name(py).ok());
        ffi::PyGILState_Release(state);
        site?
    }
}

/// The innermost frame outside `folders`, or else the outermost.
fn describe(mut frame: Bound<'_, PyAny>, folders: &[String]) -> PyResult<String> {
    let py = frame.py();
    loop {
        let code = frame.getattr(intern!(py, "f_code"))?;
        let file = code.getattr(intern!(py, "co_filename"))?.to_string();
        let caller = frame.getattr(intern!(py, "f_back"))?;
        if caller.is_none() || !folders.iter().any(|folder| file.starts_with(folder)) {
            let line = frame.getattr(intern!(py, "f_lineno"))?;
            return Ok(format!("{file}:{line} in {}", code.getattr(intern!(py, "co_name"))?));
        }
        frame = caller;
    }
}
