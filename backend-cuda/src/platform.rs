//! The GPUs that the driver sees.

use std::sync::Arc;

use tightfit_core::backend::{self, DeviceMemory, DeviceResult};

use crate::device::{Device, device_count};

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

impl backend::Platform for Platform {
    fn device_count(&self) -> DeviceResult<usize> {
        device_count()
    }

    fn open(&self, ordinal: usize) -> DeviceResult<Arc<dyn DeviceMemory>> {
        Ok(Arc::new(Device::new(ordinal)?))
    }
}
