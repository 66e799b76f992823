//! The settings of a runtime.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use core::fmt;

use crate::arena::{AllocatorKind, Slack};
use crate::base::error::{Error, OutOfMemory, Result};
use crate::base::report::Report;
use crate::base::shape::Shape;
use crate::base::sync::Lock;
use crate::debug::inspect::{Inspector, Options};
use crate::debug::reporter::Reporter;
use crate::device::DeviceMemory;
use crate::handles::shared::{ShapeHook, Shared};
use crate::host::{HostPools, HostPoolsBuilder};
use crate::pool::{Choices, Pool};
use crate::runtime::Runtime;
use crate::runtime::settings::{Settings, is_fraction};

#[cfg(feature = "std")]
type TracePath = std::path::PathBuf;
#[cfg(not(feature = "std"))]
type TracePath = String;

/// Configures a [`Runtime`]. Every setting has a default.
///
/// With std, [`build`](Self::build) applies the variable `TIGHTFIT` last, so that it wins.
#[must_use]
pub struct RuntimeBuilder {
    device: Arc<dyn DeviceMemory>,
    choices: Choices,
    fraction: Option<f64>,
    /// A bound on the limit, whatever that is set to.
    cap: Option<u64>,
    options: Options,
    reporter: Reporter,
    trace: Option<TracePath>,
    reads_environment: bool,
    stream_priority: i32,
    host: HostPoolsBuilder,
    shared_host: Option<HostPools>,
    single_stream: bool,
    device_shape: Option<ShapeHook>,
    #[cfg(feature = "std")]
    executor: Option<crate::order::watcher::Executor>,
}

impl RuntimeBuilder {
    pub(crate) fn new(device: Arc<dyn DeviceMemory>) -> Self {
        Self {
            device,
            choices: Choices::default(),
            fraction: None,
            cap: None,
            options: Options::default(),
            reporter: Reporter::default(),
            trace: None,
            reads_environment: true,
            stream_priority: 0,
            host: HostPools::builder(),
            shared_host: None,
            single_stream: false,
            device_shape: None,
            #[cfg(feature = "std")]
            executor: None,
        }
    }

    /// Which allocator to use. A slack, a page size and virtual memory are best-fit's alone.
    pub fn allocator(mut self, kind: AllocatorKind) -> Self {
        self.choices.kind = kind;
        self
    }

    /// Never reserves more than this share of the device's memory: above 0, and up to 1. With a
    /// [`limit`](Self::limit) too, the lower holds.
    pub fn fraction(self, share: f64) -> Self {
        Self { fraction: Some(share), ..self }
    }

    pub(crate) fn cap(self, bytes: u64) -> Self {
        Self { cap: Some(bytes), ..self }
    }

