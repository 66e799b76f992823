//! Streams, blocks and private pools. A device address is a pointer in C, and an integer here.

use std::ffi::c_int;

use tightfit::{Lease, PrivatePool};

use crate::gpu::Gpu;
use crate::status::{Out, Status, answer, give_up, given, report};
use crate::tags::on;

#[unsafe(no_mangle)]
extern "C" fn tightfit_stream_open(
    device: c_int,
    handle: usize,
    stream: Out<'_, Box<Lease>>,
) -> Status {
    // SAFETY: the header asks that the stream lives until it is closed.
    answer("stream", stream, || unsafe { Gpu::open(device)?.lease(handle) }.map(Box::new))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_stream_close(stream: Option<Box<Lease>>) -> Status {
    give_up(stream, |stream| stream.map_or(Ok(()), |stream| stream.end()))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_stream_synchronize(stream: Option<&Lease>) -> Status {
    report(|| given("stream", stream)?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_allocate(
    stream: Option<&Lease>,
    bytes: usize,
    block: Out<'_, usize>,
) -> Status {
    answer("block", block, || {
        Ok(on(given("stream", stream)?, |s| s.allocate(bytes as u64))? as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_allocate_aligned(
    stream: Option<&Lease>,
    bytes: usize,
    alignment: usize,
    block: Out<'_, usize>,
) -> Status {
    answer("block", block, || {
        Ok(on(given("stream", stream)?, |s| s.allocate_aligned(bytes as u64, alignment as u64))?
            as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_mark_use(stream: Option<&Lease>, block: usize) -> Status {
    report(|| given("stream", stream)?.mark_use(block as u64))
}

/// # Safety
///
/// As for [`tightfit::Runtime::free`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_free(block: usize) -> Status {
    give_up(block as u64, |address| match address {
        0 => Ok(()),
        // SAFETY: the caller's contract.
        _ => Gpu::with_owner(address, |gpu| unsafe { gpu.runtime.free(address) }),
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_private_pool_create(
    device: c_int,
    pool: Out<'_, Box<PrivatePool>>,
) -> Status {
    answer("pool", pool, || Gpu::open(device)?.runtime.private_pool().map(Box::new))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_private_pool_destroy(pool: Option<Box<PrivatePool>>) {
    give_up(pool, |_| Ok(()));
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_private_pool_allocate(
    pool: Option<&PrivatePool>,
    stream: Option<&Lease>,
    bytes: usize,
    block: Out<'_, usize>,
) -> Status {
    answer("block", block, || {
        let pool = given("pool", pool)?;
        Ok(on(given("stream", stream)?, |s| pool.allocate(s, bytes as u64))? as usize)
    })
}
