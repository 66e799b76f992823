//! One runtime for each device of a machine and one set of host pools, each made on first use.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use crate::base::addr::ByteSize;
use crate::base::error::{DeviceErrorKind, Error, Result};
use crate::base::once::OnceMap;
use crate::base::sync::Lock;
use crate::device::{DeviceMemory, Platform};
use crate::host::{HostPools, HostPoolsBuilder};
use crate::runtime::Runtime;
use crate::runtime::builder::RuntimeBuilder;
use crate::runtime::settings::Settings;
use crate::vm::regions::{Region, RegionVisitor, Visitor, refuse_visitor};

/// A share of one GPU that acts as a device of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualDevice {
    gpu: usize,
    limit: u64,
    priority: i32,
}

impl VirtualDevice {
    /// At most `limit` bytes of the GPU with this ordinal in its backend.
    pub fn new(gpu: usize, limit: u64) -> Self {
        Self { gpu, limit, priority: 0 }
    }

    /// See [`RuntimeBuilder::stream_priority`].
    #[must_use]
    pub fn stream_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }
}

/// Configures a [`Registry`]. The variable `TIGHTFIT` wins over what is set here.
#[derive(Clone, Debug)]
#[must_use]
pub struct RegistryBuilder {
    visible: Option<Vec<usize>>,
    virtuals: Vec<VirtualDevice>,
    host: HostPoolsBuilder,
    settings: Settings,
    reads_environment: bool,
}

impl RegistryBuilder {
    /// The GPUs to use, by their ordinals in the backend, in the order in which to number them. The
    /// default is all.
    pub fn visible_devices(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        Self { visible: Some(ordinals.into_iter().collect()), ..self }
    }

    /// Each GPU that is named here appears as these shares of it, and not as itself.
    pub fn virtual_devices(self, devices: impl IntoIterator<Item = VirtualDevice>) -> Self {
        Self { virtuals: devices.into_iter().collect(), ..self }
    }

    /// Configures the host pools, which all runtimes share.
    pub fn host_settings(self, host: HostPoolsBuilder) -> Self {
        Self { host, ..self }
    }

    /// Settings for the registry and for each of its runtimes. They win over the other methods.
    pub fn settings(self, settings: &Settings) -> Self {
        Self { settings: settings.clone(), ..self }
    }

    /// Leaves the variable `TIGHTFIT` unread.
    pub fn ignore_environment(self) -> Self {
        Self { reads_environment: false, ..self }
    }

    /// The `backend` that the settings name, if any. For the `tightfit` crate.
    #[doc(hidden)]
    pub fn backend(&self) -> Result<Option<&'static str>> {
        Ok(Settings::ambient(self.reads_environment)?.backend.or(self.settings.backend))
    }

    /// Makes a registry of a platform's devices. It opens none yet. Without a driver it has no
    /// devices, and its host pools give plain memory.
    pub fn build(mut self, platform: impl Platform) -> Result<Registry> {
        let layers = [self.settings, Settings::ambient(self.reads_environment)?];
        for settings in &layers {
            self.visible = settings.devices.clone().or(self.visible);
            self.virtuals = settings.virtual_devices.clone().unwrap_or(self.virtuals);
            self.host = settings.apply_to_host(self.host);
        }
        let (count, unavailable) = match platform.device_count() {
            Err(error) if error.kind() == DeviceErrorKind::Unavailable => (0, Some(error.into())),
            other => (other?, None),
        };
        let visible = self.visible.unwrap_or_else(|| (0..count).collect());
        let refuse = |why: alloc::string::String| Err(Error::BadSetting(why.into()));
        for (index, gpu) in visible.iter().enumerate() {
            if visible[..index].contains(gpu) {
                return refuse(format!("devices: GPU {gpu} is listed twice"));
            } else if *gpu >= count {
                let why = format!("devices: there is no GPU {gpu}; the machine has {count}");
                return unavailable.map_or_else(|| refuse(why), Err);
            }
        }
        if let Some(share) = self.virtuals.iter().find(|share| !visible.contains(&share.gpu)) {
            return refuse(format!("virtual_devices: GPU {} is absent or not visible", share.gpu));
        }
        let mut devices = Vec::new();
        for gpu in visible {
            let mut shares = self.virtuals.iter().filter(|share| share.gpu == gpu).peekable();
            devices.extend(shares.peek().is_none().then_some((gpu, None)));
            devices.extend(shares.map(|share| (gpu, Some(*share))));
        }
        let (platform, made, known) = (Box::new(platform), OnceMap::new(), Lock::default());
        Ok(Registry { platform, unavailable, devices, layers, host: self.host, made, known })
    }
}

