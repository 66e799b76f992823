//! The backend traits and their contracts.
//!
//! A capability is an `Option` of a further trait, and every trait can grow by provided methods.
//! The runtime never calls a backend under a lock, and keeps none of its own data on the device.
//! A call that returns an error must have changed nothing.

mod driver_pool;
mod host_pages;
mod immediate;
mod pinned;
mod streams;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;

pub use driver_pool::{DriverPool, DriverPools};
pub use host_pages::HostPages;
pub(crate) use immediate::Immediate;
pub use pinned::{HostSpan, PinnedMemory};
pub use streams::{DeviceEvent, DeviceStream, GraphToken, Streams};

use crate::base::error::{DeviceError, DeviceErrorKind};

/// The result of a backend call.
pub type DeviceResult<T> = Result<T, DeviceError>;

fn unsupported<T>(why: &'static str) -> DeviceResult<T> {
    Err(DeviceError::new(DeviceErrorKind::Failed, why))
}

/// What does not change about a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// A name for people.
    pub name: String,
    /// All of its memory, in bytes.
    pub capacity: u64,
    /// Regions, pages and address ranges are multiples of this: a power of two, at least 256.
    pub granularity: u64,
    /// A region's size need only be a multiple of this power of two. By default the granularity.
    /// Set it and the fields below after [`new`](Self::new).
    pub region_step: u64,
    /// The NUMA node that is nearest to it, if known.
    pub numa_node: Option<u32>,
    /// Its number among its backend's devices.
    pub ordinal: usize,
}

impl DeviceInfo {
    /// See the fields.
    pub fn new(name: impl Into<String>, capacity: u64, granularity: u64) -> Self {
        let name = name.into();
        Self { name, capacity, granularity, region_step: granularity, numa_node: None, ordinal: 0 }
    }
}

/// A backend's own count of what was asked of it, independent of the runtime's statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Calls that reached the driver.
    pub calls: u64,
    /// Bytes now held in regions and pages.
    pub bytes: u64,
    /// The highest that `bytes` has been.
    pub peak_bytes: u64,
    /// Bytes of address space now reserved.
    pub address_bytes: u64,
    /// Bytes of host memory now pinned.
    pub pinned_bytes: u64,
    /// Calls that took device memory or pinned host memory.
    pub acquisitions: u64,
    /// Bytes now held in host pages.
    pub host_page_bytes: u64,
}

/// A device's memory: the one trait that a backend must implement.
///
/// # Safety
///
/// A region must be at a non-zero multiple of 256, must not wrap around the address space, and
/// must overlap no other memory until it is released. [`read`](Self::read) and
/// [`write`](Self::write) must be complete when they return. The optional capabilities must be the
/// same on every call.
pub unsafe trait DeviceMemory: Any + Send + Sync {
    /// Describes the device.
    fn info(&self) -> DeviceInfo;

    /// Allocates a region and returns its address. `size` is a multiple of the region step.
    fn allocate(&self, size: u64) -> DeviceResult<u64>;

    /// Gives a region back.
    ///
    /// # Safety
    ///
    /// It is a whole live region from [`allocate`](Self::allocate), and no work still uses it.
    unsafe fn release(&self, addr: u64, size: u64) -> DeviceResult<()>;

    /// Copies device memory to the host. Does not wait for any stream.
    ///
    /// # Safety
    ///
    /// The bytes are allocated, and no unfinished work writes them.
    unsafe fn read(&self, addr: u64, into: &mut [u8]) -> DeviceResult<()>;

    /// Copies host memory to the device. Does not wait for any stream.
    ///
    /// # Safety
    ///
    /// The bytes are the caller's to change, and no unfinished work uses them.
    unsafe fn write(&self, addr: u64, from: &[u8]) -> DeviceResult<()>;

    /// With virtual memory the pool grows in one range and free pages can move.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Without streams, every operation is complete when its call returns.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// Without pinned memory, copies use plain host memory.
    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        None
    }

    /// Without these, the allocator kind `cuda-malloc-async` is an error.
    fn driver_pools(&self) -> Option<&dyn DriverPools> {
        None
    }

    /// Lets this device's streams read the memory of `peer`, now and from now on, if the two have a direct
    /// path. Returns whether they do. It is asked before every such copy.
    #[doc(hidden)]
    fn enable_peer_access(&self, peer: &dyn DeviceMemory) -> DeviceResult<bool> {
        let _ = peer;
        Ok(false)
    }

    /// Queues on one of its streams a copy from an address of a peer.
    ///
    /// # Safety
    ///
    /// Access to the peer is enabled, and no unfinished work writes the bytes there. The rest is as for
    /// [`DeviceStream::copy`], which is what this default calls.
    #[doc(hidden)]
    unsafe fn copy_from_peer(
        &self,
        stream: &dyn DeviceStream,
        to: u64,
        from: (&dyn DeviceMemory, u64),
        len: u64,
    ) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        unsafe { stream.copy(to, from.1, len) }
    }

    /// The backend's own count, if it keeps one.
    fn usage(&self) -> Option<Usage> {
        None
    }

    /// Whether this process was forked from the one that opened the device. Destructors then do
    /// nothing, since the thread that held a lock at the fork does not exist here.
    fn is_inherited(&self) -> bool {
        false
    }
}

