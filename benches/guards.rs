//! What the debug layers cost on a CUDA GPU, beside masks that are written and read with synchronous
//! copies. Run with `cargo bench --bench guards`.

mod timing;

use cudarc::driver::result;
use tightfit::{Runtime, cuda};
use timing::{race, timed};

const ROUNDS: usize = 9;
const BLOCKS: usize = 4000;
const SIZE: u64 = 4096;

fn main() -> tightfit::Result<()> {
    let gpu = cuda::Device::new(0)?;
    gpu.context().bind_to_thread().unwrap();
    // SAFETY: a plain allocation, which lasts until the process ends.
    let block = unsafe { result::malloc_sync(2 * SIZE as usize) }.unwrap();
    let (masks, mut found) = ([(block, [0xAB_u8; 16]), (block + SIZE, [0xCD; 16])], [0u8; 16]);
    let mut synchronous = || {
        for (addr, mask) in &masks {
            // SAFETY: the mask lies within the block.
            unsafe { result::memcpy_htod_sync(*addr, mask) }.unwrap();
        }
        for (addr, mask) in &masks {
            // SAFETY: as above.
            unsafe { result::memcpy_dtoh_sync(&mut found, *addr) }.unwrap();
            assert_eq!(found, *mask);
        }
    };

    println!(
        "| Allocation and free, µs | tightfit | synchronous masks | share |\n|---|---|---|---|"
    );
    for name in ["guard=off", "guard", "guard,poison", "guard,quarantine=1MiB"] {
        let runtime =
            Runtime::builder(gpu.clone()).ignore_environment().settings(&name.parse()?).build()?;
        let stream = runtime.stream()?;
        // The time runs until the device is done and every mask has been compared.
        let ours = || {
            (0..BLOCKS).for_each(|_| drop(stream.uninit::<u8>(SIZE as usize).unwrap()));
            if runtime.has_guards() { runtime.check_all() } else { runtime.synchronize() }.unwrap();
        };
        let [ours, theirs] =
            race([&mut || timed(ours), &mut || timed(|| (0..BLOCKS).for_each(|_| synchronous()))])
                .map(|seconds| seconds * 1e6 / BLOCKS as f64);
        println!("| {name} | {ours:.2} | {theirs:.2} | {:.2} |", ours / theirs);
    }
    Ok(())
}