    /// Aligns every block to this, and rounds sizes up to it: a power of two up to 4096. Unlike an
    /// alignment that is asked for with each request, it costs no time. The default and least is 256.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.choices.alignment = Some(bytes);
        self
    }

    /// The priority of the streams that the runtime creates: 0 is normal, and lower runs sooner. The
    /// driver clamps it to its range.
    pub fn stream_priority(self, stream_priority: i32) -> Self {
        Self { stream_priority, ..self }
    }

    /// Never reserves more than this. It acts in whole steps of the device's granularity, 2 MiB on
    /// CUDA. The default is the whole device.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.choices.limit = Some(bytes);
        self
    }

    /// How far reserved memory may pass peak live memory before pages move. The default is 2%.
    pub fn slack(mut self, slack: Slack) -> Self {
        self.choices.slack = Some(slack);
        self
    }

    /// The largest page, rounded up to the device's granularity. Smaller pages pin less memory and
    /// cost more driver calls. By default pages follow the sizes of the pool and its blocks, shrink as
    /// the device fills, and are at most 1/4096 of a limit.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.choices.page_size = Some(bytes);
        self
    }

    /// With `false`, takes plain regions even from a backend that has virtual memory. That wastes
    /// more, but is needed for CUDA's legacy IPC handles and for some RDMA registration.
    pub fn virtual_memory(mut self, enabled: bool) -> Self {
        self.choices.virtual_memory = Some(enabled);
        self
    }

    /// Reserves this much, in one piece, when the runtime is built. With an equal
    /// [`limit`](Self::limit), the pool never grows. A trim gives it back like any other memory.
    pub fn preallocate(mut self, bytes: u64) -> Self {
        self.choices.preallocate = bytes;
        self
    }

    /// Lets up to this many bytes be host pages, behind the same kind of device address, once the device
    /// or the limit has no more. Work on them is right, but runs at the speed of the bus. The first use
    /// gives a [report](Report::Overflow). The default, 0, turns it off.
    ///
    /// It needs best fit on virtual memory, and a backend with [host pages](crate::backend::HostPages).
    pub fn overflow(mut self, bytes: u64) -> Self {
        self.choices.overflow = bytes;
        self
    }

    /// Calls `hook` on the allocating thread when memory has run out, so that the program can free
    /// some. If it returns `true` the allocation is tried again, and the hook is called again for as
    /// long as it frees something. It may allocate, but is not called for its own allocations.
    ///
    /// A hook that owns a stream or buffer of this runtime keeps the runtime alive for good.
    pub fn spill_hook(
        mut self,
        hook: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.choices.spill = Some(Box::new(hook));
        self
    }

    /// When memory has run out, waits this long for other threads to free some. The default is not
    /// to wait.
    #[cfg(feature = "std")]
    pub fn wait_for_memory(mut self, timeout: core::time::Duration) -> Self {
        self.choices.patience = timeout;
        self
    }

    /// Configures the runtime's own host pools, which pin for its device.
    pub fn host_settings(self, host: HostPoolsBuilder) -> Self {
        Self { host, ..self }
    }

    /// Uses host pools that exist already, and that other runtimes may share, instead.
    pub fn host_pools(self, pools: HostPools) -> Self {
        Self { shared_host: Some(pools), ..self }
    }

    /// With `true`, the compute stream also serves as the upload, download and copy streams and as
    /// those of the queues. Nothing overlaps then, which can help in debugging.
    pub fn single_stream(self, single_stream: bool) -> Self {
        Self { single_stream, ..self }
    }

    /// Gives each new [`DeviceArray`](crate::DeviceArray) the shape that `hook` returns for its shape
    /// on the host. It must keep the element type and count. The bytes are not rearranged.
    pub fn device_shape(self, hook: impl Fn(&Shape) -> Shape + Send + Sync + 'static) -> Self {
        Self { device_shape: Some(Box::new(hook)), ..self }
    }

    /// Hands completion callbacks to `executor`, instead of running them on a thread of the runtime.
    /// It is called on the thread that wakes waiters, so it should only pass the job on.
    #[cfg(feature = "std")]
    pub fn callback_executor(
        self,
        executor: impl Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static,
    ) -> Self {
        Self { executor: Some(Box::new(executor)), ..self }
    }
}

/// Finding memory bugs.
impl RuntimeBuilder {
    /// Puts a mask directly before and after each allocation, and checks both at its free, on demand
    /// and at shutdown. Dropping the runtime's last handle then waits for its streams.
    pub fn guard(mut self, enabled: bool) -> Self {
        self.options.guard = enabled;
        self
    }

    /// Fills memory with 0xFF, which is NaN at every float width, when it is allocated and when it
    /// is freed. With `false` there is no quarantine either.
    pub fn poison(mut self, enabled: bool) -> Self {
        self.options.poison = enabled;
        self.options.quarantine *= u64::from(enabled);
        self
    }

    /// Keeps up to this much of the latest freed memory out of use, and reports any write to it. It
    /// turns poison on. The quarantine is emptied before memory runs out.
    pub fn quarantine(mut self, bytes: u64) -> Self {
        self.options.quarantine = bytes;
        self.options.poison |= bytes > 0;
        self
    }

    /// Reports what is still live when the runtime ends or the process exits.
    pub fn leaks(mut self, reported: bool) -> Self {
        self.options.leaks = reported;
        self
    }

    /// Keeps the [`Site`](crate::Site) of each allocation. Guards, a quarantine and the leak report do
    /// so anyway.
    pub fn sites(mut self, kept: bool) -> Self {
        self.options.sites = kept;
        self
    }

    /// Where sites are kept, asks `hook` for each, on the allocating thread. For bindings to other
    /// languages. If it returns `None`, the site is the line of Rust.
    pub fn site_hook(mut self, hook: impl Fn() -> Option<String> + Send + Sync + 'static) -> Self {
        self.reporter.site_hook = Some(Box::new(hook));
        self
    }

