//! Under a limit the default settings serve what tighter ones would: neither the slack that the pool
//! kept nor the size of its pages is the reason for a failure.

use tightfit::{Slack, gib, mib};

use crate::jobs::{Job, Replay, log_uniform};

/// Two pools that place blocks differently may differ by this much, one page of the largest size,
/// through luck alone.
const LUCK: u64 = mib(64);

/// The lowest limit that serves `job` without slack, as far as a bisection can tell.
fn lowest_limit_without_slack(job: &Job) -> u64 {
    let serves = |limit| {
        Replay::new(job, |builder| builder.limit(limit).slack(Slack::Bytes(0))).pass().is_ok()
    };
    let (mut too_low, mut enough) = (job.peak() - 1, job.peak() + gib(2));
    assert!(serves(enough));
    while enough - too_low > mib(2) {
        let limit = too_low.midpoint(enough);
        *if serves(limit) { &mut enough } else { &mut too_low } = limit;
    }
    enough
}

/// How the default slack fails under a limit that is enough without slack.
fn failure_from_slack(job: &Job) -> Option<String> {
    let limit = lowest_limit_without_slack(job) + LUCK;
    Replay::new(job, |builder| builder.limit(limit)).pass().err()
}

/// A training step on most of the device. Each phase allocates pairs of a temporary and a block that
/// stays, and then frees its temporaries. At the end one large block needs the memory that they left.
fn training_step(weights: u64, phases: &[Vec<(u64, u64)>]) -> Job {
    let mut job = Job::default();
    job.allocate(weights, 0);
    for phase in phases {
        let pairs = phase.iter().map(|&(temporary, kept)| {
            let temporary = job.allocate(temporary, 0);
            job.allocate(kept, 0);
            temporary
        });
        Vec::from_iter(pairs).into_iter().for_each(|temporary| job.free(temporary));
    }
    job.allocate(gib(5), 0);
    job
}

#[test]
fn blocks_in_the_slack_do_not_pin_the_pages_that_a_large_request_needs() {
    // The second phase just misses the holes of the first, so a pool with slack to spare grows.
    let phases = [vec![(mib(128), mib(1)); 24], vec![(mib(130), mib(129)); 24]];
    assert_eq!(failure_from_slack(&training_step(gib(70), &phases)), None);
}

fn random_phase(rng: &mut fastrand::Rng) -> Vec<(u64, u64)> {
    let temporary = log_uniform(rng, mib(64), mib(192));
    let pairs = (0..rng.u32(8..24)).map(|_| {
        let temporary = temporary + rng.u64(..mib(4));
        let (low, high) = if rng.bool() { (256, mib(4)) } else { (mib(4), mib(128)) };
        (temporary, log_uniform(rng, low, high))
    });
    pairs.collect()
}

#[test]
fn what_no_slack_serves_the_default_serves_too() {
    const SEEDS: u64 = 24;
    let failures = Vec::from_iter((0..SEEDS).filter_map(|seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let weights = gib(rng.u64(48..68));
        let phases = Vec::from_iter((0..rng.u32(2..5)).map(|_| random_phase(&mut rng)));
        let failure = failure_from_slack(&training_step(weights, &phases))?;
        Some(format!("seed {seed}, {failure}"))
    }));
    assert!(failures.is_empty(), "{} of {SEEDS} jobs fail: {failures:#?}", failures.len());
}

#[track_caller]
fn assert_fits_in_105_percent(make: impl Fn(u64) -> Job) {
    for seed in 0..4 {
        let job = make(seed);
        let replay = Replay::new(&job, |builder| builder.limit(job.peak() * 105 / 100));
        assert_eq!(replay.pass().err(), None, "seed {seed}");
    }
}

#[test]
fn a_server_fits_in_105_percent_of_its_peak() {
    assert_fits_in_105_percent(|seed| Job::serving(seed, 100_000));
}

#[test]
fn a_server_on_64_streams_fits_in_105_percent_of_its_peak() {
    assert_fits_in_105_percent(|seed| Job::streams(seed, 40_000));
}
