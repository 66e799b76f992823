//! How the cost of an operation grows from a thousand blocks to a million, on the mock.
//! Run with `cargo bench --bench scaling`.

use std::time::Instant;

use tightfit::{Result, Runtime, Slack, mock};

const OPERATIONS: usize = 2_000_000;
/// Blocks are replaced in batches, so that a hole is not simply the next one to be taken.
const BATCH: usize = 100;

struct Shape {
    name: &'static str,
    /// Whether every block has a free twin, kept from merging by a live block between them.
    holes: bool,
    size: fn(&mut fastrand::Rng) -> u64,
}

const SHAPES: [Shape; 4] = [
    Shape { name: "live blocks", holes: false, size: |rng| rng.u64(1..=1 << 16) },
    Shape { name: "holes of many sizes", holes: true, size: |rng| rng.u64(1..=1 << 16) },
    Shape { name: "holes of one size", holes: true, size: |_| 4096 },
    Shape {
        name: "holes of 16 sizes in one bin",
        holes: true,
        size: |rng| (1024 + rng.u64(..16)) * 256,
    },
];

/// Nanoseconds per operation, while blocks chosen at random are freed and allocated again.
fn measure(shape: &Shape, count: usize) -> Result<f64> {
    let gpu = mock::Device::builder().capacity(1 << 40).build();
    let builder = Runtime::builder(gpu).ignore_environment();
    let runtime = builder.slack(Slack::Unlimited).preallocate(1 << 40).build()?;
    let (stream, mut rng) = (runtime.stream()?, fastrand::Rng::with_seed(1));
    // SAFETY: each address is this function's own, is freed once, and no work uses it.
    let free = |addr| unsafe { runtime.free(addr) };
    // This makes all memory the stream's own, as it is in a job that has warmed up.
    free(stream.allocate(1 << 40)?)?;

    let mut blocks = Vec::new();
    for _ in 0..count * (1 + usize::from(shape.holes)) {
        let size = (shape.size)(&mut rng);
        blocks.push((stream.allocate(size)?, size));
        if shape.holes {
            stream.allocate(256)?;
        }
    }
    rng.shuffle(&mut blocks);
    blocks.drain(count..).try_for_each(|(addr, _)| free(addr))?;

    let start = Instant::now();
    for batch in (0..count / BATCH).cycle().take(OPERATIONS / 2 / BATCH) {
        let batch = &mut blocks[batch * BATCH..][..BATCH];
        batch.iter().try_for_each(|&(addr, _)| free(addr))?;
        for (addr, size) in batch {
            *addr = stream.allocate(*size)?;
        }
    }
    Ok(start.elapsed().as_nanos() as f64 / OPERATIONS as f64)
}

fn main() -> Result<()> {
    println!("| ns per operation with | a thousand | a million | ratio |\n|---|---|---|---|");
    for shape in &SHAPES {
        let (few, many) = (measure(shape, 1000)?, measure(shape, 1_000_000)?);
        println!("| {} | {few:.0} | {many:.0} | {:.1} |", shape.name, many / few);
    }
    Ok(())
}
