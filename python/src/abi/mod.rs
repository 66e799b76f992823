//! The functions of `tightfit/csrc/framework.h`, whose contracts are also what makes a call safe.
//!
//! | File | Job |
//! |---|---|
//! | this one | Streams, blocks and checkpoints |
//! | `listing` | Figures, and where memory lies |
//! | `ipc` | Blocks in other processes |
//! | `pinned` | Pinned host memory |

mod ipc;
mod listing;
mod pinned;

use std::ffi::{c_int, c_void};

use tightfit::PrivatePool;
use tightfit::framework::{Checkpoint, FrameworkStream};
use tightfit_capi::gpu::Gpu;
use tightfit_capi::status::{Out, Status, answer, give_up, refuse, report};
use tightfit_capi::tags;

struct Stream {
    gpu: &'static Gpu,
    stream: FrameworkStream,
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_stream_open(
    device: c_int,
    handle: usize,
    is_permanent: bool,
    stream: Out<'_, Box<Stream>>,
) -> Status {
    answer("stream", stream, || {
        let gpu = Gpu::open(device)?;
        Ok(Box::new(Stream {
            gpu,
            // SAFETY: the header asks of the stream what `Framework::stream` does.
            stream: gpu.framework.stream(unsafe { gpu.stream(handle) }?, is_permanent)?,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_stream_close(stream: Box<Stream>) {
    give_up(stream, |_| Ok(()));
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_allocate(
    on: &Stream,
    pool: Option<&PrivatePool>,
    bytes: usize,
    block: Out<'_, usize>,
) -> Status {
    answer("block", block, || {
        let allocate = |stream: &_| on.gpu.framework.allocate(stream, pool, bytes as u64);
        Ok(match tags::current(|| on.gpu.runtime.clone())? {
            None => allocate(&on.stream),
            Some(tag) => allocate(&on.stream.tagged(&tag)?),
        }? as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_record_stream(user: &Stream, block: usize) -> Status {
    let address = block as u64;
    report(|| Gpu::with_owner(address, |gpu| gpu.framework.record_stream(address, &user.stream)))
}

/// # Safety
///
/// As for [`tightfit::Runtime::free`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_framework_free(block: usize) -> Status {
    give_up(block as u64, |address| {
        // SAFETY: the caller's contract.
        Gpu::with_owner(address, |gpu| unsafe { gpu.framework.free(address) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_after_capture() -> Status {
    report(|| {
        Gpu::all_open().for_each(|gpu| gpu.framework.after_capture());
        pinned::PINNED.get().inspect(|pinned| pinned.after_capture());
        Ok(())
    })
}

/// Another allocator has `beside` of that fraction.
#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_set_fraction(device: c_int, fraction: f64, beside: u64) -> Status {
    report(|| {
        if !(0.0..=1.0).contains(&fraction) {
            return refuse(format!("a memory fraction of {fraction} is not from 0 to 1"));
        }
        let gpu = Gpu::open(device)?;
        let share = (fraction * gpu.runtime.device_info().capacity as f64) as u64;
        gpu.framework.set_limit(share.saturating_sub(beside).min(gpu.first_limit))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_framework_pool_id(pool: &PrivatePool) -> u64 {
    pool.id()
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_checkpoint_take(
    device: c_int,
    pool: &PrivatePool,
    checkpoint: Out<'_, Box<Checkpoint>>,
) -> Status {
    answer("checkpoint", checkpoint, || Ok(Box::new(Gpu::open(device)?.framework.checkpoint(pool))))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_checkpoint_visit(
    checkpoint: &Checkpoint,
    visit: extern "C" fn(*mut c_void, &usize),
    context: *mut c_void,
) {
    checkpoint.addresses().for_each(|address| visit(context, &(address as usize)));
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_checkpoint_restore(
    device: c_int,
    pool: &PrivatePool,
    checkpoint: &Checkpoint,
) -> Status {
    report(|| Gpu::open(device)?.framework.restore(pool, checkpoint))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_checkpoint_destroy(checkpoint: Box<Checkpoint>) {
    give_up(checkpoint, |_| Ok(()));
}
