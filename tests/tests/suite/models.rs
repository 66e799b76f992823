//! Seeded random programs for the shadow models, which the fuzz targets share.

#[path = "../../model/feeds.rs"]
mod feeds;
#[path = "../../model/masks.rs"]
mod masks;
#[path = "../../model/pool.rs"]
mod pool;

/// Runs `count` programs of `len` bytes, and names the seed of the first that fails.
fn run_seeded(count: u64, len: usize, run: fn(&[u8])) {
    let mut program = vec![0; len];
    for seed in 0..count {
        fastrand::Rng::with_seed(seed).fill(&mut program);
        assert!(std::panic::catch_unwind(|| run(&program)).is_ok(), "seed {seed}");
    }
}

#[test]
fn random_programs_agree_with_the_model() {
    run_seeded(2000, 1200, pool::run);
}

#[test]
fn random_transfers_and_queues_agree_with_the_model() {
    run_seeded(1000, 600, |program| _ = feeds::run(program, true));
}

#[test]
fn random_masks_agree_with_the_model() {
    run_seeded(300, 200, masks::run);
}
