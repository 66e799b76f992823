//! Moves that never pay off end, and the pool grows instead, unless it cannot.

use tightfit::{Runtime, RuntimeBuilder, Slack, Stream, mib, mock};

use crate::rig::{Rig, free, on_both, start};

on_both!(the_pool_grows_once_moves_are_spent, near_the_limit_pages_move_whatever_that_costs);

const PAGE: u64 = mib(2);
const PAGES: u64 = 256;
/// Many more moves than a budget would pay for.
const ROUNDS: usize = 2000;

/// A pool that is full of blocks of one page.
struct Churn {
    runtime: Runtime,
    stream: Stream,
    blocks: Vec<u64>,
    rng: fastrand::Rng,
}

impl Churn {
    fn new(builder: RuntimeBuilder) -> Self {
        let (runtime, stream) = start(builder.page_size(PAGE).slack(Slack::Bytes(0)));
        let blocks = Vec::from_iter((0..PAGES).map(|_| stream.allocate(PAGE).unwrap()));
        Self { runtime, stream, blocks, rng: fastrand::Rng::with_seed(0) }
    }

    /// Puts one block in the place of `count` random ones for a moment, so that no view serves twice.
    /// Returns the driver calls that it took.
    fn round(&mut self, count: u64) -> u64 {
        let Self { runtime, stream, blocks, rng } = self;
        let before = runtime.device_usage().unwrap().calls;
        (0..count).for_each(|_| free(runtime, blocks.swap_remove(rng.usize(..blocks.len()))));
        free(runtime, stream.allocate(count * PAGE).unwrap());
        blocks.extend((0..count).map(|_| stream.allocate(PAGE).unwrap()));
        runtime.device_usage().unwrap().calls - before
    }

    fn reserved(&self) -> u64 {
        self.runtime.stats().reserved
    }
}

fn the_pool_grows_once_moves_are_spent(rig: &dyn Rig) {
    let mut churn = Churn::new(rig.builder());
    assert!(churn.round(4) > 0);
    assert_eq!(churn.reserved(), PAGES * PAGE, "the first request moves pages");
    let [_, late] = [(); 2].map(|()| (0..ROUNDS).map(|_| churn.round(4)).sum::<u64>());
    assert!(late < ROUNDS as u64 / 10, "{late} calls in {ROUNDS} rounds");
    let grown = churn.reserved();
    assert!((PAGES * PAGE + 1..PAGES * PAGE * 5 / 4).contains(&grown), "{grown}");

    churn.runtime.set_limit(grown).unwrap();
    churn.round(PAGES / 2);
    assert_eq!(churn.runtime.stats().peak_reserved, grown);
}

fn near_the_limit_pages_move_whatever_that_costs(rig: &dyn Rig) {
    let mut churn = Churn::new(rig.builder().limit(PAGES * PAGE));
    (0..ROUNDS).for_each(|_| _ = churn.round(4));
    assert_eq!(churn.runtime.audit(), Ok(()));
}

#[test]
fn on_a_device_that_others_have_filled_pages_move_whatever_that_costs() {
    let gpu = mock::Device::builder().capacity(2 * PAGES * PAGE).build();
    let (_neighbour, theirs) = start(gpu.builder());
    theirs.allocate(PAGES * PAGE).unwrap();
    let mut churn = Churn::new(gpu.builder());
    (0..ROUNDS).for_each(|_| _ = churn.round(4));
    assert_eq!((churn.runtime.audit(), gpu.check()), (Ok(()), Ok(())));
}

#[test]
fn a_job_after_a_trim_is_as_tight_as_in_a_new_pool() {
    let mut churn = Churn::new(mock::Device::new().builder());
    (0..ROUNDS).for_each(|_| _ = churn.round(4));
    assert!(churn.reserved() > PAGES * PAGE, "the first job spent the budget");
    churn.blocks.drain(..).for_each(|addr| free(&churn.runtime, addr));
    churn.runtime.trim().unwrap();
    churn.blocks.extend((0..PAGES).map(|_| churn.stream.allocate(PAGE).unwrap()));
    (0..50).for_each(|_| _ = churn.round(4));
    assert_eq!(churn.reserved(), PAGES * PAGE);
}