    /// Sends reports to `handler`, instead of to standard error or the defmt log. It runs inside
    /// whichever call of the runtime comes upon one, and a panic in it is ignored. It may also run while
    /// the process exits, so to end the process it should call `abort` and not `exit`.
    pub fn on_report(mut self, handler: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.reporter.handler = Some(Box::new(handler));
        self
    }

    /// Records allocations and frees in RMM's log format. If another runtime has the name, in this
    /// process or one that is running, `run.csv` becomes `run.1.csv` and so on.
    #[cfg(feature = "std")]
    pub fn trace(self, path: impl Into<std::path::PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }
}

impl RuntimeBuilder {
    /// Applies settings that were read from text, as if by calls made now. Where they choose an
    /// allocator, earlier settings that do not apply to it are dropped.
    pub fn settings(mut self, settings: &Settings) -> Self {
        macro_rules! pass_on {
            ($($name:ident)+) => {$(
                if let Some(value) = settings.$name {
                    self = self.$name(value);
                }
            )+};
        }
        settings.allocator.into_iter().for_each(|kind| self.choices.switch_to(kind));
        pass_on!(limit fraction overflow slack page_size virtual_memory preallocate single_stream);
        pass_on!(guard quarantine poison leaks sites);
        #[cfg(feature = "std")]
        settings.wait.into_iter().for_each(|timeout| self.choices.patience = timeout);
        let trace = settings.trace.as_ref().map(TracePath::from).or(self.trace);
        Self { trace, host: settings.apply_to_host(self.host), ..self }
    }

    /// Leaves the variable `TIGHTFIT` unread.
    pub fn ignore_environment(self) -> Self {
        Self { reads_environment: false, ..self }
    }

    /// Makes the runtime. It reserves nothing yet, unless told to preallocate.
    pub fn build(self) -> Result<Runtime> {
        let ambient = Settings::ambient(self.reads_environment)?;
        self.settings(&ambient).finish()
    }

    fn finish(mut self) -> Result<Runtime> {
        if let Some(share) = self.fraction.filter(|share| !is_fraction(*share)) {
            let why = format!("a fraction of {share} is not above 0 and up to 1");
            return Err(Error::BadSetting(why.into()));
        }
        let share = self.fraction.map(|share| (self.device.info().capacity as f64 * share) as u64);
        self.choices.limit = [self.choices.limit, share, self.cap].into_iter().flatten().min();
        let pool = Pool::new(self.device.clone(), self.choices)?;
        #[cfg(feature = "std")]
        if let Some(path) = self.trace {
            self.options.trace = Some(crate::debug::inspect::trace::Trace::create(&path)?);
        }
        #[cfg(not(feature = "std"))]
        if self.trace.is_some() {
            return Err(Error::Unsupported("a trace needs the feature std".into()));
        }
        let host_pools =
            self.shared_host.unwrap_or_else(|| self.host.shared_device(self.device).build());
        let inspector = Inspector::new(self.options);
        let shared = Arc::new(Shared {
            is_plain: inspector.is_none() && pool.config.source.splits(),
            inspector,
            reporter: self.reporter,
            staging: host_pools.pinned(pool.config.info.numa_node),
            host_pools,
            pool,
            #[cfg(feature = "std")]
            watcher: crate::order::watcher::Watcher::new(self.executor),
            device_shape: self.device_shape,
            single_stream: self.single_stream,
            stream_priority: self.stream_priority,
            states: Lock::new(Weak::new()),
        });
        #[cfg(feature = "std")]
        crate::debug::inspect::exit::watch(&shared);
        shared.pool.observe(shared.pool.preallocate()).map(|()| Runtime::of(&shared))
    }
}

/// Like [`Runtime::builder`], for a backend that is chosen at run time.
impl From<Arc<dyn DeviceMemory>> for RuntimeBuilder {
    fn from(device: Arc<dyn DeviceMemory>) -> Self {
        Self::new(device)
    }
}

impl fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Choices { kind, limit, .. } = &self.choices;
        f.debug_struct("RuntimeBuilder")
            .field("allocator", kind)
            .field("limit", limit)
            .finish_non_exhaustive()
    }
}
