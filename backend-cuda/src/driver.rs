//! The one way in to the driver: binds the context, counts the call and translates its error.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};
use tightfit_core::backend::{DeviceResult, Usage};
use tightfit_core::{DeviceError, DeviceErrorKind};

use crate::error::translate;
use crate::library::{Library, is_forked};

/// Makes a call of `cudarc::driver::sys` through [`Driver::call`], under its own name.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.call(stringify!($name), || cudarc::driver::sys::$name($($argument),*))
    };
}

pub(crate) use call;

/// A cudarc value that is not dropped in a forked child, where its destructor would call the driver.
pub(crate) struct ForkSafe<T> {
    value: ManuallyDrop<T>,
    context: usize,
}

impl<T> ForkSafe<T> {
    pub fn new(context: &CudaContext, value: T) -> Self {
        Self { value: ManuallyDrop::new(value), context: context.cu_ctx() as usize }
    }
}

impl<T> Deref for ForkSafe<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ForkSafe<T> {
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        // cudarc's destructors bind their context to the thread, and leave it there or destroy it.
        let _guard = ContextGuard::unless_current(self.context as sys::CUcontext);
        // SAFETY: this is the value's only drop, and nothing uses it afterwards.
        unsafe { ManuallyDrop::drop(&mut self.value) };
    }
}

/// Puts the thread's current context back when dropped.
pub(crate) struct ContextGuard(sys::CUcontext);

impl ContextGuard {
    pub fn save() -> Self {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a local. On an error it stays null, which means no context.
        unsafe { sys::cuCtxGetCurrent(&mut current) };
        Self(current)
    }

    /// `None` if `context` is current, so that binding it changes nothing.
    fn unless_current(context: sys::CUcontext) -> Option<Self> {
        let guard = ManuallyDrop::new(Self::save());
        (guard.0 != context).then(|| ManuallyDrop::into_inner(guard))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the context was current a moment ago, and this thread has destroyed no such one.
        unsafe { sys::cuCtxSetCurrent(self.0) };
    }
}

/// Lets this thread make any call while some thread captures in global mode, until dropped.
struct CaptureModeGuard(sys::CUstreamCaptureMode);

impl CaptureModeGuard {
    fn relaxed() -> Self {
        let mut mode = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        mode.exchange();
        mode
    }

    fn exchange(&mut self) {
        // SAFETY: the pointer is to a valid mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for CaptureModeGuard {
    fn drop(&mut self) {
        self.exchange();
    }
}

pub(crate) struct Driver {
    pub context: ForkSafe<Arc<CudaContext>>,
    pub library: &'static Library,
    calls: AtomicU64,
    pub bytes: Gauge,
    pub address_bytes: Gauge,
    pub pinned_bytes: Gauge,
    pub host_page_bytes: Gauge,
}

impl Driver {
    pub fn new(context: &Arc<CudaContext>) -> DeviceResult<Self> {
        Ok(Self {
            library: Library::get()?,
            context: ForkSafe::new(context, context.clone()),
            calls: AtomicU64::new(0),
            bytes: Gauge::default(),
            address_bytes: Gauge::default(),
            pinned_bytes: Gauge::default(),
            host_page_bytes: Gauge::default(),
        })
    }

    /// Counts a call and readies the thread for it. Dropping the result leaves the thread as found.
    fn enter(&self) -> DeviceResult<(CaptureModeGuard, Option<ContextGuard>)> {
        if is_forked() {
            return Err(DeviceError::new(
                DeviceErrorKind::Lost,
                "CUDA cannot be used in a forked child",
            ));
        }
        self.calls.fetch_add(1, Relaxed);
        let Some(guard) = ContextGuard::unless_current(self.context.cu_ctx()) else {
            return Ok((CaptureModeGuard::relaxed(), None));
        };
        // SAFETY: the context is alive, since `self` holds it.
        let bound = unsafe { sys::cuCtxSetCurrent(self.context.cu_ctx()) };
        bound.result().map_err(|error| translate("cuCtxSetCurrent", error.0))?;
        Ok((CaptureModeGuard::relaxed(), Some(guard)))
    }

    /// Makes one driver call.
    pub fn call(&self, name: &str, call: impl FnOnce() -> CUresult) -> DeviceResult<()> {
        self.call_cudarc(name, || call().result())
    }

    /// The same for a question that any capture allows. A stream that `is_named` by a handle of its
    /// own knows its context, so the thread is readied only if the driver insists.
    pub fn query_stream(
        &self,
        name: &str,
        is_named: bool,
        mut query: impl FnMut() -> CUresult,
    ) -> DeviceResult<()> {
        if is_named && !is_forked() && query() == CUresult::CUDA_SUCCESS {
            self.calls.fetch_add(1, Relaxed);
            return Ok(());
        }
        self.call(name, query)
    }

    /// The same for a call that cudarc wraps.
    pub fn call_cudarc<T>(
        &self,
        name: &str,
        call: impl FnOnce() -> Result<T, DriverError>,
    ) -> DeviceResult<T> {
        let _entry = self.enter()?;
        call().map_err(|error| translate(name, error.0))
    }

    pub fn is_on(&self, context: &CudaContext) -> bool {
        self.context.cu_ctx() == context.cu_ctx()
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        usage.calls = self.calls.load(Relaxed);
        usage.bytes = self.bytes.now.load(Relaxed);
        usage.peak_bytes = self.bytes.peak.load(Relaxed);
        usage.address_bytes = self.address_bytes.now.load(Relaxed);
        usage.pinned_bytes = self.pinned_bytes.now.load(Relaxed);
        usage.host_page_bytes = self.host_page_bytes.now.load(Relaxed);
        let memory = [&self.bytes, &self.pinned_bytes, &self.host_page_bytes];
        usage.acquisitions = memory.iter().map(|gauge| gauge.adds.load(Relaxed)).sum();
        usage
    }
}

pub(crate) fn location_of(device: sys::CUdevice) -> sys::CUmemLocation {
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device];
    // SAFETY: a location is a type and an id in every toolkit; only the id's Rust name varies.
    unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location) }
}

#[derive(Default)]
pub(crate) struct Gauge {
    now: AtomicU64,
    peak: AtomicU64,
    adds: AtomicU64,
}

impl Gauge {
    pub fn add(&self, bytes: u64) {
        self.adds.fetch_add(1, Relaxed);
        self.peak.fetch_max(self.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    pub fn remove(&self, bytes: u64) {
        self.now.fetch_sub(bytes, Relaxed);
    }
}
