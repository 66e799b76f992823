//! The program and the libraries that are loaded, by the dynamic linker's list.

use std::cell::OnceCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Once};

use libc::{PT_GNU_EH_FRAME, PT_LOAD, dl_phdr_info};

use super::stack::Library;

/// Held over each look at the list, and over a fork. A child that was forked during a look would find the
/// linker's own lock taken for ever, and hang when it loads a library.
static mut LOOKING: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

extern "C" fn lock() {
    // SAFETY: the mutex is initialized, and never moves.
    unsafe { libc::pthread_mutex_lock(&raw mut LOOKING) };
}

/// # Safety
/// This thread holds the lock, or is a child's copy of the thread that does.
unsafe extern "C" fn unlock() {
    // SAFETY: as the caller promises.
    unsafe { libc::pthread_mutex_unlock(&raw mut LOOKING) };
}

/// Calls `visit` on each, the program first, while it returns `true`.
fn each<F: FnMut(&dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn call<F: FnMut(&dl_phdr_info) -> bool>(
        info: *mut dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a valid entry, and the pointer from below.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*info) })
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: `visit` outlives the call, and each `unlock` follows a `lock`.
    unsafe {
        REGISTERED.call_once(|| _ = libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)));
        lock();
        libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast());
        unlock();
    }
}

/// How many libraries the process has ever loaded, and unloaded.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Changes {
    pub loads: u64,
    pub unloads: u64,
}

impl Changes {
    pub fn now() -> Self {
        let mut changes = Self::default();
        each(|info| {
            changes = Self { loads: info.dlpi_adds, unloads: info.dlpi_subs };
            false
        });
        changes
    }
}

pub struct Loaded {
    pub addresses: Range<u64>,
    /// What was added to the addresses in its file.
    pub bias: u64,
    pub is_program: bool,
    /// The addresses of `.eh_frame_hdr`, and from `.eh_frame` to the end of its segment.
    pub tables: Option<[Range<u64>; 2]>,
    library: OnceCell<Arc<Library>>,
}

/// Where `.eh_frame` starts. No program header tells, but `.eh_frame_hdr` does.
///
/// # Safety
/// `index` is that section of a library that stays loaded.
unsafe fn frames_of(index: &Range<u64>) -> Option<u64> {
    /// Its version, and the encoding that every linker uses: 32 signed bits, counted from themselves.
    const START: [u8; 2] = [1, 0x1b];
    let is_long_enough = index.end - index.start >= 8;
    // SAFETY: as the caller promises.
    let head = is_long_enough.then(|| unsafe { *(index.start as *const [u8; 8]) })?;
    let distance = i32::from_ne_bytes(*head.last_chunk()?);
    head.starts_with(&START).then(|| (index.start + 4).wrapping_add_signed(distance.into()))
}

impl Loaded {
    fn of(info: &dl_phdr_info, is_program: bool) -> Option<Self> {
        // SAFETY: the linker keeps the library loaded while it shows it.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let segments = |kind| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr);
                start..start + header.p_memsz
            })
        };
        let tables = segments(PT_GNU_EH_FRAME).next().and_then(|index| {
            // SAFETY: likewise.
            let frames = unsafe { frames_of(&index) }?;
            Some([index, frames..segments(PT_LOAD).find(|all| all.contains(&frames))?.end])
        });
        let addresses = segments(PT_LOAD).next()?.start..segments(PT_LOAD).next_back()?.end;
        Some(Self { addresses, bias: info.dlpi_addr, is_program, tables, library: OnceCell::new() })
    }

    /// In order of address.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        each(|info| {
            all.extend(Self::of(info, all.is_empty()));
            true
        });
        all.sort_unstable_by_key(|loaded| loaded.addresses.start);
        all
    }

    /// The kernel has its whole path. The linker's may be relative to a folder that has been left.
    pub fn library(&self) -> &Arc<Library> {
        self.library.get_or_init(|| {
            let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
            let maps = String::from_utf8_lossy(&maps);
            let path = maps.lines().find_map(|line| {
                let end = u64::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok()?;
                (end > self.addresses.start).then(|| line.splitn(6, ' ').nth(5))?
            });
            Arc::new(Library::at(path.unwrap_or_default().trim_start()))
        })
    }
}
