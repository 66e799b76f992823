//! Runtimes, registries, streams, buffers and settings.

use crate::prelude::*;

fn allocator_kind() {
    let _ = |it: AllocatorKind| {
        matches!(
            it,
            AllocatorKind::BestFit
                | AllocatorKind::Region
                | AllocatorKind::CudaMalloc
                | AllocatorKind::CudaMallocAsync
        )
    };
    let _: &[AllocatorKind] = AllocatorKind::ALL;
    implements!(AllocatorKind: Plain, Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display);
    implements!(AllocatorKind: FromStr<Err = Error>);
}

fn buffer() {
    fn len<T>() {
        let _: fn(&Buffer<T>) -> usize = Buffer::<T>::len;
        let _: fn(&Buffer<T>) -> bool = Buffer::<T>::is_empty;
        let _: fn(&Buffer<T>) -> u64 = Buffer::<T>::size;
        let _: for<'s> fn(&'s Buffer<T>) -> &'s Stream = Buffer::<T>::stream;
        let _: fn(&Buffer<T>) -> Option<Allocation> = Buffer::<T>::allocation;
        let _: fn(&Buffer<T>) -> Result<()> = Buffer::<T>::check;
        let _: fn(Buffer<T>) -> Result<()> = Buffer::<T>::free_checked;
        let _: fn(&Buffer<T>) -> u64 = Buffer::<T>::address;
        let _: fn(&Buffer<T>, &Stream) -> Result<u64> = Buffer::<T>::address_for_read;
        let _: fn(&mut Buffer<T>, &Stream) -> Result<u64> = Buffer::<T>::address_for_write;
        implements!(Buffer<T>: Debug);
    }
    fn traits<T: Plain>() {
        implements!(Buffer<T>: Shared);
    }
}

fn private_pool() {
    let _: fn(&PrivatePool, &Stream, u64) -> Result<u64> = PrivatePool::allocate;
    let _: fn(&PrivatePool, &Stream, u64, u64) -> Result<u64> = PrivatePool::allocate_aligned;
    implements!(PrivatePool: Shared, Clone, Debug);
}

fn registry() {
    let _: fn() -> RegistryBuilder = Registry::builder;
    let _: fn(&Registry) -> usize = Registry::device_count;
    let _: fn(&Registry, usize) -> Result<Runtime> = Registry::runtime;
    let _: fn(&Registry) -> Result<HostPools> = Registry::host_pools;
    let _: fn(&Registry, u64) -> Option<Region> = Registry::describe;
    implements!(Registry: Shared, Debug);
    fn customize<I: Fn(usize, RuntimeBuilder) -> RuntimeBuilder + Send + Sync + 'static>() {
        let _: fn(&Registry, I) = Registry::customize;
    }
    fn add_device_visitor<I: RegionVisitor>() {
        let _: fn(&Registry, usize, I) -> Result<()> = Registry::add_device_visitor;
        let _: fn(&Registry, u32, I) -> Result<()> = Registry::add_node_visitor;
    }
}

fn registry_builder() {
    let _: fn(RegistryBuilder, HostPoolsBuilder) -> RegistryBuilder =
        RegistryBuilder::host_settings;
    let _: fn(RegistryBuilder, &Settings) -> RegistryBuilder = RegistryBuilder::settings;
    let _: fn(RegistryBuilder) -> RegistryBuilder = RegistryBuilder::ignore_environment;
    implements!(RegistryBuilder: Shared, Clone, Debug);
    fn visible_devices<I: IntoIterator<Item = usize>>() {
        let _: fn(RegistryBuilder, I) -> RegistryBuilder = RegistryBuilder::visible_devices;
    }
    fn virtual_devices<I: IntoIterator<Item = VirtualDevice>>() {
        let _: fn(RegistryBuilder, I) -> RegistryBuilder = RegistryBuilder::virtual_devices;
    }
    fn build<I: Platform>() {
        let _: fn(RegistryBuilder, I) -> Result<Registry> = RegistryBuilder::build;
    }
}

