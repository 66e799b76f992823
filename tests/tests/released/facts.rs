//! Sizes, errors, reports and statistics.

use crate::prelude::*;

fn allocation() {
    field!(Allocation, id: u64);
    field!(Allocation, address: u64);
    field!(Allocation, requested_size: u64);
    field!(Allocation, allocated_size: u64);
    field!(Allocation, stream: u64);
    field!(Allocation, site: Option<Site>);
    implements!(Allocation: Plain, Clone, Debug, PartialEq, Eq, Display);
}

fn byte_size() {
    field!(ByteSize, 0: u64);
    let _ = |ByteSize(_): ByteSize| ();
    implements!(ByteSize: Plain, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash);
    implements!(ByteSize: Display, FromStr<Err = Error>);
}

fn damage() {
    field!(Damage, side: Side);
    field!(Damage, offset: i64);
    field!(Damage, expected: u8);
    field!(Damage, found: u8);
    field!(Damage, wrong_bytes: u64);
    field!(Damage, allocation: Allocation);
    implements!(Damage: Plain, Clone, Debug, PartialEq, Eq, Display, StdError);
}

fn device_error() {
    let _: fn(&DeviceError) -> DeviceErrorKind = DeviceError::kind;
    implements!(DeviceError: Plain, Clone, Debug, PartialEq, Eq, Display, StdError);
    implements!(Error: From<DeviceError>);
    fn new<I: Into<Cow<'static, str>>>() {
        let _: fn(DeviceErrorKind, I) -> DeviceError = DeviceError::new;
    }
}

fn device_error_kind() {
    let _ = |it: DeviceErrorKind| {
        matches!(
            it,
            DeviceErrorKind::Unavailable
                | DeviceErrorKind::OutOfMemory
                | DeviceErrorKind::Lost
                | DeviceErrorKind::Failed
        )
    };
    implements!(DeviceErrorKind: Plain, Clone, Copy, Debug, PartialEq, Eq, Hash);
}

fn driver_pool_usage() {
    field!(DriverPoolUsage, reserved: u64);
    field!(DriverPoolUsage, in_use: u64);
    implements!(DriverPoolUsage: Plain, Clone, Copy, Debug, Default, PartialEq, Eq);
}

