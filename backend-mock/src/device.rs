//! The device, its builder, and the controls that a test has over it.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tightfit_core::backend::{
    DeviceInfo, DeviceMemory, DeviceResult, DeviceStream, DriverPool, DriverPools, HostPages,
    PinnedMemory, Streams, Usage, VirtualMemory,
};
use tightfit_core::{DeviceErrorKind, gib, mib};

use crate::driver::Driver;
use crate::error::{CallError, Violation};
use crate::machine::Machine;
use crate::pool::Pool;
use crate::space::{Geometry, MIN_ALIGNMENT, Space};
use crate::stream::Stream;

/// Configures a [`Device`]. The defaults resemble an H100.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    capacity: u64,
    host_capacity: u64,
    granularity: u64,
    address_capacity: u64,
    pack_regions: bool,
    seed: u64,
    virtual_memory: bool,
    host_pages: bool,
    peer_access: bool,
    streams: bool,
    pinned_memory: bool,
    driver_pools: bool,
    ordinal: usize,
    numa_node: Option<u32>,
    detect_races: bool,
}

impl Builder {
    /// Bytes of memory. The default is 80 GiB.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Bytes of host memory that there are for host pages. The default is 1 TiB.
    pub fn host_capacity(self, host_capacity: u64) -> Self {
        Self { host_capacity, ..self }
    }

    /// The step of pages, and of the addresses of regions: a power of two, at least 256. The default
    /// is 2 MiB.
    pub fn granularity(self, granularity: u64) -> Self {
        Self { granularity, ..self }
    }

    /// Bytes of addresses that can be reserved at once. The default is 128 TiB.
    pub fn address_capacity(self, address_capacity: u64) -> Self {
        Self { address_capacity, ..self }
    }

    /// With `true`, places regions back to back in steps of 256 bytes, as a driver places small
    /// ones. Only a region whose size is a multiple of the granularity is still aligned to that.
    #[doc(hidden)]
    pub fn pack_regions(self, pack_regions: bool) -> Self {
        Self { pack_regions, ..self }
    }

    /// Chooses the order in which streams run. The same calls and seed give the same run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// With `false`, offers plain regions only.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory, ..self }
    }

    /// With `false`, cannot make pages in host memory, like an old driver.
    pub fn host_pages(self, host_pages: bool) -> Self {
        Self { host_pages, ..self }
    }

    /// With `true`, copies directly from other mocks that have it too.
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access, ..self }
    }

    /// With `false`, offers the runtime no streams, like a simple DMA engine.
    pub fn streams(self, streams: bool) -> Self {
        Self { streams, ..self }
    }

    /// With `false`, cannot pin host memory.
    pub fn pinned_memory(self, pinned_memory: bool) -> Self {
        Self { pinned_memory, ..self }
    }

    /// With `false`, has no stream-ordered pool, like an old driver.
    pub fn driver_pools(self, driver_pools: bool) -> Self {
        Self { driver_pools, ..self }
    }

    /// The number that it claims among the machine's devices. The default is 0.
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal, ..self }
    }

    /// The NUMA node that it claims to be near. By default it names none.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// With `false`, a race silently does its damage, as on a real device.
    pub fn detect_races(self, detect_races: bool) -> Self {
        Self { detect_races, ..self }
    }

    /// Makes the device.
    pub fn build(self) -> Device {
        static DEVICES: AtomicU64 = AtomicU64::new(0);
        let serial = DEVICES.fetch_add(1, Ordering::Relaxed);
        let geometry = Geometry {
            capacity: self.capacity,
            host_capacity: self.host_capacity,
            granularity: self.granularity,
            address_capacity: self.address_capacity,
            region_alignment: if self.pack_regions { MIN_ALIGNMENT } else { self.granularity },
        };
        let machine = Machine::new(Space::new(serial, geometry), self.seed, self.detect_races);
        let process = std::process::id();
        Device { driver: Arc::new(Driver::new(machine)), settings: self, process }
    }
}

/// A simulated GPU. Clones are the same device, so keep one to control it while a runtime uses it.
#[derive(Clone)]
pub struct Device {
    driver: Arc<Driver>,
    settings: Builder,
    process: u32,
}

impl Device {
    /// A device with the default settings.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts to configure a device.
    pub fn builder() -> Builder {
        Builder {
            capacity: gib(80),
            host_capacity: gib(1024),
            granularity: mib(2),
            address_capacity: 1 << 47,
            pack_regions: false,
            seed: 0,
            virtual_memory: true,
            host_pages: true,
            peer_access: false,
            streams: true,
            pinned_memory: true,
            driver_pools: true,
            ordinal: 0,
            numa_node: None,
            detect_races: true,
        }
    }

