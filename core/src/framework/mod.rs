//! A runtime as the allocator of a framework such as PyTorch, under that framework's rules. For bindings.
//!
//! | File | Job |
//! |---|---|
//! | this one | Its blocks, and its figures |
//! | `stream` | Its streams, and for how long they may be touched |
//! | `checkpoint` | Taking a private pool back to an earlier state |
//! | `share` | Blocks in other processes |
//! | `pinned` | Its pinned host memory |
//! | `driver`, `quota` | The same under the driver's own rules, for `tightfit run` |

mod checkpoint;
mod driver;
mod pinned;
mod quota;
mod share;
mod stream;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::panic::Location;

pub use checkpoint::Checkpoint;
pub use driver::{Block, DriverHeap};
pub use pinned::Pinned;
pub use quota::Quota;
pub use share::{Imported, SharedLayout};
pub use stream::FrameworkStream;
use stream::Leases;

use crate::arena::Owner;
use crate::base::addr::QUANTUM;
use crate::base::error::Result;
pub use crate::base::tally::Tally;
use crate::device::DeviceStream;
use crate::handles::private::PrivatePool;
pub use crate::pool::Usage;
use crate::runtime::Runtime;
use crate::vm::regions::RegionVisitor;

/// A framework's part of a runtime. What one of its streams frees stays with that stream, until memory
/// runs short or is trimmed: the whole device is then waited for.
pub struct Framework {
    runtime: Runtime,
    leases: Leases,
}

/// Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Figures {
    /// The framework's own blocks: all, those of up to 1 MiB, and the larger ones. The rest is the pool's.
    pub usage: [Usage; 3],
    pub reserved: Tally,
    /// Pages and plain regions.
    pub regions: Tally,
    /// How often a request has waited on the host for frees.
    pub retries: u64,
    /// How often the whole device was waited for.
    pub barriers: u64,
}

impl Framework {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, leases: Leases::default() }
    }

    /// A stream that `is_permanent` is never destroyed. Any other must be valid during each call that
    /// names it, and until the blocks that it was [recorded](Self::record_stream) for are freed. With
    /// a debugging layer or another kind than best fit, also until those that it allocated are.
    pub fn stream(
        &self,
        stream: Arc<dyn DeviceStream>,
        is_permanent: bool,
    ) -> Result<FrameworkStream> {
        FrameworkStream::new(&self.runtime, stream, is_permanent)
    }

    /// Zero bytes give address 0.
    #[inline]
    #[track_caller]
    pub fn allocate(
        &self,
        on: &FrameworkStream,
        pool: Option<&PrivatePool>,
        bytes: u64,
    ) -> Result<u64> {
        on.stream.check_runtime(&self.runtime.shared)?;
        let warm = pool.is_none().then(|| on.stream.allocate_warm(Owner::Framework, bytes));
        match warm.flatten() {
            Some(addr) => Ok(addr),
            None => self.allocate_fully(on, pool, bytes),
        }
    }

    #[cold]
    #[track_caller]
    fn allocate_fully(
        &self,
        on: &FrameworkStream,
        pool: Option<&PrivatePool>,
        bytes: u64,
    ) -> Result<u64> {
        let (lease, caller) = (on.lease()?, Location::caller());
        let allocated = match pool {
            None => on.stream.allocate_as(Owner::Framework, None, (bytes, QUANTUM), caller),
            Some(pool) => pool.allocate_as(Owner::Framework, &on.stream, (bytes, QUANTUM), caller),
        };
        match (lease, &allocated) {
            // Such a free queues work or an event on the block's own stream.
            (Some(lease), Ok(addr @ 1..)) if !self.runtime.shared.is_plain => {
                self.leases.hold(*addr, lease);
            }
            (lease, _) => self.leases.end(lease),
        }
        allocated
    }

    /// The block's free will also wait for `user`, which may be a stream of another device.
    pub fn record_stream(&self, addr: u64, user: &FrameworkStream) -> Result<()> {
        if self.runtime.shared.pool.mark_use(addr, Owner::Framework, &user.stream.timeline)? {
            user.lease()?.into_iter().for_each(|lease| self.leases.hold(addr, lease));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Runtime::free`].
    #[inline]
    pub unsafe fn free(&self, addr: u64) -> Result<()> {
        self.leases.ending_with(addr, || self.runtime.shared.free(addr, Owner::Framework))
    }

    /// Lets go of the streams that a capture had kept the runtime from letting go of.
    pub fn after_capture(&self) {
        self.leases.retry();
    }

    /// Like [`Runtime::set_limit`], but a limit of 0 holds too.
    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        self.runtime.apply_limit(bytes)
    }

    pub fn figures(&self) -> Figures {
        let pool = &self.runtime.shared.pool;
        let (usage, (retries, barriers)) = (pool.account().0, pool.waits());
        Figures {
            usage,
            reserved: pool.reserved(),
            regions: pool.regions().count(),
            retries,
            barriers,
        }
    }

    /// Waits for all work on the device, also that of streams which the pool does not know.
    pub fn synchronize(&self) -> Result<()> {
        let pool = &self.runtime.shared.pool;
        pool.observe(pool.await_device())
    }

    /// Whether its memory is in pages. If not, each block lies in one plain region.
    pub fn is_paged(&self) -> bool {
        self.runtime.shared.pool.config.paged
    }

    /// `observer` hears of each later page or plain region, at its home address alone. Pages still move.
    pub fn observe_regions(&self, observer: impl RegionVisitor) {
        self.runtime.shared.pool.regions().add_observer(Arc::new(observer));
    }

    /// From now on no page moves, because somebody registers them by their addresses.
    pub fn stop_moves(&self) -> Result<()> {
        if self.is_paged() { self.runtime.shared.pool.add_visitor(None) } else { Ok(()) }
    }

    /// The [id](PrivatePool::id) of the private pool that a live block is in.
    pub fn private_pool_of(&self, addr: u64) -> Option<u64> {
        self.runtime.shared.pool.private_pool_of(addr)
    }

    /// The home addresses of a live block whose pages have moved, in order. None for any other.
    pub fn moved_from(&self, addr: u64) -> Vec<Range<u64>> {
        let homes = self.runtime.shared.pool.homes(addr).filter(|homes| homes[0].start != addr);
        homes.into_iter().flatten().map(|home| home.start..home.end).collect()
    }
}