/// The devices of a machine, for a [`Registry`](crate::Registry).
pub trait Platform: Send + Sync + 'static {
    /// How many there are.
    fn device_count(&self) -> DeviceResult<usize>;

    /// Opens one, with an ordinal below the count.
    fn open(&self, ordinal: usize) -> DeviceResult<Arc<dyn DeviceMemory>>;
}

/// Devices that are open already.
impl<D: DeviceMemory + Clone> Platform for Vec<D> {
    fn device_count(&self) -> DeviceResult<usize> {
        Ok(self.len())
    }

    fn open(&self, ordinal: usize) -> DeviceResult<Arc<dyn DeviceMemory>> {
        let absent = DeviceError::new(DeviceErrorKind::Unavailable, "the list has no such device");
        Ok(Arc::new(self.get(ordinal).ok_or(absent)?.clone()))
    }
}

/// Addresses and physical pages, managed apart. Every address and size here is a multiple of the
/// device's granularity, and pages may differ in size.
///
/// # Safety
///
/// A range must be non-zero, aligned to the granularity, and overlap nothing else. A page must be
/// mappable at several addresses at once, also while work uses it, and all of them must reach the
/// same bytes. Copies and fills must work across neighbouring mappings.
pub unsafe trait VirtualMemory {
    /// Reserves a range of addresses with no memory behind it.
    fn reserve(&self, size: u64) -> DeviceResult<u64>;

    /// Gives a range back.
    ///
    /// # Safety
    ///
    /// It is a whole live range from [`reserve`](Self::reserve), with nothing mapped in it.
    unsafe fn unreserve(&self, addr: u64, size: u64) -> DeviceResult<()>;

    /// Creates a page and returns its handle.
    fn create_page(&self, size: u64) -> DeviceResult<u64>;

    /// Gives a page back.
    ///
    /// # Safety
    ///
    /// It is a live page of this size, mapped nowhere.
    unsafe fn release_page(&self, page: u64, size: u64) -> DeviceResult<()>;

    /// Makes a whole page readable and writable at `addr`.
    ///
    /// # Safety
    ///
    /// It is a live page of this size, and the addresses are reserved and not mapped.
    unsafe fn map(&self, addr: u64, size: u64, page: u64) -> DeviceResult<()>;

    /// Undoes one [`map`](Self::map).
    ///
    /// # Safety
    ///
    /// It is one whole mapping, and no work still uses these addresses.
    unsafe fn unmap(&self, addr: u64, size: u64) -> DeviceResult<()>;

    /// Without host pages there is no overflow, and a sleep can only discard.
    fn host_pages(&self) -> Option<&dyn HostPages> {
        None
    }

    /// A new file descriptor, by which another process can import the page. For bindings.
    ///
    /// # Safety
    ///
    /// It is a live page from [`create_page`](Self::create_page).
    #[doc(hidden)]
    unsafe fn export_page(&self, page: u64) -> DeviceResult<i32> {
        let _ = page;
        unsupported("the backend cannot export pages")
    }

    /// A handle to an exported page, to be mapped like any other. The memory counts in its exporter's
    /// usage, and lasts until every process has released it. For bindings.
    ///
    /// # Safety
    ///
    /// The descriptor is open, and was exported for a page of this size. It stays the caller's.
    #[doc(hidden)]
    unsafe fn import_page(&self, descriptor: i32, size: u64) -> DeviceResult<u64> {
        let _ = (descriptor, size);
        unsupported("the backend cannot import pages")
    }

    /// # Safety
    ///
    /// As for [`release_page`](Self::release_page), of a handle from [`import_page`](Self::import_page).
    #[doc(hidden)]
    unsafe fn release_import(&self, page: u64, size: u64) -> DeviceResult<()> {
        // SAFETY: the caller's contract.
        unsafe { self.release_page(page, size) }
    }
}
