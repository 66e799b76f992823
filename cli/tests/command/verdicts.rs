//! Which kinds of job are leaks, which are not, and what each verdict says to do.

use serde_json::{Value, json};

use crate::jobs::Job;
use crate::support::*;

/// The verdict, and the pattern of the growth if there is any.
fn judged(job: &Job) -> String {
    let report = explain(job.file(), &[]);
    let words = [&report["verdict"], &report["growth"]["pattern"]].map(Value::as_str);
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn assert_says(report: &Value, words: &str) {
    assert!(report["summary"].as_str().unwrap().contains(words), "{words:?} in {report:#}");
}

fn assert_leaks_at_70(job: &Job, blocks: u64) {
    let report = explain(job.file(), &[]);
    assert_eq!(report["verdict"], "leak", "{report:#}");
    let [kept] = &report["growth"]["kept"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&kept["site"], &kept["blocks"]), (&"job.py:70 main".into(), &blocks.into()));
    assert_says(&report, "from job.py:70 main");
}

#[test]
fn one_forward_pass_is_no_leak() {
    // Activations, and checkpoints.
    for (layers, work, kept) in [(120, 24, 32), (32, 200, 16)] {
        let mut job = Job::new();
        job.forward(layers, work, kept);
        assert_eq!(judged(&job), "undecided one_pass");
        job.fail(32);
        assert_eq!(judged(&job), "full one_pass");
    }
}

#[test]
fn a_long_batch_after_whole_steps_is_full() {
    let mut job = Job::new();
    job.steps(3, |_| 0);
    job.forward(600, 3, 2);
    job.fail(3);
    let report = explain(job.file(), &[]);
    assert_eq!(report["verdict"], "full");
    assert_says(&report, "1.17 GiB from job.py:11 forward");
    assert_says(&report, "half the batch or half the length would save about 59");
}

#[test]
fn a_leak_may_start_late_come_in_jumps_or_have_only_three_steps() {
    let mut late = Job::new();
    late.steps(90, |step| if step > 60 { 64 } else { 0 });
    late.forward(4, 30, 40);
    late.fail(64);
    assert_leaks_at_70(&late, 28);
    assert_says(&explain(late.file(), &[]), "would save 1.75 GiB");

    let mut jumps = Job::new();
    for steps in [20, 29, 23] {
        jumps.steps(steps, |_| 0);
        (0..4).for_each(|_| _ = jumps.take(256, 70, "main"));
    }
    jumps.step(10);
    assert_leaks_at_70(&jumps, 12);

    let mut short = Job::new();
    for _ in 0..3 {
        short.take(50, 70, "main");
        short.step(10);
    }
    assert_leaks_at_70(&short, 3);
}

#[test]
fn a_leak_shows_in_a_ring_and_in_an_evaluation_after_training() {
    let mut ring = Job::new();
    ring.steps(30, |step| 20 + step * 7 % 30);
    ring.events.drain(..40 + 10 * 41 + 17);
    assert_leaks_at_70(&ring, 19);

    let mut job = Job::new();
    job.steps(5, |_| 0);
    for _ in 0..20 {
        job.infer();
        job.take(20, 70, "main");
    }
    assert_leaks_at_70(&job, 18);
}

#[test]
fn a_loop_that_keeps_each_graph_is_a_leak() {
    let mut job = Job::new();
    for _ in 0..8 {
        job.take(1, 5, "main");
        job.forward(24, 3, 4);
    }
    assert_eq!(judged(&job), "leak leak");
}

#[test]
fn warming_up_is_no_leak() {
    let mut optimizer = Job::new();
    optimizer.step(10);
    (0..80).for_each(|_| _ = optimizer.take(16, 50, "main"));
    optimizer.steps(4, |_| 0);
    let report = explain(optimizer.file(), &[]);
    assert_eq!((&report["verdict"], &report["steps"]), (&"healthy".into(), &5.into()));

    let mut cache = Job::new();
    cache.steps(50, |step| if step < 15 { 64 } else { 0 });
    assert_eq!(judged(&cache), "healthy");
    let mut late = Job::new();
    late.steps(50, |step| if step < 40 { 64 } else { 0 });
    assert_eq!(judged(&late), "undecided irregular");
}

#[test]
fn level_steps_do_not_vouch_for_what_follows_them() {
    let mut job = Job::new();
    job.steps(6, |_| 0);
    job.forward(4, 30, 40);
    assert_eq!(judged(&job), "healthy");
    (0..50).for_each(|_| _ = job.take(20, 70, "main"));
    assert_eq!(judged(&job), "undecided irregular");
}

#[test]
fn what_a_few_steps_share_is_no_leak() {
    // Gradients that are accumulated over eight steps, wherever the history stops.
    let (mut job, mut gradients) = (Job::new(), Vec::new());
    for step in 0..24 {
        job.step(10);
        gradients.extend((0..if step % 8 == 0 { 5 } else { 1 }).map(|_| job.take(2, 50, "main")));
        if step % 8 == 7 {
            job.free(gradients.drain(..));
        }
        assert!(step < 16 || judged(&job) == "healthy", "{step}: {}", judged(&job));
    }
    // Batches of any length, with the last six results kept.
    let (mut job, mut results) = (Job::new(), std::collections::VecDeque::new());
    for step in 0..40 {
        let batch = 1 + step * step % 23;
        job.step(batch);
        results.push_back(job.take(10 * batch, 70, "main"));
        job.free((step >= 6).then(|| results.pop_front().unwrap()));
        assert!(step < 28 || !judged(&job).contains("leak"), "{step}");
    }
}

