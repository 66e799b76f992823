//! DLPack capsules, in the form of version 1.0 and in the one before it.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// A `DLDeviceType` and an ordinal.
pub(crate) type Place = (i32, i32);

pub(crate) const HOST: Place = (1, 0);
pub(crate) const CUDA: i32 = 2;
/// `kDLExtDev`, so that no library takes the mock's addresses for real ones.
pub(crate) const SIMULATED: i32 = 12;

const IS_COPIED: u64 = 1 << 1;

/// The shape, the `DLDataTypeCode`, an element's bits, and whether the consumer knows version 1.0.
#[derive(FromPyObject)]
pub(crate) struct Layout(Vec<i64>, u8, u8, bool);

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// What the tensor points to.
struct Context {
    _axes: Vec<i64>,
    _owner: Box<dyn Send>,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: Box<Context>,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: Box<Context>,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed {
    /// A consumer renames the capsule when it takes the tensor.
    const NAME: &'static CStr;
}

impl Managed for Unversioned {
    const NAME: &'static CStr = c"dltensor";
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
}

/// Needs no GIL.
///
/// # Safety
///
/// The pointer is from `wrap`, and is not used again.
unsafe extern "C" fn delete<T>(managed: *mut T) {
    // SAFETY: the caller's contract.
    drop(unsafe { Box::from_raw(managed) });
}

/// # Safety
///
/// The capsule is from `wrap`, and is being destroyed.
unsafe extern "C" fn delete_untaken<T: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: under its first name, the capsule still owns the pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, T::NAME.as_ptr()) == 1 {
            delete::<T>(ffi::PyCapsule_GetPointer(capsule, T::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<T: Managed>(py: Python<'_>, managed: T) -> PyResult<Bound<'_, PyCapsule>> {
    let pointer = NonNull::from(Box::leak(Box::new(managed)));
    // SAFETY: the destructor matches the pointer. Without a capsule, that is still ours to delete.
    unsafe {
        let destructor = Some(delete_untaken::<T> as ffi::PyCapsule_Destructor);
        PyCapsule::new_with_pointer_and_destructor(py, pointer.cast(), T::NAME, destructor)
            .inspect_err(|_| delete(pointer.as_ptr()))
    }
}

impl Layout {
    /// Its bytes, if that is a size.
    pub fn size(&self) -> Option<usize> {
        let times = |size: usize, length: &i64| size.checked_mul((*length).try_into().ok()?);
        self.0.iter().try_fold(usize::from(self.2 / 8), times)
    }
}

/// A row-major tensor over `size` bytes at `address`, which `owner` keeps.
pub(crate) fn capsule(
    py: Python<'_>,
    Layout(mut axes, code, bits, is_versioned): Layout,
    place: Place,
    (address, size): (u64, usize),
    owner: Box<dyn Send>,
) -> PyResult<Bound<'_, PyCapsule>> {
    let rank = axes.len();
    let mut strides = vec![0; rank];
    let count = axes.iter().zip(&mut strides).rev().try_fold(1i64, |step, (length, stride)| {
        *stride = step;
        step.checked_mul(*length).filter(|_| *length >= 0)
    });
    if count.and_then(|count| count.checked_mul(i64::from(bits / 8))) != Some(size as i64) {
        let why = format!("the shape {axes:?} of {bits}-bit elements does not take {size} bytes");
        return Err(PyBufferError::new_err(why));
    }
    axes.append(&mut strides);
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(address as usize),
        device: place.into(),
        ndim: rank as i32,
        code,
        bits,
        lanes: 1,
        shape: axes.as_mut_ptr(),
        strides: axes.as_mut_ptr().wrapping_add(rank),
        byte_offset: 0,
    };
    let context = Box::new(Context { _axes: axes, _owner: owner });
    if is_versioned {
        let flags = if place == HOST { IS_COPIED } else { 0 };
        wrap(py, Versioned { version: [1, 0], context, deleter: delete, flags, tensor })
    } else {
        wrap(py, Unversioned { tensor, context, deleter: delete })
    }
}
