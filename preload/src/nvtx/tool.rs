//! The client's side of NVTX 3 and of its memory extension, as far as a pool needs them.
//!
//! NVTX is only headers. A client loads the tool's library and offers it empty slots, which the
//! tool fills with its functions. Layouts and numbers are those of `nvtx3/nvToolsExtMem.h`.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const VERSION: u16 = 3;
const MEMORY_MODULE: u16 = 1;
const MEMORY_REVISION: u16 = 0x0102;
const MEMORY_SLOTS: usize = 63;
/// `nvtxMemHeapRegister` and `Unregister`, then `nvtxMemRegionsRegister` and `Unregister`.
const MEMORY_CALLS: [usize; 4] = [0, 1, 3, 5];
const SUB_ALLOCATOR: u32 = 1;
const VIRTUAL_ADDRESS: u32 = 1;
const BY_POINTER: u32 = 1;

/// How many slots each module of the core has. There is no module 0, and no slot 0.
const CORE_SIZES: [c_uint; 7] = [0, 16, 9, 15, 7, 16, 7];
/// The module and the slot of `nvtxDomainCreateA`.
const CREATE_DOMAIN: (usize, usize) = (5, 12);
static CORE: [[AtomicUsize; 16]; 7] = [const { [const { AtomicUsize::new(0) }; 16] }; 7];

type Domain = usize;
pub type Heap = usize;

#[repr(C)]
struct Callbacks {
    size: usize,
    slots_of: unsafe extern "C" fn(c_uint, *mut *const usize, *mut c_uint) -> c_int,
}

#[repr(C)]
struct VersionInfo {
    size: usize,
    version: u32,
    reserved: u32,
    hear_version: extern "C" fn(u32),
}

#[repr(C)]
struct Segment {
    id: usize,
    count: usize,
    slots: *mut usize,
}

#[repr(C)]
struct Extension {
    version: u16,
    size: u16,
    module: u16,
    revision: u16,
    segment_count: usize,
    segments: *mut Segment,
    unused: [usize; 2],
}

/// How each of the extension's arguments starts.
#[repr(C)]
struct Head {
    revision: u16,
    size: u16,
    kind: u32,
}

impl Head {
    fn of<T>(kind: u32) -> Self {
        Self { revision: MEMORY_REVISION, size: size_of::<T>() as u16, kind }
    }
}

/// One item, with its size.
#[repr(C)]
struct Item<'a, T>(usize, &'a T);

fn item<T>(value: &T) -> Item<'_, T> {
    Item(size_of::<T>(), value)
}

#[repr(C)]
struct Range {
    bytes: u64,
    address: u64,
}

#[repr(C)]
struct NewHeap<'a> {
    head: Head,
    usage: u32,
    kind: u32,
    range: Item<'a, Range>,
    category_and_name: [u64; 2],
}

#[repr(C)]
struct NewRegions<'a> {
    head: Head,
    heap: Heap,
    count: usize,
    ranges: Item<'a, Range>,
    handles_out: usize,
}

#[repr(C)]
struct OldRegions<'a> {
    head: Head,
    count: usize,
    addresses: Item<'a, u64>,
}

/// Gives the tool the addresses of a module's slots, as a list that starts and ends with null.
unsafe extern "C" fn slots_of(module: c_uint, list: *mut *const usize, size: *mut c_uint) -> c_int {
    static LISTS: LazyLock<[[usize; 17]; 7]> = LazyLock::new(|| {
        let address = |module: usize, slot: usize| {
            let exists = (1..CORE_SIZES[module] as usize).contains(&slot);
            if exists { CORE[module][slot].as_ptr().expose_provenance() } else { 0 }
        };
        std::array::from_fn(|module| std::array::from_fn(|slot| address(module, slot)))
    });
    let Some(&count @ 1..) = CORE_SIZES.get(module as usize) else { return 0 };
    // SAFETY: the tool passes null, or a place for each answer.
    let (list, size) = unsafe { (list.as_mut(), size.as_mut()) };
    list.into_iter().for_each(|list| *list = LISTS[module as usize].as_ptr());
    size.into_iter().for_each(|size| *size = count);
    1
}

