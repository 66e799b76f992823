//! The version, the settings, and the calls on a device's pool as a whole.

use std::ffi::{CStr, c_char, c_int};
use std::iter::repeat;
use std::ptr::NonNull;

use tightfit::{Registry, Result, Stats};

use crate::gpu::Gpu;
use crate::status::{Out, Status, given, refuse, report};
use crate::tags::Name;

#[unsafe(no_mangle)]
extern "C" fn tightfit_version() -> u32 {
    let parts = env!("CARGO_PKG_VERSION").split(['.', '-']).take(3);
    parts.fold(0, |version, part| version * 1000 + part.parse().unwrap_or(0))
}

/// # Safety
///
/// `settings` is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_configure(settings: Option<NonNull<c_char>>) -> Status {
    report(|| {
        // SAFETY: the caller's contract.
        let text = unsafe { CStr::from_ptr(given("settings", settings)?.as_ptr()) }.to_str();
        let settings = text.or_else(|_| refuse("the settings are not UTF-8"))?.parse()?;
        tightfit::init_registry(Registry::builder().settings(&settings)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_set_limit(device: c_int, bytes: u64) -> Status {
    report(|| Gpu::open(device)?.runtime.set_limit(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_allow_peer(device: c_int, peer: c_int) -> Status {
    report(|| Gpu::open(device)?.allow_peer(Gpu::open(peer)?))
}

/// The fields of `tightfit_stats`, in order.
fn fields(gpu: &Gpu, stats: Stats) -> [u64; 15] {
    [
        stats.allocations,
        stats.live_allocations,
        stats.requested,
        stats.in_use,
        stats.pending,
        stats.reserved,
        stats.peak_requested,
        stats.peak_in_use,
        stats.peak_reserved,
        stats.largest_free_block,
        stats.limit.unwrap_or(u64::MAX).min(gpu.runtime.device_info().capacity),
        stats.host,
        stats.peak_host,
        stats.host_in_use,
        stats.asleep,
    ]
}

/// # Safety
///
/// `stats` is null or has room for `size` bytes.
unsafe fn write(stats: Option<NonNull<u64>>, size: usize, known: Option<[u64; 15]>) -> Result<()> {
    let (stats, values) = (given("stats", stats)?, known.into_iter().flatten().chain(repeat(0)));
    for (index, value) in values.take(size / size_of::<u64>()).enumerate() {
        // SAFETY: the caller's contract.
        unsafe { stats.add(index).write(value) };
    }
    Ok(())
}

/// # Safety
///
/// As for `write`.
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_get_tag_stats(
    device: c_int,
    tag: Name,
    stats: Option<NonNull<u64>>,
    size: usize,
) -> Status {
    report(|| {
        let name = given("tag", tag.get()?)?;
        let known =
            Gpu::if_open(device)?.and_then(|gpu| Some(fields(gpu, gpu.find_tag(name)?.stats())));
        // SAFETY: the caller's contract.
        unsafe { write(stats, size, known) }
    })
}

/// # Safety
///
/// `stats` is null or has room for `size` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_get_stats(
    device: c_int,
    stats: Option<NonNull<u64>>,
    size: usize,
) -> Status {
    report(|| {
        let known = Gpu::if_open(device)?.map(|gpu| fields(gpu, gpu.runtime.stats()));
        // SAFETY: the caller's contract.
        unsafe { write(stats, size, known) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_reset_peaks(device: c_int) -> Status {
    report(|| Gpu::if_open(device).map(|gpu| gpu.iter().for_each(|gpu| gpu.runtime.reset_peaks())))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_trim(device: c_int, released: Out<'_, u64>) -> Status {
    report(|| {
        let bytes = Gpu::if_open(device)?.map_or(Ok(0), |gpu| gpu.runtime.trim())?;
        released.into_iter().for_each(|released| _ = released.write(bytes));
        Ok(())
    })
}
