//! The GPUs that the driver sees.

use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError};
use tightfit_core::backend::{self, DeviceMemory, DeviceResult};

use crate::device::Device;
use crate::failure::describe;
use crate::library::{Library, unavailable};

/// The GPUs that the driver sees, each on its primary context. For a
/// [`Registry`](tightfit_core::Registry).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Platform;

impl Platform {
    /// It does not touch the driver yet.
    pub fn new() -> Self {
        Self
    }
}

pub(crate) fn device_count() -> DeviceResult<usize> {
    Library::get()?;
    let count = CudaContext::device_count();
    let fail =
        |error: DriverError| unavailable(format!("cannot start CUDA: {}", describe(error.0)));
    Ok(count.map_err(fail)? as usize)
}

impl backend::Platform for Platform {
    fn device_count(&self) -> DeviceResult<usize> {
        device_count()
    }

    fn open(&self, ordinal: usize) -> DeviceResult<Arc<dyn DeviceMemory>> {
        Ok(Arc::new(Device::new(ordinal)?))
    }
}
