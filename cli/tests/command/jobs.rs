//! Writes the snapshots of made-up jobs. Sizes are MiB, and a site is a line of `job.py`.

use serde_json::{Value, json};

use crate::support::*;

/// Its address and its size.
pub type Block = (u64, u64);

#[derive(Clone, Default)]
pub struct Job {
    pub events: Vec<Value>,
    next: u64,
}

impl Job {
    /// With a model's weights.
    pub fn new() -> Self {
        let mut job = Self::default();
        (0..40).for_each(|index| _ = job.take(8 << (index % 3), 1, "build"));
        job
    }

    pub fn take(&mut self, size: u64, line: u64, function: &str) -> Block {
        let stack = json!([{ "filename": "/srv/job.py", "line": line, "name": function }]);
        self.events.push(with(event("alloc", self.next, size), "frames", stack));
        self.next += size;
        (self.next - size, size)
    }

    pub fn free(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.events.extend(blocks.into_iter().map(|(at, size)| event("free_completed", at, size)));
    }

    /// Each layer works in one block, and keeps another.
    pub fn forward(&mut self, layers: u64, work: u64, kept: u64) -> Vec<Block> {
        let layer = |_| {
            let (work, kept) = (self.take(work, 10, "forward"), self.take(kept, 11, "forward"));
            self.free([work]);
            kept
        };
        (0..layers).map(layer).collect()
    }

    /// A training step on a batch of this size.
    pub fn step(&mut self, batch: u64) {
        let activations = self.forward(10, 3 * batch, 4 * batch);
        self.free(activations.into_iter().rev());
    }

    /// Each keeps a block at line 70 if `kept` gives it a size.
    pub fn steps(&mut self, count: u64, kept: impl Fn(u64) -> u64) -> Vec<Block> {
        let step = |step| {
            self.step(10);
            (kept(step) > 0).then(|| self.take(kept(step), 70, "main"))
        };
        (0..count).filter_map(step).collect()
    }

    /// A pass without gradients, in which each layer frees its input.
    pub fn infer(&mut self) {
        let mut hidden = self.take(8, 20, "forward");
        for _ in 0..12 {
            let (work, next) = (self.take(32, 21, "forward"), self.take(8, 22, "forward"));
            self.free([work, std::mem::replace(&mut hidden, next)]);
        }
        self.free([hidden]);
    }

    /// Ends in a request that misses by 1 MiB.
    pub fn fail(&mut self, size: u64) {
        self.events.push(oom(size, size - 1));
    }

    pub fn file(&self) -> Vec<u8> {
        snapshot(&[], &self.events)
    }
}
