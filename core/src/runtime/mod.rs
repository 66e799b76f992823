//! The runtime: a device's pool, its standard streams and queues, and the state that hangs on it.

pub(crate) mod builder;
mod methods;
pub(crate) mod registry;
mod residency;
pub(crate) mod settings;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::fmt;

use crate::arena::{AllocatorKind, Owner};
use crate::base::error::{Error, OutOfMemory, Result};
use crate::base::once::OnceMap;
use crate::base::report::Allocation;
use crate::debug::explain::Explanation;
use crate::device::{DeviceInfo, DeviceMemory, DeviceStream, Immediate, Usage};
use crate::handles::lease::Lease;
use crate::handles::private::PrivatePool;
use crate::handles::shared::Shared;
use crate::handles::stream::Stream;
use crate::host::HostPools;
use crate::order::external::ExternalStream;
use crate::order::lanes::LaneId;
use crate::order::timeline::{Fence, Timeline};
use crate::pool::{Counters, Stats, TagId, Users};
use crate::runtime::builder::RuntimeBuilder;
use crate::transfer::xfeed::{Infeed, Outfeed};
use crate::vm::regions::{Region, RegionVisitor, Visitor};

/// One pool of a device's memory, shared by all its streams and threads. Clones are the same runtime.
///
/// It lives until the last of its streams and buffers is dropped. Its memory, raw allocations
/// included, then returns to the device as soon as all work is done with it, and every graph
/// that uses its buffers or private pools is gone.
#[derive(Clone)]
pub struct Runtime {
    states: Arc<OnceMap>,
    pub(crate) shared: Arc<Shared>,
}

/// The keys under which the runtime keeps its own state, which no user's type can collide with.
struct Own<T, const KEY: u8>(T);

/// What the runtime makes on first use.
impl Runtime {
    /// The stream for kernels.
    pub fn compute_stream(&self) -> Result<Stream> {
        self.own::<_, 0>(|| self.stream())
    }

    /// The stream for copies to the device.
    pub fn upload_stream(&self) -> Result<Stream> {
        self.own::<_, 1>(|| self.side_stream())
    }

    /// The stream for copies to the host.
    pub fn download_stream(&self) -> Result<Stream> {
        self.own::<_, 2>(|| self.side_stream())
    }

    /// The stream for copies within the device, and from other devices.
    pub fn copy_stream(&self) -> Result<Stream> {
        self.own::<_, 3>(|| self.side_stream())
    }

    /// Takes what a peer sends, and never has work of the user's before that.
    fn landing_stream(&self) -> Result<Stream> {
        self.own::<_, 4>(|| self.stream())
    }

    /// The device's infeed.
    pub fn infeed(&self) -> Result<Infeed> {
        self.own::<_, 0>(|| Infeed::new(self))
    }

    /// The device's outfeed.
    pub fn outfeed(&self) -> Result<Outfeed> {
        self.own::<_, 0>(|| Outfeed::new(self))
    }

    /// The runtime's one value of type `T`, made by `make` if there is none yet. Of threads that race,
    /// one makes it and the others wait. If `make` fails or panics, the next caller tries.
    ///
    /// The value is dropped with the last [`Runtime`] handle. So it may hold streams and buffers, but
    /// not the runtime. `make` may ask for state of other types, but not for `T`.
    pub fn state<T: Any + Send + Sync, E>(
        &self,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        self.states.get_or_make(0, make)
    }

    /// Its host pools.
    pub fn host_pools(&self) -> &HostPools {
        &self.shared.host_pools
    }

    fn own<T: Any + Clone + Send + Sync, const KEY: u8>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.state(|| make().map(Own::<T, KEY>)).map(|own| own.0.clone())
    }

    /// A stream for work that should overlap with kernels.
    pub(crate) fn side_stream(&self) -> Result<Stream> {
        if self.shared.single_stream { self.compute_stream() } else { self.stream() }
    }
}

impl Runtime {
    pub(crate) fn of(shared: &Arc<Shared>) -> Self {
        let states = shared.states.with(|known| {
            let states = known.upgrade().unwrap_or_else(|| Arc::new(OnceMap::new()));
            *known = Arc::downgrade(&states);
            states
        });
        Self { states, shared: shared.clone() }
    }

    /// Starts to configure a runtime on `device`.
    pub fn builder(device: impl DeviceMemory) -> RuntimeBuilder {
        RuntimeBuilder::new(Arc::new(device))
    }

    /// Creates a stream. A backend without streams has just one, on which everything is immediate.
    pub fn stream(&self) -> Result<Stream> {
        let device = &self.shared.pool.device;
        self.adopt_checked(match device.streams() {
            Some(streams) => self.shared.pool.observe(match self.shared.stream_priority {
                0 => streams.create(),
                priority => streams.create_with_priority(priority),
            })?,
            None => Arc::new(Immediate(device.clone())),
        })
    }