    /// Creates a stream, as a program would through its own driver bindings.
    pub fn stream(&self) -> Stream {
        Stream::new(&self.driver, self.driver.control(Machine::create_stream), 0)
    }

    /// Runs all work that is not held, and returns the first misuse so far. End every test with it.
    pub fn check(&self) -> Result<(), Violation> {
        self.driver.control(|machine| {
            while machine.step_any() {}
            machine.first_violation()
        })
    }

    /// Lets `skip` more calls pass, and fails the next with `kind`. A loss is permanent.
    pub fn inject(&self, skip: u64, kind: DeviceErrorKind) {
        self.driver.control(|m| m.faults.insert(m.space.usage.calls.saturating_add(skip), kind));
    }

    /// Cancels the injected faults that have not happened yet, and returns how many there were.
    pub fn cancel_faults(&self) -> usize {
        self.driver.control(|machine| std::mem::take(&mut machine.faults).len())
    }

    /// Loses the device now. Every waiter wakes, and every call fails.
    pub fn lose(&self) {
        self.driver.control(|machine| machine.lose("lost on purpose".into()));
    }

    /// How long the work that has run would have taken, at 3,000 GB/s in the device's pages and 50 in
    /// the host's.
    #[doc(hidden)]
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.driver.control(|machine| machine.space.picoseconds) / 1000)
    }

    /// Calls and bytes so far. The controls, such as this one, do not count as calls.
    pub fn usage(&self) -> Usage {
        self.driver.control(|machine| machine.space.usage)
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("settings", &self.settings).finish_non_exhaustive()
    }
}

// SAFETY: `Space` never hands out an address that is in use, and blocking copies run at once.
unsafe impl DeviceMemory for Device {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("mock", self.settings.capacity, self.settings.granularity);
        (info.numa_node, info.ordinal) = (self.settings.numa_node, self.settings.ordinal);
        info.region_step = 1;
        info
    }

    fn allocate(&self, size: u64) -> DeviceResult<u64> {
        self.driver.call("allocate", |machine| machine.space.allocate(size))
    }

    unsafe fn release(&self, addr: u64, size: u64) -> DeviceResult<()> {
        self.driver.call("release", |machine| machine.space.release(addr, size, &machine.host))
    }

    unsafe fn read(&self, addr: u64, into: &mut [u8]) -> DeviceResult<()> {
        self.driver.call("read", |m| {
            Ok(m.execute_on_host("read", |memory| memory.read_into(addr, into)))
        })?
    }

    unsafe fn write(&self, addr: u64, from: &[u8]) -> DeviceResult<()> {
        self.driver
            .call("write", |m| Ok(m.execute_on_host("write", |memory| memory.write(addr, from))))?
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.settings.virtual_memory.then_some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.settings.streams.then_some(self)
    }

    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        self.settings.pinned_memory.then_some(self)
    }

    fn driver_pools(&self) -> Option<&dyn DriverPools> {
        self.settings.driver_pools.then_some(self)
    }

    fn enable_peer_access(&self, peer: &dyn DeviceMemory) -> DeviceResult<bool> {
        let peer = (peer as &dyn std::any::Any).downcast_ref::<Self>();
        Ok(self.settings.peer_access
            && self.settings.streams
            && peer.is_some_and(|peer| peer.settings.peer_access))
    }

    /// The peer is read at once, and reports any work that still writes there.
    unsafe fn copy_from_peer(
        &self,
        stream: &dyn DeviceStream,
        to: u64,
        (peer, from): (&dyn DeviceMemory, u64),
        len: u64,
    ) -> DeviceResult<()> {
        let own = (stream as &dyn std::any::Any).downcast_ref::<Stream>();
        let why = "there is no peer access";
        let own = own.filter(|_| self.enable_peer_access(peer) == Ok(true));
        let own = own.ok_or(tightfit_core::DeviceError::new(DeviceErrorKind::Failed, why))?;
        let mut bytes = vec![0; len as usize];
        // SAFETY: the caller's contract.
        unsafe { peer.read(from, &mut bytes) }?;
        own.launch("peer copy", move |memory| memory.write(to, &bytes))
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.usage())
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

// SAFETY: ranges come from the same addresses as regions, and every mapping reaches its page.
unsafe impl VirtualMemory for Device {
    fn reserve(&self, size: u64) -> DeviceResult<u64> {
        self.driver.call("reserve", |machine| machine.space.reserve(size))
    }

    unsafe fn unreserve(&self, addr: u64, size: u64) -> DeviceResult<()> {
        self.driver.call("unreserve", |machine| machine.space.unreserve(addr, size))
    }

