//! Keeps cudarc from loading a toolkit's stub where there is a driver, or a second driver.
//!
//! cudarc asks the loader for `libcuda.so`, which is also the stub's name, and cannot be told otherwise.
//! But the loader prefers a library of that name that it has already, and looks for symbols in its
//! dependencies. So this loads an empty one that depends on `libcuda.so.1`.

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

use cudarc::driver::sys::CUresult;
use libloading::Library;

fn is_stub() -> Option<bool> {
    // SAFETY: the initializers of the driver and of its stub have no preconditions.
    let found = ManuallyDrop::new(unsafe { Library::new("libcuda.so") }.ok()?);
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> u32;
    // SAFETY: this is the function's type in `cuda.h`, and it may be called before `cuInit`.
    let status = unsafe { found.get::<GetVersion>("cuDriverGetVersion").ok()?(&mut 0) };
    let is_stub = status == CUresult::CUDA_ERROR_STUB_LIBRARY as u32;
    // While it is loaded, the stub goes by the driver's name too.
    is_stub.then(|| drop(ManuallyDrop::into_inner(found)));
    Some(is_stub)
}

/// Does nothing unless `libcuda.so` is a stub, or another file than the driver that the process has.
/// Without a driver it fails, and the stub is found again.
pub(crate) fn bypass(is_another: bool) -> Option<()> {
    (is_another || is_stub()?).then_some(())?;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"libcuda.so".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, and so nobody else's.
    let mut file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    file.write_all(&alias()).ok()?;
    // SAFETY: it has no code.
    let alias = unsafe { Library::new(format!("/proc/self/fd/{fd}")) }.ok()?;
    // The loader knows it by that path too, so the descriptor must never name another file.
    std::mem::forget((alias, file));
    Some(())
}

/// A shared object for 64-bit little-endian ELF, with only a name and a dependency.
fn alias() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0libcuda.so\0libcuda.so.1\0";
    const MACHINE: u64 = if cfg!(target_arch = "x86_64") { 62 } else { 183 };
    // Offsets: of the dynamic section, behind the header and three segments; of the null symbol behind
    // its seven entries; and of the strings.
    const DYNAMIC: u64 = 64 + 3 * 56;
    const SYMBOLS: u64 = DYNAMIC + 7 * 16;
    const TEXT: u64 = SYMBOLS + 24;
    const END: u64 = TEXT + STRINGS.len() as u64;

    let ident = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    let header = [ident, 0, 3 | MACHINE << 16 | 1 << 32, 0, 64, 0, 64 << 32 | 56 << 48, 3];
    let segment = |kind: u32, at, size, align| {
        [u64::from(kind) | u64::from(libc::PF_R | libc::PF_W) << 32, at, at, at, size, size, align]
    };
    let segments = [
        segment(libc::PT_LOAD, 0, END, 1 << 16),
        segment(libc::PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
        segment(libc::PT_GNU_STACK, 0, 0, 16),
    ];
    // DT_SONAME, DT_NEEDED, DT_STRTAB, DT_STRSZ, DT_SYMTAB, DT_SYMENT and DT_NULL.
    let dynamic = [[14, 1], [1, 12], [5, TEXT], [10, END - TEXT], [6, SYMBOLS], [11, 24], [0, 0]];
    let words = [&header[..], segments.as_flattened(), dynamic.as_flattened(), &[0; 3]].concat();
    [bytemuck::cast_slice(&words), STRINGS].concat()
}
