//! Pages in host memory, which the driver has had since CUDA 12.2.

use std::ffi::c_void;
use std::path::Path;
use std::sync::Arc;

use cudarc::driver::sys;
use tightfit_core::backend::{DeviceInfo, DeviceResult, HostPages};

use crate::driver::{Driver, call};
use crate::host_memory;

/// `CUmemAllocationProp`, with integers for its enums, as older toolkits have no name for the location.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
    windows: *mut c_void,
    flags: [u8; 8],
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemAllocationProp>());

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`
const HOST_NUMA: u32 = 3;

#[derive(Clone)]
pub(crate) struct NumaPages {
    driver: Arc<Driver>,
    node: u32,
}

impl NumaPages {
    /// On the device's node. `None` unless the driver makes them in the device's own steps.
    pub fn new(driver: &Arc<Driver>, info: &DeviceInfo) -> Option<Self> {
        let pages = Self { driver: driver.clone(), node: info.numa_node.unwrap_or(0) };
        let (properties, mut step) = (pages.properties(), 0);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let properties = (&raw const properties).cast();
        // SAFETY: both pointers are to locals.
        unsafe { call!(driver, cuMemGetAllocationGranularity(&mut step, properties, minimum)) }
            .ok()?;
        info.granularity.is_multiple_of(step as u64).then_some(pages)
    }

    fn properties(&self) -> Properties {
        Properties {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            handle_types: 0,
            location: [HOST_NUMA, self.node],
            windows: std::ptr::null_mut(),
            flags: [0; 8],
        }
    }
}

// SAFETY: the driver maps these handles as any other, and kernels and copies reach them.
unsafe impl HostPages for NumaPages {
    fn create_host_page(&self, size: u64) -> DeviceResult<u64> {
        let (properties, mut page) = (self.properties(), 0);
        let properties = (&raw const properties).cast();
        // SAFETY: both pointers are to locals.
        unsafe { call!(self.driver, cuMemCreate(&mut page, size as usize, properties, 0)) }?;
        self.driver.host_page_bytes.add(size);
        Ok(page)
    }

    unsafe fn release_host_page(&self, page: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the page.
        unsafe { call!(self.driver, cuMemRelease(page)) }?;
        self.driver.host_page_bytes.remove(size);
        Ok(())
    }

    fn host_memory_left(&self) -> Option<u64> {
        host_memory::left(Path::new("/"))
    }

    fn device_memory_left(&self) -> DeviceResult<Option<u64>> {
        let (mut left, mut total) = (0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut left, &mut total)) }?;
        Ok(Some(left as u64))
    }
}
