//! Figures, blocks and extents, for PyTorch's statistics, snapshots and history.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};

use tightfit::framework::Figures;
use tightfit::{Error, ExtentState, Region, RegionVisitor};
use tightfit_capi::gpu::Gpu;
use tightfit_capi::status::{Out, Status, answer, report};

#[repr(C)]
struct Block {
    requested: u64,
    size: u64,
    pool: u64,
    stream: usize,
    region: usize,
    region_size: u64,
    device: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Extent {
    address: u64,
    size: u64,
    requested: u64,
    pool: u64,
    state: c_int,
    is_paged: bool,
    starts_region: bool,
}

#[repr(C)]
struct Span {
    address: u64,
    size: u64,
}

type Visit<T> = extern "C" fn(*mut c_void, &T);

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_get_figures(device: c_int, figures: Out<'_, Figures>) -> Status {
    answer("figures", figures, || {
        Ok(Gpu::if_open(device)?.map(|gpu| gpu.framework.figures()).unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_find(address: usize, block: Out<'_, Block>) -> Status {
    let address = address as u64;
    let find = |gpu: &Gpu| {
        let facts = gpu.runtime.allocation(address).ok_or(Error::UnknownAddress(address))?;
        let region = gpu.runtime.describe(address).filter(|_| !gpu.framework.is_paged());
        Ok(Block {
            requested: facts.requested_size,
            size: facts.allocated_size,
            pool: gpu.framework.private_pool_of(address).unwrap_or(0),
            stream: gpu.handle_of(facts.stream),
            region: region.map_or(0, |region| region.address as usize),
            region_size: region.map_or(0, |region| region.size),
            device: gpu.ordinal,
        })
    };
    answer("block", block, || Gpu::with_owner(address, find))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_visit_homes(
    device: c_int,
    block: usize,
    visit: Visit<Span>,
    context: *mut c_void,
) -> Status {
    report(|| {
        for home in Gpu::open(device)?.framework.moved_from(block as u64) {
            visit(context, &Span { address: home.start, size: home.end - home.start });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_visit_extents(
    device: c_int,
    visit: Visit<Extent>,
    context: *mut c_void,
) -> Status {
    report(|| {
        let Some(Gpu { runtime, framework, .. }) = Gpu::if_open(device)? else { return Ok(()) };
        let is_paged = framework.is_paged();
        let regions = if is_paged { Vec::new() } else { runtime.regions() };
        let starts: BTreeSet<u64> = regions.iter().map(|region| region.address).collect();
        for tightfit::Extent { address, size, state, private_pool, .. } in runtime.extents() {
            let block = (state == ExtentState::Live).then(|| runtime.allocation(address)).flatten();
            let state = match state {
                ExtentState::Free => 0,
                ExtentState::Pending => 1,
                ExtentState::Live => 2,
            };
            let (pool, starts_region) = (private_pool.unwrap_or(0), starts.contains(&address));
            let requested = block.as_ref().map_or(0, |block| block.requested_size);
            let whole = Extent { address, size, requested, pool, state, is_paged, starts_region };
            // Headroom is listed as free, as the statistics count it. A guard stays with its block.
            let own = block
                .filter(|_| !runtime.has_guards())
                .map_or(size, |b| b.allocated_size.min(size));
            visit(context, &Extent { size: own, ..whole });
            if own < size {
                let (address, size) = (address + own, size - own);
                let rest = Extent { address, size, requested: 0, state: 0, ..whole };
                visit(context, &Extent { starts_region: false, ..rest });
            }
        }
        Ok(())
    })
}

type Observe = extern "C" fn(device: c_int, span: Span, is_page: bool, is_gained: bool);

struct Observer(&'static Gpu, Observe);

impl Observer {
    fn tell(&self, &Region { address, size, .. }: &Region, is_gained: bool) {
        let Self(gpu, observe) = self;
        observe(gpu.ordinal, Span { address, size }, gpu.framework.is_paged(), is_gained);
    }
}

impl RegionVisitor for Observer {
    fn gained(&self, region: &Region) {
        self.tell(region, true);
    }

    fn releasing(&self, region: &Region) {
        self.tell(region, false);
    }
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_observe(device: c_int, observe: Observe) -> Status {
    report(|| Gpu::open(device).map(|gpu| gpu.framework.observe_regions(Observer(gpu, observe))))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_stop_moves(device: c_int) -> Status {
    report(|| Gpu::open(device)?.framework.stop_moves())
}
