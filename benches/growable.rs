//! Growing one buffer on a CUDA GPU, beside the driver's own calls for the same pages. Run with
//! `cargo bench --bench growable`.

mod timing;

use std::time::Duration;

use cudarc::driver::sys;
use tightfit::{Buffer, Runtime, cuda, gib, mib};
use timing::{race, timed};

/// Many, as the driver's own time varies by more than the pool adds.
const ROUNDS: usize = 41;
const SIZE: usize = gib(16) as usize;
const STEP: usize = mib(2) as usize;

fn grow(buffer: &mut Buffer<u8>) {
    (STEP..=SIZE).step_by(STEP).for_each(|len| buffer.resize(len).unwrap());
}

/// Only the creating and mapping is timed. The pool's pages are shareable: other processes and network
/// cards can reach them.
fn bare(sizes: &[usize], are_shareable: bool) -> Duration {
    // SAFETY: both structs are plain numbers, in which 0 is valid. The pages lie side by side in a range
    // that holds them all, and nothing uses them.
    unsafe {
        let mut access: sys::CUmemAccessDesc = std::mem::zeroed();
        access.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        access.flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = access.location;
        if are_shareable {
            properties.allocFlags.gpuDirectRDMACapable = 1;
            properties.requestedHandleTypes =
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        let (mut start, mut pages) = (0, Vec::with_capacity(sizes.len()));
        sys::cuMemAddressReserve(&mut start, SIZE, 0, 0, 0).result().unwrap();
        let took = timed(|| {
            sizes.iter().fold(start, |at, &size| {
                let mut page = 0;
                sys::cuMemCreate(&mut page, size, &properties, 0).result().unwrap();
                sys::cuMemMap(at, size, 0, page, 0).result().unwrap();
                sys::cuMemSetAccess(at, size, &access, 1).result().unwrap();
                pages.push((at, size, page));
                at + size as u64
            });
        });
        for (at, size, page) in pages {
            sys::cuMemUnmap(at, size).result().unwrap();
            sys::cuMemRelease(page).result().unwrap();
        }
        sys::cuMemAddressFree(start, SIZE).result().unwrap();
        took
    }
}

fn main() -> tightfit::Result<()> {
    let gpu = cuda::Device::new(0)?;
    gpu.context().bind_to_thread().unwrap();
    let runtime = Runtime::builder(gpu).ignore_environment().build()?;
    let stream = runtime.stream()?;
    let mut first = stream.growable(SIZE)?;
    grow(&mut first);
    let pages = Vec::from_iter(runtime.regions().iter().map(|region| region.size as usize));
    drop(first);

    // All of the time, and the part of it outside the driver.
    let ours = || {
        let mut buffer = stream.growable(SIZE).unwrap();
        let before = runtime.counters().driver_time;
        let took = timed(|| grow(&mut buffer));
        let own = took.saturating_sub(runtime.counters().driver_time - before);
        drop(buffer);
        runtime.trim().unwrap();
        (took, own)
    };
    runtime.trim()?;
    let [all, own, same, plain] =
        race([&mut || ours().0, &mut || ours().1, &mut || bare(&pages, true), &mut || {
            bare(&pages, false)
        }]);
    println!("{} pages\n\n| 16 GiB in steps of 2 MiB | ms | Times the driver's |", pages.len());
    println!("|---|---|---|");
    for (name, seconds) in [
        ("tightfit", all),
        ("Of that, outside the driver", own),
        ("The driver's calls for the same pages", same),
        ("For pages that cannot be shared", plain),
    ] {
        println!("| {name} | {:.1} | {:.2} |", seconds * 1e3, seconds / same);
    }
    Ok(())
}