    /// Uses one of the program's own streams. Adopting it again gives the same [`Stream`].
    ///
    /// The runtime keeps the stream until no handle, block or unfinished free needs it, and lets go
    /// at the next adoption or trim after that.
    pub fn adopt(&self, stream: impl DeviceStream) -> Result<Stream> {
        let stream = self.own_stream(Arc::new(stream))?;
        // It may be known already, from a lease.
        Lease::begin(self.adopt_checked(stream.clone())?, stream).map(Lease::never_end)
    }

    /// Uses another library's stream, and keeps nothing of it once its last lease has ended. For
    /// bindings.
    #[doc(hidden)]
    pub fn lease(&self, stream: impl DeviceStream) -> Result<Lease> {
        self.lease_shared(Arc::new(stream))
    }

    /// The same for a backend that is chosen at run time.
    #[doc(hidden)]
    pub fn lease_shared(&self, stream: Arc<dyn DeviceStream>) -> Result<Lease> {
        Lease::begin(self.external(&stream)?, stream)
    }

    /// The handle that stands for another library's stream, leased or not.
    pub(crate) fn external(&self, stream: &Arc<dyn DeviceStream>) -> Result<Stream> {
        let id = self.own_stream(stream.clone())?.id();
        let external = || Arc::new(ExternalStream::new(self.shared.pool.device.clone(), id));
        self.adopted(id).map_or_else(|| self.adopt_checked(external()), Ok)
    }

    fn own_stream(&self, stream: Arc<dyn DeviceStream>) -> Result<Arc<dyn DeviceStream>> {
        match self.shared.pool.device.streams() {
            Some(streams) if streams.owns(&*stream) => Ok(stream),
            _ => Err(Error::WrongRuntime),
        }
    }

    /// The adopted stream with this [`DeviceStream::id`], if there is one. For backends.
    #[doc(hidden)]
    pub fn adopted(&self, id: u64) -> Option<Stream> {
        self.shared.pool.stream_lane(id).map(|found| self.handle(found))
    }

    pub(crate) fn adopt_checked(&self, stream: Arc<dyn DeviceStream>) -> Result<Stream> {
        self.shared.pool.observe(self.shared.pool.adopt(stream)).map(|found| self.handle(found))
    }

    fn handle(&self, (lane, timeline): (LaneId, Arc<Timeline>)) -> Stream {
        Stream { shared: self.shared.clone(), timeline: timeline.handle(), lane, tag: TagId::NONE }
    }

    /// Frees a raw allocation behind the work queued so far on its own stream, and on those that
    /// [marked](Stream::mark_use) it. Returns at once. Address 0 is ignored.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownAddress`] for a double free, a buffer's address or a foreign one.
    ///
    /// # Safety
    ///
    /// If a live raw allocation starts at `addr`, it is the caller's, and no other work will use it.
    #[inline]
    pub unsafe fn free(&self, addr: u64) -> Result<()> {
        self.shared.free(addr, Owner::Raw)
    }

    /// The id and sizes of the live allocation or buffer that starts at `addr`.
    pub fn allocation(&self, addr: u64) -> Option<Allocation> {
        self.shared.pool.record(addr).map(|record| record.facts)
    }

    /// Every live allocation and buffer, oldest first.
    pub fn allocations(&self) -> Vec<Allocation> {
        let mut all = Vec::new();
        self.shared.pool.records(&mut all, |record| record.facts);
        all.sort_unstable_by_key(|allocation| allocation.id);
        all
    }

    /// Makes a pool for raw allocations during a capture. Call it before the capture begins: it
    /// records where every stream stands, so that the capture can reuse what they have freed.
    pub fn private_pool(&self) -> Result<PrivatePool> {
        let pool = &self.shared.pool;
        pool.observe(pool.all_fences().iter().try_for_each(Fence::record))?;
        Ok(PrivatePool::new(self.shared.clone()))
    }

    /// Blocks until the work queued so far on all of the runtime's streams is done.
    pub fn synchronize(&self) -> Result<()> {
        self.shared
            .after_wait(self.shared.pool.all_fences().iter().try_for_each(Fence::synchronize))
    }

    /// Waits for the work behind earlier frees, gives every wholly free page or region back to the
    /// device, and returns their bytes. Slack is then measured from the memory that is still live.
    /// Free host pages go too, and are not counted.
    pub fn trim(&self) -> Result<u64> {
        let flushed = self.shared.inspection().map_or(Ok(false), |inspection| inspection.flush());
        self.shared.pool.observe(flushed.and_then(|_| self.shared.pool.trim()))
    }