#[derive(Clone, Copy)]
enum Scope {
    Device(usize),
    Node(u32),
}

impl Scope {
    fn includes(self, device: usize, runtime: &Runtime) -> bool {
        match self {
            Self::Device(wanted) => wanted == device,
            Self::Node(node) => runtime.device_info().numa_node.unwrap_or(0) == node,
        }
    }
}

type Customizer = Arc<dyn Fn(usize, RuntimeBuilder) -> RuntimeBuilder + Send + Sync>;

/// A thing is entered here in the critical section that reads the visitors, and a visitor in the one
/// that reads the things, so each pair meets exactly once.
#[derive(Default)]
struct Known {
    runtimes: Vec<(usize, Runtime)>,
    host: Option<HostPools>,
    visitors: Vec<(Scope, Visitor)>,
    customizers: Vec<Customizer>,
}

/// One runtime for each device and one set of host pools, each made on first use.
/// `tightfit::registry()` is the process's own.
pub struct Registry {
    platform: Box<dyn Platform>,
    /// Why there is no device at all.
    unavailable: Option<Error>,
    /// The GPU behind each, and its share of it.
    devices: Vec<(usize, Option<VirtualDevice>)>,
    /// The later wins.
    layers: [Settings; 2],
    host: HostPoolsBuilder,
    made: OnceMap,
    known: Lock<Known>,
}

impl Registry {
    /// Starts to configure a registry.
    pub fn builder() -> RegistryBuilder {
        RegistryBuilder {
            visible: None,
            virtuals: Vec::new(),
            host: HostPools::builder(),
            settings: Settings::default(),
            reads_environment: true,
        }
    }

    /// How many devices are visible, virtual ones included. They are numbered from 0.
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// The first device on the GPU with this ordinal in the backend. For bindings, whose libraries
    /// number the GPUs themselves.
    #[doc(hidden)]
    pub fn device_on(&self, gpu: usize) -> Result<usize> {
        let why = || format!("there is no GPU {gpu}, or the setting `devices` leaves it out");
        let found = self.devices.iter().position(|(own, _)| *own == gpu);
        found.ok_or_else(|| {
            self.unavailable.clone().unwrap_or_else(|| Error::BadSetting(why().into()))
        })
    }

    fn entry(&self, device: usize) -> Result<(usize, Option<VirtualDevice>)> {
        let unknown = Error::UnknownDevice { device, count: self.devices.len() };
        self.devices.get(device).copied().ok_or_else(|| self.unavailable.clone().unwrap_or(unknown))
    }

    fn open(&self, gpu: usize) -> Result<Arc<dyn DeviceMemory>> {
        let opened = self.made.get_or_make(gpu, || self.platform.open(gpu))?;
        Ok((*opened).clone())
    }

    /// The device's runtime. Of threads that race, one makes it and the others wait.
    pub fn runtime(&self, device: usize) -> Result<Runtime> {
        let (gpu, share) = self.entry(device)?;
        if let Err(refusal) = refuse_visitor() {
            // This very thread may be making it.
            let runtimes = self.known.with(|known| known.runtimes.clone());
            let found = runtimes.into_iter().find(|(own, _)| *own == device);
            return found.map(|(_, runtime)| runtime).ok_or(refusal);
        }
        let runtime = self.made.get_or_make(device, || {
            let backend = self.open(gpu)?;
            self.check_shares(gpu, backend.info().capacity)?;
            let host = self.host_pools_for(|| Ok(Some(backend.clone())))?;
            let mut builder = RuntimeBuilder::new(backend).host_pools(host).ignore_environment();
            for customize in self.known.with(|known| known.customizers.clone()) {
                builder = customize(device, builder);
            }
            builder = self.layers.iter().fold(builder, RuntimeBuilder::settings);
            if let Some(VirtualDevice { limit, priority, .. }) = share {
                builder = builder.cap(limit).stream_priority(priority);
            }
            let runtime = builder.build()?;
            let visitors = self.known.with(|known| {
                known.runtimes.push((device, runtime.clone()));
                known.visitors.clone()
            });
            let mut own = visitors.iter().filter(|(scope, _)| scope.includes(device, &runtime));
            let visited =
                own.try_for_each(|(_, visitor)| runtime.shared.pool.add_visitor(Some(visitor)));
            if visited.is_err() {
                self.known.with(|known| known.runtimes.retain(|(other, _)| *other != device));
            }
            visited.map(|()| runtime)
        })?;
        Ok((*runtime).clone())
    }

