//! Made-up jobs as lists of allocations and frees, and their replay on the mock.

use tightfit::{Runtime, RuntimeBuilder, Stream, kib, mib, mock};

use crate::rig::{Rig, free};

#[derive(Clone, Copy)]
enum Operation {
    Allocate {
        size: u64,
        stream: usize,
    },
    /// Of the block with this index.
    Free(usize),
}

#[derive(Clone, Copy)]
pub struct Block {
    index: usize,
    size: u64,
}

#[derive(Default)]
pub struct Job {
    operations: Vec<Operation>,
    blocks: usize,
    streams: usize,
    live: u64,
    peak: u64,
}

impl Job {
    pub fn allocate(&mut self, size: u64, stream: usize) -> Block {
        self.operations.push(Operation::Allocate { size, stream });
        self.streams = self.streams.max(stream + 1);
        self.live += size;
        self.peak = self.peak.max(self.live);
        self.blocks += 1;
        Block { index: self.blocks - 1, size }
    }

    pub fn free(&mut self, block: Block) {
        self.operations.push(Operation::Free(block.index));
        self.live -= block.size;
    }

    pub fn operations(&self) -> u64 {
        self.operations.len() as u64
    }

    /// The most bytes that are live at once.
    pub fn peak(&self) -> u64 {
        self.peak
    }

    /// A KV cache of 64 blocks of 64 MiB. At each step every block is replaced by one that is 64 KiB
    /// longer, and each layer's pair is widened into temporaries four times as large.
    pub fn growing_cache(steps: u64) -> Self {
        let mut job = Self::default();
        let mut cache = [(); 32].map(|()| [(); 2].map(|()| job.allocate(mib(64), 0)));
        for size in (1..=steps).map(|step| mib(64) + step * kib(64)) {
            for layer in &mut cache {
                let temporaries = layer.each_mut().map(|block| {
                    let old = std::mem::replace(block, job.allocate(size, 0));
                    job.free(old);
                    job.allocate(4 * size, 0)
                });
                temporaries.into_iter().for_each(|block| job.free(block));
            }
        }
        job
    }

    /// A model server with 16 requests at a time, all on one stream.
    pub fn serving(seed: u64, operations: u64) -> Self {
        Self::server(seed, operations, 16, &[0; 16])
    }

    /// A model server with 64 requests at a time, each on a stream of its own.
    pub fn streams(seed: u64, operations: u64) -> Self {
        Self::server(seed, operations, 8, &Vec::from_iter(1..=64))
    }

    /// Requests of random length take turns, one for each entry of `streams`. A turn adds a token to
    /// each block of the request's cache, by a copy into a longer one.
    fn server(seed: u64, operations: u64, layers: usize, streams: &[usize]) -> Self {
        const TOKEN: u64 = kib(4);
        let (mut job, mut rng) = (Self::default(), fastrand::Rng::with_seed(seed));
        for weights in [mib(24), mib(8), mib(64), mib(32), kib(4)].repeat(layers) {
            job.allocate(weights, 0);
        }
        let mut requests = vec![(Vec::new(), 0); streams.len()];
        while job.operations() < operations {
            let slot = rng.usize(..streams.len());
            let (stream, (cache, tokens_left)) = (streams[slot], &mut requests[slot]);
            if *tokens_left == 0 {
                let prompt = log_uniform(&mut rng, 32, 8192) * TOKEN;
                for _ in 0..layers {
                    let activations = job.allocate(4 * prompt, stream);
                    cache.extend([(); 2].map(|()| job.allocate(prompt, stream)));
                    job.free(activations);
                }
                *tokens_left = log_uniform(&mut rng, 4, 256);
            }
            for block in cache.iter_mut() {
                let token = job.allocate(TOKEN, stream);
                let longer = job.allocate(block.size + TOKEN, stream);
                job.free(std::mem::replace(block, longer));
                job.free(token);
            }
            let logits = job.allocate(128_000, stream);
            job.free(logits);
            *tokens_left -= 1;
            if *tokens_left == 0 {
                cache.drain(..).for_each(|block| job.free(block));
            }
        }
        job
    }
}

pub fn log_uniform(rng: &mut fastrand::Rng, low: u64, high: u64) -> u64 {
    (low as f64 * (high as f64 / low as f64).powf(rng.f64())) as u64
}

/// A job, and a runtime on a mock of its own to run it on.
pub struct Replay<'a> {
    job: &'a Job,
    gpu: mock::Device,
    runtime: Runtime,
    streams: Vec<Stream>,
}

/// What one pass over a job cost.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub backend_calls: u64,
    /// Over this pass and the earlier ones.
    pub peak_reserved: u64,
}

impl<'a> Replay<'a> {
    pub fn new(job: &'a Job, configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder) -> Self {
        let gpu = mock::Device::new();
        let runtime = configure(gpu.builder()).build().unwrap();
        let streams = (0..job.streams).map(|_| runtime.stream().unwrap()).collect();
        Self { job, gpu, runtime, streams }
    }

    /// Runs the job, and frees what it leaves live. The error names the request that failed.
    pub fn pass(&self) -> Result<Pass, String> {
        let (calls, mut addresses) = (self.gpu.usage().calls, Vec::new());
        for (index, operation) in self.job.operations.iter().enumerate() {
            match *operation {
                Operation::Allocate { size, stream } => {
                    let addr = self.streams[stream].allocate(size);
                    addresses.push(addr.map_err(|error| format!("operation {index}: {error}"))?);
                }
                Operation::Free(block) => {
                    free(&self.runtime, std::mem::take(&mut addresses[block]));
                }
            }
        }
        addresses.into_iter().for_each(|addr| free(&self.runtime, addr));
        assert_eq!(self.gpu.check(), Ok(()));
        let usage = self.gpu.usage();
        Ok(Pass { backend_calls: usage.calls - calls, peak_reserved: usage.peak_bytes })
    }
}
