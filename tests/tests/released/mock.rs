//! The `mock` module.

use crate::prelude::*;

fn builder() {
    let _: fn(mock::Builder, u64) -> mock::Builder = mock::Builder::capacity;
    let _: fn(mock::Builder, u64) -> mock::Builder = mock::Builder::granularity;
    let _: fn(mock::Builder, u64) -> mock::Builder = mock::Builder::address_capacity;
    let _: fn(mock::Builder, u64) -> mock::Builder = mock::Builder::seed;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::virtual_memory;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::streams;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::pinned_memory;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::driver_pools;
    let _: fn(mock::Builder, usize) -> mock::Builder = mock::Builder::ordinal;
    let _: fn(mock::Builder, u32) -> mock::Builder = mock::Builder::numa_node;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::detect_races;
    let _: fn(mock::Builder) -> mock::Device = mock::Builder::build;
    implements!(mock::Builder: Plain, Clone, Debug);
}

fn device() {
    let _: fn() -> mock::Device = mock::Device::new;
    let _: fn() -> mock::Builder = mock::Device::builder;
    let _: fn(&mock::Device) -> mock::Stream = mock::Device::stream;
    let _: fn(&mock::Device) -> Result<(), mock::Violation> = mock::Device::check;
    let _: fn(&mock::Device, u64, DeviceErrorKind) = mock::Device::inject;
    let _: fn(&mock::Device) -> usize = mock::Device::cancel_faults;
    let _: fn(&mock::Device) = mock::Device::lose;
    let _: fn(&mock::Device) -> Usage = mock::Device::usage;
    implements!(mock::Device: Plain, Clone, Default, Debug, DeviceMemory, VirtualMemory);
    implements!(mock::Device: DriverPools, PinnedMemory, Streams);
}

fn graph() {
    let _: fn(&mock::Graph) -> DeviceResult<()> = mock::Graph::launch;
    implements!(mock::Graph: Plain, Debug);
}

fn hold() {
    implements!(mock::Hold: Plain, Debug);
}

fn memory<'a>() {
    let _: fn(&mut mock::Memory<'a>, u64, u64, [u8; 4]) = mock::Memory::<'a>::fill;
    let _: fn(&mut mock::Memory<'a>, u64, u64, [u8; 4]) -> bool = mock::Memory::<'a>::is_filled;
    let _: fn(&mut mock::Memory<'a>, u64, u64, u64) = mock::Memory::<'a>::copy;
    implements!(mock::Memory<'_>: Debug);
    implements!(mock::Memory<'_>: Shared, RefUnwindSafe);
    fn memory<'a, T: Pod>() {
        let _: fn(&mut mock::Memory<'a>, u64, usize) -> Vec<T> = mock::Memory::<'a>::read::<T>;
        let _: fn(&mut mock::Memory<'a>, u64, &[T]) = mock::Memory::<'a>::write::<T>;
    }
}

fn stream() {
    let _: fn(&mock::Stream) -> i32 = mock::Stream::priority;
    let _: fn(&mock::Stream) -> DeviceResult<()> = mock::Stream::synchronize;
    let _: fn(&mock::Stream) -> mock::Hold = mock::Stream::hold;
    let _: fn(&mock::Stream) -> bool = mock::Stream::step;
    let _: fn(&mock::Stream) -> DeviceResult<()> = mock::Stream::begin_capture;
    let _: fn(&mock::Stream) -> DeviceResult<mock::Graph> = mock::Stream::end_capture;
    implements!(mock::Stream: Plain, Clone, Debug, DeviceStream);
    fn launch<I: Fn(&mut mock::Memory<'_>) + Send + Sync + 'static>() {
        let _: fn(&mock::Stream, &str, I) -> DeviceResult<()> = mock::Stream::launch;
    }
}

fn violation() {
    implements!(mock::Violation: Plain, Clone, Debug, PartialEq, Eq, Display, StdError);
}