    fn check_shares(&self, gpu: usize, capacity: u64) -> Result<()> {
        let shares = self.devices.iter().filter_map(|&(own, share)| share.filter(|_| own == gpu));
        let total = shares.fold(0, |sum: u64, share| sum.saturating_add(share.limit));
        if total <= capacity {
            return Ok(());
        }
        let (total, capacity) = (ByteSize(total), ByteSize(capacity));
        let why =
            format!("virtual_devices: GPU {gpu} has {capacity}, but its shares add up to {total}");
        Err(Error::BadSetting(why.into()))
    }

    /// The host pools of every NUMA node. They pin through the first device that was used, which is
    /// device 0 if none has been.
    pub fn host_pools(&self) -> Result<HostPools> {
        if let Err(refusal) = refuse_visitor() {
            return self.known.with(|known| known.host.clone()).ok_or(refusal);
        }
        let first = self.devices.first().filter(|_| self.host.is_pinning());
        self.host_pools_for(|| first.map(|&(gpu, _)| self.open(gpu)).transpose())
    }

    fn host_pools_for(
        &self,
        device: impl FnOnce() -> Result<Option<Arc<dyn DeviceMemory>>>,
    ) -> Result<HostPools> {
        let pools = self.made.get_or_make(0, || {
            let pools =
                device()?.into_iter().fold(self.host.clone(), HostPoolsBuilder::shared_device);
            let pools = pools.build();
            let visitors = self.known.with(|known| {
                known.host = Some(pools.clone());
                known.visitors.clone()
            });
            for (scope, visitor) in visitors {
                if let Scope::Node(node) = scope {
                    pools.share_visitor(node, &visitor);
                }
            }
            Ok::<_, Error>(pools)
        })?;
        Ok((*pools).clone())
    }

    /// Passes the builder of each runtime that is made from now on through `customize`, with its
    /// device. Settings and the variable `TIGHTFIT` still win.
    pub fn customize(
        &self,
        customize: impl Fn(usize, RuntimeBuilder) -> RuntimeBuilder + Send + Sync + 'static,
    ) {
        self.known.with(|known| known.customizers.push(Arc::new(customize)));
    }

    /// Adds a visitor to one device's runtime, now or when that is made.
    pub fn add_device_visitor(&self, device: usize, visitor: impl RegionVisitor) -> Result<()> {
        self.entry(device)?;
        self.visit(Scope::Device(device), Arc::new(visitor))
    }

    /// Adds a visitor to the host pools of a NUMA node and to the runtimes of the devices near it,
    /// now or when they are made. An unknown node counts as node 0.
    pub fn add_node_visitor(&self, node: u32, visitor: impl RegionVisitor) -> Result<()> {
        self.visit(Scope::Node(node), Arc::new(visitor))
    }

    fn visit(&self, scope: Scope, visitor: Visitor) -> Result<()> {
        refuse_visitor()?;
        let kind = self.layers.iter().rev().find_map(|layer| layer.allocator);
        kind.unwrap_or_default().allow_visitors()?;
        let (runtimes, host) = self.known.with(|known| {
            known.visitors.push((scope, visitor.clone()));
            (known.runtimes.clone(), known.host.clone())
        });
        if let (Scope::Node(node), Some(host)) = (scope, host) {
            host.share_visitor(node, &visitor);
        }
        let mut included =
            runtimes.iter().filter(|(device, runtime)| scope.includes(*device, runtime));
        included.try_for_each(|(_, runtime)| runtime.shared.pool.add_visitor(Some(&visitor)))
    }

    /// The region that holds `addr`, if it is memory of any of the runtimes or host pools.
    pub fn describe(&self, addr: u64) -> Option<Region> {
        let (runtimes, host) =
            self.known.with(|known| (known.runtimes.clone(), known.host.clone()));
        let on_device = runtimes.iter().find_map(|(_, runtime)| runtime.describe(addr));
        on_device.or_else(|| host?.describe(addr))
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("devices", &self.devices).finish_non_exhaustive()
    }
}
