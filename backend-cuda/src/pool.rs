//! The driver's stream-ordered pool.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use tightfit_core::DriverPoolUsage;
use tightfit_core::backend::{DeviceResult, DeviceStream, DriverPool};

use crate::driver::{Driver, call};
use crate::driver_stream::{DriverStream, failed};

/// Older drivers have no cap, and want zeros in its place.
const CAP_SINCE: i32 = 12020;

/// `CUmemPoolProps`, whose Rust fields vary with the toolkit while its layout does not.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: [i32; 2],
    security: *mut c_void,
    max_size: usize,
    rest: [u8; 56],
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemPoolProps>());

pub(crate) struct Pool {
    driver: Arc<Driver>,
    handle: usize,
    /// What it has added to the driver's count of bytes.
    counted: AtomicU64,
}

impl Pool {
    pub fn create(driver: &Arc<Driver>, limit: Option<u64>) -> DeviceResult<Self> {
        let (mut version, mut handle, mut keep_all) = (0, ptr::null_mut(), u64::MAX);
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        let properties = Properties {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            handle_types: 0,
            location: [on_device, driver.context.cu_device()],
            security: ptr::null_mut(),
            max_size: limit.filter(|_| version >= CAP_SINCE).unwrap_or(0) as usize,
            rest: [0; 56],
        };
        // SAFETY: both pointers are to locals, and the properties have the driver's layout.
        unsafe { call!(driver, cuMemPoolCreate(&mut handle, (&raw const properties).cast())) }?;
        let pool = Self { driver: driver.clone(), handle: handle as usize, counted: 0.into() };
        let (threshold, value) =
            (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep_all).cast());
        // SAFETY: the pool is alive, and this attribute is 64 bits.
        unsafe { call!(driver, cuMemPoolSetAttribute(handle, threshold, value)) }?;
        Ok(pool)
    }

    fn handle(&self) -> sys::CUmemoryPool {
        self.handle as sys::CUmemoryPool
    }

    fn bytes(&self, attribute: Attribute) -> DeviceResult<u64> {
        let mut bytes = 0u64;
        let value = (&raw mut bytes).cast();
        // SAFETY: the pool is alive, and the attributes that count bytes are 64 bits.
        unsafe { call!(self.driver, cuMemPoolGetAttribute(self.handle(), attribute, value)) }?;
        Ok(bytes)
    }

    fn count(&self, reserved: u64) {
        match self.counted.swap(reserved, Ordering::Relaxed) {
            before if before < reserved => self.driver.bytes.add(reserved - before),
            before => self.driver.bytes.remove(before - reserved),
        }
    }
}

fn handle_of(stream: &dyn DeviceStream) -> DeviceResult<sys::CUstream> {
    (stream as &dyn Any).downcast_ref().map(DriverStream::handle).ok_or(failed("not a CUDA stream"))
}

// SAFETY: these are the driver's own calls, whose memory is aligned like that of `cuMemAlloc`.
unsafe impl DriverPool for Pool {
    fn allocate(&self, size: u64, stream: &dyn DeviceStream) -> DeviceResult<u64> {
        let (mut addr, size, stream) = (0, size as usize, handle_of(stream)?);
        // SAFETY: the pointer is to a local, and the pool and the stream are alive.
        unsafe {
            call!(self.driver, cuMemAllocFromPoolAsync(&mut addr, size, self.handle(), stream))
        }?;
        Ok(addr)
    }

    unsafe fn free(&self, addr: u64, _size: u64, stream: &dyn DeviceStream) -> DeviceResult<()> {
        let stream = handle_of(stream)?;
        // SAFETY: the caller vouches for the allocation.
        unsafe { call!(self.driver, cuMemFreeAsync(addr, stream)) }
    }

    fn trim(&self) -> DeviceResult<()> {
        // SAFETY: the pool is alive.
        unsafe { call!(self.driver, cuMemPoolTrimTo(self.handle(), 0)) }
    }

    fn usage(&self) -> DeviceResult<DriverPoolUsage> {
        let mut usage = DriverPoolUsage::default();
        usage.reserved = self.bytes(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        usage.in_use = self.bytes(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        self.count(usage.reserved);
        Ok(usage)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the pool is ours, and the driver keeps it until its last free has run.
        if unsafe { call!(self.driver, cuMemPoolDestroy(self.handle())) }.is_ok() {
            self.count(0);
        }
    }
}
