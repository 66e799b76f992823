//! The registry's runtimes, under the names that CUDA libraries use: ordinals and stream handles.

use std::collections::HashMap;
use std::sync::{Mutex, Once, OnceLock, PoisonError};

use tightfit::{AllocatorKind, Lease, Registry, Result, Runtime, cuda, mock};

use crate::dlpack::{self, Place};
use crate::error::refuse;
use crate::site;

/// What PyTorch's and CuPy's own allocators give, and their kernels may count on.
const ALIGNMENT: u64 = 512;
/// The legacy default stream, which is also 0.
const LEGACY: usize = 1;
const NOT_MOCK: &str = "the backend is not the mock";

/// Never dropped, since libraries free memory in static destructors.
static OPEN: [OnceLock<Gpu>; 64] = [const { OnceLock::new() }; 64];

enum Backend {
    Cuda(cuda::Device),
    /// Any number names a stream of the mock.
    Mock(mock::Device, Mutex<HashMap<usize, mock::Stream>>),
}

pub(crate) struct Gpu {
    pub runtime: Runtime,
    ordinal: i32,
    backend: Backend,
    /// As the settings have it.
    first_limit: u64,
}

/// Fails if `TIGHTFIT` cannot be read. It leaves the driver alone, so that the process may still fork.
pub(crate) fn uses_mock() -> Result<bool> {
    Ok(Registry::builder().backend()? == Some("mock"))
}

fn runtime_of(gpu: usize) -> Result<Runtime> {
    static CUSTOMIZED: Once = Once::new();
    let registry = tightfit::registry()?;
    CUSTOMIZED.call_once(|| {
        registry.customize(|_, builder| builder.alignment(ALIGNMENT).site_hook(site::current));
    });
    registry.runtime(registry.device_on(gpu)?)
}

impl Gpu {
    #[inline]
    pub fn open(ordinal: i32) -> Result<&'static Self> {
        Self::if_open(ordinal).map_or_else(|| Self::first_use(ordinal), Ok)
    }

    pub fn if_open(ordinal: i32) -> Option<&'static Self> {
        OPEN.get(usize::try_from(ordinal).ok()?)?.get()
    }

    pub fn all_open() -> impl Iterator<Item = &'static Self> {
        OPEN.iter().filter_map(OnceLock::get)
    }

    #[cold]
    fn first_use(ordinal: i32) -> Result<&'static Self> {
        let Some(index) = usize::try_from(ordinal).ok().filter(|index| *index < OPEN.len()) else {
            return refuse(format!(
                "there is no GPU {ordinal}: pass a CUDA ordinal, counted from 0"
            ));
        };
        let runtime = runtime_of(index)?;
        let backend = match (runtime.backend::<cuda::Device>(), runtime.backend::<mock::Device>()) {
            (Some(device), _) => Backend::Cuda(device.clone()),
            (_, Some(device)) => Backend::Mock(device.clone(), Mutex::default()),
            _ => return refuse("the backend is neither CUDA nor the mock"),
        };
        let first_limit = runtime.stats().limit.unwrap_or(runtime.device_info().capacity);
        let gpu = Self { runtime, ordinal, backend, first_limit };
        // That stream is never destroyed, so its lease need never end.
        std::mem::forget(gpu.lease(LEGACY)?);
        Ok(OPEN[index].get_or_init(|| gpu))
    }

    /// The handle is one that a library has given as a valid stream of this GPU, and the package ends
    /// the lease before the library may destroy it.
    pub fn lease(&self, handle: usize) -> Result<Lease> {
        match &self.backend {
            Backend::Cuda(device) => {
                // SAFETY: as above. The libraries use the primary context, as the registry does.
                let stream = unsafe { device.context().wrap_borrowed_stream(handle as _) };
                cuda::Stream::lease(&self.runtime, stream)
            }
            Backend::Mock(..) => self.runtime.lease(self.mock_stream(handle)?),
        }
    }

    fn mock_stream(&self, handle: usize) -> Result<mock::Stream> {
        let Backend::Mock(device, streams) = &self.backend else { return refuse(NOT_MOCK) };
        let mut streams = streams.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(streams.entry(handle.max(LEGACY)).or_insert_with(|| device.stream()).clone())
    }

    /// Queues a kernel that compares memory with `expected`, and loses the device if they differ.
    pub fn expect_on_mock(&self, handle: usize, address: u64, expected: Vec<u8>) -> Result<()> {
        Ok(self.mock_stream(handle)?.launch("expect", move |memory| {
            assert!(memory.read::<u8>(address, expected.len()) == expected, "the bytes differ");
        })?)
    }

    pub fn fill_on_mock(&self, handle: usize, address: u64, size: u64, byte: u8) -> Result<()> {
        let fill = move |memory: &mut mock::Memory<'_>| memory.fill(address, size, [byte; 4]);
        Ok(self.mock_stream(handle)?.launch("fill", fill)?)
    }

    pub fn place(&self) -> Place {
        let is_cuda = matches!(self.backend, Backend::Cuda(_));
        (if is_cuda { dlpack::CUDA } else { dlpack::SIMULATED }, self.ordinal)
    }

    pub fn set_fraction(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return refuse(format!("a memory fraction of {fraction} is not from 0 to 1"));
        }
        let share = (fraction * self.runtime.device_info().capacity as f64) as u64;
        self.runtime.set_limit(share.min(self.first_limit))
    }

    pub fn allow_peer(&self, peer: &Self) -> Result<()> {
        if self.runtime.allocator() == AllocatorKind::CudaMallocAsync {
            return refuse("the allocator cuda-malloc-async has no peer access: use best-fit");
        }
        match (&self.backend, &peer.backend) {
            (Backend::Cuda(own), Backend::Cuda(peer)) => Ok(own.allow_peer(peer)?),
            // The mock's kernels reach only their own device.
            _ => Ok(()),
        }
    }

    /// Runs all that the mock has queued, and fails at its first misuse.
    pub fn finish_on_mock(&self) -> Result<()> {
        let Backend::Mock(device, _) = &self.backend else { return refuse(NOT_MOCK) };
        device.check().or_else(|violation| refuse(violation.to_string()))
    }
}
