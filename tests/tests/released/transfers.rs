//! Host memory, transfers and feeds.

use crate::prelude::*;

fn close_guard() {
    implements!(CloseGuard: Shared, Debug);
}

fn host_buffer() {
    fn is_pinned<T: Pod>() {
        let _: fn(&HostBuffer<T>) -> bool = HostBuffer::<T>::is_pinned;
        implements!(for T, HostBuffer<T>: Deref<Target = [T]>, DerefMut, AsRef<[T]>, AsMut<[T]>);
    }
    fn traits<T: Plain>() {
        implements!(HostBuffer<T>: Shared);
        implements!(HostBuffer<T>: Debug);
    }
}

fn host_pool() {
    let _: fn(&HostPool) -> Result<u64> = HostPool::trim;
    let _: fn(&HostPool) -> HostStats = HostPool::stats;
    let _: fn(&HostPool) -> bool = HostPool::is_pinned;
    let _: fn(&HostPool) -> Option<&'static str> = HostPool::why_plain;
    let _: fn(&HostPool) -> Option<u32> = HostPool::numa_node;
    implements!(HostPool: Shared, Clone, Debug);
    fn uninit<T: Pod>() {
        let _: fn(&HostPool, usize) -> Result<HostBuffer<T>> = HostPool::uninit::<T>;
        let _: fn(&HostPool, &[T]) -> Result<HostBuffer<T>> = HostPool::copy_of::<T>;
    }
}

fn host_pools() {
    let _: fn() -> HostPoolsBuilder = HostPools::builder;
    let _: fn(&HostPools, Option<u32>) -> HostPool = HostPools::pinned;
    let _: fn(&HostPools, Option<u32>) -> HostPool = HostPools::plain;
    let _: fn(&HostPools, u64) -> Option<Region> = HostPools::describe;
    implements!(HostPools: Shared, Clone, Debug);
    fn add_visitor<I: RegionVisitor>() {
        let _: fn(&HostPools, u32, I) -> Result<()> = HostPools::add_visitor;
    }
}

fn host_pools_builder() {
    let _: fn(HostPoolsBuilder, bool) -> HostPoolsBuilder = HostPoolsBuilder::pinning;
    let _: fn(HostPoolsBuilder, u64) -> HostPoolsBuilder = HostPoolsBuilder::limit;
    let _: fn(HostPoolsBuilder, u64) -> HostPoolsBuilder = HostPoolsBuilder::cache_cap;
    let _: fn(HostPoolsBuilder, bool) -> HostPoolsBuilder = HostPoolsBuilder::cache_grows;
    let _: fn(HostPoolsBuilder, bool) -> HostPoolsBuilder = HostPoolsBuilder::power_of_two;
    let _: fn(HostPoolsBuilder) -> HostPools = HostPoolsBuilder::build;
    implements!(HostPoolsBuilder: Shared, Clone, Debug);
    fn device<I: DeviceMemory>() {
        let _: fn(HostPoolsBuilder, I) -> HostPoolsBuilder = HostPoolsBuilder::device;
    }
}

fn host_stats() {
    field!(HostStats, hits: u64);
    field!(HostStats, misses: u64);
    field!(HostStats, evictions: u64);
    field!(HostStats, in_use: u64);
    field!(HostStats, cached: u64);
    field!(HostStats, cache_cap: u64);
    field!(HostStats, reserved: u64);
    implements!(HostStats: Plain, Clone, Copy, Debug, Default, PartialEq, Eq);
}

fn infeed<'a>() {
    let _: fn(&Runtime) -> Result<Infeed> = Infeed::new;
    let _: fn(&Infeed, usize, u64) -> Result<()> = Infeed::set_bounds;
    let _: fn(&Infeed) = Infeed::close;
    let _: fn(&Infeed) -> CloseGuard = Infeed::close_on_drop;
    let _: fn(&Infeed) -> usize = Infeed::len;
    let _: fn(&Infeed) -> bool = Infeed::is_empty;
    let _: for<'s> fn(&'s Infeed) -> &'s Stream = Infeed::stream;
    implements!(Infeed: Shared, Clone, Debug);
    let _: fn(&'a Infeed, &'a Value<Shape>) -> Operation<'a, Slot<'a>> = Infeed::reserve;
    let _: fn(&'a Infeed, &'a Stream) -> Operation<'a, DeviceValue> = Infeed::pop;
    let _: fn(&'a Infeed, &'a Stream, &'a mut DeviceValue) -> Operation<'a, ()> = Infeed::pop_into;
    fn on_empty<I: Fn() + Send + Sync + 'static>() {
        let _: fn(&Infeed, I) = Infeed::on_empty;
        let _: fn(&Infeed, I) = Infeed::before_pop;
    }
    fn push<'a, B: AsRef<[u8]> + Sync + 'a>() {
        let _: fn(&'a Infeed, &'a Value<Array<B>>) -> Operation<'a, ()> = Infeed::push::<B>;
    }
}

