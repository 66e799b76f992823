//! A CUDA context as tightfit's device: regions, virtual memory and new streams.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};
use tightfit_core::backend::{
    DeviceInfo, DeviceMemory, DeviceResult, DeviceStream, DriverPool, DriverPools, HostPages,
    PinnedMemory, Streams, Usage, VirtualMemory,
};
use tightfit_core::mib;

use crate::driver::{ContextGuard, Driver, ForkSafe, call, location_of};
use crate::driver_stream::{DriverStream, RawStream, failed};
use crate::error::describe;
use crate::host_pages::NumaPages;
use crate::library::{Library, is_forked, unavailable};
use crate::peers::PeerAccess;
use crate::pool::Pool;

/// `CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED`, under the name that every toolkit has.
const HAS_VIRTUAL_MEMORY: sys::CUdevice_attribute =
    sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
/// Whether pages can be made so that a network card may register them.
const HAS_RDMA_PAGES: sys::CUdevice_attribute =
    sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
const HAS_EXPORTABLE_PAGES: sys::CUdevice_attribute =
    sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
const AS_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One GPU, through one CUDA context. No call changes which context is current on its thread.
#[derive(Clone)]
pub struct Device {
    driver: Arc<Driver>,
    access: Arc<PeerAccess>,
    info: DeviceInfo,
    has_virtual_memory: bool,
    host_pages: Option<NumaPages>,
    has_rdma_pages: bool,
    has_exportable_pages: bool,
    has_pools: bool,
    can_pin: bool,
    /// For blocking copies. The legacy stream would make them wait for other streams.
    copies: Arc<RawStream>,
    /// Keeps any later stream from being cudarc's first.
    _first_stream: Option<Arc<ForkSafe<Arc<CudaStream>>>>,
}

impl Device {
    /// Opens the GPU with this ordinal, on its primary context. Without a driver or such a GPU this
    /// is an error of kind `Unavailable`, where cudarc would panic.
    pub fn new(ordinal: usize) -> DeviceResult<Self> {
        let fail = |error: DriverError| {
            unavailable(format!("cannot open GPU {ordinal}: {}", describe(error.0)))
        };
        let count = device_count()?;
        if ordinal >= count {
            return Err(unavailable(format!("there is no GPU {ordinal}: the driver sees {count}")));
        }
        let _guard = ContextGuard::save();
        let context = CudaContext::new(ordinal).map_err(fail)?;
        let device = Self::from_context(&context)?;
        // While cudarc tracks events, its first stream waits for the whole device, which spoils
        // every capture under way.
        // SAFETY: the context is new, and tracks again before anyone can make a slice on it.
        let first = unsafe {
            context.disable_event_tracking();
            let first = device.driver.call_cudarc("cuStreamCreate", || context.new_stream());
            context.enable_event_tracking();
            first?
        };
        Ok(Self { _first_stream: Some(Arc::new(ForkSafe::new(&context, first))), ..device })
    }