fn runtime() {
    let _: fn(&Runtime) -> Explanation = Runtime::explain;
    let _: fn(&Runtime, &OutOfMemory) -> Explanation = Runtime::explain_failure;
    let _: fn(&Runtime) -> Result<Stream> = Runtime::compute_stream;
    let _: fn(&Runtime) -> Result<Stream> = Runtime::upload_stream;
    let _: fn(&Runtime) -> Result<Stream> = Runtime::download_stream;
    let _: fn(&Runtime) -> Result<Stream> = Runtime::copy_stream;
    let _: fn(&Runtime) -> Result<Infeed> = Runtime::infeed;
    let _: fn(&Runtime) -> Result<Outfeed> = Runtime::outfeed;
    let _: for<'s> fn(&'s Runtime) -> &'s HostPools = Runtime::host_pools;
    let _: fn(&Runtime) -> Result<Stream> = Runtime::stream;
    let _: unsafe fn(&Runtime, u64) -> Result<()> = Runtime::free;
    let _: fn(&Runtime, u64) -> Option<Allocation> = Runtime::allocation;
    let _: fn(&Runtime) -> Vec<Allocation> = Runtime::allocations;
    let _: fn(&Runtime) -> Result<PrivatePool> = Runtime::private_pool;
    let _: fn(&Runtime) -> Result<()> = Runtime::synchronize;
    let _: fn(&Runtime) -> Result<u64> = Runtime::trim;
    let _: fn(&Runtime, u64) -> Result<()> = Runtime::set_limit;
    let _: fn(&Runtime) -> AllocatorKind = Runtime::allocator;
    let _: fn(&Runtime) -> Stats = Runtime::stats;
    let _: fn(&Runtime) = Runtime::reset_peaks;
    let _: for<'s> fn(&'s Runtime) -> &'s DeviceInfo = Runtime::device_info;
    let _: fn(&Runtime) -> Option<Usage> = Runtime::device_usage;
    let _: fn(&Runtime) -> bool = Runtime::has_guards;
    let _: fn(&Runtime, u64) -> Result<()> = Runtime::check;
    let _: fn(&Runtime) -> Result<()> = Runtime::check_all;
    let _: unsafe fn(&Runtime, u64) -> Result<()> = Runtime::free_checked;
    let _: fn(&Runtime, u64) -> Option<Region> = Runtime::describe;
    let _: fn(&Runtime) -> Vec<Region> = Runtime::regions;
    implements!(Runtime: Shared, Clone, Debug);
    fn state<T: Any + Send + Sync, E, I: FnOnce() -> Result<T, E>>() {
        let _: fn(&Runtime, I) -> Result<Arc<T>, E> = Runtime::state::<T, E>;
    }
    fn builder<I: DeviceMemory>() {
        let _: fn(I) -> RuntimeBuilder = Runtime::builder;
    }
    fn adopt<I: DeviceStream>() {
        let _: fn(&Runtime, I) -> Result<Stream> = Runtime::adopt;
    }
    fn backend<D: DeviceMemory>() {
        let _: for<'s> fn(&'s Runtime) -> Option<&'s D> = Runtime::backend::<D>;
    }
    fn add_visitor<I: RegionVisitor>() {
        let _: fn(&Runtime, I) -> Result<()> = Runtime::add_visitor;
    }
}

fn runtime_builder() {
    let _: fn(RuntimeBuilder, AllocatorKind) -> RuntimeBuilder = RuntimeBuilder::allocator;
    let _: fn(RuntimeBuilder, f64) -> RuntimeBuilder = RuntimeBuilder::fraction;
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::alignment;
    let _: fn(RuntimeBuilder, i32) -> RuntimeBuilder = RuntimeBuilder::stream_priority;
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::limit;
    let _: fn(RuntimeBuilder, Slack) -> RuntimeBuilder = RuntimeBuilder::slack;
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::page_size;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::virtual_memory;
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::preallocate;
    let _: fn(RuntimeBuilder, Duration) -> RuntimeBuilder = RuntimeBuilder::wait_for_memory;
    let _: fn(RuntimeBuilder, HostPoolsBuilder) -> RuntimeBuilder = RuntimeBuilder::host_settings;
    let _: fn(RuntimeBuilder, HostPools) -> RuntimeBuilder = RuntimeBuilder::host_pools;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::single_stream;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::guard;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::poison;
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::quarantine;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::leaks;
    let _: fn(RuntimeBuilder, bool) -> RuntimeBuilder = RuntimeBuilder::sites;
    let _: fn(RuntimeBuilder, &Settings) -> RuntimeBuilder = RuntimeBuilder::settings;
    let _: fn(RuntimeBuilder) -> RuntimeBuilder = RuntimeBuilder::ignore_environment;
    let _: fn(RuntimeBuilder) -> Result<Runtime> = RuntimeBuilder::build;
    implements!(RuntimeBuilder: Shared, From<Arc<dyn DeviceMemory>>, Debug);
    fn spill_hook<I: Fn(&OutOfMemory) -> bool + Send + Sync + 'static>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::spill_hook;
    }
    fn device_shape<I: Fn(&Shape) -> Shape + Send + Sync + 'static>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::device_shape;
    }
    fn callback_executor<I: Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::callback_executor;
    }
    fn site_hook<I: Fn() -> Option<String> + Send + Sync + 'static>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::site_hook;
    }
    fn on_report<I: Fn(&Report) + Send + Sync + 'static>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::on_report;
    }
    fn trace<I: Into<PathBuf>>() {
        let _: fn(RuntimeBuilder, I) -> RuntimeBuilder = RuntimeBuilder::trace;
    }
}

fn settings() {
    let _: fn() -> Result<Settings> = Settings::from_env;
    implements!(Settings: Plain, Clone, Debug, Default, PartialEq, FromStr<Err = Error>);
}

