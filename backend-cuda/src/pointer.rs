//! Orders a stream for part of a buffer, and gives its address in the forms that cudarc takes.

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaStream, DriverError, LaunchArgs, PushKernelArg, SyncOnDrop};
use tightfit_core::backend::DeviceStream;
use tightfit_core::{BufferView, BufferViewMut, Error, Result, Stream};

use crate::device::Device;
use crate::driver_stream::failed;
use crate::driver_stream::{DriverStream, id_of};

/// A buffer's address as one argument of a kernel launch.
#[derive(Debug)]
pub struct KernelArg<'a>(pub(crate) &'a sys::CUdeviceptr);

// SAFETY: it pushes a device pointer, and the buffer stays borrowed as long as the launch exists.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArg<'b>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: KernelArg<'b>) -> &mut Self {
        self.arg(arg.0)
    }
}

pub(crate) type Pointer<'a> = (sys::CUdeviceptr, SyncOnDrop<'a>);

/// Fails for a stream of another backend, and for another thread's per-thread stream, as a launch there
/// would run on this thread's instead.
pub(crate) fn check_launch(stream: &Stream) -> Result<()> {
    let stream = stream.backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
    if id_of(stream.cuda().cu_stream()) == stream.id() {
        return Ok(());
    }
    Err(failed("a per-thread stream takes launches only on the thread that adopted it").into())
}

/// The runtime's handle for `stream`, if it has one. A buffer of another backend can have been swapped in
/// through `DerefMut`, so that is checked on every use.
fn adopted(made_on: &Stream, stream: &CudaStream) -> Result<Option<Stream>> {
    let own = made_on.backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
    if own.cuda().context().cu_ctx() != stream.context().cu_ctx() {
        return Err(Error::WrongRuntime);
    }
    let id = id_of(stream.cu_stream());
    let known = if own.id() == id { Some(made_on.clone()) } else { made_on.runtime().adopted(id) };
    // One that was only leased may no longer stand for the stream.
    Ok(known.filter(|known| known.backend::<DriverStream>().is_some()))
}

/// The stream may be destroyed right after the call, so its work cannot be asked about later. cudarc
/// waits for it instead, unless it is only being captured.
fn for_foreign<'a, T>(view: BufferView<'_, T>, stream: &'a CudaStream) -> Result<Pointer<'a>> {
    let runtime = view.stream().runtime();
    let device = runtime.backend::<Device>().ok_or(Error::WrongRuntime)?;
    // SAFETY: the wrapper is dropped within this call, while `stream` is borrowed.
    let foreign =
        device.wrap_stream(unsafe { stream.context().wrap_borrowed_stream(stream.cu_stream()) });
    let addr = view.address_for_stranger(&foreign)?;
    Ok((addr, SyncOnDrop::Sync(foreign.capture()?.is_none().then_some(stream))))
}

fn tracked<'a>(addr: u64) -> Pointer<'a> {
    (addr, SyncOnDrop::Record(None))
}

fn report<'a>(error: &Error, stream: &CudaStream) -> Pointer<'a> {
    let code = match error {
        Error::WrongRuntime => CUresult::CUDA_ERROR_INVALID_CONTEXT,
        Error::Capturing => CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        _ => CUresult::CUDA_ERROR_ILLEGAL_STATE,
    };
    stream.context().record_err::<()>(Err(DriverError(code)));
    tracked(0)
}

pub(crate) fn for_read<'a, T>(view: BufferView<'_, T>, stream: &'a CudaStream) -> Pointer<'a> {
    let ordered = adopted(view.stream(), stream).and_then(|adopted| match adopted {
        Some(own) => view.address_for_read(&own).map(tracked),
        None => for_foreign(view, stream),
    });
    ordered.unwrap_or_else(|error| report(&error, stream))
}

pub(crate) fn for_write<'a, T>(
    view: &mut BufferViewMut<'_, T>,
    stream: &'a CudaStream,
) -> Pointer<'a> {
    let ordered = adopted(view.as_view().stream(), stream).and_then(|adopted| match adopted {
        Some(own) => view.address_for_write(&own).map(tracked),
        None => for_foreign(view.as_view(), stream),
    });
    ordered.unwrap_or_else(|error| report(&error, stream))
}
