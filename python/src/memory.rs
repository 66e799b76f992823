//! Device and pinned memory that lives as long as a Python object does.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, Weak};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tightfit::{Buffer, HostBuffer, Lease, Result, Stream};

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
    buffer: RwLock<Buffer<u8>>,
    users: Mutex<Vec<User>>,
    /// For each capsule, the bytes that it reaches.
    lent: Mutex<Vec<(Weak<()>, usize)>>,
}

impl Shared {
    fn new(buffer: Buffer<u8>, users: Vec<User>) -> Arc<Self> {
        Arc::new(Self { buffer: buffer.into(), users: users.into(), lent: Mutex::default() })
    }

    fn buffer(&self) -> RwLockReadGuard<'_, Buffer<u8>> {
        self.buffer.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn lent(&self) -> MutexGuard<'_, Vec<(Weak<()>, usize)>> {
        let mut lent = self.lent.lock().unwrap_or_else(PoisonError::into_inner);
        lent.retain(|(capsule, _)| capsule.strong_count() > 0);
        lent
    }
}

#[pyclass(frozen, module = "tightfit._native")]
pub(crate) struct Memory {
    gpu: &'static Gpu,
    is_growable: bool,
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
        Self::on_stream(py, (device, stream, keeper), |on| on.uninit(size))
    }

    /// The same with no bytes yet.
    #[staticmethod]
    fn growable(
        py: Python<'_>,
        device: i32,
        max_size: usize,
        stream: usize,
        keeper: Py<PyAny>,
    ) -> PyResult<Self> {
        Self::on_stream(py, (device, stream, keeper), |on| on.growable(max_size))
    }

    /// It keeps the bytes that are lent, until a later call finds them given back.
    fn resize(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        let resize = || {
            let mut buffer = self.shared.buffer.write().unwrap_or_else(PoisonError::into_inner);
            let least = self.shared.lent().iter().map(|lent| lent.1).fold(size, usize::max);
            buffer.resize(least)
        };
        py.detach(resize).raise()
    }

    #[getter]
    fn address(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.shared.buffer().address())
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
        let (alive, size) = (Arc::new(()), layout.size());
        let lend = || {
            let buffer = self.shared.buffer();
            // A growable buffer may have kept more than its owner asked for.
            let is_part = |size: &usize| *size < buffer.len() && self.is_growable;
            let size = size.filter(is_part).unwrap_or(buffer.len());
            self.shared.lent().push((Arc::downgrade(&alive), size));
            self.address_for(&buffer, stream).map(|address| (address, size))
        };
        let span = py.detach(lend).raise()?;
        dlpack::capsule(
            py,
            layout,
            self.dlpack_device(),
            span,
            Box::new((self.shared.clone(), alive)),
        )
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
        Self { gpu, is_growable: false, shared: Shared::new(buffer, Vec::new()) }
    }

    fn on_stream(
        py: Python<'_>,
        (device, stream, keeper): (i32, usize, Py<PyAny>),
        make: impl FnOnce(&Stream) -> Result<Buffer<u8>> + Send,
    ) -> PyResult<Self> {
        let mut user = User { lease: None, keeper: Some(keeper) };
        let allocate = || {
            let gpu = Gpu::open(device)?;
            // SAFETY: the keeper holds the stream, and outlives the lease.
            let lease = unsafe { gpu.lease(stream) }?;
            Ok((gpu, tags::on(user.lease.insert(lease), make)?))
        };
        let (gpu, buffer) = py.detach(allocate).raise()?;
        Ok(Self {
            gpu,
            is_growable: buffer.max_len() > buffer.len(),
            shared: Shared::new(buffer, vec![user]),
        })
    }

    /// Behind every borrower's work, since any of them may have written.
    fn contents(&self) -> Result<Vec<u8>> {
        let (buffer, users) = (&self.shared.buffer(), &self.shared.users);
        let stream = self.gpu.runtime.download_stream()?;
        let users = users.lock().unwrap_or_else(PoisonError::into_inner);
        users.iter().flat_map(|user| &user.lease).try_for_each(|lease| stream.wait_for(lease))?;
        drop(users);
        stream.download(buffer)
    }

    fn address_for(&self, buffer: &Buffer<u8>, stream: Option<usize>) -> Result<u64> {
        let users = &self.shared.users;
        let Some(stream) = stream else {
            return buffer.stream().synchronize().map(|()| buffer.address());
        };
        // As a read, even if the consumer writes: the free then waits for every stream that asked.
        // SAFETY: a borrower's stream must exist for as long as the array does, as the manual says.
        let lease = unsafe { self.gpu.lease(stream) }?;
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
        // SAFETY: the default stream is never destroyed.
        let allocate = || unsafe { Gpu::open(device)?.lease(0) }?.host_pool().uninit::<u8>(size);
        let mut buffer = py.detach(allocate).raise()?;
        let ptr = if size == 0 { 0 } else { buffer.as_mut_ptr().expose_provenance() };
        Ok(Self { ptr, size, _buffer: buffer })
    }
}
