//! A tightfit buffer as an argument of cudarc's launches and libraries.
//!
//! Rust's orphan rule keeps cudarc's traits off core's own buffer, hence the wrapper.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice};
use tightfit_core::{Error, Result};

use crate::driver_stream::DriverStream;
use crate::pointer::{self, KernelArg, Pointer, check_launch};

/// A buffer that cuBLAS and cudarc's copies take as `&x` and `&mut y`, and a kernel launch as
/// [`x.on(&stream)?`](Self::on). It dereferences to the plain buffer for everything else.
///
/// On a stream that the runtime has not adopted, such a call blocks the host until its work is done.
/// cudarc skips that wait while its context holds an error that no call has returned yet.
///
/// cudarc's pointer traits cannot return an error. So if the buffer cannot be ordered, for instance
/// on a stream of another context, the library gets a null pointer and the error is recorded in
/// the cudarc context, whose next call returns it. cuBLAS launches all the same, and so faults the
/// device.
#[derive(Debug)]
pub struct Buffer<T> {
    pub(crate) plain: tightfit_core::Buffer<T>,
    /// It stays, whatever is later swapped into `plain`.
    pub(crate) made_on: Arc<CudaStream>,
}

impl<T> Buffer<T> {
    /// The argument for a kernel that reads the buffer. It must be launched on `stream`.
    pub fn on(&self, stream: &tightfit_core::Stream) -> Result<KernelArg<'_>> {
        check_launch(stream).and_then(|()| self.plain.address_for_read(stream))?;
        Ok(KernelArg(self.plain.address_slot()))
    }

    /// The argument for a kernel that writes the buffer. It must be launched on `stream`.
    pub fn on_mut(&mut self, stream: &tightfit_core::Stream) -> Result<KernelArg<'_>> {
        check_launch(stream).and_then(|()| self.plain.address_for_write(stream))?;
        Ok(KernelArg(self.plain.address_slot()))
    }

    /// See [`tightfit_core::Buffer::free_checked`].
    pub fn free_checked(self) -> Result<()> {
        self.plain.free_checked()
    }
}

impl<T> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.plain.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.made_on
    }
}

impl<T> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> Pointer<'a> {
        pointer::for_read(self.plain.as_view(), stream)
    }
}

impl<T> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Pointer<'a> {
        pointer::for_write(&mut self.plain.as_view_mut(), stream)
    }
}

impl<T> TryFrom<tightfit_core::Buffer<T>> for Buffer<T> {
    type Error = Error;

    /// Fails for a buffer of another backend.
    fn try_from(plain: tightfit_core::Buffer<T>) -> Result<Self> {
        let own = plain.stream().backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
        Ok(Self { made_on: own.cuda().clone(), plain })
    }
}

impl<T> From<Buffer<T>> for tightfit_core::Buffer<T> {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.plain
    }
}

impl<T> Deref for Buffer<T> {
    type Target = tightfit_core::Buffer<T>;

    fn deref(&self) -> &Self::Target {
        &self.plain
    }
}

impl<T> std::ops::DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.plain
    }
}
