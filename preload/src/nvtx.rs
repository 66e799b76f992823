//! Describes the pool to compute-sanitizer, which would otherwise take all of it for one valid
//! allocation. Each region of the pool becomes an NVTX heap, and each block a region in that heap.
//!
//! The sanitizer wants a heap to be one allocation of the driver, with its blocks wholly inside.
//! Pages do not meet that, so the runtime's builder must pass through [`customize`].

mod tool;

use std::collections::BTreeMap;
use std::io::{Write, stderr};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tightfit::{AllocatorKind, Region, RegionVisitor, Runtime, RuntimeBuilder, Settings};
use tool::{Heap, Tool};

static TOOL: OnceLock<Tool> = OnceLock::new();
/// The end and the handle of each, by its start.
static HEAPS: Mutex<BTreeMap<u64, (u64, Heap)>> = Mutex::new(BTreeMap::new());

fn heaps() -> MutexGuard<'static, BTreeMap<u64, (u64, Heap)>> {
    HEAPS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn heap_at(address: u64) -> Option<Heap> {
    let (_, &(end, heap)) = heaps().range(..=address).next_back()?;
    (address < end).then_some(heap)
}

/// Nsight's profilers set the same variable, and must measure the pool as it really is.
fn attach() -> Option<Tool> {
    let library = std::env::var_os("NVTX_INJECTION64_PATH")?;
    let library = Path::new(&library);
    library.file_name()?.to_str()?.contains("sanitizer").then(|| Tool::load(library))?
}

/// The last step for a runtime's builder, after the driver is initialized. It changes nothing unless
/// the program runs under compute-sanitizer. Then it overrides `TIGHTFIT` where that would need
/// pages, or would write outside of live blocks as guards do.
pub fn customize(builder: RuntimeBuilder) -> RuntimeBuilder {
    // A bad variable is the builder's to report.
    let Ok(settings) = Settings::from_env() else { return builder };
    if TOOL.get().or_else(|| attach().map(|tool| TOOL.get_or_init(|| tool))).is_none() {
        return builder;
    }
    let builder = builder.settings(&settings).ignore_environment();
    builder.virtual_memory(false).overflow(0).guard(false).poison(false).quarantine(0)
}

struct Heaps(&'static Tool);

impl RegionVisitor for Heaps {
    fn gained(&self, &Region { address, size, .. }: &Region) {
        let heap = self.0.add_heap(address, size);
        heaps().extend(heap.map(|heap| (address, (address + size, heap))));
    }

    fn releasing(&self, region: &Region) {
        let known = heaps().remove(&region.address);
        known.into_iter().for_each(|(_, heap)| self.0.remove_heap(heap));
    }
}

/// To be called before the runtime's first block. The sanitizer knows by itself the blocks of the
/// kinds that leave each to the driver.
pub fn follow(runtime: &Runtime) {
    if let Some(tool) = TOOL.get()
        && matches!(runtime.allocator(), AllocatorKind::BestFit | AllocatorKind::Region)
        && let Err(error) = runtime.add_visitor(Heaps(tool))
    {
        let _ = writeln!(stderr(), "tightfit: the sanitizer will not see the blocks: {error}");
    }
}

#[inline]
pub fn is_on() -> bool {
    TOOL.get().is_some()
}

#[inline]
pub fn allocated(address: u64, bytes: u64) {
    if let Some(tool) = TOOL.get() {
        heap_at(address).into_iter().for_each(|heap| tool.add_block(heap, address, bytes));
    }
}

/// Called before the memory can be handed out again.
#[inline]
pub fn freed(address: u64) {
    if let Some(tool) = TOOL.get().filter(|_| heap_at(address).is_some()) {
        tool.remove_block(address);
    }
}