extern "C" fn export_table(id: u32) -> *const () {
    extern "C" fn hear_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), slots_of };
    static INFO: VersionInfo = VersionInfo {
        size: size_of::<VersionInfo>(),
        version: VERSION as u32,
        reserved: 0,
        hear_version,
    };
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const INFO).cast(),
        _ => std::ptr::null(),
    }
}

pub struct Tool {
    domain: Domain,
    add_heap: extern "C" fn(Domain, &NewHeap<'_>) -> Heap,
    remove_heap: extern "C" fn(Domain, Heap),
    add_regions: extern "C" fn(Domain, &NewRegions<'_>),
    remove_regions: extern "C" fn(Domain, &OldRegions<'_>),
}

/// # Safety
/// `address` is null or a function of the type `F`.
unsafe fn function<F: Copy>(address: usize) -> Option<F> {
    // SAFETY: as the caller promises.
    (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
}

impl Tool {
    /// `None` unless it is a tool that follows memory.
    pub fn load(library: &Path) -> Option<Self> {
        type StartCore = extern "C" fn(extern "C" fn(u32) -> *const ()) -> c_int;
        type StartExtension = extern "C" fn(&mut Extension) -> c_int;
        type CreateDomain = extern "C" fn(*const c_char) -> Domain;
        let path = CString::new(library.as_os_str().as_bytes()).ok()?;
        // The tool may keep what it is given.
        let slots = Box::leak(Box::new([0; MEMORY_SLOTS]));
        let segment = Segment { id: 1, count: MEMORY_SLOTS, slots: slots.as_mut_ptr() };
        let extension = Box::leak(Box::new(Extension {
            version: VERSION,
            size: size_of::<Extension>() as u16,
            module: MEMORY_MODULE,
            revision: MEMORY_REVISION,
            segment_count: 1,
            segments: Box::into_raw(Box::new(segment)),
            unused: [0; 2],
        }));
        // SAFETY: the user has named the library as an NVTX tool, so its symbols and what it puts in
        // the slots have the types that NVTX gives them. It is never unloaded.
        unsafe {
            let handle = std::ptr::NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY))?;
            let find = |name: &std::ffi::CStr| libc::dlsym(handle.as_ptr(), name.as_ptr()) as usize;
            let start_core: StartCore = function(find(c"InitializeInjectionNvtx2"))?;
            let start: StartExtension = function(find(c"InitializeInjectionNvtxExtension"))?;
            if start_core(export_table) == 0 || start(extension) == 0 {
                return None;
            }
            let create: Option<CreateDomain> =
                function(CORE[CREATE_DOMAIN.0][CREATE_DOMAIN.1].load(Relaxed));
            let calls = MEMORY_CALLS.map(|slot| slots[slot]);
            Some(Self {
                domain: create.map_or(0, |create| create(c"tightfit".as_ptr())),
                add_heap: function(calls[0])?,
                remove_heap: function(calls[1])?,
                add_regions: function(calls[2])?,
                remove_regions: function(calls[3])?,
            })
        }
    }

    /// `None` if the tool refuses it.
    pub fn add_heap(&self, address: u64, bytes: u64) -> Option<Heap> {
        let range = Range { bytes, address };
        let heap = NewHeap {
            head: Head::of::<NewHeap<'_>>(0),
            usage: SUB_ALLOCATOR,
            kind: VIRTUAL_ADDRESS,
            range: item(&range),
            category_and_name: [0; 2],
        };
        Some((self.add_heap)(self.domain, &heap)).filter(|heap| ![0, Heap::MAX].contains(heap))
    }

    pub fn remove_heap(&self, heap: Heap) {
        (self.remove_heap)(self.domain, heap);
    }

    pub fn add_block(&self, heap: Heap, address: u64, bytes: u64) {
        let (head, range) = (Head::of::<NewRegions<'_>>(VIRTUAL_ADDRESS), Range { bytes, address });
        let regions = NewRegions { head, heap, count: 1, ranges: item(&range), handles_out: 0 };
        (self.add_regions)(self.domain, &regions);
    }

    pub fn remove_block(&self, address: u64) {
        let head = Head::of::<OldRegions<'_>>(BY_POINTER);
        let regions = OldRegions { head, count: 1, addresses: item(&address) };
        (self.remove_regions)(self.domain, &regions);
    }
}