fn error() {
    let _: fn(Box<OutOfMemory>) -> Error = Error::OutOfMemory;
    let _: fn(u64) -> Error = Error::OutOfHostMemory;
    let _: fn(DeviceError) -> Error = Error::Device;
    let _: fn(u64) -> Error = Error::UnknownAddress;
    let _: fn(usize) -> Error = Error::SizeOverflow;
    let _: fn(u64) -> Error = Error::BadAlignment;
    let _ = |it: Error| -> Option<(usize, usize)> {
        let Error::LengthMismatch { source, destination, .. } = it else { return None };
        Some((source, destination))
    };
    let _: fn(Cow<'static, str>) -> Error = Error::BadSetting;
    let _: fn(Cow<'static, str>) -> Error = Error::Unsupported;
    let _ = |it: Error| -> Option<(usize, usize)> {
        let Error::UnknownDevice { device, count, .. } = it else { return None };
        Some((device, count))
    };
    let _: fn(Vec<Damage>) -> Error = Error::Damaged;
    let _: fn(Cow<'static, str>) -> Error = Error::BadShape;
    let _ = |it: Error| -> Option<(Box<str>, Box<str>)> {
        let Error::ShapeMismatch { expected, found, .. } = it else { return None };
        Some((expected, found))
    };
    let _ = |it: Error| -> Option<(u64, u64)> {
        let Error::ItemTooLarge { size, bound, .. } = it else { return None };
        Some((size, bound))
    };
    let _ = |it: Error| {
        matches!(
            it,
            Error::OutOfMemory(..)
                | Error::OutOfHostMemory(..)
                | Error::Device(..)
                | Error::UnknownAddress(..)
                | Error::SizeOverflow(..)
                | Error::BadAlignment(..)
                | Error::LengthMismatch { .. }
                | Error::WrongRuntime
                | Error::Capturing
                | Error::BadSetting(..)
                | Error::Unsupported(..)
                | Error::UnknownDevice { .. }
                | Error::Damaged(..)
                | Error::BadShape(..)
                | Error::ShapeMismatch { .. }
                | Error::ItemTooLarge { .. }
                | Error::WouldBlock
                | Error::TimedOut
                | Error::Closed
                | Error::Abandoned
                | Error::AlreadyTaken
        )
    };
    let _: fn(&Error) -> bool = Error::is_device_lost;
    implements!(Error: Plain, Clone, Debug, PartialEq, Eq, Display, StdError, From<DeviceError>);
    fn traits<T>() {
        implements!(for T, Error: From<Rejected<T>>);
    }
}

fn out_of_memory() {
    field!(OutOfMemory, kind: OutOfMemoryKind);
    field!(OutOfMemory, requested: u64);
    field!(OutOfMemory, ceiling: u64);
    field!(OutOfMemory, in_use: u64);
    field!(OutOfMemory, held: u64);
    field!(OutOfMemory, free: u64);
    field!(OutOfMemory, largest_free_block: u64);
    field!(OutOfMemory, driver_pool: Option<DriverPoolUsage>);
    implements!(OutOfMemory: Plain, Clone, Debug, PartialEq, Eq, Display, StdError);
}

fn out_of_memory_kind() {
    let _ = |it: OutOfMemoryKind| {
        matches!(
            it,
            OutOfMemoryKind::NeverFits | OutOfMemoryKind::Full | OutOfMemoryKind::Fragmented
        )
    };
    implements!(OutOfMemoryKind: Plain, Clone, Copy, Debug, PartialEq, Eq, Hash);
}

fn place() {
    let _: fn(usize) -> Place = Place::Device;
    let _ = |it: Place| matches!(it, Place::Host | Place::Device(..));
    implements!(Place: Plain, Clone, Copy, Debug, PartialEq, Eq, Hash);
}

fn region() {
    field!(Region, address: u64);
    field!(Region, size: u64);
    field!(Region, place: Place);
    field!(Region, numa_node: Option<u32>);
    field!(Region, gpu_registered: bool);
    field!(Region, nic_registered: bool);
    implements!(Region: Plain, Clone, Copy, Debug, PartialEq, Eq);
}

fn region_visitor<X: RegionVisitor>() {
    implements!(X: Send, Sync);
    let _: Option<&dyn RegionVisitor> = None;
    let _: fn(&X, &Region) = <X as RegionVisitor>::gained;
    let _: fn(&X, &Region) = <X as RegionVisitor>::releasing;
}

fn report() {
    let _: fn(Damage) -> Report = Report::Damage;
    let _: fn(Vec<Allocation>) -> Report = Report::Leaks;
    let _: fn(String) -> Report = Report::Incomplete;
    let _ =
        |it: Report| matches!(it, Report::Damage(..) | Report::Leaks(..) | Report::Incomplete(..));
    implements!(Report: Plain, Clone, Debug, PartialEq, Eq, Display);
}

fn result<T, E>() {
    let _: fn(Result<T, E>) -> std::result::Result<T, E> = |same| same;
}

fn side() {
    let _ = |it: Side| matches!(it, Side::Before | Side::After | Side::Freed);
    implements!(Side: Plain, Clone, Copy, Debug, PartialEq, Eq, Hash);
}

fn site() {
    implements!(Site: Plain, Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display);
}

fn stats() {
    field!(Stats, allocations: u64);
    field!(Stats, live_allocations: u64);
    field!(Stats, in_use: u64);
    field!(Stats, requested: u64);
    field!(Stats, pending: u64);
    field!(Stats, reserved: u64);
    field!(Stats, total_reserved: u64);
    field!(Stats, peak_live_allocations: u64);
    field!(Stats, peak_in_use: u64);
    field!(Stats, peak_requested: u64);
    field!(Stats, peak_pending: u64);
    field!(Stats, peak_reserved: u64);
    field!(Stats, largest_allocation: u64);
    field!(Stats, largest_free_block: u64);
    field!(Stats, limit: Option<u64>);
    implements!(Stats: Plain, Clone, Copy, Debug, Default, PartialEq, Eq, Display);
}

fn gib_fn() {
    const _: u64 = gib(1u64);
}

fn kib_fn() {
    const _: u64 = kib(1u64);
}

fn mib_fn() {
    const _: u64 = mib(1u64);
}
