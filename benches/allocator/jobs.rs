//! Made-up jobs. A seed and a length decide every operation, and no two steps are alike.

use std::ops::Range;

use fastrand::Rng;
use tightfit::{gib, kib, mib};

use crate::workload::{Block, Workload};

/// A job runs whole steps until it has this many operations.
type Job = fn(&mut Workload, &mut Rng, usize);

const JOBS: [(&str, Job); 7] = [
    ("serving", |job, rng, length| Server::SHARED_STREAM.run(job, rng, length)),
    ("growing-cache", growing_cache),
    ("queries", queries),
    ("experts", |job, rng, length| Model::EXPERTS.train(job, rng, length)),
    ("small", |job, rng, length| Model::SMALL.train(job, rng, length)),
    ("large", |job, rng, length| Model::LARGE.train(job, rng, length)),
    ("streams", |job, rng, length| Server::OWN_STREAMS.run(job, rng, length)),
];

/// The jobs that never repeat, of those whose names are wanted.
pub fn never_repeating(seed: u64, length: usize, wanted: impl Fn(&str) -> bool) -> Vec<Workload> {
    let make = |(name, job): (&str, Job)| {
        let mut workload = Workload::new(name);
        job(&mut workload, &mut Rng::with_seed(seed), length);
        workload.closed()
    };
    JOBS.into_iter().filter(|(name, _)| wanted(name)).map(make).collect()
}

/// The tensors of a transformer in 16 bits, layer by layer up to 60 GiB. None is freed.
pub fn weights() -> Workload {
    const HIDDEN: u64 = 6656;
    const WIDE: u64 = 17920;
    let mut job = Workload::new("weights");
    job.allocate(2 * HIDDEN * 32_000);
    let layer = [1, HIDDEN, HIDDEN, HIDDEN, HIDDEN, 1, WIDE, WIDE, WIDE];
    for rows in layer.into_iter().cycle() {
        if job.peak() >= gib(60) {
            break;
        }
        job.allocate(2 * HIDDEN * rows);
    }
    job
}

/// For two models, the weights and then one training step, with the index at which that begins.
pub fn steps(seed: u64) -> [(Workload, usize); 2] {
    [("dense", Model::DENSE), ("experts", Model::EXPERTS)].map(|(name, model)| {
        let mut job = Workload::new(name);
        model.load(&mut job);
        let start = job.ops().len();
        model.step(&mut job, &mut Rng::with_seed(seed));
        (job, start)
    })
}

fn log_uniform(rng: &mut Rng, range: Range<u64>) -> u64 {
    let (low, high) = (range.start as f64, range.end as f64);
    (low * (high / low).powf(rng.f64())) as u64
}

/// Requests of random length come and go, and their caches grow a token at a time.
struct Server {
    slots: u16,
    layers: usize,
    stream_per_slot: bool,
}

struct Request {
    /// K and V of each layer.
    cache: Vec<Block>,
    tokens_left: u64,
}

impl Server {
    const SHARED_STREAM: Self = Self { slots: 16, layers: 16, stream_per_slot: false };
    const OWN_STREAMS: Self = Self { slots: 64, layers: 8, stream_per_slot: true };
    /// What a token adds to one K or V.
    const TOKEN: u64 = kib(4);
    const LOGITS: u64 = 128_000;

    fn run(&self, job: &mut Workload, rng: &mut Rng, length: usize) {
        for size in [mib(24), mib(8), mib(64), mib(32), kib(4)].repeat(self.layers) {
            job.allocate(size);
        }
        let mut requests: Vec<Option<Request>> = (0..self.slots).map(|_| None).collect();
        while job.ops().len() < length {
            let slot = rng.u16(..self.slots);
            let stream = if self.stream_per_slot { slot + 1 } else { 0 };
            let place = &mut requests[usize::from(slot)];
            let mut request = place.take().unwrap_or_else(|| self.prefill(job, rng, stream));
            for block in &mut request.cache {
                let token = job.allocate_on(stream, Self::TOKEN);
                let joined = job.allocate_on(stream, block.size() + Self::TOKEN);
                job.free([std::mem::replace(block, joined), token]);
            }
            let logits = job.allocate_on(stream, Self::LOGITS);
            job.free([logits]);
            match request.tokens_left.checked_sub(1) {
                Some(tokens_left) => *place = Some(Request { tokens_left, ..request }),
                None => job.free(request.cache),
            }
        }
    }

