//! Reserved memory and driver calls settle, also when sizes keep growing or streams are many.

use tightfit::{RuntimeBuilder, Slack};

use crate::jobs::{Job, Pass, Replay};

const PASSES: usize = 64;
/// The passes that a pool may take to settle.
const WARM_UP: usize = 4;

#[test]
fn page_moves_settle_when_blocks_keep_growing() {
    let job = Job::growing_cache(780);
    let by_default = Replay::new(&job, |builder| builder).pass().unwrap().backend_calls;
    let unlimited = Replay::new(&job, |builder| builder.slack(Slack::Unlimited));
    let (unlimited, operations) = (unlimited.pass().unwrap().backend_calls, job.operations());
    assert!(
        by_default <= unlimited + operations / 100,
        "{by_default} calls in {operations} operations, and {unlimited} with unlimited slack"
    );
}

fn passes(job: &Job, slack: Option<Slack>) -> Vec<Pass> {
    let replay = Replay::new(job, |builder| slack.into_iter().fold(builder, RuntimeBuilder::slack));
    (0..PASSES).map(|_| replay.pass().unwrap()).collect()
}

#[test]
fn reserved_memory_settles_on_64_streams() {
    let job = Job::streams(0, 20_000);
    let passes = passes(&job, None);
    let [warm, last] =
        [WARM_UP, PASSES].map(|count| passes[count - 1].peak_reserved as f64 / job.peak() as f64);
    assert!(last <= warm + 0.01, "reserved memory crept from {warm:.3} to {last:.3} of the peak");
}

#[test]
fn driver_calls_settle_on_64_streams() {
    let job = Job::streams(0, 20_000);
    // Handing memory from one stream to another takes events, whatever the slack.
    let [by_default, unlimited] = [None, Some(Slack::Unlimited)].map(|slack| {
        passes(&job, slack)[WARM_UP..].iter().map(|pass| pass.backend_calls).max().unwrap()
    });
    let operations = job.operations();
    assert!(
        by_default <= unlimited + operations / 100,
        "{by_default} calls in a warm pass of {operations} operations, and {unlimited} with \
         unlimited slack"
    );
}

#[test]
fn a_limit_that_served_the_first_passes_serves_them_all() {
    let job = Job::streams(0, 20_000);
    let warmed_up = |percent: u64| {
        let replay = Replay::new(&job, |builder| builder.limit(job.peak() * percent / 100));
        (0..WARM_UP).all(|_| replay.pass().is_ok()).then_some((percent, replay))
    };
    let (percent, replay) = (101..150).find_map(warmed_up).expect("some limit serves the job");
    for pass in WARM_UP..PASSES {
        if let Err(why) = replay.pass() {
            panic!("pass {pass} under {percent}% of the peak, {why}");
        }
    }
}