    /// Replaces the [limit](RuntimeBuilder::limit), and trims if more than that is reserved. What is live
    /// stays, and the pool grows again only once it is below the limit.
    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        self.shared.pool.check_limit(bytes).and_then(|()| self.apply_limit(bytes))
    }

    pub(crate) fn apply_limit(&self, bytes: u64) -> Result<()> {
        if self.shared.pool.set_limit(bytes)? { self.trim().map(drop) } else { Ok(()) }
    }

    /// Which kind of allocator it has.
    pub fn allocator(&self) -> AllocatorKind {
        self.shared.pool.config.kind()
    }

    /// The figures as they stand.
    pub fn stats(&self) -> Stats {
        self.shared.pool.stats()
    }

    /// Figures for a metrics page. Reading them keeps no allocation waiting.
    pub fn counters(&self) -> Counters {
        self.shared.pool.counters(None)
    }

    /// Sets every peak to its current value, and the largest allocation to 0.
    pub fn reset_peaks(&self) {
        self.shared.pool.reset_peaks();
    }

    /// Describes the device.
    pub fn device_info(&self) -> &DeviceInfo {
        &self.shared.pool.config.info
    }

    /// The backend's own count of calls and bytes, if it keeps one.
    pub fn device_usage(&self) -> Option<Usage> {
        self.shared.pool.device.usage()
    }

    /// The backend's own device, if it is a `D`.
    pub fn backend<D: DeviceMemory>(&self) -> Option<&D> {
        (&*self.shared.pool.device as &dyn Any).downcast_ref()
    }

    /// Names the first internal rule that is broken. For tightfit's own tests.
    #[doc(hidden)]
    pub fn audit(&self) -> Result<(), &'static str> {
        self.shared.pool.audit()
    }

    /// Gives the stream a shard, as if its thread had waited long for others. For tightfit's own tests.
    #[doc(hidden)]
    pub fn give_shard(&self, stream: &Stream) {
        if self.shared.is_plain && stream.check_runtime(&self.shared).is_ok() {
            self.shared.pool.give_shard(&stream.timeline);
        }
    }
}

/// Checks of [guards](RuntimeBuilder::guard) on demand. Each waits for the work of all the runtime's streams.
///
/// They fail with [`Error::Damaged`] if a guard is overwritten, and with [`Error::Unsupported`] if
/// guards are off.
impl Runtime {
    /// Whether guards are on.
    pub fn has_guards(&self) -> bool {
        self.shared.guarded().is_ok()
    }

    /// Checks the live allocation or buffer that starts at `addr`.
    pub fn check(&self, addr: u64) -> Result<()> {
        self.shared.guarded()?.check(addr)
    }

    /// Checks all live allocations and buffers. First it empties the quarantine and finishes the
    /// checks of earlier frees, whose reports go to the handler as always.
    pub fn check_all(&self) -> Result<()> {
        self.shared.guarded()?.check_all()
    }

    /// Like [`free`](Self::free), but checks first, and returns what that finds instead of reporting
    /// it. A live raw allocation is freed whatever the result.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    pub unsafe fn free_checked(&self, addr: u64) -> Result<()> {
        match self.shared.guarded() {
            Ok(inspection) => inspection.free_checked(addr, Owner::Raw, Users::default()),
            // SAFETY: the caller's contract.
            Err(error) => unsafe { self.free(addr) }.and(Err(error)),
        }
    }
}

/// The memory that the runtime holds, free or not.
impl Runtime {
    /// The region that holds `addr`, if it is this runtime's device memory or in its host pools.
    pub fn describe(&self, addr: u64) -> Option<Region> {
        self.shared.pool.regions().describe(addr).or_else(|| self.shared.host_pools.describe(addr))
    }

    /// Its regions of device memory, by address. A page that has moved is listed at each of its
    /// addresses. With `cuda-malloc-async`, each allocation counts as a region.
    pub fn regions(&self) -> Vec<Region> {
        self.shared.pool.regions().all()
    }

    /// Its device memory as blocks and holes, by address. For bindings.
    #[doc(hidden)]
    pub fn extents(&self) -> Vec<crate::pool::Extent> {
        self.shared.pool.extents()
    }

    /// Adds a visitor of its device memory, which first hears of the regions that there are. From
    /// now on pages do not move. Fails with `cuda-malloc-async`.
    pub fn add_visitor(&self, visitor: impl RegionVisitor) -> Result<()> {
        self.shared.pool.add_visitor(Some(&(Arc::new(visitor) as Visitor)))
    }
}

/// The report of `tightfit explain`, on the blocks that are live now. Neither call waits for the device.
impl Runtime {
    /// Says whether memory is leaking or held by pending frees, and what holds it.
    pub fn explain(&self) -> Explanation {
        self.shared.pool.notice_finished_frees();
        Explanation::of(&self.shared.pool, self.allocations(), None)
    }

    /// Says why a request failed. Call it before the job's buffers are dropped, or from a
    /// [spill hook](RuntimeBuilder::spill_hook).
    pub fn explain_failure(&self, failure: &OutOfMemory) -> Explanation {
        Explanation::of(&self.shared.pool, self.allocations(), Some(failure))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("device", &self.device_info().name).finish_non_exhaustive()
    }
}
