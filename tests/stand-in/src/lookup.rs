//! `cuGetProcAddress`, for the functions that tests look up.

use std::ffi::{CStr, c_char};

use crate::memory::*;
use crate::pools::*;
use crate::*;

const PER_THREAD_STREAM: u64 = 2;

fn find(name: &str, version: i32, is_per_thread: bool) -> Option<*const ()> {
    Some(match (name, version, is_per_thread) {
        ("cuGetProcAddress", 12000.., _) => cuGetProcAddress_v2 as _,
        ("cuGetProcAddress", 11030.., _) => cuGetProcAddress as _,
        // A version that tightfit cannot know.
        ("cuMemAlloc", 99000.., _) => cuMemAllocPitch_v2 as _,
        ("cuMemAlloc", 3020.., _) => cuMemAlloc_v2 as _,
        ("cuMemAlloc", 2000.., _) => cuMemAlloc as _,
        ("cuMemFree", 3020.., _) => cuMemFree_v2 as _,
        ("cuMemGetInfo", 3020.., _) => cuMemGetInfo_v2 as _,
        ("cuMemAllocAsync", 11020.., false) => cuMemAllocAsync as _,
        ("cuMemAllocAsync", 11020.., true) => cuMemAllocAsync_ptsz as _,
        ("cuMemFreeAsync", 11020.., false) => cuMemFreeAsync as _,
        ("cuMemFreeAsync", 11020.., true) => cuMemFreeAsync_ptsz as _,
        ("cuStreamSynchronize", 2000.., false) => streams::cuStreamSynchronize as _,
        _ => return None,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: Out<'_, *const ()>,
    version: i32,
    flags: u64,
    status: Out<'_, u32>,
) -> Code {
    // SAFETY: the caller's C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = find(&name, version, flags == PER_THREAD_STREAM);
    put(status, found.is_none().into());
    put(function, found.unwrap_or(std::ptr::null()));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: Out<'_, *const ()>,
    version: i32,
    flags: u64,
) -> Code {
    let mut status = MaybeUninit::new(0);
    // SAFETY: the caller's C string, and the status starts out initialized.
    let is_missing = unsafe {
        cuGetProcAddress_v2(name, function, version, flags, Some(&mut status));
        status.assume_init() != 0
    };
    if is_missing { NOT_FOUND } else { 0 }
}
