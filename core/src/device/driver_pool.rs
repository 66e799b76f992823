//! A driver's own stream-ordered allocator.

use alloc::boxed::Box;

use super::{DeviceResult, DeviceStream};
use crate::base::error::DriverPoolUsage;

/// A device's ability to make such pools. It must have [`Streams`](super::Streams) too.
pub trait DriverPools {
    /// Creates a pool that keeps freed memory until it is trimmed, and reserves no more than `limit`,
    /// rounded up to its own step.
    fn create_pool(&self, limit: Option<u64>) -> DeviceResult<Box<dyn DriverPool>>;
}

/// A pool whose allocations and frees take their turn in a stream. The streams that it is given are
/// its device's, and are not capturing. Dropping it waits for nothing, and gives its memory back once
/// all frees have run.
///
/// # Safety
///
/// An allocation must be at a non-zero multiple of 256. From its place in the stream until that of
/// its free, it must overlap no other memory.
pub unsafe trait DriverPool: Send + Sync {
    /// Allocates for the work that `stream` queues from now on.
    fn allocate(&self, size: u64, stream: &dyn DeviceStream) -> DeviceResult<u64>;

    /// Frees behind the work that `stream` has queued.
    ///
    /// # Safety
    ///
    /// It is a whole live allocation, and that work comes after it and after all its uses.
    unsafe fn free(&self, addr: u64, size: u64, stream: &dyn DeviceStream) -> DeviceResult<()>;

    /// Gives back the memory whose frees the host has seen complete.
    fn trim(&self) -> DeviceResult<()>;

    /// The figures as they stand.
    fn usage(&self) -> DeviceResult<DriverPoolUsage>;
}