    /// Uses the program's own context. If that has no stream of cudarc's, making one waits for the
    /// device and spoils any capture, also when the runtime makes it.
    pub fn from_context(context: &Arc<CudaContext>) -> DeviceResult<Self> {
        let driver = Arc::new(Driver::new(context)?);
        let name = driver.call_cudarc("cuDeviceGetName", || context.name())?;
        let capacity = driver.call_cudarc("cuDeviceTotalMem", || context.total_mem())?;
        let has =
            |what| driver.call_cudarc("cuDeviceGetAttribute", || Ok(context.attribute(what)? != 0));
        let has_virtual_memory = has(HAS_VIRTUAL_MEMORY)?;
        let has_rdma_pages = has_virtual_memory && has(HAS_RDMA_PAGES)?;
        let has_exportable_pages = has_virtual_memory && has(HAS_EXPORTABLE_PAGES)?;
        let can_pin = has(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?;
        let has_pools = has(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?;
        // Without virtual memory, this is still the step in which the driver takes memory.
        let mut granularity = mib(2) as usize;
        if has_virtual_memory {
            let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let page = page_properties(context, has_rdma_pages, has_exportable_pages);
            // SAFETY: both pointers are to locals.
            unsafe {
                call!(driver, cuMemGetAllocationGranularity(&mut granularity, &page, minimum))
            }?;
        }
        let mut info = DeviceInfo::new(name, capacity as u64, granularity as u64);
        (info.numa_node, info.ordinal, info.region_step) =
            (numa_node(&driver), context.ordinal(), 1);
        Ok(Self {
            copies: Arc::new(RawStream::new(&driver)?),
            host_pages: has_virtual_memory.then(|| NumaPages::new(&driver, &info)).flatten(),
            driver,
            access: Arc::default(),
            info,
            has_virtual_memory,
            has_rdma_pages,
            has_exportable_pages,
            has_pools,
            can_pin,
            _first_stream: None,
        })
    }

    /// The context, for loading modules and creating streams.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.driver.context
    }

    /// Lets kernels on `peer` reach this device's pages, which enabling peer access does not. For
    /// bindings.
    #[doc(hidden)]
    pub fn allow_peer(&self, peer: &Self) -> DeviceResult<()> {
        self.allow_device(peer.context().cu_device())
    }

    /// The same for a GPU that need not be open.
    #[doc(hidden)]
    pub fn allow_device(&self, peer: sys::CUdevice) -> DeviceResult<()> {
        self.access.allow(&self.driver, peer)
    }

    /// Another library's stream. For bindings.
    ///
    /// # Safety
    ///
    /// It is a stream of this context whenever the result is used.
    #[doc(hidden)]
    pub unsafe fn borrow_stream(&self, handle: usize) -> Arc<dyn DeviceStream> {
        // SAFETY: the caller's contract.
        Arc::new(self.wrap_stream(unsafe { self.context().wrap_borrowed_stream(handle as _) }))
    }

    /// One of this context's streams, as the backend trait.
    pub(crate) fn wrap_stream(&self, stream: Arc<CudaStream>) -> DriverStream {
        DriverStream::new(&self.driver, stream)
    }

    /// Runs a copy on the device's own stream, and waits for it.
    fn copy(&self, name: &str, copy: impl FnOnce(sys::CUstream) -> CUresult) -> DeviceResult<()> {
        self.driver.call(name, || copy(self.copies.handle()))?;
        // SAFETY: the stream is alive.
        unsafe { call!(self.driver, cuStreamSynchronize(self.copies.handle())) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("info", &self.info).finish_non_exhaustive()
    }
}

pub(crate) fn device_count() -> DeviceResult<usize> {
    Library::get()?;
    let count = CudaContext::device_count();
    let fail =
        |error: DriverError| unavailable(format!("cannot start CUDA: {}", describe(error.0)));
    Ok(count.map_err(fail)? as usize)
}

/// As Linux reports it for the card's place on the bus.
fn numa_node(driver: &Driver) -> Option<u32> {
    let (mut id, device) = ([0u8; 32], driver.context.cu_device());
    // SAFETY: the driver writes at most as many bytes as it is told.
    unsafe { call!(driver, cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 32, device)) }.ok()?;
    let id = std::ffi::CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?.to_ascii_lowercase();
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{id}/numa_node"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn page_properties(
    context: &CudaContext,
    is_for_rdma: bool,
    is_exportable: bool,
) -> sys::CUmemAllocationProp {
    // SAFETY: a C struct of integers, pointers and enums, for each of which zero is valid.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location_of(context.cu_device());
    properties.allocFlags.gpuDirectRDMACapable = is_for_rdma.into();
    if is_exportable {
        properties.requestedHandleTypes = AS_DESCRIPTOR;
    }
    properties
}

// SAFETY: `cuMemAlloc` gives disjoint memory aligned to at least 256, and both copies synchronize.
unsafe impl DeviceMemory for Device {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn allocate(&self, size: u64) -> DeviceResult<u64> {
        let mut addr = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut addr, size as usize)) }?;
        self.driver.bytes.add(size);
        Ok(addr)
    }

    unsafe fn release(&self, addr: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the region.
        unsafe { call!(self.driver, cuMemFree_v2(addr)) }?;
        self.driver.bytes.remove(size);
        Ok(())
    }

    unsafe fn read(&self, addr: u64, into: &mut [u8]) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the source, and the slice outlives the wait.
        self.copy("cuMemcpyDtoHAsync", |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), addr, into.len(), stream)
        })
    }

    unsafe fn write(&self, addr: u64, from: &[u8]) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the destination, and the slice outlives the wait.
        self.copy("cuMemcpyHtoDAsync", |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(addr, from.as_ptr().cast(), from.len(), stream)
        })
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.has_virtual_memory.then_some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        self.can_pin.then_some(self)
    }

    fn driver_pools(&self) -> Option<&dyn DriverPools> {
        self.has_pools.then_some(self)
    }

    fn enable_peer_access(&self, peer: &dyn DeviceMemory) -> DeviceResult<bool> {
        let peer = (peer as &dyn std::any::Any).downcast_ref::<Self>();
        peer.map_or(Ok(false), |peer| peer.access.enable(&peer.driver, &self.driver))
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.driver.usage())
    }

    fn is_inherited(&self) -> bool {
        is_forked()
    }
}