fn operation() {
    fn now<'a, T: 'a>() {
        let _: fn(Operation<'a, T>) -> Result<T> = Operation::<'a, T>::now;
        let _: fn(Operation<'a, T>) -> Result<T> = Operation::<'a, T>::wait;
        let _: fn(Operation<'a, T>, Duration) -> Result<T> = Operation::<'a, T>::wait_timeout;
    }
    fn traits<T: Plain>() {
        implements!(Operation<'_, T>: Send, Unpin);
        implements!(for T, Operation<'_, T>: Future<Output = Result<T, Error>>, Debug);
    }
}

fn outfeed<'a>() {
    let _: fn(&Runtime) -> Result<Outfeed> = Outfeed::new;
    let _: fn(&Outfeed, usize, u64) -> Result<()> = Outfeed::set_bounds;
    let _: fn(&Outfeed) = Outfeed::close;
    let _: fn(&Outfeed) -> CloseGuard = Outfeed::close_on_drop;
    let _: fn(&Outfeed) -> usize = Outfeed::len;
    let _: fn(&Outfeed) -> bool = Outfeed::is_empty;
    let _: for<'s> fn(&'s Outfeed) -> &'s Stream = Outfeed::stream;
    let _: for<'s> fn(&'s Outfeed) -> Operation<'s, HostValue> = Outfeed::pop;
    implements!(Outfeed: Shared, Clone, Debug);
    let _: fn(&'a Outfeed, &'a DeviceValue) -> Operation<'a, ()> = Outfeed::push;
    fn on_empty<I: Fn() + Send + Sync + 'static>() {
        let _: fn(&Outfeed, I) = Outfeed::on_empty;
        let _: fn(&Outfeed, I) = Outfeed::before_pop;
    }
    fn pop_into<'a, B: AsMut<[u8]> + Send + 'a>() {
        let _: fn(&'a Outfeed, &'a mut Value<Array<B>>) -> Operation<'a, ()> =
            Outfeed::pop_into::<B>;
    }
}

fn rejected() {
    fn error<T>() {
        let _: for<'s> fn(&'s Rejected<T>) -> &'s Error = Rejected::<T>::error;
        let _: fn(Rejected<T>) -> Option<T> = Rejected::<T>::into_value;
        implements!(for T, Error: From<Rejected<T>>);
        implements!(Rejected<T>: Debug, Display, StdError);
    }
    fn traits<T: Plain>() {
        implements!(Rejected<T>: Plain);
    }
}

fn slot<'a>() {
    let _: fn(Slot<'a>) -> Result<(), Rejected<HostValue>> = Slot::<'a>::commit;
    implements!(Slot<'_>: Deref<Target = Value<Array<HostBuffer<u8>>>>, DerefMut, Debug);
    implements!(Slot<'_>: Shared);
}

fn transfer() {
    fn is_done<T>() {
        let _: fn(&Transfer<T>) -> Result<bool> = Transfer::<T>::is_done;
        let _: fn(Transfer<T>) -> Result<T> = Transfer::<T>::wait;
        let _: fn(&Transfer<T>, Duration) -> Result<bool> = Transfer::<T>::wait_timeout;
        implements!(for T, Transfer<T>: Unpin, Future<Output = Result<T, Error>>, Debug);
    }
    fn on_complete<T: Send + 'static, I: FnOnce(Result<T>) + Send + 'static>() {
        let _: fn(Transfer<T>, I) = Transfer::<T>::on_complete;
    }
    fn traits<T: Plain>() {
        implements!(Transfer<T>: Send, Sync);
    }
}
