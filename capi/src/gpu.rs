//! The registry's runtimes, under the names that CUDA libraries use: ordinals and stream handles.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};

use tightfit::backend::DeviceStream;
use tightfit::framework::Framework;
use tightfit::{AllocatorKind, Error, Lease, Result, Runtime, RuntimeBuilder, cuda, mock};

use crate::status::refuse;

/// The legacy default stream, which is also 0.
const LEGACY: usize = 1;

/// Never dropped, since libraries free memory in static destructors.
static OPEN: [OnceLock<Gpu>; 64] = [const { OnceLock::new() }; 64];
/// What a binding adds to each runtime's settings. It is set before the first is made.
pub static CUSTOMIZE: OnceLock<fn(RuntimeBuilder) -> RuntimeBuilder> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

enum Backend {
    Cuda(cuda::Device),
    /// Any number names a stream of the mock.
    Mock(mock::Device, Mutex<HashMap<usize, mock::Stream>>),
}

pub struct Gpu {
    pub runtime: Runtime,
    pub framework: Framework,
    pub ordinal: i32,
    /// As the settings have it.
    pub first_limit: u64,
    backend: Backend,
}

/// Whether this process was forked after a device was opened.
#[inline(always)]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

fn runtime_of(gpu: usize) -> Result<Runtime> {
    static PREPARED: Once = Once::new();
    let registry = tightfit::registry()?;
    let device = registry.device_on(gpu)?;
    PREPARED.call_once(|| {
        // A line of this crate would tell a C programmer nothing.
        let unnamed = |builder: RuntimeBuilder| builder.site_hook(|| Some("a call from C".into()));
        registry.customize(move |_, builder| {
            CUSTOMIZE.get().map_or(unnamed as fn(_) -> _, |own| *own)(builder)
        });
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKED.store(true, Relaxed);
            }
            // SAFETY: the handler only stores to an atomic, which is safe between fork and exec.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    });
    registry.runtime(device)
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    #[inline]
    pub fn open(ordinal: i32) -> Result<&'static Self> {
        Self::if_open(ordinal)?.map_or_else(|| Self::first_use(ordinal), Ok)
    }

    /// Fails only for a number that no GPU can have.
    #[inline]
    pub fn if_open(ordinal: i32) -> Result<Option<&'static Self>> {
        match usize::try_from(ordinal).ok().and_then(|index| OPEN.get(index)) {
            Some(slot) => Ok(slot.get()),
            None => {
                refuse(format!("there is no GPU {ordinal}: pass a CUDA ordinal, counted from 0"))
            }
        }
    }

    pub fn all_open() -> impl Iterator<Item = &'static Self> {
        OPEN.iter().filter_map(OnceLock::get)
    }

    /// Runs `act` on one GPU after another, until one knows the address. The last that did comes first.
    #[inline(always)]
    pub fn with_owner<T>(
        address: u64,
        mut act: impl FnMut(&'static Self) -> Result<T>,
    ) -> Result<T> {
        static LAST: AtomicUsize = AtomicUsize::new(0);
        let last = LAST.load(Relaxed) % OPEN.len();
        match OPEN[last].get().map(&mut act) {
            None | Some(Err(Error::UnknownAddress(_))) => {}
            Some(outcome) => return outcome,
        }
        let others = Self::all_open().filter(|gpu| gpu.ordinal as usize != last);
        for (gpu, outcome) in others.map(|gpu| (gpu, act(gpu))) {
            if !matches!(outcome, Err(Error::UnknownAddress(_))) {
                LAST.store(gpu.ordinal as usize, Relaxed);
                return outcome;
            }
        }
        Err(Error::UnknownAddress(address))
    }

    #[cold]
    fn first_use(ordinal: i32) -> Result<&'static Self> {
        let runtime = runtime_of(ordinal as usize)?;
        let backend = match (runtime.backend::<cuda::Device>(), runtime.backend::<mock::Device>()) {
            (Some(device), _) => Backend::Cuda(device.clone()),
            (_, Some(device)) => Backend::Mock(device.clone(), Mutex::default()),
            _ => return refuse("the backend is neither CUDA nor the mock"),
        };
        let first_limit = runtime.stats().limit.unwrap_or(runtime.device_info().capacity);
        let framework = Framework::new(runtime.clone());
        let gpu = Self { runtime, framework, ordinal, backend, first_limit };
        // SAFETY: that stream is never destroyed, so its lease need never end.
        std::mem::forget(unsafe { gpu.lease(LEGACY) }?);
        Ok(OPEN[ordinal as usize].get_or_init(|| gpu))
    }

    /// # Safety
    ///
    /// The handle is a stream of this GPU whenever the result is used.
    pub unsafe fn stream(&self, handle: usize) -> Result<Arc<dyn DeviceStream>> {
        match &self.backend {
            // SAFETY: as above. The libraries use the primary context, as the registry does.
            Backend::Cuda(device) => Ok(unsafe { device.borrow_stream(handle) }),
            Backend::Mock(..) => Ok(Arc::new(self.mock_stream(handle)?)),
        }
    }

    /// # Safety
    ///
    /// The handle is a stream of this GPU until the lease ends.
    pub unsafe fn lease(&self, handle: usize) -> Result<Lease> {
        // SAFETY: the caller's contract.
        self.runtime.lease_shared(unsafe { self.stream(handle) }?)
    }

    /// The handle of the stream that reports name by `id`. The default stream's is 0.
    pub fn handle_of(&self, id: u64) -> usize {
        let handle = match &self.backend {
            Backend::Cuda(_) => id as usize,
            Backend::Mock(_, streams) => locked(streams)
                .iter()
                .find(|(_, stream)| stream.id() == id)
                .map_or(0, |(handle, _)| *handle),
        };
        if handle == LEGACY { 0 } else { handle }
    }

    pub fn mock_stream(&self, handle: usize) -> Result<mock::Stream> {
        let Backend::Mock(device, streams) = &self.backend else {
            return refuse("the backend is not the mock");
        };
        Ok(locked(streams).entry(handle.max(LEGACY)).or_insert_with(|| device.stream()).clone())
    }

    pub fn allow_peer(&self, peer: &Self) -> Result<()> {
        if self.runtime.allocator() == AllocatorKind::CudaMallocAsync {
            let why = "the allocator cuda-malloc-async has no peer access: use best-fit";
            return Err(Error::Unsupported(why.into()));
        }
        match (&self.backend, &peer.backend) {
            (Backend::Cuda(own), Backend::Cuda(peer)) => Ok(own.allow_peer(peer)?),
            // The mock's kernels reach only their own device.
            _ => Ok(()),
        }
    }
}
