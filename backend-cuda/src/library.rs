//! Finds the driver's library before cudarc does, because cudarc panics where a library or a symbol
//! is missing.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;
use tightfit_core::backend::DeviceResult;
use tightfit_core::{DeviceError, DeviceErrorKind};

/// In the order in which cudarc tries them, so that both end up with the same one.
const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// A library with these has every other call that this crate makes: they are the oldest and newest.
const WITNESSES: [&str; 4] =
    ["cuInit", "cuMemAddressReserve", "cuUserObjectCreate", "cuGetErrorName"];

type GetCaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const c_void,
    *mut usize,
) -> sys::CUresult;

pub(crate) struct Library {
    /// cudarc declares a different version of this for each toolkit. Every driver has this one.
    pub get_capture_info: GetCaptureInfo,
    _loaded: libloading::Library,
}

impl Library {
    pub fn get() -> DeviceResult<&'static Self> {
        static LIBRARY: OnceLock<DeviceResult<Library>> = OnceLock::new();
        if is_forked() {
            return Err(unavailable(
                "CUDA cannot be used in a forked child; spawn a process instead",
            ));
        }
        LIBRARY.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> DeviceResult<Self> {
        #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
        crate::stub::bypass(linked().is_some() && already_loaded("libcuda.so").is_none());
        // SAFETY: the driver's initializers have no preconditions.
        let open = |name: &&str| unsafe { libloading::Library::new(*name) }.ok();
        let loaded = linked().or_else(|| NAMES.iter().find_map(open));
        let loaded = loaded.ok_or_else(|| {
            unavailable(format!(
                "{} was not found; is an NVIDIA driver installed?",
                NAMES.join(" or ")
            ))
        })?;
        let lacks = |name| {
            unavailable(format!("the CUDA library lacks {name}; it needs driver 465 or later"))
        };
        for name in WITNESSES {
            // SAFETY: the symbol is only looked up.
            unsafe { loaded.get::<*const c_void>(name) }.map_err(|_| lacks(name))?;
        }
        let name = "cuStreamGetCaptureInfo_v2";
        // SAFETY: this is the function's type in `cuda.h`, and the library stays loaded beside it.
        let get_capture_info =
            *unsafe { loaded.get::<GetCaptureInfo>(name) }.map_err(|_| lacks(name))?;
        watch_forks();
        Ok(Self { get_capture_info, _loaded: loaded })
    }
}

/// The driver that the process has already. If cudarc is linked to it, a search by name might find
/// a toolkit's stub instead.
fn linked() -> Option<libloading::Library> {
    already_loaded("libcuda.so.1")
}

#[cfg_attr(not(unix), allow(unused_variables))]
fn already_loaded(name: &str) -> Option<libloading::Library> {
    #[cfg(unix)]
    {
        let only_if_loaded = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: nothing is loaded, so no initializer runs.
        unsafe { libloading::os::unix::Library::open(Some(name), only_if_loaded) }
            .ok()
            .map(Into::into)
    }
    #[cfg(not(unix))]
    None
}

pub(crate) fn unavailable(why: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::Unavailable, why.into())
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked after the library was loaded.
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[cfg(unix)]
fn watch_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is safe between fork and exec.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

#[cfg(not(unix))]
fn watch_forks() {}
