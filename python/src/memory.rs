//! Device and pinned memory that lives as long as a Python object does.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tightfit::{Buffer, HostBuffer, Lease, Result};

use crate::dlpack::{self, Layout, Place};
use crate::error::Raise;
use tightfit_capi::gpu::Gpu;
use tightfit_capi::tags;

/// A stream that uses a buffer, and the object that keeps it valid, if there is one.
struct User {
    lease: Option<Lease>,
    keeper: Option<Py<PyAny>>,
}

impl Drop for User {
    fn drop(&mut self) {
        // Freed during a capture that is younger than the memory: the runtime still needs the stream.
        if self.lease.take().is_some_and(|lease| lease.end().is_err()) {
            std::mem::forget(self.keeper.take());
        }
    }
}

/// The buffer goes first, so that its free is behind each stream before that is let go.
struct Shared {
    buffer: Buffer<u8>,
    users: Mutex<Vec<User>>,
}

#[pyclass(frozen, module = "tightfit._native")]
pub(crate) struct Memory {
    gpu: &'static Gpu,
    shared: Arc<Shared>,
}

#[pymethods]
impl Memory {
    /// For work on `stream`, which stays valid for as long as `keeper` lives.
    #[new]
    fn new(
        py: Python<'_>,
        device: i32,
        size: usize,
        stream: usize,
        keeper: Py<PyAny>,
    ) -> PyResult<Self> {
        let mut user = User { lease: None, keeper: Some(keeper) };
        let allocate = || {
            let gpu = Gpu::open(device)?;
            Ok((gpu, tags::on(user.lease.insert(gpu.lease(stream)?), |on| on.uninit(size))?))
        };
        let (gpu, buffer) = py.detach(allocate).raise()?;
        Ok(Self { gpu, shared: Arc::new(Shared { buffer, users: Mutex::new(vec![user]) }) })
    }

    #[getter]
    fn address(&self) -> u64 {
        self.shared.buffer.address()
    }

    #[getter]
    fn dlpack_device(&self) -> Place {
        let is_cuda = self.gpu.runtime.backend::<tightfit::cuda::Device>().is_some();
        (if is_cuda { dlpack::CUDA } else { dlpack::SIMULATED }, self.gpu.ordinal)
    }

    /// A DLPack capsule for work on `stream`. With none, the host waits for the contents.
    fn lend<'py>(
        &self,
        py: Python<'py>,
        layout: Layout,
        stream: Option<usize>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let address = py.detach(|| self.address_for(stream)).raise()?;
        let (size, owner) = (self.shared.buffer.len(), Box::new(self.shared.clone()));
        dlpack::capsule(py, layout, self.dlpack_device(), (address, size), owner)
    }

    /// A DLPack capsule of a copy on the host.
    fn download<'py>(&self, py: Python<'py>, layout: Layout) -> PyResult<Bound<'py, PyCapsule>> {
        let mut bytes = py.detach(|| self.contents()).raise()?;
        let span = (bytes.as_mut_ptr().expose_provenance() as u64, bytes.len());
        dlpack::capsule(py, layout, dlpack::HOST, span, Box::new(bytes))
    }
}

impl Memory {
    pub fn of(gpu: &'static Gpu, buffer: Buffer<u8>) -> Self {
        Self { gpu, shared: Arc::new(Shared { buffer, users: Mutex::default() }) }
    }

    /// Behind every borrower's work, since any of them may have written.
    fn contents(&self) -> Result<Vec<u8>> {
        let Shared { buffer, users } = &*self.shared;
        let stream = self.gpu.runtime.download_stream()?;
        let users = users.lock().unwrap_or_else(PoisonError::into_inner);
        users.iter().flat_map(|user| &user.lease).try_for_each(|lease| stream.wait_for(lease))?;
        drop(users);
        stream.download(buffer)
    }

    fn address_for(&self, stream: Option<usize>) -> Result<u64> {
        let Shared { buffer, users } = &*self.shared;
        let Some(stream) = stream else {
            return buffer.stream().synchronize().map(|()| buffer.address());
        };
        // As a read, even if the consumer writes: the free then waits for every stream that asked.
        let lease = self.gpu.lease(stream)?;
        let address = buffer.address_for_read(&lease)?;
        let mut users = users.lock().unwrap_or_else(PoisonError::into_inner);
        if !users.iter().any(|user| user.lease.as_deref() == Some(&*lease)) {
            users.push(User { lease: Some(lease), keeper: None });
        }
        Ok(address)
    }
}

/// With the attributes that CuPy reads.
#[pyclass(frozen, module = "tightfit._native")]
pub(crate) struct PinnedMemory {
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
    _buffer: HostBuffer<u8>,
}

#[pymethods]
impl PinnedMemory {
    #[new]
    fn new(py: Python<'_>, device: i32, size: usize) -> PyResult<Self> {
        let allocate = || Gpu::open(device)?.lease(0)?.host_pool().uninit::<u8>(size);
        let mut buffer = py.detach(allocate).raise()?;
        let ptr = if size == 0 { 0 } else { buffer.as_mut_ptr().expose_provenance() };
        Ok(Self { ptr, size, _buffer: buffer })
    }
}
