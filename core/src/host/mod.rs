//! Host memory: a pinned and a plain pool for each NUMA node, usable with or without a runtime.

mod buffer;
mod cache;
mod pool;
mod source;
mod system;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

pub use buffer::HostBuffer;
pub use cache::HostStats;
pub use pool::HostPool;

use crate::base::addr::mib;
use crate::base::error::Result;
use crate::base::opaque_debug;
use crate::base::sync::Lock;
use crate::device::DeviceMemory;
use crate::vm::regions::{Place, Region, RegionVisitor, Regions, Visitor, refuse_visitor};
use cache::Policy;
use source::{Pinning, Source};

/// A pinned and a plain [`HostPool`] for each NUMA node, each made on first use. Clones are the same
/// pools.
///
/// ```
/// let pools = tightfit_core::HostPools::builder().build();
/// let pool = pools.pinned(None);
/// assert_eq!(pool.why_plain(), Some("there is no device to pin for"));
/// assert_eq!(pool.copy_of(&[1, 2, 3])?[..], [1, 2, 3]);
/// # Ok::<(), tightfit_core::Error>(())
/// ```
#[derive(Clone)]
pub struct HostPools {
    settings: HostPoolsBuilder,
    state: Arc<Lock<State>>,
}

#[derive(Default)]
struct State {
    /// With whether each was asked for as pinned.
    pools: Vec<(bool, HostPool)>,
    /// With the node of each.
    visitors: Vec<(u32, Visitor)>,
}

impl HostPools {
    /// Starts to configure the pools.
    pub fn builder() -> HostPoolsBuilder {
        let policy =
            Policy { limit: u64::MAX, cache_cap: mib(512), cache_grows: true, power_of_two: false };
        HostPoolsBuilder { device: None, pinning: true, policy }
    }

    /// The pinned pool that prefers `node`, or has no preference. Without a device that can pin, or
    /// with pinning off, it gives plain memory and says so in [`HostPool::why_plain`].
    pub fn pinned(&self, node: Option<u32>) -> HostPool {
        let pinning = match &self.settings.device {
            _ if !self.settings.pinning => Err("pinning is switched off"),
            None => Err("there is no device to pin for"),
            Some(device) if device.pinned_memory().is_none() => Err("the device cannot pin memory"),
            Some(device) => Ok(device.clone()),
        };
        self.get(true, pinning, node)
    }

    /// The plain pool that prefers `node`, or has no preference.
    pub fn plain(&self, node: Option<u32>) -> HostPool {
        self.get(false, Err("it is the plain pool"), node)
    }

    fn get(&self, pinned: bool, pinning: Pinning, node: Option<u32>) -> HostPool {
        self.state.with(|State { pools, visitors }| {
            let known =
                pools.iter().position(|(kind, pool)| *kind == pinned && pool.numa_node() == node);
            let index = known.unwrap_or_else(|| {
                let own = visitors.iter().filter(|(own, _)| *own == node.unwrap_or(0));
                let own = own.map(|(_, visitor)| visitor.clone()).collect();
                let regions = Arc::new(Regions::new(Place::Host, node, pinning.is_ok(), own));
                let source = Source { pinning, node, regions };
                pools.push((pinned, HostPool::new(source, self.settings.policy)));
                pools.len() - 1
            });
            pools[index].1.clone()
        })
    }

    /// Adds a visitor to a node's pools, now or when they are made. It first hears of the regions
    /// that they have. Pools with no preference count as node 0.
    pub fn add_visitor(&self, node: u32, visitor: impl RegionVisitor) -> Result<()> {
        refuse_visitor().map(|()| self.share_visitor(node, &(Arc::new(visitor) as Visitor)))
    }

    pub(crate) fn share_visitor(&self, node: u32, visitor: &Visitor) {
        let pools = self.state.with(|state| {
            state.visitors.push((node, visitor.clone()));
            state.pools.clone()
        });
        let own = pools.iter().filter(|(_, pool)| pool.numa_node().unwrap_or(0) == node);
        own.for_each(|(_, pool)| pool.regions().add_visitor(visitor));
    }

    /// The region that holds `addr`, if it is memory of one of the pools.
    pub fn describe(&self, addr: u64) -> Option<Region> {
        let pools = self.state.with(|state| state.pools.clone());
        pools.iter().find_map(|(_, pool)| pool.regions().describe(addr))
    }
}

opaque_debug!(HostPools);

/// Configures [`HostPools`]. The sizes apply to each pool by itself.
#[derive(Clone)]
#[must_use]
pub struct HostPoolsBuilder {
    device: Option<Arc<dyn DeviceMemory>>,
    pinning: bool,
    policy: Policy,
}

impl HostPoolsBuilder {
    /// The device to pin memory for.
    pub fn device(self, device: impl DeviceMemory) -> Self {
        self.shared_device(Arc::new(device))
    }

    pub(crate) fn shared_device(self, device: Arc<dyn DeviceMemory>) -> Self {
        Self { device: Some(device), ..self }
    }

    /// With `false`, the pinned pools give plain memory.
    pub fn pinning(self, pinning: bool) -> Self {
        Self { pinning, ..self }
    }

    pub(crate) fn is_pinning(&self) -> bool {
        self.pinning
    }

    /// A pool never takes more than this from the system. The default is no limit.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.policy.limit = bytes;
        self
    }

    /// A pool keeps at most this much wholly free memory, and gives back the least recently used.
    /// The default is 512 MiB.
    pub fn cache_cap(mut self, bytes: u64) -> Self {
        self.policy.cache_cap = bytes;
        self
    }

    /// By default the cap rises when a pool is asked for what it has just given back. With `false` it
    /// stays.
    pub fn cache_grows(mut self, grows: bool) -> Self {
        self.policy.cache_grows = grows;
        self
    }

    /// With `true`, sizes are rounded up to a power of two: more hits, for up to twice the memory.
    pub fn power_of_two(mut self, rounded: bool) -> Self {
        self.policy.power_of_two = rounded;
        self
    }

    /// Makes the pools. They reserve nothing yet.
    pub fn build(self) -> HostPools {
        HostPools { settings: self, state: Arc::default() }
    }
}

impl fmt::Debug for HostPoolsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPoolsBuilder").field("pinning", &self.pinning).finish_non_exhaustive()
    }
}
