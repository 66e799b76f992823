//! The C ABI. `tightfit/csrc/tightfit.h` states each function's contract, which is also what makes
//! a call safe: every pointer is valid for its type, and null only where that says so.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tightfit::{Error, ExtentState, Lease, PrivatePool, Result};

use crate::gpu::Gpu;

#[repr(C)]
enum Status {
    Ok,
    OutOfMemory,
    DeviceLost,
    Failed,
}

/// Room for a message, which the caller need not initialize.
type Message<'a> = Option<Out<'a, [u8; 1024]>>;
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

#[repr(C)]
#[derive(Default)]
struct Stats {
    in_use: u64,
    pending: u64,
    reserved: u64,
    peak_reserved: u64,
    total_reserved: u64,
    limit: u64,
}

#[repr(C)]
struct Extent {
    address: u64,
    size: u64,
    pool: u64,
    state: c_int,
}

#[inline(always)]
fn report(message: Message<'_>, call: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => Status::Ok,
        outcome => explain(message, outcome.ok().and_then(Result::err)),
    }
}

/// No error stands for a panic.
#[cold]
fn explain(message: Message<'_>, error: Option<Error>) -> Status {
    if let Some(message) = message {
        let text =
            error.as_ref().map_or("a panic; see the standard error".into(), Error::to_string);
        let room = message.write([0; 1024]);
        let len = (0..room.len()).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        room[..len].copy_from_slice(&text.as_bytes()[..len]);
    }
    match error {
        Some(Error::OutOfMemory(_)) => Status::OutOfMemory,
        Some(error) if error.is_device_lost() => Status::DeviceLost,
        _ => Status::Failed,
    }
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_stream_open(
    device: c_int,
    handle: usize,
    stream: Out<'_, Box<Lease>>,
    error: Message<'_>,
) -> Status {
    report(error, || Gpu::open(device)?.lease(handle).map(|lease| _ = stream.write(lease.into())))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_stream_close(stream: Option<Box<Lease>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(stream)));
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pool_open(
    device: c_int,
    pool: Out<'_, Box<PrivatePool>>,
    error: Message<'_>,
) -> Status {
    report(error, || {
        Gpu::open(device)?.runtime.private_pool().map(|new| _ = pool.write(new.into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pool_id(pool: &PrivatePool) -> u64 {
    pool.id()
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pool_close(pool: Option<Box<PrivatePool>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(pool)));
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_allocate(
    stream: &Lease,
    pool: Option<&PrivatePool>,
    bytes: u64,
    address: Out<'_, u64>,
    error: Message<'_>,
) -> Status {
    report(error, || {
        let start =
            pool.map_or_else(|| stream.allocate(bytes), |pool| pool.allocate(stream, bytes));
        start.map(|start| _ = address.write(start))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_mark_use(stream: &Lease, address: u64, error: Message<'_>) -> Status {
    report(error, || stream.mark_use(address))
}

/// # Safety
///
/// As for [`tightfit::Runtime::free`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_free(device: c_int, address: u64, error: Message<'_>) -> Status {
    // SAFETY: the caller's contract.
    report(error, || unsafe { Gpu::open(device)?.runtime.free(address) })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_trim(device: c_int, error: Message<'_>) -> Status {
    report(error, || Gpu::if_open(device).map_or(Ok(()), |gpu| gpu.runtime.trim().map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_set_fraction(device: c_int, fraction: f64, error: Message<'_>) -> Status {
    report(error, || Gpu::open(device)?.set_fraction(fraction))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_allow_peer(device: c_int, peer: c_int, error: Message<'_>) -> Status {
    report(error, || Gpu::open(device)?.allow_peer(Gpu::open(peer)?))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_get_stats(
    device: c_int,
    stats: Out<'_, Stats>,
    error: Message<'_>,
) -> Status {
    let read = |gpu: &Gpu| {
        let tightfit::Stats {
            in_use, pending, reserved, peak_reserved, total_reserved, limit, ..
        } = gpu.runtime.stats();
        let limit = limit.unwrap_or(u64::MAX).min(gpu.runtime.device_info().capacity);
        Stats { in_use, pending, reserved, peak_reserved, total_reserved, limit }
    };
    report(error, || {
        stats.write(Gpu::if_open(device).map(read).unwrap_or_default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_reset_peaks(device: c_int, error: Message<'_>) -> Status {
    report(error, || {
        Gpu::if_open(device).inspect(|gpu| gpu.runtime.reset_peaks());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_visit_extents(
    device: c_int,
    visit: extern "C" fn(*mut c_void, &Extent),
    context: *mut c_void,
    error: Message<'_>,
) -> Status {
    report(error, || {
        let Some(Gpu { runtime, .. }) = Gpu::if_open(device) else { return Ok(()) };
        for extent in runtime.extents() {
            let state = match extent.state {
                ExtentState::Free => 0,
                ExtentState::Pending => 1,
                ExtentState::Live => 2,
            };
            let pool = extent.private_pool.unwrap_or(0);
            // Headroom is listed as free, as the statistics count it. A guard stays with its block.
            let may_have_headroom = extent.state == ExtentState::Live && !runtime.has_guards();
            let block = may_have_headroom.then(|| runtime.allocation(extent.address)).flatten();
            let size = block.map_or(extent.size, |block| block.allocated_size.min(extent.size));
            visit(context, &Extent { address: extent.address, size, pool, state });
            if size < extent.size {
                let (address, size) = (extent.address + size, extent.size - size);
                visit(context, &Extent { address, size, pool, state: 0 });
            }
        }
        Ok(())
    })
}
