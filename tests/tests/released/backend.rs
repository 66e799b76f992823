//! The traits that a backend implements, as their callers see them.

use crate::prelude::*;

fn device_event<X: DeviceEvent>() {
    implements!(X: Any, Send, Sync);
    let _: Option<&dyn DeviceEvent> = None;
    let _: fn(&X) -> DeviceResult<bool> = <X as DeviceEvent>::is_complete;
    let _: fn(&X) -> DeviceResult<()> = <X as DeviceEvent>::synchronize;
}

fn device_info() {
    field!(DeviceInfo, name: String);
    field!(DeviceInfo, capacity: u64);
    field!(DeviceInfo, granularity: u64);
    field!(DeviceInfo, region_step: u64);
    field!(DeviceInfo, numa_node: Option<u32>);
    field!(DeviceInfo, ordinal: usize);
    implements!(DeviceInfo: Plain, Clone, Debug, PartialEq, Eq);
    fn new<I: Into<String>>() {
        let _: fn(I, u64, u64) -> DeviceInfo = DeviceInfo::new;
    }
}

fn device_memory<X: DeviceMemory>() {
    implements!(X: Any, Send, Sync);
    let _: Option<&dyn DeviceMemory> = None;
    let _: fn(&X) -> DeviceInfo = <X as DeviceMemory>::info;
    let _: fn(&X, u64) -> DeviceResult<u64> = <X as DeviceMemory>::allocate;
    let _: unsafe fn(&X, u64, u64) -> DeviceResult<()> = <X as DeviceMemory>::release;
    let _: unsafe fn(&X, u64, &mut [u8]) -> DeviceResult<()> = <X as DeviceMemory>::read;
    let _: unsafe fn(&X, u64, &[u8]) -> DeviceResult<()> = <X as DeviceMemory>::write;
    let _: for<'s> fn(&'s X) -> Option<&'s dyn VirtualMemory> = <X as DeviceMemory>::virtual_memory;
    let _: for<'s> fn(&'s X) -> Option<&'s dyn Streams> = <X as DeviceMemory>::streams;
    let _: for<'s> fn(&'s X) -> Option<&'s dyn PinnedMemory> = <X as DeviceMemory>::pinned_memory;
    let _: for<'s> fn(&'s X) -> Option<&'s dyn DriverPools> = <X as DeviceMemory>::driver_pools;
    let _: fn(&X) -> Option<Usage> = <X as DeviceMemory>::usage;
    let _: fn(&X) -> bool = <X as DeviceMemory>::is_inherited;
}

fn device_result<T>() {
    let _: fn(DeviceResult<T>) -> std::result::Result<T, DeviceError> = |same| same;
}

fn device_stream<X: DeviceStream>() {
    implements!(X: Any, Send, Sync);
    let _: Option<&dyn DeviceStream> = None;
    let _: fn(&X) -> u64 = <X as DeviceStream>::id;
    let _: fn(&X) -> DeviceResult<Arc<dyn DeviceEvent>> = <X as DeviceStream>::record;
    let _: fn(&X, &dyn DeviceEvent) -> DeviceResult<()> = <X as DeviceStream>::wait;
    let _: unsafe fn(&X, u64, u64, u8) -> DeviceResult<()> = <X as DeviceStream>::fill;
    let _: unsafe fn(&X, u64, u64, u64) -> DeviceResult<()> = <X as DeviceStream>::copy;
    let _: unsafe fn(&X, u64, HostSpan) -> DeviceResult<()> = <X as DeviceStream>::upload;
    let _: unsafe fn(&X, HostSpan, u64) -> DeviceResult<()> = <X as DeviceStream>::download;
    let _: fn(&X) -> DeviceResult<Option<u64>> = <X as DeviceStream>::capture;
    let _: fn(&X, GraphToken) -> DeviceResult<()> = <X as DeviceStream>::attach_to_graph;
}

fn driver_pool<X: DriverPool>() {
    implements!(X: Send, Sync);
    let _: Option<&dyn DriverPool> = None;
    let _: fn(&X, u64, &dyn DeviceStream) -> DeviceResult<u64> = <X as DriverPool>::allocate;
    let _: unsafe fn(&X, u64, u64, &dyn DeviceStream) -> DeviceResult<()> = <X as DriverPool>::free;
    let _: fn(&X) -> DeviceResult<()> = <X as DriverPool>::trim;
    let _: fn(&X) -> DeviceResult<DriverPoolUsage> = <X as DriverPool>::usage;
}

fn driver_pools<X: DriverPools>() {
    let _: Option<&dyn DriverPools> = None;
    let _: fn(&X, Option<u64>) -> DeviceResult<Box<dyn DriverPool>> =
        <X as DriverPools>::create_pool;
}

fn graph_token() {
    implements!(GraphToken: Plain, Debug);
}

fn host_span() {
    field!(HostSpan, start: NonNull<u8>);
    field!(HostSpan, len: usize);
    field!(HostSpan, bus: Option<u64>);
    implements!(HostSpan: Plain, Clone, Copy, Debug);
}

fn pinned_memory<X: PinnedMemory>() {
    let _: Option<&dyn PinnedMemory> = None;
    let _: unsafe fn(&X, NonNull<u8>, usize) -> DeviceResult<u64> = <X as PinnedMemory>::pin;
    let _: unsafe fn(&X, NonNull<u8>, usize) -> DeviceResult<()> = <X as PinnedMemory>::unpin;
}

fn platform() {
    fn traits<X: Platform>() {
        implements!(X: Send, Sync);
        let _: Option<&dyn Platform> = None;
        let _: fn(&X) -> DeviceResult<usize> = <X as Platform>::device_count;
        let _: fn(&X, usize) -> DeviceResult<Arc<dyn DeviceMemory>> = <X as Platform>::open;
    }
    fn traits_bounded<D: DeviceMemory + Clone>() {
        implements!(Vec<D>: Platform);
    }
}

fn streams<X: Streams>() {
    let _: Option<&dyn Streams> = None;
    let _: fn(&X) -> DeviceResult<Arc<dyn DeviceStream>> = <X as Streams>::create;
    let _: fn(&X, i32) -> DeviceResult<Arc<dyn DeviceStream>> =
        <X as Streams>::create_with_priority;
    let _: fn(&X, &dyn DeviceStream) -> bool = <X as Streams>::owns;
}

fn usage() {
    field!(Usage, calls: u64);
    field!(Usage, bytes: u64);
    field!(Usage, peak_bytes: u64);
    field!(Usage, address_bytes: u64);
    field!(Usage, pinned_bytes: u64);
    field!(Usage, acquisitions: u64);
    implements!(Usage: Plain, Clone, Copy, Debug, Default, PartialEq, Eq);
}

fn virtual_memory<X: VirtualMemory>() {
    let _: Option<&dyn VirtualMemory> = None;
    let _: fn(&X, u64) -> DeviceResult<u64> = <X as VirtualMemory>::reserve;
    let _: unsafe fn(&X, u64, u64) -> DeviceResult<()> = <X as VirtualMemory>::unreserve;
    let _: fn(&X, u64) -> DeviceResult<u64> = <X as VirtualMemory>::create_page;
    let _: unsafe fn(&X, u64, u64) -> DeviceResult<()> = <X as VirtualMemory>::release_page;
    let _: unsafe fn(&X, u64, u64, u64) -> DeviceResult<()> = <X as VirtualMemory>::map;
    let _: unsafe fn(&X, u64, u64) -> DeviceResult<()> = <X as VirtualMemory>::unmap;
}
