//! A user's backend with the required methods of every trait and no others. It forwards to the
//! mock, which checks that the runtime keeps its side of each contract.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tightfit::mock;

use crate::prelude::*;

/// A newtype hides the mock's own versions of the provided methods.
struct Own<T>(T);

/// Implements the listed methods by calling those of `self.0`.
macro_rules! forward {
    ($trait:ident { $(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty;)* }) => {
        $(fn $name(&self, $($arg: $type),*) -> $out {
            $trait::$name(&self.0, $($arg),*)
        })*
    };
    ($trait:ident { $(unsafe fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty;)* }) => {
        $(unsafe fn $name(&self, $($arg: $type),*) -> $out {
            // SAFETY: the caller's promises are those that the mock needs.
            unsafe { $trait::$name(&self.0, $($arg),*) }
        })*
    };
}

macro_rules! memory_methods {
    () => {
        forward!(DeviceMemory {
            fn info() -> DeviceInfo;
            fn allocate(size: u64) -> DeviceResult<u64>;
        });
        forward!(DeviceMemory {
            unsafe fn release(addr: u64, size: u64) -> DeviceResult<()>;
            unsafe fn read(addr: u64, into: &mut [u8]) -> DeviceResult<()>;
            unsafe fn write(addr: u64, from: &[u8]) -> DeviceResult<()>;
        });
    };
}

/// Memory, and none of the optional traits.
struct Bare(mock::Device);

// SAFETY: the mock keeps the contract.
unsafe impl DeviceMemory for Bare {
    memory_methods!();
}

// SAFETY: the mock keeps the contract.
unsafe impl DeviceMemory for Own<mock::Device> {
    memory_methods!();

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        Some(self)
    }
}

// SAFETY: the mock keeps the contract.
unsafe impl VirtualMemory for Own<mock::Device> {
    forward!(VirtualMemory {
        fn reserve(size: u64) -> DeviceResult<u64>;
        fn create_page(size: u64) -> DeviceResult<u64>;
    });
    forward!(VirtualMemory {
        unsafe fn unreserve(addr: u64, size: u64) -> DeviceResult<()>;
        unsafe fn release_page(page: u64, size: u64) -> DeviceResult<()>;
        unsafe fn map(addr: u64, size: u64, page: u64) -> DeviceResult<()>;
        unsafe fn unmap(addr: u64, size: u64) -> DeviceResult<()>;
    });
}

// SAFETY: the mock keeps the contract.
unsafe impl PinnedMemory for Own<mock::Device> {
    forward!(PinnedMemory {
        unsafe fn pin(start: NonNull<u8>, len: usize) -> DeviceResult<u64>;
        unsafe fn unpin(start: NonNull<u8>, len: usize) -> DeviceResult<()>;
    });
}

// SAFETY: the streams are the mock's.
unsafe impl Streams for Own<mock::Device> {
    fn create(&self) -> DeviceResult<Arc<dyn DeviceStream>> {
        Ok(Arc::new(Own(self.0.stream())))
    }

    fn owns(&self, stream: &dyn DeviceStream) -> bool {
        let own = (stream as &dyn Any).downcast_ref::<Own<mock::Stream>>();
        own.is_some_and(|stream| self.0.owns(&stream.0))
    }
}

// SAFETY: the mock keeps the contract.
unsafe impl DeviceStream for Own<mock::Stream> {
    forward!(DeviceStream {
        fn id() -> u64;
        fn record() -> DeviceResult<Arc<dyn DeviceEvent>>;
        fn wait(event: &dyn DeviceEvent) -> DeviceResult<()>;
    });
    forward!(DeviceStream {
        unsafe fn fill(addr: u64, len: u64, byte: u8) -> DeviceResult<()>;
        unsafe fn copy(to: u64, from: u64, len: u64) -> DeviceResult<()>;
        unsafe fn upload(to: u64, from: HostSpan) -> DeviceResult<()>;
        unsafe fn download(to: HostSpan, from: u64) -> DeviceResult<()>;
    });
}

