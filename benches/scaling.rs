//! How the cost of an operation grows with the number of blocks, holes and streams, on the mock.
//! Run with `cargo bench --bench scaling`.

use std::time::Instant;

use tightfit::{Result, Runtime, Slack, mib, mock};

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

/// Nanoseconds per operation in a first pass and in a warm one. A pass allocates `count` blocks of
/// 3 MiB, frees every other one, allocates a quarter as many of 4 MiB, which fit no hole, and frees all.
fn misses_among_holes(count: usize) -> Result<[f64; 2]> {
    let gpu = mock::Device::builder().capacity(1 << 40).build();
    let runtime = Runtime::builder(gpu).ignore_environment().build()?;
    let stream = runtime.stream()?;
    // SAFETY: each address is this function's own, is freed once, and no work uses it.
    let free = |&addr: &u64| unsafe { runtime.free(addr) };
    let allocate =
        |count, size| (0..count).map(|_| stream.allocate(size)).collect::<Result<Vec<_>>>();
    let pass = || -> Result<f64> {
        let start = Instant::now();
        let small = allocate(count, mib(3))?;
        small.iter().step_by(2).try_for_each(free)?;
        let large = allocate(count / 4, mib(4))?;
        small.iter().skip(1).step_by(2).chain(&large).try_for_each(free)?;
        Ok(start.elapsed().as_nanos() as f64 / (2 * (small.len() + large.len())) as f64)
    };
    let [cold, _, warm] = [pass()?, pass()?, pass()?];
    Ok([cold, warm])
}

/// Nanoseconds per request, over `count` requests that each make a stream, use it and wait for it. A
/// request copies from one long-lived buffer, or else `leaves` a small buffer of its own alive.
fn stream_per_request(count: usize, leaves: bool) -> Result<f64> {
    let runtime = Runtime::builder(mock::Device::new()).ignore_environment().build()?;
    let (weights, mut kept) = (runtime.stream()?.zeros::<u8>(256)?, Vec::with_capacity(count));
    let start = Instant::now();
    for _ in 0..count {
        let stream = runtime.stream()?;
        if leaves {
            kept.push(stream.zeros::<u8>(256)?);
        } else {
            stream.copy(&mut stream.uninit(256)?, &weights)?;
        }
        stream.synchronize()?;
    }
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// The least of five runs, for cases so short that one interruption would show.
fn least<const N: usize>(run: impl Fn() -> Result<[f64; N]>) -> Result<[f64; N]> {
    (0..5).try_fold([f64::MAX; N], |best, _| {
        run().map(|times| std::array::from_fn(|i| times[i].min(best[i])))
    })
}

fn print_row(name: &str, few: f64, many: f64) {
    println!("| {name} | {few:.0} | {many:.0} | {:.1} |", many / few);
}

fn main() -> Result<()> {
    println!("| ns per operation with | a thousand | a million | ratio |\n|---|---|---|---|");
    for shape in &SHAPES {
        print_row(shape.name, measure(shape, 1000)?, measure(shape, 1_000_000)?);
    }

    println!(
        "\n| ns per operation among holes | 4,000 blocks | 40,000 | ratio |\n|---|---|---|---|"
    );
    let (few, many) = (least(|| misses_among_holes(4000))?, least(|| misses_among_holes(40_000))?);
    print_row("cold", few[0], many[0]);
    print_row("warm", few[1], many[1]);

    println!(
        "\n| ns per request whose stream | 2,000 streams | 10,000 | ratio |\n|---|---|---|---|"
    );
    for (name, leaves) in [("reads one buffer", false), ("leaves a buffer", true)] {
        let time = |count| least(|| Ok([stream_per_request(count, leaves)?]));
        print_row(name, time(2000)?[0], time(10_000)?[0]);
    }
    Ok(())
}
