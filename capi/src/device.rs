//! The version, the settings, and the calls on a device's pool as a whole.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;

use tightfit::{Registry, Stats};

use crate::gpu::Gpu;
use crate::status::{Out, Status, given, refuse, report};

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
fn fields(gpu: &Gpu) -> [u64; 11] {
    let stats: Stats = gpu.runtime.stats();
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
    ]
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
        let (stats, known) = (given("stats", stats)?, Gpu::if_open(device)?.map(fields));
        let values = known.into_iter().flatten().chain(std::iter::repeat(0));
        for (index, value) in values.take(size / size_of::<u64>()).enumerate() {
            // SAFETY: the caller's contract.
            unsafe { stats.add(index).write(value) };
        }
        Ok(())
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
