//! How the GPU benchmarks take their times.

use std::time::{Duration, Instant};

use crate::ROUNDS;

/// The median time of each contender, after a round to warm up. They take turns, so that drift hits
/// all alike.
pub fn race<const N: usize>(mut contenders: [&mut dyn FnMut() -> Duration; N]) -> [f64; N] {
    let rounds: Vec<[Duration; N]> =
        (0..=ROUNDS).map(|_| contenders.each_mut().map(|run| run())).collect();
    std::array::from_fn(|i| {
        let mut times: Vec<Duration> = rounds[1..].iter().map(|round| round[i]).collect();
        times.sort_unstable();
        times[ROUNDS / 2].as_secs_f64()
    })
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}