fn slack() {
    let _: fn(u64) -> Slack = Slack::Bytes;
    let _: fn(f64) -> Slack = Slack::Percent;
    let _ = |it: Slack| matches!(it, Slack::Bytes(..) | Slack::Percent(..) | Slack::Unlimited);
    implements!(Slack: Plain, Clone, Copy, Debug, PartialEq, Default, Display);
    implements!(Slack: FromStr<Err = Error>);
}

fn stream() {
    let _: fn(&Stream, u64) -> Result<u64> = Stream::allocate;
    let _: fn(&Stream, u64, u64) -> Result<u64> = Stream::allocate_aligned;
    let _: fn(&Stream, u64) -> Result<()> = Stream::mark_use;
    let _: fn(&Stream) -> Result<()> = Stream::synchronize;
    let _: fn(&Stream, &Stream) -> Result<()> = Stream::wait_for;
    let _: fn(&Stream) -> Runtime = Stream::runtime;
    let _: fn(&Stream) -> u64 = Stream::id;
    let _: for<'s> fn(&'s Stream) -> &'s HostPool = Stream::host_pool;
    let _: fn(&Stream) -> Result<Transfer<()>> = Stream::completion;
    let _: fn(
        &Stream,
        &mut DeviceValue,
        HostValue,
    ) -> Result<Transfer<HostValue>, Rejected<HostValue>> = Stream::start_write_value;
    let _: fn(&Stream, HostValue) -> Result<DeviceValue, Rejected<HostValue>> =
        Stream::upload_and_keep;
    let _: fn(&Stream, &DeviceValue) -> Result<Transfer<HostValue>> = Stream::start_download_value;
    let _: fn(
        &Stream,
        HostValue,
        &DeviceValue,
    ) -> Result<Transfer<HostValue>, Rejected<HostValue>> = Stream::start_read_value;
    let _: fn(&Stream, &mut DeviceValue, &DeviceValue) -> Result<()> = Stream::copy_value;
    implements!(Stream: Shared, Clone, PartialEq, Eq, Debug);
    fn uninit<T: Pod>() {
        let _: fn(&Stream, usize) -> Result<Buffer<T>> = Stream::uninit::<T>;
        let _: fn(&Stream, usize) -> Result<Buffer<T>> = Stream::zeros::<T>;
        let _: fn(&Stream, &mut Buffer<T>, u8) -> Result<()> = Stream::fill_bytes::<T>;
        let _: fn(&Stream, &mut Buffer<T>, &Buffer<T>) -> Result<()> = Stream::copy::<T>;
        let _: fn(&Stream, &[T]) -> Result<Buffer<T>> = Stream::upload::<T>;
        let _: fn(&Stream, &mut Buffer<T>, &[T]) -> Result<()> = Stream::write::<T>;
        let _: fn(&Stream, &Buffer<T>) -> Result<Vec<T>> = Stream::download::<T>;
        let _: fn(&Stream, &mut [T], &Buffer<T>) -> Result<()> = Stream::read::<T>;
        let _: fn(&Stream, &mut Buffer<T>, &Buffer<T>) -> Result<()> = Stream::copy_from_peer::<T>;
        let _: fn(
            &Stream,
            &mut Buffer<T>,
            HostBuffer<T>,
        ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> = Stream::start_write::<T>;
        let _: fn(
            &Stream,
            HostBuffer<T>,
            &Buffer<T>,
        ) -> Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>> = Stream::start_read::<T>;
        let _: fn(&Stream, &Buffer<T>) -> Result<Transfer<HostBuffer<T>>> =
            Stream::start_download::<T>;
    }
    fn backend<S: DeviceStream>() {
        let _: for<'s> fn(&'s Stream) -> Option<&'s S> = Stream::backend::<S>;
    }
    fn uninit_value<I: Shaped>() {
        let _: fn(&Stream, &Value<I>) -> Result<DeviceValue> = Stream::uninit_value;
    }
    fn upload_value<B: AsRef<[u8]>>() {
        let _: fn(&Stream, &Value<Array<B>>) -> Result<DeviceValue> = Stream::upload_value::<B>;
        let _: fn(&Stream, &mut DeviceValue, &Value<Array<B>>) -> Result<()> =
            Stream::write_value::<B>;
    }
    fn read_value<B: AsMut<[u8]>>() {
        let _: fn(&Stream, &mut Value<Array<B>>, &DeviceValue) -> Result<()> =
            Stream::read_value::<B>;
    }
}

fn virtual_device() {
    let _: fn(usize, u64) -> VirtualDevice = VirtualDevice::new;
    let _: fn(VirtualDevice, i32) -> VirtualDevice = VirtualDevice::stream_priority;
    implements!(VirtualDevice: Plain, Clone, Copy, Debug, PartialEq, Eq);
}