    fn prefill(&self, job: &mut Workload, rng: &mut Rng, stream: u16) -> Request {
        let size = log_uniform(rng, 32..8192) * Self::TOKEN;
        let mut cache = Vec::new();
        for _ in 0..self.layers {
            let hidden = job.allocate_on(stream, 4 * size);
            cache.extend([size; 2].map(|size| job.allocate_on(stream, size)));
            job.free([hidden]);
        }
        Request { cache, tokens_left: log_uniform(rng, 4..256) }
    }
}

/// One batch: K and V of 32 layers gain a token a step, and each is widened for its attention.
fn growing_cache(job: &mut Workload, rng: &mut Rng, length: usize) {
    const TOKEN: u64 = kib(64);
    let mut size = rng.u64(800..=1200) * TOKEN;
    let mut layers = [(); 32].map(|()| [size; 2].map(|size| job.allocate(size)));
    while job.ops().len() < length {
        size += TOKEN;
        for layer in &mut layers {
            let widened = layer.each_mut().map(|block| {
                let grown = job.allocate(size);
                job.free([std::mem::replace(block, grown)]);
                job.allocate(4 * size)
            });
            job.free(widened);
        }
    }
}

/// Dataframe queries on tables of log-uniform height. Eight results are kept.
fn queries(job: &mut Workload, rng: &mut Rng, length: usize) {
    fn columns(job: &mut Workload, rows: u64, widths: &[u64]) -> Vec<Block> {
        widths.iter().map(|width| job.allocate(rows * width)).collect()
    }
    const WIDTHS: [u64; 5] = [1, 4, 8, 8, 24];
    let mut results = Vec::new();
    while job.ops().len() < length {
        let mut rows = log_uniform(rng, 5_000..50_000_000);
        let count = rng.usize(2..=10);
        let widths: Vec<u64> = (0..count).map(|_| WIDTHS[rng.usize(..WIDTHS.len())]).collect();
        let mut table = columns(job, rows, &widths);
        for _ in 0..rng.u32(1..=5) {
            let scratch = columns(job, rows, &[1, 4, 8]);
            rows = rows * log_uniform(rng, 50..1200) / 1000 + 1;
            let input = std::mem::replace(&mut table, columns(job, rows, &widths));
            job.free(scratch.into_iter().chain(input));
        }
        results.push(table);
        if results.len() > 8 {
            job.free(results.remove(rng.usize(..results.len())));
        }
    }
}

/// Training steps with a random number of tokens, routed at random among the experts.
struct Model {
    layers: usize,
    experts: usize,
    /// The bytes of one expert in one layer.
    weight: u64,
    tokens: Range<u64>,
    /// The bytes of one token's activation.
    width: u64,
}

impl Model {
    const EXPERTS: Self =
        Self { layers: 12, experts: 8, weight: mib(16), tokens: 32768..32769, width: kib(4) };
    const SMALL: Self =
        Self { layers: 6, experts: 1, weight: mib(3), tokens: 256..4096, width: kib(2) };
    const DENSE: Self =
        Self { layers: 24, experts: 1, weight: mib(48), tokens: 8192..8193, width: kib(6) };
    const LARGE: Self =
        Self { layers: 48, experts: 1, weight: mib(172), tokens: 4096..20480, width: kib(9) };

    fn train(&self, job: &mut Workload, rng: &mut Rng, length: usize) {
        self.load(job);
        while job.ops().len() < length {
            self.step(job, rng);
        }
    }

    /// The weights, and the optimizer's two moments of each.
    fn load(&self, job: &mut Workload) {
        for _ in 0..3 * self.layers * self.experts {
            job.allocate(self.weight);
        }
    }

    fn step(&self, job: &mut Workload, rng: &mut Rng) {
        let tokens = rng.u64(self.tokens.clone()) as f64;
        let mut saved = Vec::new();
        for _ in 0..self.layers {
            // The sum of two exponentials has the gamma distribution of shape 2.
            let mut exponential = || -(1.0 - rng.f64()).ln();
            let shares: Vec<_> = (0..self.experts).map(|_| exponential() + exponential()).collect();
            let total: f64 = shares.iter().sum();
            for share in shares {
                let size = ((tokens * (share / total)) as u64 + 1) * self.width;
                let scratch = job.allocate(4 * size);
                saved.push([size, 4 * size, size / 512].map(|size| job.allocate(size)));
                job.free([scratch]);
            }
        }
        let mut gradients = Vec::new();
        for activations in saved.into_iter().rev() {
            let scratch = job.allocate(activations[1].size());
            gradients.push(job.allocate(self.weight));
            job.free([scratch]);
            job.free(activations);
        }
        for gradient in gradients {
            let update = job.allocate(self.weight);
            job.free([update, gradient]);
        }
    }
}