// SAFETY: the inner event keeps the contract.
unsafe impl DeviceEvent for Own<Arc<dyn DeviceEvent>> {
    fn is_complete(&self) -> DeviceResult<bool> {
        self.0.is_complete()
    }

    fn synchronize(&self) -> DeviceResult<()> {
        self.0.synchronize()
    }
}

impl DriverPools for Own<mock::Device> {
    fn create_pool(&self, limit: Option<u64>) -> DeviceResult<Box<dyn DriverPool>> {
        Ok(Box::new(Own(self.0.create_pool(limit)?)))
    }
}

// SAFETY: the inner pool keeps the contract.
unsafe impl DriverPool for Own<Box<dyn DriverPool>> {
    fn allocate(&self, size: u64, stream: &dyn DeviceStream) -> DeviceResult<u64> {
        self.0.allocate(size, stream)
    }

    unsafe fn free(&self, addr: u64, size: u64, stream: &dyn DeviceStream) -> DeviceResult<()> {
        // SAFETY: the caller's promises are those that the inner pool needs.
        unsafe { self.0.free(addr, size, stream) }
    }

    fn trim(&self) -> DeviceResult<()> {
        self.0.trim()
    }

    fn usage(&self) -> DeviceResult<DriverPoolUsage> {
        self.0.usage()
    }
}

impl Platform for Own<mock::Device> {
    fn device_count(&self) -> DeviceResult<usize> {
        Ok(1)
    }

    fn open(&self, _ordinal: usize) -> DeviceResult<Arc<dyn DeviceMemory>> {
        Ok(Arc::new(Own(self.0.clone())))
    }
}

/// Counts the bytes of the regions that it has been told of.
impl RegionVisitor for Own<Arc<AtomicU64>> {
    fn gained(&self, region: &Region) {
        self.0.fetch_add(region.size, Relaxed);
    }

    fn releasing(&self, region: &Region) {
        self.0.fetch_sub(region.size, Relaxed);
    }
}

/// Moves data, runs out of memory, recovers, and gives everything back.
fn exercise(runtime: Runtime, gpu: &mock::Device) -> Result<()> {
    let visited = Arc::new(AtomicU64::new(0));
    runtime.add_visitor(Own(visited.clone()))?;
    runtime.set_limit(mib(256))?;
    let (first, second) = (runtime.stream()?, runtime.stream()?);

    let source = first.upload(&[1u32, 2, 3])?;
    let mut copy = second.zeros::<u32>(3)?;
    second.copy(&mut copy, &source)?;
    assert_eq!(first.download(&copy)?, [1, 2, 3]);

    let large = first.uninit::<u8>(mib(150) as usize)?;
    assert_eq!(runtime.stats().requested, mib(150) + 24);
    assert!(visited.load(Relaxed) >= mib(150));
    for (size, kind) in [(mib(150), OutOfMemoryKind::Full), (gib(1), OutOfMemoryKind::NeverFits)] {
        let Err(Error::OutOfMemory(failure)) = second.allocate(size) else {
            panic!("{size} bytes should not fit");
        };
        assert_eq!((failure.kind, failure.requested), (kind, size));
    }
    drop(large);
    drop((second.uninit::<u8>(mib(150) as usize)?, source, copy));

    runtime.synchronize()?;
    runtime.trim()?;
    assert_eq!((runtime.stats().reserved, gpu.usage().bytes, visited.load(Relaxed)), (0, 0, 0));
    assert_eq!(gpu.check(), Ok(()));
    Ok(())
}

#[test]
fn five_methods_make_a_backend() -> Result<()> {
    let gpu = mock::Device::new();
    exercise(Runtime::builder(Bare(gpu.clone())).ignore_environment().build()?, &gpu)
}

#[test]
fn required_methods_give_streams_and_virtual_memory() -> Result<()> {
    let gpu = mock::Device::new();
    let registry = Registry::builder().ignore_environment().build(Own(gpu.clone()))?;
    exercise(registry.runtime(0)?, &gpu)
}