// SAFETY: these are the driver's own calls, and it lets a handle be mapped several times.
unsafe impl VirtualMemory for Device {
    fn reserve(&self, size: u64) -> DeviceResult<u64> {
        let (mut addr, align) = (0, self.info.granularity as usize);
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemAddressReserve(&mut addr, size as usize, align, 0, 0)) }?;
        self.driver.address_bytes.add(size);
        Ok(addr)
    }

    unsafe fn unreserve(&self, addr: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.driver, cuMemAddressFree(addr, size as usize)) }?;
        self.driver.address_bytes.remove(size);
        Ok(())
    }

    fn create_page(&self, size: u64) -> DeviceResult<u64> {
        let properties =
            page_properties(self.context(), self.has_rdma_pages, self.has_exportable_pages);
        let mut page = 0;
        // SAFETY: both pointers are to locals.
        unsafe { call!(self.driver, cuMemCreate(&mut page, size as usize, &properties, 0)) }?;
        self.driver.bytes.add(size);
        Ok(page)
    }

    unsafe fn release_page(&self, page: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the page.
        unsafe { call!(self.driver, cuMemRelease(page)) }?;
        self.driver.bytes.remove(size);
        Ok(())
    }

    unsafe fn map(&self, addr: u64, size: u64, page: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the page and the addresses.
        unsafe { call!(self.driver, cuMemMap(addr, size as usize, 0, page, 0)) }?;
        // SAFETY: the mapping was just made, and nothing can have used it if access is refused.
        unsafe {
            self.access.open(&self.driver, addr, size).inspect_err(|_| drop(self.unmap(addr, size)))
        }
    }

    unsafe fn unmap(&self, addr: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the mapping.
        unsafe { self.access.unmap(&self.driver, addr, size) }
    }

    fn host_pages(&self) -> Option<&dyn HostPages> {
        Some(self.host_pages.as_ref()?)
    }

    unsafe fn export_page(&self, page: u64) -> DeviceResult<i32> {
        if !self.has_exportable_pages {
            return Err(failed("this GPU cannot export pages: set virtual_memory=off"));
        }
        let mut descriptor: i32 = -1;
        let into = (&raw mut descriptor).cast();
        // SAFETY: the caller vouches for the page, and the driver writes one `int`.
        unsafe { call!(self.driver, cuMemExportToShareableHandle(into, page, AS_DESCRIPTOR, 0)) }?;
        Ok(descriptor)
    }

    unsafe fn import_page(&self, descriptor: i32, _size: u64) -> DeviceResult<u64> {
        let (mut page, from) = (0, std::ptr::without_provenance_mut(descriptor as usize));
        // SAFETY: the pointer is to a local, and the driver takes a descriptor by value.
        unsafe {
            call!(self.driver, cuMemImportFromShareableHandle(&mut page, from, AS_DESCRIPTOR))
        }?;
        Ok(page)
    }

    unsafe fn release_import(&self, page: u64, _size: u64) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the page.
        unsafe { call!(self.driver, cuMemRelease(page)) }
    }
}

impl DriverPools for Device {
    fn create_pool(&self, limit: Option<u64>) -> DeviceResult<Box<dyn DriverPool>> {
        Ok(Box::new(Pool::create(&self.driver, limit)?))
    }
}

// SAFETY: registering leaves the memory as it is, cached and not write-combined.
unsafe impl PinnedMemory for Device {
    unsafe fn pin(&self, start: NonNull<u8>, len: usize) -> DeviceResult<u64> {
        let (start, everywhere) = (start.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(self.driver, cuMemHostRegister_v2(start, len, everywhere)) }?;
        self.driver.pinned_bytes.add(len as u64);
        // The driver's copies take the processor's address.
        Ok(start as u64)
    }

    unsafe fn unpin(&self, start: NonNull<u8>, len: usize) -> DeviceResult<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(self.driver, cuMemHostUnregister(start.as_ptr().cast())) }?;
        self.driver.pinned_bytes.remove(len as u64);
        Ok(())
    }
}

// SAFETY: `owns` accepts only streams of this context, which is what `synchronize` waits for.
unsafe impl Streams for Device {
    fn create(&self) -> DeviceResult<Arc<dyn DeviceStream>> {
        self.create_with_priority(0)
    }

    fn create_with_priority(&self, priority: i32) -> DeviceResult<Arc<dyn DeviceStream>> {
        // Through cudarc, which must know that there are several streams to order its own slices.
        let create = || self.context().new_stream_with_priority(priority);
        let stream = self.driver.call_cudarc("cuStreamCreateWithPriority", create)?;
        Ok(Arc::new(DriverStream::created(&self.driver, stream)))
    }

    fn owns(&self, stream: &dyn DeviceStream) -> bool {
        let own = (stream as &dyn Any).downcast_ref::<DriverStream>();
        own.is_some_and(|own| self.driver.is_on(own.cuda().context()))
    }

    fn synchronize(&self) -> DeviceResult<()> {
        // SAFETY: it takes no argument, and the context is current.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }
}
