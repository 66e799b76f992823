//! The bytes of an array on the host, readable without the GIL.

use std::ffi::{c_char, c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// `Py_buffer`. It and its functions are in the stable ABI from Python 3.11, so PyO3 leaves them out of
/// a module for 3.10. That version has the very same ones.
#[repr(C)]
struct View {
    buf: *mut c_void,
    obj: *mut ffi::PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *mut c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

/// `PyBUF_SIMPLE`. Asking for no format admits types such as bfloat16.
const SIMPLE: c_int = 0;

unsafe extern "C" {
    fn PyObject_GetBuffer(exporter: *mut ffi::PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// From a contiguous buffer, or from `(address, size, owner)` for a tensor, which offers none.
pub(crate) struct HostBytes<'py> {
    start: *const u8,
    len: usize,
    /// Boxed, since an exporter may point into it.
    view: Option<Box<View>>,
    _source: Bound<'py, PyAny>,
}

impl<'py> HostBytes<'py> {
    /// # Safety
    ///
    /// If `source` is a tuple, its owner keeps that many bytes at that address.
    pub unsafe fn of(source: Bound<'py, PyAny>) -> PyResult<Self> {
        if source.is_exact_instance_of::<PyTuple>() {
            let (address, len, _owner) = source.extract::<(usize, usize, Bound<'_, PyAny>)>()?;
            let start = std::ptr::with_exposed_provenance(address);
            return Ok(Self { start, len, view: None, _source: source });
        }
        // SAFETY: it has only numbers and raw pointers.
        let mut view = Box::new(unsafe { std::mem::zeroed::<View>() });
        // SAFETY: both pointers are valid.
        if unsafe { PyObject_GetBuffer(source.as_ptr(), &mut *view, SIMPLE) } != 0 {
            return Err(PyErr::fetch(source.py()));
        }
        let (start, len) = (view.buf.cast_const().cast(), view.len as usize);
        Ok(Self { start, len, view: Some(view), _source: source })
    }

    pub fn as_slice(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the view or the owner keeps the bytes for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Drop for HostBytes<'_> {
    fn drop(&mut self) {
        if let Some(view) = &mut self.view {
            // SAFETY: the view was filled, and `'py` proves that the thread is attached.
            unsafe { PyBuffer_Release(&mut **view) };
        }
    }
}
