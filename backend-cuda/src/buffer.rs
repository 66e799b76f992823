//! A tightfit buffer as an argument of cudarc's launches and libraries.
//!
//! Rust's orphan rule keeps cudarc's traits off core's own buffer, hence the wrapper.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use tightfit_core::backend::DeviceStream;
use tightfit_core::{Error, Result};

use crate::device::Device;
use crate::driver_stream::{DriverStream, failed, id_of};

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
    plain: tightfit_core::Buffer<T>,
    /// A CUDA stream, whatever is later swapped into `plain`.
    made_on: tightfit_core::Stream,
}

/// A buffer's address as one argument of a kernel launch.
#[derive(Debug)]
pub struct KernelArg<'a>(pub(crate) &'a sys::CUdeviceptr);

impl<T> Buffer<T> {
    /// The argument for a kernel that reads the buffer. It must be launched on `stream`.
    pub fn on(&self, stream: &tightfit_core::Stream) -> Result<KernelArg<'_>> {
        refuse_other_threads(stream)?;
        self.plain.address_for_read(stream)?;
        self.argument()
    }

    /// The argument for a kernel that writes the buffer. It must be launched on `stream`.
    pub fn on_mut(&mut self, stream: &tightfit_core::Stream) -> Result<KernelArg<'_>> {
        refuse_other_threads(stream)?;
        self.plain.address_for_write(stream)?;
        self.argument()
    }

    /// See [`tightfit_core::Buffer::free_checked`].
    pub fn free_checked(self) -> Result<()> {
        self.plain.free_checked()
    }

    fn argument(&self) -> Result<KernelArg<'_>> {
        self.own_stream().map(|_| KernelArg(self.plain.address_slot()))
    }

    /// Checked on every use, as a buffer of another backend can be swapped in through `DerefMut`.
    fn own_stream(&self) -> Result<&DriverStream> {
        self.plain.stream().backend().ok_or(Error::WrongRuntime)
    }

    /// The runtime's handle for `stream`, if it has one.
    fn adopted(&self, stream: &CudaStream) -> Result<Option<tightfit_core::Stream>> {
        let (plain, own) = (self.plain.stream(), self.own_stream()?);
        if own.cuda().context().cu_ctx() != stream.context().cu_ctx() {
            return Err(Error::WrongRuntime);
        }
        let id = id_of(stream.cu_stream());
        let known = if own.id() == id { Some(plain.clone()) } else { plain.runtime().adopted(id) };
        // One that was only leased may no longer stand for the stream.
        Ok(known.filter(|known| known.backend::<DriverStream>().is_some()))
    }

    /// The stream may be destroyed right after the call, so its work cannot be asked about later.
    /// cudarc waits for it instead, unless it is only being captured.
    fn address_for_foreign<'a>(&self, stream: &'a CudaStream) -> Result<(u64, SyncOnDrop<'a>)> {
        let runtime = self.plain.stream().runtime();
        let device = runtime.backend::<Device>().ok_or(Error::WrongRuntime)?;
        // SAFETY: the wrapper is dropped within this call, while `stream` is borrowed.
        let foreign = device
            .wrap_stream(unsafe { stream.context().wrap_borrowed_stream(stream.cu_stream()) });
        let addr = self.plain.address_for_stranger(&foreign)?;
        Ok((addr, SyncOnDrop::Sync(foreign.capture()?.is_none().then_some(stream))))
    }
}

/// A launch on another thread's per-thread stream would run on this thread's instead.
fn refuse_other_threads(stream: &tightfit_core::Stream) -> Result<()> {
    let stream = stream.backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
    if id_of(stream.cuda().cu_stream()) == stream.id() {
        return Ok(());
    }
    Err(failed("a per-thread stream takes launches only on the thread that adopted it").into())
}

fn tracked<'a>(addr: u64) -> (u64, SyncOnDrop<'a>) {
    (addr, SyncOnDrop::Record(None))
}

fn report<'a>(error: &Error, stream: &CudaStream) -> (u64, SyncOnDrop<'a>) {
    let code = match error {
        Error::WrongRuntime => CUresult::CUDA_ERROR_INVALID_CONTEXT,
        Error::Capturing => CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        _ => CUresult::CUDA_ERROR_ILLEGAL_STATE,
    };
    stream.context().record_err::<()>(Err(DriverError(code)));
    tracked(0)
}

impl<T> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.plain.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.made_on.backend::<DriverStream>().expect("`try_from` checks the backend").cuda()
    }
}

impl<T> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        let ordered = self.adopted(stream).and_then(|adopted| match adopted {
            Some(own) => self.plain.address_for_read(&own).map(tracked),
            None => self.address_for_foreign(stream),
        });
        ordered.unwrap_or_else(|error| report(&error, stream))
    }
}

impl<T> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        let ordered = self.adopted(stream).and_then(|adopted| match adopted {
            Some(own) => self.plain.address_for_write(&own).map(tracked),
            None => self.address_for_foreign(stream),
        });
        ordered.unwrap_or_else(|error| report(&error, stream))
    }
}

// SAFETY: it pushes a device pointer, and the buffer stays borrowed as long as the launch exists.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArg<'b>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: KernelArg<'b>) -> &mut Self {
        self.arg(arg.0)
    }
}

impl<T> TryFrom<tightfit_core::Buffer<T>> for Buffer<T> {
    type Error = Error;

    /// Fails for a buffer of another backend.
    fn try_from(plain: tightfit_core::Buffer<T>) -> Result<Self> {
        plain.stream().backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
        Ok(Self { made_on: plain.stream().clone(), plain })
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
