//! Pinned tensors' memory, from the host pool that is near the first GPU to ask.

use std::ffi::c_int;
use std::sync::OnceLock;

use tightfit::framework::{Pinned, Tally};
use tightfit::{Error, Result};
use tightfit_capi::gpu::Gpu;
use tightfit_capi::status::{Out, Status, answer, give_up, report};

use super::Stream;

pub(super) static PINNED: OnceLock<Pinned> = OnceLock::new();

fn owner(block: usize) -> Result<&'static Pinned> {
    PINNED.get().ok_or(Error::UnknownAddress(block as u64))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pinned_allocate(
    device: c_int,
    bytes: usize,
    block: Out<'_, usize>,
) -> Status {
    answer("block", block, || {
        let runtime = &Gpu::open(device)?.runtime;
        let near = || Pinned::new(runtime.host_pools().pinned(runtime.device_info().numa_node));
        let pinned = PINNED.get_or_init(near);
        match pinned.pool().why_plain() {
            None => Ok(pinned.allocate(bytes)? as usize),
            Some(why) => Err(Error::Unsupported(why.into())),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pinned_record_stream(user: &Stream, block: usize) -> Status {
    report(|| owner(block)?.record_stream(block as u64, &user.stream))
}

/// # Safety
///
/// As for [`Pinned::free`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_pinned_free(block: usize) -> Status {
    // SAFETY: the caller's contract.
    give_up(block, |block| unsafe { owner(block)?.free(block as u64) })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pinned_trim() -> Status {
    report(|| PINNED.get().map_or(Ok(()), |pinned| pinned.trim().map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pinned_get_figures(figures: Out<'_, [Tally; 4]>) -> Status {
    answer("figures", figures, || Ok(PINNED.get().map(Pinned::figures).unwrap_or_default()))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_pinned_reset_peaks() -> Status {
    report(|| {
        PINNED.get().inspect(|pinned| pinned.reset_peaks());
        Ok(())
    })
}
