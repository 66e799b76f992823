//! Pages in host memory, behind a device's addresses.

use super::DeviceResult;

/// A device's ability to use pages of host memory. Overflow needs it, and so does a sleep that keeps
/// its contents.
///
/// # Safety
///
/// [`VirtualMemory::map`](super::VirtualMemory::map) must take a host page as it takes any other, and
/// all work must give the same results on it, also across a boundary to a device page.
pub unsafe trait HostPages {
    /// Creates a page and returns its handle. The size is a multiple of the device's granularity.
    fn create_host_page(&self, size: u64) -> DeviceResult<u64>;

    /// Gives a page back.
    ///
    /// # Safety
    ///
    /// It is a live host page of this size, mapped nowhere.
    unsafe fn release_host_page(&self, page: u64, size: u64) -> DeviceResult<()>;

    /// The bytes that the process can still take before the system runs out, if that is known.
    fn host_memory_left(&self) -> Option<u64> {
        None
    }

    /// The bytes of the device that nobody has taken, if that is known.
    fn device_memory_left(&self) -> DeviceResult<Option<u64>> {
        Ok(None)
    }

    /// A simulated device's own time, in nanoseconds.
    #[doc(hidden)]
    fn clock(&self) -> Option<u64> {
        None
    }
}