    fn create_page(&self, size: u64) -> DeviceResult<u64> {
        self.driver.call("create_page", |machine| machine.space.create_page(size))
    }

    unsafe fn release_page(&self, page: u64, size: u64) -> DeviceResult<()> {
        self.driver.call("release_page", |machine| machine.space.release_page(page, size, false))
    }

    unsafe fn map(&self, addr: u64, size: u64, page: u64) -> DeviceResult<()> {
        self.driver.call("map", |machine| machine.space.map(addr, size, page))
    }

    unsafe fn unmap(&self, addr: u64, size: u64) -> DeviceResult<()> {
        self.driver.call("unmap", |machine| machine.space.unmap(addr, size, &machine.host))
    }

    fn host_pages(&self) -> Option<&dyn HostPages> {
        self.settings.host_pages.then_some(self)
    }

    /// A pipe that holds the page's name, so only this very device can import it.
    #[cfg(unix)]
    unsafe fn export_page(&self, page: u64) -> DeviceResult<i32> {
        self.driver.call("export_page", |machine| {
            let name = machine.space.name_of(page)?;
            let pipe = std::io::pipe().and_then(|(reader, mut writer)| {
                std::io::Write::write_all(&mut writer, &name.to_le_bytes()).map(|()| reader)
            });
            let reader = pipe.map_err(|error| CallError::OutOfMemory(error.to_string()))?;
            Ok(std::os::fd::IntoRawFd::into_raw_fd(reader))
        })
    }

    #[cfg(unix)]
    unsafe fn import_page(&self, descriptor: i32, size: u64) -> DeviceResult<u64> {
        self.driver.call("import_page", |machine| {
            // SAFETY: the caller vouches that it is open.
            let own =
                unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
            let mut name = [0; 8];
            own.and_then(|own| std::io::Read::read_exact(&mut std::fs::File::from(own), &mut name))
                .map_err(|error| CallError::Invalid(format!("no page was exported: {error}")))?;
            machine.space.retain_page(u64::from_le_bytes(name), size)
        })
    }
}

// SAFETY: a host page differs from another only in what it is charged to.
unsafe impl HostPages for Device {
    fn create_host_page(&self, size: u64) -> DeviceResult<u64> {
        self.driver.call("create_host_page", |machine| machine.space.create_host_page(size))
    }

    unsafe fn release_host_page(&self, page: u64, size: u64) -> DeviceResult<()> {
        self.driver
            .call("release_host_page", |machine| machine.space.release_page(page, size, true))
    }

    fn host_memory_left(&self) -> Option<u64> {
        Some(self.driver.control(|machine| machine.space.host_left()))
    }

    fn device_memory_left(&self) -> DeviceResult<Option<u64>> {
        self.driver.call("device_memory_left", |machine| Ok(Some(machine.space.device_left())))
    }

    fn clock(&self) -> Option<u64> {
        Some(self.busy_time().as_nanos() as u64)
    }
}

impl DriverPools for Device {
    fn create_pool(&self, limit: Option<u64>) -> DeviceResult<Box<dyn DriverPool>> {
        Ok(Box::new(Pool::create(&self.driver, limit)?))
    }
}

// SAFETY: pinning is only written down.
unsafe impl PinnedMemory for Device {
    unsafe fn pin(&self, start: NonNull<u8>, len: usize) -> DeviceResult<u64> {
        self.driver.call("pin", |machine| machine.space.pin(start.addr().get(), len))
    }

    unsafe fn unpin(&self, start: NonNull<u8>, len: usize) -> DeviceResult<()> {
        self.driver.call("unpin", |machine| machine.space.unpin(start.addr().get(), len))
    }
}

// SAFETY: `owns` accepts only streams of this very machine, and `synchronize` runs all its queues.
unsafe impl Streams for Device {
    fn create(&self) -> DeviceResult<Arc<dyn DeviceStream>> {
        self.create_with_priority(0)
    }

    fn create_with_priority(&self, priority: i32) -> DeviceResult<Arc<dyn DeviceStream>> {
        let id = self.driver.call("create_stream", |machine| Ok(machine.create_stream()))?;
        Ok(Arc::new(Stream::new(&self.driver, id, priority)))
    }

    fn owns(&self, stream: &dyn DeviceStream) -> bool {
        (stream as &dyn Any).downcast_ref::<Stream>().is_some_and(|own| own.is_on(&self.driver))
    }

    fn synchronize(&self) -> DeviceResult<()> {
        let ends = self.driver.call("synchronize_device", |machine| {
            machine.captures.forbid_all("wait for the whole device")?;
            Ok(machine.schedule.ends())
        })?;
        ends.iter().try_for_each(|(epoch, clock)| self.driver.run_until(*epoch, clock))
    }
}
