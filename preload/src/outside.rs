//! Memory that the driver gives the program beside the pool: allocations that are passed on, and pages
//! that the program maps itself. It counts against the limit, and shows in the profile.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Once};

use tightfit::ByteSize;
use tightfit::framework::Block;

use crate::driver::{
    self, Code, INVALID_VALUE, Location, NOT_SUPPORTED, OUT_OF_MEMORY, Pointer, Properties,
    SUCCESS, call,
};
use crate::hooks::Pass;
use crate::profile::{self, Source};
use crate::{captures, exit, gpu, locked, pool, say};

/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID` and `CU_MEM_LOCATION_TYPE_HOST_NUMA`
const HOST_NUMA_ID: u32 = 134;
const HOST_NUMA: u32 = 3;

/// Bytes of a device's quota, until it is dropped. That takes the device's lock.
struct Charge {
    device: i32,
    bytes: u64,
    is_on_host: bool,
}

/// A page lives until its last handle is released and its last mapping is gone.
struct Page {
    handle: u64,
    charge: Charge,
}

struct Ledger {
    /// Each with the context that it ends with, or 0.
    blocks: BTreeMap<u64, (Charge, usize)>,
    /// Stream-ordered blocks of pools that have ended, with their devices. Their memory stays until exit.
    survivors: BTreeMap<u64, i32>,
    /// One entry for each time that the program has got the handle.
    handles: BTreeMap<u64, Vec<Arc<Page>>>,
    mappings: BTreeMap<u64, Arc<Page>>,
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
    blocks: BTreeMap::new(),
    survivors: BTreeMap::new(),
    handles: BTreeMap::new(),
    mappings: BTreeMap::new(),
});

fn sample(device: i32) {
    if profile::is_on() {
        gpu::sample(device, pool::find(|pool| pool.device == device).as_deref());
    }
}

impl Charge {
    /// Charges the bytes, and then has the driver give them. If the pool's free memory is in its way,
    /// the driver is asked once more.
    fn take(device: i32, bytes: u64, is_on_host: bool, allocate: impl Pass) -> Result<Self, Code> {
        let mut gpu = gpu::get(device).ok_or(OUT_OF_MEMORY)?;
        let is_charged = gpu.with_quota(|quota, pool| match is_on_host {
            true => quota.charge_host(pool, bytes),
            false => quota.charge(pool, bytes),
        });
        let pool = gpu.pool.clone();
        drop(gpu);
        let charge = is_charged.then(|| Self { device, bytes, is_on_host }).ok_or(OUT_OF_MEMORY)?;
        let has_trimmed =
            || pool.is_some_and(|pool| pool.heap.runtime().trim().is_ok_and(|bytes| bytes > 0));
        let code = allocate();
        driver::check(if code == OUT_OF_MEMORY && has_trimmed() { allocate() } else { code })
            .map(|()| charge)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(mut gpu) = gpu::get(self.device) {
            gpu.with_quota(|quota, pool| match self.is_on_host {
                true => quota.refund_host(pool, self.bytes),
                false => quota.refund(pool, self.bytes),
            });
        }
        sample(self.device);
    }
}

fn refuse(code: Code, device: i32, bytes: u64, stream: usize) -> Code {
    if code == OUT_OF_MEMORY {
        profile::failed(device, bytes, stream);
    }
    code
}

/// An allocation that the pool does not serve.
pub struct Request {
    pub address: Pointer<u64>,
    pub bytes: u64,
    pub stream: usize,
    /// The one that the block ends with. 0 for a stream-ordered block.
    pub context: usize,
}

impl Request {
    /// `device` is the one whose memory it takes, if any.
    pub fn pass_on(self, pass: impl Pass, device: Option<i32>) -> Code {
        let Self { address, bytes, stream, context } = self;
        exit::note_passed_on();
        // Counting would be much of a stream-ordered call's time, so it needs a reason.
        let is_counted = |&device: &i32| {
            gpu::get(device)
                .is_some_and(|gpu| context != 0 || gpu.quota.is_limited() || profile::is_on())
        };
        let Some(device) = device.filter(is_counted) else { return pass() };
        let stream = if stream == driver::LEGACY { 0 } else { stream };
        let charge = match Charge::take(device, bytes, false, pass) {
            Ok(charge) => charge,
            Err(code) => return refuse(code, device, bytes, stream),
        };
        let address = address.get().unwrap_or(0);
        profile::allocated(device, address, bytes, stream, Source::Driver);
        sample(device);
        let _stale = locked(&LEDGER).blocks.insert(address, (charge, context));
        SUCCESS
    }
}

/// The block leaves the ledger first, since the driver may give its address out again at once. It
/// comes back if the driver refuses.
pub fn free(pass: impl Pass, address: u64) -> Code {
    let mut ledger = locked(&LEDGER);
    let (survivor, block) = (ledger.survivors.remove(&address), ledger.blocks.remove(&address));
    drop(ledger);
    if let Some(device) = survivor {
        profile::freed(device, address, Source::Pool);
        return SUCCESS;
    }
    block.iter().for_each(|(charge, _)| profile::freed(charge.device, address, Source::Driver));
    let code = pass();
    if let Some((charge, context)) = block.filter(|_| code != SUCCESS) {
        profile::allocated(charge.device, address, charge.bytes, 0, Source::Driver);
        let _stale = locked(&LEDGER).blocks.insert(address, (charge, context));
    }
    code
}

pub fn keep_survivors(device: i32, blocks: &[Block]) {
    locked(&LEDGER).survivors.extend(blocks.iter().map(|block| (block.address, device)));
}

pub fn forget_context(context: usize) {
    captures::forget(|_, of| of == context);
    let mut ledger = locked(&LEDGER);
    let is_ended = |(_, (_, of)): &(u64, (Charge, usize))| context != 0 && *of == context;
    let (ended, rest): (BTreeMap<_, _>, _) =
        std::mem::take(&mut ledger.blocks).into_iter().partition(is_ended);
    ledger.blocks = rest;
    drop(ledger);
    for (address, (charge, _)) in ended {
        profile::freed(charge.device, address, Source::Driver);
    }
}

pub fn destroy_context(pass: impl Pass, context: usize) -> Code {
    let code = pass();
    if code == SUCCESS {
        forget_context(context);
    }
    code
}

/// Makes the page on the device's NUMA node instead. It is mapped and reached as any other.
fn overflow_page(
    handle: Pointer<u64>,
    bytes: u64,
    asked: Properties,
    device: i32,
) -> Result<Charge, Code> {
    /// `CUmemAllocationProp`, whose remaining fields apply to a device's memory alone.
    #[repr(C)]
    struct Whole(Properties, [u64; 2]);
    static TOLD: Once = Once::new();

    let node = driver::attribute(device, HOST_NUMA_ID).unwrap_or(0).max(0);
    let create_with = |handle_types| {
        let location = Location { kind: HOST_NUMA, id: node };
        let properties = Whole(Properties { location, handle_types, ..asked }, [0; 2]);
        // SAFETY: this is its type, and the handle is the program's own argument.
        unsafe { call!(cuMemCreate(handle, bytes, &raw const properties, 0u64)) }
    };
    // Not every driver can export host pages, and few pages are ever exported.
    let create = || match create_with(asked.handle_types) {
        INVALID_VALUE | NOT_SUPPORTED => create_with(0),
        code => code,
    };
    let charge = Charge::take(device, bytes, true, create).map_err(|_| OUT_OF_MEMORY)?;
    let size = ByteSize(bytes);
    TOLD.call_once(|| {
        say(format_args!("overflow: a page of {size} that the program maps itself is on the host"))
    });
    Ok(charge)
}

pub fn create_page(
    pass: impl Pass,
    handle: Pointer<u64>,
    bytes: u64,
    properties: Pointer<Properties>,
) -> Code {
    let asked = properties.get().filter(|_| !handle.is_null());
    let device = asked.and_then(Properties::device).filter(|&device| gpu::get(device).is_some());
    let Some((asked, device)) = asked.zip(device) else { return pass() };
    exit::note_caught();
    let charge = match Charge::take(device, bytes, false, pass) {
        Err(OUT_OF_MEMORY) => overflow_page(handle, bytes, asked, device),
        other => other,
    };
    let page = match charge {
        Ok(charge) => Page { handle: handle.get().unwrap_or(0), charge },
        Err(code) => return refuse(code, device, bytes, 0),
    };
    profile::allocated(device, page.handle, bytes, 0, Source::Mapped);
    sample(device);
    keep_handle(page.handle, Arc::new(page));
    SUCCESS
}

/// Lets go of references, around the call that does the same in the driver. If that fails, each is
/// restored under its key.
fn let_go(
    pass: impl Pass,
    references: impl IntoIterator<Item = (u64, Arc<Page>)>,
    restore: impl Fn(u64, Arc<Page>),
) -> Code {
    let give_up = |(key, page)| (key, Arc::downgrade(&page), Arc::into_inner(page));
    let given: Vec<(u64, _, Option<Page>)> = references.into_iter().map(give_up).collect();
    for page in given.iter().filter_map(|(.., ended)| ended.as_ref()) {
        profile::freed(page.charge.device, page.handle, Source::Mapped);
    }
    let code = pass();
    for (key, shared, ended) in given.into_iter().filter(|_| code != SUCCESS) {
        let ended = ended.inspect(|Page { handle, charge }| {
            profile::allocated(charge.device, *handle, charge.bytes, 0, Source::Mapped);
        });
        ended.map(Arc::new).or(shared.upgrade()).into_iter().for_each(|page| restore(key, page));
    }
    code
}

fn keep_handle(handle: u64, page: Arc<Page>) {
    locked(&LEDGER).handles.entry(handle).or_default().push(page);
}

pub fn release_page(pass: impl Pass, handle: u64) -> Code {
    let mut ledger = locked(&LEDGER);
    let page = ledger.handles.get_mut(&handle).and_then(Vec::pop);
    if ledger.handles.get(&handle).is_some_and(Vec::is_empty) {
        ledger.handles.remove(&handle);
    }
    drop(ledger);
    let_go(pass, page.map(|page| (handle, page)), keep_handle)
}

/// Libraries tell mapped memory from allocated by this call, and would take one page of the pool for
/// the whole block.
pub fn retain_page(pass: impl Pass, handle: Pointer<u64>, address: u64) -> Code {
    let code = if pool::holding(address).is_some() { INVALID_VALUE } else { pass() };
    let mut ledger = locked(&LEDGER);
    let page = ledger.mappings.range(..=address).next_back().map(|(_, page)| page);
    if let Some(page) =
        page.filter(|page| code == SUCCESS && handle.get() == Some(page.handle)).cloned()
    {
        ledger.handles.entry(page.handle).or_default().push(page);
    }
    code
}

pub fn map(pass: impl Pass, address: u64, handle: u64) -> Code {
    let (code, mut ledger) = (pass(), locked(&LEDGER));
    let page =
        ledger.handles.get(&handle).and_then(|pages| pages.last()).filter(|_| code == SUCCESS);
    let stale = page.cloned().and_then(|page| ledger.mappings.insert(address, page));
    drop((ledger, stale));
    code
}

pub fn unmap(pass: impl Pass, address: u64, bytes: u64) -> Code {
    let mut ledger = locked(&LEDGER);
    let within = ledger.mappings.range(address..address.saturating_add(bytes));
    let starts: Vec<u64> = within.map(|(start, _)| *start).collect();
    let pages: Vec<_> =
        starts.iter().filter_map(|start| ledger.mappings.remove_entry(start)).collect();
    drop(ledger);
    let_go(pass, pages, |start, page| {
        let _stale = locked(&LEDGER).mappings.insert(start, page);
    })
}