#[test]
fn a_cache_that_grows_in_one_generation_is_no_leak() {
    let mut copied = Job::new();
    let mut cache: Vec<_> = (0..8).map(|_| copied.take(1, 30, "forward")).collect();
    for length in 2..40 {
        for block in &mut cache {
            let old = std::mem::replace(block, copied.take(length, 30, "forward"));
            copied.free([old]);
        }
    }
    assert_eq!(judged(&copied), "undecided lengthening");
    let mut appended = Job::new();
    appended.forward(12 * 40, 16, 1);
    assert_eq!(judged(&appended), "undecided one_pass");
}

#[test]
fn blocks_that_are_freed_in_bursts_look_like_cycles() {
    let piling = |missed| {
        let mut job = Job::new();
        for steps in [14, 25, 12, 18] {
            let pile = job.steps(steps, |_| 100);
            job.free(pile.into_iter().skip(missed));
        }
        job.steps(27, |_| 100);
        job
    };
    let mut failing = piling(0);
    failing.fail(100);
    for (job, verdict) in [(piling(0), "undecided"), (piling(5), "leak"), (failing, "leak")] {
        let report = explain(job.file(), &[]);
        assert_eq!(report["verdict"], verdict);
        assert_says(&report, "4 bursts, so they look like reference cycles");
        assert_eq!(report["growth"]["kept"][0]["site"], "job.py:70 main");
    }
    let mut plain = Job::new();
    plain.steps(20, |_| 100);
    assert!(!explain(plain.file(), &[])["summary"].to_string().contains("cycle"));
}

#[test]
fn a_short_history_cannot_tell() {
    let mut job = Job::new();
    job.steps(2, |_| 0);
    assert_says(&explain(job.file(), &[]), "it takes 3 steps to tell whether memory grows");
    assert_eq!(judged(&job), "undecided");
    let idle =
        explain(snapshot(&[segment(0, &[(LIVE, 100)]), segment(100, &[(FREE, 900)])], &[]), &[]);
    assert_eq!(idle["verdict"], "idle_cache");
    for words in ["100 MiB is in use, and 900 MiB more", "cannot tell", "empty_cache()"] {
        assert_says(&idle, words);
    }
}

#[test]
fn a_free_block_that_is_large_enough_is_said_to_be_someone_elses() {
    let failing = |key, owner: Value, device_free| {
        let other = with(segment(3072, &[(LIVE, 2), (FREE, 4094)]), key, owner);
        explain(snapshot(&[segment(0, &[(LIVE, 3072)]), other], &[oom(2048, device_free)]), &[])
    };
    let graph = failing("segment_pool_id", json!([0, 1]), 1024);
    assert_eq!((&graph["verdict"], &graph["tightfit_fits"]), (&"full".into(), &false.into()));
    for words in ["needs at least 9 GiB", "belongs to the private pool (0, 1)", "share one pool"] {
        assert_says(&graph, words);
    }
    let stream = failing("stream", 7.into(), 1024);
    assert_eq!(stream["verdict"], "fragmented");
    for words in ["belongs to another stream", "on one stream, which would put 4.00 GiB"] {
        assert_says(&stream, words);
    }
}

#[test]
fn what_the_driver_kept_is_no_hole() {
    let verdict = |hole| {
        let segments = [segment(0, &[(LIVE, 500), (FREE, hole), (LIVE, 500)])];
        explain(snapshot(&segments, &[oom(200, 210)]), &[])["verdict"].clone()
    };
    assert_eq!([verdict(2), verdict(100)], ["full", "fragmented"]);
}

#[test]
fn tightfit_is_advised_only_where_it_would_help() {
    let advice = |blocks: &[_], request| {
        let report = explain(snapshot(&[segment(0, blocks)], &[oom(request, 10)]), &[]);
        (report["verdict"].clone(), report["advice"].to_string().contains("tightfit"))
    };
    let holey = [(LIVE, 100), (FREE, 100), (LIVE, 100), (FREE, 150), (LIVE, 50)];
    assert_eq!(advice(&holey, 200), ("fragmented".into(), true));
    assert_eq!(advice(&holey, 300), ("full".into(), false));
    assert_eq!(advice(&holey, 600), ("never_fits".into(), false));
    // It fails on tightfit itself.
    let pinned =
        (0..400).map(|at| ("allocate", at, 1)).chain((0..200).map(|at| ("free", 2 * at, 1)));
    let report = explain(log(pinned.chain([("allocate failure", 0, 50)])), &["--limit", "400MiB"]);
    assert_eq!(report["verdict"], "fragmented");
    assert!(!report["advice"].to_string().contains("tightfit"), "{report:#}");
}
