//! `cuMemAlloc`, `cuMemAllocPitch` and `cuMemFree`.

use crate::driver::{self, CAPTURE_UNSUPPORTED, Code, Pointer, SUCCESS, call};
use crate::hooks::Pass;
use crate::{captures, gpu, outside, pool};

/// `CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT`, to which the driver rounds a row up.
const TEXTURE_ALIGNMENT: u32 = 14;

/// During a capture the driver decides, as that depends on the modes of the capture and the thread.
pub fn allocate(pass: impl Pass, address: Pointer<u64>, bytes: u64) -> Code {
    let context = driver::current_context().unwrap_or(0);
    if address.is_null() || bytes == 0 || context == 0 {
        return pass();
    }
    let pool = if captures::is_any() { None } else { gpu::pool_for(context) };
    pool.and_then(|pool| pool.allocate(address, bytes, None)).unwrap_or_else(|| {
        let request = outside::Request { address, bytes, stream: 0, context };
        request.pass_on(pass, driver::current_device().ok())
    })
}

pub fn allocate_pitched(
    pass: impl Pass,
    (address, pitch): (Pointer<u64>, Pointer<u64>),
    (width, height): (u64, u64),
    element: u32,
) -> Code {
    let layout = || {
        ([4, 8, 16].contains(&element) && !pitch.is_null()).then_some(())?;
        let step = driver::attribute(driver::current_device().ok()?, TEXTURE_ALIGNMENT).ok()?;
        let row = width.checked_next_multiple_of(step as u64)?;
        Some((row, row.checked_mul(height)?)).filter(|&(_, bytes)| bytes > 0)
    };
    let Some((row, bytes)) = layout() else { return pass() };
    // If the call is passed on, the driver overwrites it.
    pitch.set(row);
    allocate(pass, address, bytes)
}

/// Whether a capture forbids this thread to free. The driver is asked by a call under the same rule, and
/// spoils the capture as it would have.
fn is_forbidden() -> bool {
    // SAFETY: this is its type, and the block is new.
    let probe = driver::allocate(1).map(|block| unsafe { call!(cuMemFree_v2(block)) });
    probe == Err(CAPTURE_UNSUPPORTED)
}

pub fn free(pass: impl Pass, address: u64) -> Code {
    let (pool, block) = match pool::block_to_free(address) {
        None => return outside::free(pass, address),
        Some(Err(code)) => return code,
        Some(Ok(found)) => found,
    };
    // For a stream-ordered block the driver waits for nothing: that is up to the program.
    match if block.is_ordered { Some(Ok(())) } else { pool.wait() } {
        // SAFETY: all work that could use it has been waited for.
        Some(Ok(())) => unsafe { pool.free(block) },
        Some(Err(code)) => code,
        None if is_forbidden() => CAPTURE_UNSUPPORTED,
        None => {
            pool.defer(block);
            SUCCESS
        }
    }
}
