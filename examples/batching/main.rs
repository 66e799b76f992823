//! Continuous batching: each sequence has a growable cache, and one captured graph decodes a token for
//! all of them. Requests are admitted until memory runs out. Results are checked against the host.
//!
//! ```sh
//! cargo run --release --example batching           # on the mock
//! cargo run --release --example batching -- cuda   # on a GPU, beside caches that grow by copying
//! ```

mod caches;
mod model;

use std::time::{Duration, Instant};

use caches::{Caches, Copying, Growing};
use model::{Model, Row, SLOTS, WIDTH};
use tightfit::{Runtime, cuda, gib, mib, mock};

type Failure = Box<dyn std::error::Error>;

struct Job {
    limit: u64,
    /// Prompts have half to one and a half times this many tokens, and answers up to a quarter of it.
    prompt: usize,
    steps: usize,
}

struct Sequence<C> {
    id: u64,
    cache: C,
    address: u64,
    tokens: usize,
    last: usize,
}

/// Returns the least share of the limit that was live cache when a request was refused.
fn serve<C: Caches>(name: &str, job: &Job, model: &mut Model, caches: &C) -> Result<f64, Failure> {
    let (mut random, floats) = (fastrand::Rng::with_seed(0), model.floats_in_token());
    let mut batch: Vec<Sequence<C::Cache>> = Vec::new();
    let (mut next_id, mut is_full, mut least_live) = (0, false, f64::INFINITY);
    let (mut decoded, mut checking, start) = (0, Duration::ZERO, Instant::now());
    let mut refuse = |batch: &[Sequence<_>]| {
        let bytes: usize = batch.iter().map(|sequence| sequence.tokens * floats * 4).sum();
        least_live = least_live.min(bytes as f64 / job.limit as f64);
    };
    for step in 0..job.steps {
        while !is_full && batch.len() < SLOTS {
            let tokens = random.usize(job.prompt / 2..job.prompt * 3 / 2);
            let (last, mut cache) =
                (tokens + random.usize(1..job.prompt / 4), caches.open(2 * job.prompt * floats)?);
            let Some(address) = caches.grow(&mut cache, tokens * floats)? else {
                refuse(&batch);
                is_full = true;
                break;
            };
            next_id += 1;
            model.prefill([address, tokens as u64, next_id])?;
            batch.push(Sequence { id: next_id, cache, address, tokens, last });
        }
        let mut at = 0;
        while let Some(sequence) = batch.get_mut(at) {
            match caches.grow(&mut sequence.cache, (sequence.tokens + 1) * floats)? {
                Some(address) => {
                    (sequence.address, sequence.tokens, at) = (address, sequence.tokens + 1, at + 1)
                }
                // The youngest makes way.
                None => {
                    refuse(&batch);
                    batch.pop();
                }
            }
        }
        let rows =
            Vec::from_iter(batch.iter().map(|s| -> Row { [s.address, s.tokens as u64, s.id] }));
        let output = model.decode(&rows)?;
        if step % 16 == 0 && !rows.is_empty() {
            let (began, slot, head) =
                (Instant::now(), step / 16 % rows.len(), step / 16 % model.heads);
            model::check(
                &output[(slot * model.heads + head) * WIDTH..][..WIDTH],
                rows[slot],
                head,
            )?;
            checking += began.elapsed();
        }
        decoded += batch.len();
        batch.retain(|sequence| sequence.tokens < sequence.last);
        is_full &= batch.len() == rows.len();
    }
    let (held, rate) =
        (decoded / job.steps, decoded as f64 / (start.elapsed() - checking).as_secs_f64());
    println!("| {name} | {held} | {:.1}% | {rate:.0} |", least_live * 100.0);
    Ok(least_live)
}

fn main() -> Result<(), Failure> {
    let (builder, job) = match std::env::args().nth(1).as_deref() {
        None | Some("mock") => {
            let gpu = mock::Device::builder().granularity(4096).build();
            (Runtime::builder(gpu), Job { limit: mib(16), prompt: 256, steps: 48 })
        }
        Some("cuda") => (
            Runtime::builder(cuda::Device::new(0)?),
            Job { limit: gib(8), prompt: 2048, steps: 1500 },
        ),
        Some(other) => return Err(format!("unknown device {other:?}: use mock or cuda").into()),
    };
    let runtime = builder.limit(job.limit).build()?;
    let stream = runtime.stream()?;
    let mut model = Model::new(&stream)?;
    println!(
        "On {}\n\n| Caches | Sequences held | Live cache at a refusal | Tokens a second |",
        runtime.device_info().name
    );
    println!("|---|---|---|---|");
    let live = serve("Growable", &job, &mut model, &Growing(stream.clone()))?;
    let counters = runtime.counters();
    runtime.trim()?;
    if let Ok(stream) = cuda::Stream::try_from(stream) {
        for (name, share) in [("cudarc, doubling", 1), ("cudarc, growing by an eighth", 8)] {
            serve(name, &job, &mut model, &Copying::new(stream.cuda(), job.limit, share))?;
        }
    }
    println!("\n{counters:#?}");
    if (0.95..=1.0).contains(&live) { Ok(()) } else { Err("the limit was not 95% used".into()) }
}
