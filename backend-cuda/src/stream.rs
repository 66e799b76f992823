//! A tightfit stream together with its cudarc stream.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::CudaStream;
use tightfit_core::{Error, Result, Runtime, Tag};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::driver_stream::DriverStream;

/// A stream of a CUDA runtime, whose buffers cudarc accepts. It dereferences to the plain stream for
/// everything else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream(tightfit_core::Stream);

impl Stream {
    /// Creates a non-blocking stream.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.stream()?.try_into()
    }

    /// Uses one of the program's own streams, and keeps it alive for as long as that is needed.
    /// The per-thread stream is adopted as that of the calling thread.
    pub fn adopt(runtime: &Runtime, stream: &Arc<CudaStream>) -> Result<Self> {
        let device = runtime.backend::<Device>().ok_or(Error::WrongRuntime)?;
        runtime.adopt(device.wrap_stream(stream.clone()))?.try_into()
    }

    /// The cudarc stream, for launches and libraries.
    pub fn cuda(&self) -> &Arc<CudaStream> {
        self.0.backend::<DriverStream>().expect("every constructor checks the backend").cuda()
    }

    /// See [`tightfit_core::Stream::uninit`].
    #[track_caller]
    pub fn uninit<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.uninit(len)?.try_into()
    }

    /// See [`tightfit_core::Stream::zeros`].
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.zeros(len)?.try_into()
    }

    /// See [`tightfit_core::Stream::growable`].
    #[track_caller]
    pub fn growable<T: Pod>(&self, max_len: usize) -> Result<Buffer<T>> {
        self.0.growable(max_len)?.try_into()
    }

    /// See [`tightfit_core::Stream::tagged`].
    pub fn tagged(&self, tag: &Tag) -> Result<Self> {
        self.0.tagged(tag).map(Self)
    }

    /// See [`tightfit_core::Stream::upload`].
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.0.upload(data)?.try_into()
    }
}

impl TryFrom<tightfit_core::Stream> for Stream {
    type Error = Error;

    /// Fails for a stream of another backend.
    fn try_from(stream: tightfit_core::Stream) -> Result<Self> {
        stream.backend::<DriverStream>().ok_or(Error::WrongRuntime)?;
        Ok(Self(stream))
    }
}

impl From<Stream> for tightfit_core::Stream {
    fn from(stream: Stream) -> Self {
        stream.0
    }
}

impl Deref for Stream {
    type Target = tightfit_core::Stream;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
